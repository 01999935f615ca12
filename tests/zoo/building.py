"""The architectures, and tiny models of them with random weights."""

import copy
import importlib
import inspect
import pkgutil

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

MOST_PARAMETERS = 150e6

# A head that generates comes first, since it exercises the cache.
_HEADS = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)


def architectures():
    return sorted(CONFIG_MAPPING_NAMES)


def model_classes(name):
    """The classes that take this model type's config, the one that tests most first."""
    config_class = CONFIG_MAPPING[name]
    package = importlib.import_module(config_class.__module__.rpartition(".")[0])
    found = {}
    for module in pkgutil.iter_modules(package.__path__):
        if module.name.startswith("modeling_"):
            found |= vars(importlib.import_module(f"{package.__name__}.{module.name}"))
    own = [
        cls
        for cls in found.values()
        if inspect.isclass(cls)
        and issubclass(cls, PreTrainedModel)
        and cls.forward is not PreTrainedModel.forward
        and config_class in (cls.config_class, _annotated_config(cls))
    ]
    heads = [table[name] for table in _HEADS if isinstance(table.get(name), str)]
    preferred = [getattr(transformers, head) for head in heads if hasattr(transformers, head)]
    own.sort(key=lambda cls: not cls.__name__.endswith("Model"))
    return list(dict.fromkeys([*preferred[:1], *preferred[-1:], *own]))[:3]


def _annotated_config(cls):
    parameter = inspect.signature(cls.__init__).parameters.get("config")
    return parameter and parameter.annotation


def build(cls, config, attention):
    """With None, the model chooses its default implementation."""
    return cls._from_config(
        copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
    ).eval()


def build_default(cls, config, seed):
    with torch.device("meta"):
        size = sum(x.numel() for x in build(cls, config, None).parameters())
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size / 1e6:.0f} million parameters are left")
    torch.manual_seed(0)
    model = build(cls, config, None)
    torch.manual_seed(seed)
    # The usual small weights give nearly uniform attention, and closed gates hide it altogether.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            fan_in = parameter[0].numel() if parameter.ndim > 1 and parameter.numel() else 0
            noise = torch.randn_like(parameter)
            size = torch.where(parameter == 0, 1, parameter.nan_to_num())
            parameter.data = noise / fan_in**0.5 if fan_in else parameter + size * noise / 4
    return model


def nudged(default):
    """A copy whose weights are off by a few roundings."""
    model = copy.deepcopy(default)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data *= 1 + 1e-6 * torch.randn_like(parameter)
    return model


def build_like(default, config, attention):
    torch.manual_seed(0)  # for random buffers that are not saved
    model = build(type(default), config, attention)
    model.load_state_dict(default.state_dict())
    return model
