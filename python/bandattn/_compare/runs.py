"""Single runs of the command."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from .._run import Launch, LaunchError, Tally, callers_environment, why_it_cannot_start

_OUR_LINES = b"bandattn: "
_RAN_ON_US = re.compile(rb"bandattn: (took \d|.* is running attention)")


class Failure(Exception):
    """It ends the comparison. `output` is what the command said."""

    def __init__(self, message: str, status: int, output: bytes = b"") -> None:
        super().__init__(message)
        self.status, self.output = status, output


@dataclass(frozen=True)
class Run:
    seconds: float
    output: bytes
    tally: Tally


def _pass_input(saved: IO[bytes], pipe: IO[bytes]) -> None:
    with suppress(OSError, ValueError), pipe:
        while data := os.read(0, 1 << 16):
            saved.write(data)
            pipe.write(data)


class Runner(ExitStack):
    """Every run gets the same input: the first reads ours, which is saved for the others. So a
    pipe that never ends holds up only a command that waits for its end."""

    def __init__(self, library: Path, command: list[str]) -> None:
        super().__init__()
        self._library, self._command, self._is_first = library, command, True

    def __enter__(self) -> Self:
        self._input = self.enter_context(tempfile.NamedTemporaryFile(buffering=0))
        return self

    def _execute(self, environment: dict[bytes, bytes], out: IO[bytes], err: IO[bytes]) -> int:
        passes_input, self._is_first = self._is_first and not os.isatty(0), False
        with open(self._input.name, "rb") as saved:
            source = subprocess.PIPE if passes_input else saved
            try:
                child = subprocess.Popen(
                    self._command, 0, None, source, out, err, env=environment, close_fds=False
                )
            except OSError as error:
                status, message = why_it_cannot_start(self._command, error)
                raise Failure(message, status) from error
        if child.stdin:
            threading.Thread(
                target=_pass_input, args=(self._input, child.stdin), daemon=True
            ).start()
        try:
            return child.wait()
        finally:
            child.kill()
            child.wait()

    def run(self, ours: bool) -> Run:
        with ExitStack() as stack:
            out, err = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            try:
                launch = stack.enter_context(Launch(self._library))
            except LaunchError as error:
                raise Failure(str(error), 2) from error
            start = time.perf_counter()
            status = self._execute(launch.environment if ours else callers_environment(), out, err)
            seconds, tally = time.perf_counter() - start, launch.tally()
            out.seek(0), err.seek(0)
            output, errors = out.read(), err.read()
        if status:
            how = f"status {status}" if status > 0 else signal.strsignal(-status)
            side = "with bandattn, after it ran without" if ours else "without bandattn"
            code = status if status > 0 else 128 - status
            raise Failure(f"the command failed {side}: {how}", code, output + errors)
        if not ours and _RAN_ON_US.search(output + errors):
            raise Failure(
                "the command uses bandattn by itself, so there is no stock run to compare with: "
                "take `bandattn run` out of it, or libggml-cpu-bandattn.so out of its folder",
                2,
            )
        lines = [line for line in output.splitlines(True) if not line.startswith(_OUR_LINES)]
        return Run(seconds, b"".join(lines), tally)
