"""Under `bandattn run`, bandattn-run.pth imports this as each Python starts.

It waits for the program to import a host, and only then imports bandattn. So it lies outside the
package, and imports nothing that Python has not loaded already.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HOSTS = {"torch", "onnxruntime", "onnxruntime_genai", "llama_cpp", "llama_cpp.server.model"}

# For each thread that is inside a watched import, the hosts that it has imported since.
_waiting: dict[int, list[str]] = {}


class _Loader:
    """Runs a module with its own loader, and then serves the hosts.

    A host may be imported by a half-run module of bandattn, which its hook needs whole. So our
    modules are watched too, and the hooks wait for the outermost import to end.
    """

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        assert self._loader is not None
        module.__loader__ = self._spec.loader = self._loader
        thread, name = _thread.get_ident(), self._spec.name
        is_outermost = thread not in _waiting
        hosts = _waiting.setdefault(thread, [])
        try:
            self._loader.exec_module(module)
            if name in _HOSTS:
                _HOSTS.discard(name)
                hosts.append(name)
        finally:
            while is_outermost and hosts:
                from bandattn._hosts import serve

                serve(hosts.pop(0))
            if is_outermost:
                del _waiting[thread]


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in _HOSTS and name.partition(".")[0] != "bandattn":
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def is_active() -> bool:
    return _Finder in sys.meta_path


def _start(folder: str) -> None:
    """The runner links to its own copy of this file. Another environment may have any version."""
    try:
        if not os.path.samefile(__file__, f"{folder}/startup"):
            return
        sys.meta_path.insert(0, _Finder)
        os.unlink(f"{folder}/python-{os.getpid()}")  # see integrations/ggml/runner.c
    except OSError:  # the command has ended, or the program is not called python
        pass


if "BANDATTN_RUN" in os.environ:
    _start(os.environ["BANDATTN_RUN"])
