"""Examining a kernel in another process, which it may crash or hang."""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
from functools import reduce
from multiprocessing.connection import Connection
from typing import Any

from ..._types import DType
from .._cases.case import Case, UsageError
from .._conventions.kernel import first_line, make_kernel
from .._conventions.to_convention import as_text
from .examine import Outcome, examine
from .trial import Symptom

_START_SECONDS = 120  # for the imports


def _load(target: str) -> Any:
    module, _, name = target.partition(":")
    if not (module and name):
        raise UsageError(f"{target!r} must be module:function")
    sys.path.insert(0, os.getcwd())
    try:
        loaded = importlib.import_module(module.removesuffix(".py"))
        function = reduce(getattr, name.split("."), loaded)
    except Exception as error:
        raise UsageError(f"cannot load {target}: {first_line(error)}") from error
    if not callable(function):
        raise UsageError(f"{target} is not a function")
    return function


def _serve(pipe: Connection, target: str, *settings: Any) -> None:
    gc.freeze()  # a collection would copy every page that torch's objects lie on
    os.dup2(2, 1)  # what the kernel prints must not get into the report
    try:
        function = _load(target)
        pipe.send(None)
        kernel = make_kernel(function, *settings)
    except UsageError as error:
        pipe.send(error)
        return
    while True:
        pipe.send(examine(kernel, pipe.recv()))


class Isolated:
    """Calls `examine` in a child, and starts another child after a crash or a hang."""

    def __init__(
        self, target: str, convention: str, dtype: DType | None, device: str | None, timeout: float
    ) -> None:
        self.arguments, self.timeout = (target, convention, dtype, device), timeout
        self.child: Any = None

    def _start(self) -> None:
        served = multiprocessing.get_start_method(allow_none=True) == "forkserver"
        context: Any = multiprocessing.get_context("forkserver" if served else "spawn")
        self.pipe, theirs = context.Pipe()
        self.child = context.Process(target=_serve, args=(theirs, *self.arguments))
        self.child.start()
        theirs.close()
        try:
            self._answer(_START_SECONDS)
        except (EOFError, TimeoutError) as error:
            raise UsageError(f"cannot load {self.arguments[0]}: its import died or hung") from error

    def _answer(self, seconds: float) -> Any:
        if not self.pipe.poll(seconds):
            raise TimeoutError
        if isinstance(answer := self.pipe.recv(), UsageError):
            raise answer
        return answer

    def __call__(self, case: Case) -> Outcome | None:
        if self.child is None:
            self._start()
        try:
            try:
                self.pipe.send(case)
            finally:  # a child that has ended may have said why
                outcome: Outcome | None = self._answer(self.timeout)
            return outcome
        except TimeoutError:
            symptom = Symptom(["hang"], f"it gave no answer in {self.timeout:g} seconds")
        except (EOFError, ConnectionError):
            self.child.join(5)
            code = self.child.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            symptom = Symptom(["crash"], f"its process died: {cause}")
        self.close()
        return Outcome(case, as_text(case.options), died=True, symptom=symptom)

    def close(self) -> None:
        if self.child is not None:
            self.child.kill()
            self.child.join()
            self.child = None
