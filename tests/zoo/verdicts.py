"""Compares one architecture under bandattn and under its default attention, SDPA or eager."""

import io
import logging
import resource
import signal
import sys
import traceback
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import transformers

import bandattn
from bandattn.compat.transformers import NotUsedWarning, register

from .building import build_default, build_like, model_classes, nudged
from .configs import tiny_configs
from .flash import flash_attention
from .inputs import guesses
from .scenarios import SCENARIOS, WITH_PADDING, run

AGREES, NEVER_CALLS, REFUSED = "agrees", "never calls us", "refused in words"
NOT_BUILT, EAGER_DIFFERS = "could not be built", "agrees; eager differs"
FAULTS = DIFFERS, CRASHES, SILENT = "DIFFERS", "CRASHES", "IDLES IN SILENCE"

UNSTABLE = "the default's own result changes with a few roundings of the weights"

NOT_ON_EAGER = "one row", "loss", "in-place cache", "generate_batch"  # they would add only time

TOLERANCE = 2e-4  # of a result's largest element
MEMORY, SECONDS = 8 << 30, 1800  # against a size that was not shrunk, or a hang


def _in_a_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def _difference(found, wanted):
    """Describes the first result that is off, or gives None."""
    if found.keys() != wanted.keys():
        return f"results {sorted(found.keys() ^ wanted.keys())[:3]} are in only one"
    for name, x in wanted.items():
        if found[name].shape != x.shape:
            return f"{name} has shape {tuple(found[name].shape)}, not {tuple(x.shape)}"
        x, y = x.double(), found[name].double()
        usual = x.abs() < 1e30  # masked logits do not set the scale
        size = x[usual].abs().max() if usual.any() else 0
        if not y.isclose(x, rtol=1e-6, atol=float(TOLERANCE * size), equal_nan=True).all():
            return f"{name} is off by {(x - y).abs().nan_to_num().max():.2g} in {size:.2g}"
    return None


def _default_model(name, seed):
    """The first tiny model that runs, with its config and inputs."""
    errors = []
    for config in tiny_configs(transformers.CONFIG_MAPPING[name]):
        for cls in model_classes(name):
            try:
                model = build_default(cls, config, seed)
                for inputs in guesses(model):
                    try:
                        results = run("no mask", model, inputs)
                    except Exception as error:
                        errors.append(_in_a_line(error))
                        continue
                    if results and not any(x.isnan().any() for x in results.values()):
                        return model, config, inputs
            except Exception as error:
                errors.append(_in_a_line(error))
    raise LookupError(errors[0] if errors else "it is only a config, or its inputs are not known")


def _is_a_refusal(error):
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return isinstance(error, ValueError) and raised_in.is_relative_to(
        Path(bandattn.__file__).parent
    )


def _without(results, word):
    return {name: x for name, x in results.items() if word not in name}


class _Comparison:
    def __init__(self, default, config, inputs):
        self.default, self.inputs = default, inputs
        self.ours = build_like(default, config, "bandattn")
        names = {
            getattr(getattr(x, "config", None), "_attn_implementation", 0)
            for x in default.modules()
        }
        self.eager = build_like(default, config, "eager") if "sdpa" in names else None
        self.paths_disagree = []

    def _on_eager(self, scenario):
        with suppress(Exception):
            return _without(run(scenario, self.eager, self.inputs), WITH_PADDING)
        return {}

    def _on_flash(self, scenario):
        """Its result if it splits the row, and otherwise None."""
        config = self.default.config
        if config.is_encoder_decoder and config.sub_configs:
            raise LookupError("it is not known which part the positions are for")
        text = config.get_text_config()
        models = (x for x in self.default.modules() if isinstance(x, transformers.PreTrainedModel))
        decoder = next((x for x in models if x.config is text), self.default)
        if config.is_encoder_decoder or not decoder._supports_flash_attn:
            return None
        with flash_attention(self.default) as splits:
            whole = run("one row", self.default, self.inputs)
            splits.clear()
            found = run(scenario, self.default, self.inputs)
        if splits and _difference(whole, run("one row", self.default, self.inputs)):
            raise LookupError("flash attention is no guide, since it differs without restarts too")
        return found if splits else None

    def _wanted(self, scenario):
        wanted = run(scenario, self.default, self.inputs)
        if scenario == "restarts in one row":
            return self._on_flash(scenario) or wanted
        if self.eager is None or scenario in NOT_ON_EAGER:
            return wanted
        eager, wanted = self._on_eager(scenario), _without(wanted, "attentions")
        if _difference(_without(eager, "attentions"), _without(wanted, WITH_PADDING)):
            self.paths_disagree.append(scenario)
            return wanted
        return eager | wanted  # SDPA returns no weights

    def judge(self, scenario):
        try:
            wanted = self._wanted(scenario)
        except Exception:
            return None, ""  # the model has no such call
        try:
            found = run(scenario, self.ours, self.inputs)
        except Exception as error:
            return REFUSED if _is_a_refusal(error) else CRASHES, f" ({_in_a_line(error)})"
        if self.eager is not None:
            found = {
                name: x for name, x in found.items() if name in wanted or "attentions" not in name
            }
        difference = _difference(found, wanted)
        if not difference:
            return EAGER_DIFFERS if scenario in self.paths_disagree else AGREES, ""
        if _difference(
            *(run(scenario, x, self.inputs) for x in (nudged(self.default), self.default))
        ):
            return NOT_BUILT, f" ({UNSTABLE})"
        return DIFFERS, f" ({difference})"


def _compare(default, config, inputs, scenarios):
    """The worst verdict of any scenario, and the scenarios that have it."""
    comparison, found = _Comparison(default, config, inputs), defaultdict(list)
    for scenario in scenarios:
        verdict, detail = comparison.judge(scenario)
        found[verdict].append(scenario + detail)
        if verdict == NOT_BUILT:
            break
    order = CRASHES, DIFFERS, NOT_BUILT, REFUSED, EAGER_DIFFERS, AGREES
    worst = next(verdict for verdict in order if verdict in found)
    detail = ", ".join(found[worst])
    if worst == EAGER_DIFFERS:
        detail += f"; all three agree on {', '.join(found[AGREES]) or 'nothing'}"
    return worst, detail


def _has_a_delta_rule(model):
    """By the kinds of layer that the config has, and not as the front end tells."""
    names = vars(sys.modules[type(model).__module__])
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    defines_one = any(name.endswith(("delta_rule", "delta_attention")) for name in names)
    return defines_one and "linear_attention" in kinds


def _examine(name, seed, scenarios):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            default, config, inputs = _default_model(name, seed)
        except Exception as error:
            return NOT_BUILT, str(error) if type(error) is LookupError else _in_a_line(error)
        before, rules_before = bandattn.call_count(), bandattn.call_count("delta_rule")
        try:
            verdict, detail = _compare(default, config, inputs, scenarios)
        except Exception as error:
            return REFUSED if _is_a_refusal(error) else CRASHES, _in_a_line(error)
    warned = any(issubclass(warning.category, NotUsedWarning) for warning in caught)
    if verdict in (*FAULTS, NOT_BUILT):
        return verdict, detail
    if _has_a_delta_rule(default):
        if bandattn.call_count("delta_rule") == rules_before:
            return SILENT, "its delta rule never ran on bandattn"
        detail += "; with the delta rule"
    if bandattn.call_count() == before:
        differs = "eager differs in " * (verdict == EAGER_DIFFERS)
        return (NEVER_CALLS, f"and warns: {differs}{detail}") if warned else (SILENT, "")
    partly = "; warns that some layers attend by themselves" * warned
    return verdict, f"{' + '.join(inputs)}: {detail}{partly}"


def examine(name, scenarios=tuple(SCENARIOS)):
    """Gives the verdict, and a line about it. Random weights that leave a top-k choice tied say
    nothing either way, so they are generated again."""
    register()
    for seed in range(4):
        verdict, detail = _examine(name, seed, scenarios)
        if UNSTABLE not in detail:
            break
    return verdict, detail


def examine_within_limits(name):
    """For a process of its own. A size that was not shrunk must not exhaust the machine."""

    def give_up(*_):
        raise TimeoutError(f"it took over {SECONDS} seconds")

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS)
    logging.disable()
    sys.stdout = io.StringIO()  # transformers prints when a model cannot batch
    return examine(name)
