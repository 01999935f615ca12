"""PyTorch's attention on the CPU, through the route."""

import torch

from .. import _core


def serve() -> None:
    if torch.__version__ < "2.10":  # it compares as a version
        raise ImportError(f"it is version {torch.__version__}, and 2.10 or later is needed")
    from ..compat.sdpa import install

    install()
    _core.note_host("torch")
