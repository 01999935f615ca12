"""Calls in files: reading what people save, and writing the doctor's own dumps."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from ._cases.case import Options, UsageError
from ._conventions.kernel import first_line

VERSION = 1
_MAIN = ("q", "k", "v", "out")
_ROLES = {
    "q": ("q", "query", "queries", "query_states"),
    "k": ("k", "key", "keys", "key_states"),
    "v": ("v", "value", "values", "value_states"),
    "out": ("out", "o", "y", "output", "attn_output", "result"),
    "sinks": ("sinks", "sink", "s_aux", "sink_ptr"),
    "mask": ("mask", "attn_mask", "attention_mask"),
    "alibi_slopes": ("alibi_slopes",),
}


def _require_memory(path: Path, size: int) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory // 4:
        raise UsageError(
            f"{path} holds {size / 2**30:.0f} GiB, too much for this machine: "
            "save fewer tokens or heads"
        )


@dataclass
class _Archive:
    """An open file. An entry is read only if it is asked for, so the others may hold anything."""

    names: list[str]
    read: Callable[[str], Tensor | None]
    """None for an entry that holds no numbers."""
    metadata: dict[str, str]


def _read_npy(archive: zipfile.ZipFile, name: str) -> Tensor | None:
    with archive.open(f"{name}.npy") as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
        if header[not is_first_version](file)[2].kind not in "biuf":
            return None
        file.seek(0)
        x = np.lib.format.read_array(file, allow_pickle=False)
        return torch.tensor(x.astype(x.dtype.newbyteorder("=")))


@contextmanager
def _opened(path: Path) -> Iterator[_Archive]:
    """The content says which format it is, and the name does not."""
    _require_memory(path, path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(9)
    if not start:
        raise UsageError(f"{path} is empty")
    if start[8:] == b"{":
        with safetensors.safe_open(path, "pt") as tensors:
            yield _Archive(list(tensors.keys()), tensors.get_tensor, tensors.metadata() or {})
    elif start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            entries = [x for x in archive.filelist if x.filename.endswith(".npy")]
            if any(name.endswith("/data.pkl") for name in archive.namelist()):
                raise UsageError(
                    f"{path} is a pickle, which is never opened: save it as safetensors"
                )
            _require_memory(path, sum(entry.file_size for entry in entries))
            names = [entry.filename.removesuffix(".npy") for entry in entries]
            yield _Archive(names, lambda name: _read_npy(archive, name), {})
    else:
        raise UsageError(
            f"{path} is neither safetensors nor npz: save q, k, v and out as one of them"
        )


def _find(role: str, archive: _Archive, chosen: str | None) -> tuple[str, Tensor] | None:
    wanted = {chosen.lower()} if chosen else set(_ROLES[role])
    names = [x for x in archive.names if {x.lower(), x.lower().rpartition(".")[2]} & wanted]
    names = [chosen] if chosen and chosen in names else names
    # An extra entry may share a name, as a random `key` or labels `y` do.
    found = {
        name: x
        for name in names
        if (x := archive.read(name)) is not None
        and (role not in _MAIN or (x.is_floating_point() and x.ndim > 1))
    }
    if len(found) == 1:
        return found.popitem()
    if not (found or chosen or role in _MAIN):
        return None
    if names and not found:
        raise UsageError(
            f"{names[0]} is no tensor of floats, and so cannot be {role}: "
            "save bf16 as safetensors, or as f32"
        )
    trouble = (
        f"{' and '.join(found)} could each be {role}" if found else f"no tensor is {chosen or role}"
    )
    choices = ", ".join(archive.names[:20] + ["..."] * (len(archive.names) > 20)) or "none"
    raise UsageError(f"{trouble}: pass --name {role}=NAME, with one of {choices}")


def _as_mask(name: str, mask: Tensor) -> Tensor:
    """A mask of integers keeps what is not 0. transformers has one row for each sequence."""
    if mask.is_floating_point():
        return mask
    is_padding = mask.ndim == 2 and name.lower().endswith("attention_mask")
    return (mask[:, None, None] if is_padding else mask).bool()


def _dumped_options(path: Path, archive: _Archive) -> Options:
    notes = json.loads(archive.metadata["bandattn"])
    if notes["version"] > VERSION:
        raise UsageError(
            f"{path} is a dump of version {notes['version']}: it needs a newer bandattn"
        )
    names = (name for name in archive.names if name.startswith("options/"))
    return {**notes["options"], **{x.removeprefix("options/"): archive.read(x) for x in names}}


def load(path: Path, names: dict[str, str]) -> tuple[list[Tensor], Options, bool]:
    """q, k, v and the output; the options in the file; and whether the doctor wrote it."""
    if unknown := names.keys() - _ROLES.keys():
        raise UsageError(f"{min(unknown)} is no role of a tensor: those are {', '.join(_ROLES)}")
    try:
        with _opened(path) as archive:
            ours = "bandattn" in archive.metadata
            options = _dumped_options(path, archive) if ours else {}
            named = {role: x for role in _ROLES if (x := _find(role, archive, names.get(role)))}
    except UsageError:
        raise
    except Exception as error:  # on damaged bytes, the parsers raise a dozen kinds
        raise UsageError(
            f"{path} is not a whole safetensors or npz file ({first_line(error)})"
        ) from error
    found = {role: _as_mask(*x) if role == "mask" else x[1] for role, x in named.items()}
    return [found.pop(role) for role in _MAIN], found | options, ours


def save(path: Path, tensors: list[Tensor], options: Options) -> None:
    named: dict[str, Any] = dict(zip(_MAIN, tensors, strict=True))
    named |= {f"options/{name}": x for name, x in options.items() if isinstance(x, Tensor)}
    plain = {name: x for name, x in options.items() if not isinstance(x, Tensor)}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    copies = {
        name: x.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, x in named.items()
    }
    save_file(copies, draft, {"bandattn": json.dumps({"version": VERSION, "options": plain})})
    draft.replace(path)
