"""`bandattn run`: a command with the ggml plug-in preloaded, and a hook in each of its Pythons.

The runner stays as the command's parent, so that it can report the calls of all its processes
however they end. It is run as a script and imports only the standard library: NumPy starts threads,
which would take the signals that are meant for the command.
"""

import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

# As a shell has them.
_USAGE, _CANNOT_EXECUTE, _NOT_FOUND = 2, 126, 127

_PR_SET_PDEATHSIG = 1

# Ctrl-Z and `fg` act on the whole process group, so they need no help.
_FORWARDED = {
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")
}

# The loader splits LD_PRELOAD at spaces and colons and expands $LIB, and has no way to quote them.
_UNQUOTABLE = re.compile(r"[\s:$]")


class _Bystander:
    """A process in our group that tells which signals went to the whole group.

    The command already has those, as after Ctrl-C. It must not get them twice: llama-server takes a
    second signal as an order to quit without cleaning up.
    """

    _PROGRAM = """
import signal, sys
for number in sys.stdin:
    print(signal.sigtimedwait([int(number)], 0.05) is not None, flush=True)
"""

    def __enter__(self) -> "_Bystander":
        """It inherits our blocked signals, which stay pending until it is asked about them."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", self._PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._process.kill()
        self._process.communicate()

    def got(self, number: int) -> bool:
        questions, answers = self._process.stdin, self._process.stdout
        if questions and answers:
            with suppress(BrokenPipeError):
                questions.write(b"%d\n" % number)
                return bool(answers.readline() == b"True\n")
        return False


def callers_environment() -> dict[bytes, bytes]:
    """What this process was started with. os.environ is not that: Python adds LC_CTYPE to it."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (entry.partition(b"=") for entry in reversed(entries))  # getenv finds the first of two
    return dict(reversed({name: value for name, equals, value in pairs if name and equals}.items()))


class LaunchError(Exception):
    """The plug-in cannot be preloaded."""


class Tally(NamedTuple):
    taken: int
    left: int
    seconds: float
    line: str


class Launch:
    """The environment that puts a command on bandattn, and the folder that its processes report
    to. integrations/tally/tally.h describes that."""

    def __init__(self, library: Path) -> None:
        self._library = library

    def __enter__(self) -> Self:
        self._cleaner = tempfile.TemporaryDirectory(prefix="bandattn-", ignore_cleanup_errors=True)
        self._folder = folder = Path(self._cleaner.name).absolute()
        preload = self._library
        if _UNQUOTABLE.search(str(preload)):
            preload = folder / self._library.name
            preload.symlink_to(self._library)
        if _UNQUOTABLE.search(str(preload)):
            self._cleaner.cleanup()
            raise LaunchError(
                "LD_PRELOAD cannot hold a path with a space, colon or dollar sign, and both "
                f"{self._library} and {folder} have one: set TMPDIR to a folder that has none"
            )
        (folder / "tally").touch()
        (folder / "startup").symlink_to(self._library.parent.with_name("_bandattn_startup.py"))
        self.environment = callers_environment()
        self.environment[b"LD_PRELOAD"] = b":".join(
            filter(None, [self.environment.get(b"LD_PRELOAD"), bytes(preload)])
        )
        self.environment[b"BANDATTN_RUN"] = bytes(folder)
        self._read_tally = ctypes.CDLL(str(preload)).bandattn_read_tally
        self._read_tally.restype = ctypes.c_char_p
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._cleaner.cleanup()

    def _other_pythons(self) -> bytes | None:
        """A sentence on the Pythons that did not run our hook."""
        names = set()
        for path in self._folder.glob("python-*"):
            with suppress(OSError):  # a process that the command left behind is just starting
                names.add(path.read_bytes())
        if not (names := names - {b""}):
            return None
        return (
            b"The Python %b is of another environment than this bandattn, or ran with -S, so any "
            b"PyTorch or ONNX Runtime in it ran as stock. Install bandattn there, and use that one"
        ) % min(names)[-160:]

    def tally(self) -> Tally:
        totals = (ctypes.c_int64 * 3)()
        line = self._read_tally(bytes(self._folder), self._other_pythons(), totals)
        return Tally(totals[0], totals[1], totals[2] / 1e9, line.decode(errors="replace"))


def why_it_cannot_start(command: list[str], error: OSError) -> tuple[int, str]:
    if isinstance(error, FileNotFoundError):
        return _NOT_FOUND, f"command not found: {command[0]}"
    return _CANNOT_EXECUTE, f"cannot run {command[0]}: {error.strerror}"


def _say(status: int, message: str) -> int:
    with suppress(OSError):  # the command's status matters more than a closed stderr
        os.write(2, f"bandattn: {message}\n".encode(errors="surrogateescape"))
    return status


def become(command: list[str]) -> int:
    """Returns only on an error."""
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, callers_environment())
    except OSError as error:
        return _say(*why_it_cannot_start(command, error))


def _start(
    command: list[str],
    environment: dict[bytes, bytes],
    mask: set[int | signal.Signals],
    on_child: Any,
) -> subprocess.Popen[bytes]:
    """`mask` and `on_child` are the caller's blocked signals, and its action for SIGCHLD."""
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # which we cannot forward
        signal.signal(signal.SIGCHLD, on_child)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)


def _wait(child: subprocess.Popen[bytes], bystander: _Bystander) -> int:
    while (status := child.poll()) is None:
        number = signal.sigwait({*_FORWARDED, signal.SIGCHLD})
        if number in _FORWARDED:
            has_it = bystander.got(number) and os.getpgid(child.pid) == os.getpgrp()
            if not has_it:
                child.send_signal(number)
    return status


def _run(launch: Launch, command: list[str]) -> int:
    """Returns the command's exit status, or the negative of the signal that ended it."""
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it loses the exit status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    with _Bystander() as bystander:
        try:
            child = _start(command, launch.environment, mask, on_child)
        except OSError as error:
            return _say(*why_it_cannot_start(command, error))
        status = _wait(child, bystander)
    return _say(status, launch.tally().line)


def _die_of(number: int) -> None:
    """A shell stops a script only if its child died of SIGINT, whatever status it exits with."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core dump is the useful one
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)


def main(library: str, *command: str) -> int:
    try:
        with Launch(Path(library)) as launch:
            status = _run(launch, list(command))
    except LaunchError as error:
        return _say(_USAGE, str(error))
    if status < 0:
        _die_of(-status)
        return 128 - status  # the first process of a container survives its own signal
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
