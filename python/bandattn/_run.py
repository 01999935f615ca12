"""`bandattn run`: a command with the ggml plug-in preloaded.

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
from typing import Any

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


def _fail(status: int, message: str) -> int:
    print(f"bandattn: {message}", file=sys.stderr)
    return status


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


def _run(library: Path, command: list[str], folder: Path) -> int:
    """Returns the command's exit status, or the negative of the signal that ended it."""
    preload, tally = library, folder / "tally"
    if _UNQUOTABLE.search(str(preload)):
        preload = folder / library.name
        preload.symlink_to(library)
    if _UNQUOTABLE.search(str(preload)):
        return _fail(
            _USAGE,
            f"LD_PRELOAD cannot hold a path with a space, colon or dollar sign, and both {library} "
            f"and {folder} have one: set TMPDIR to a folder that has none",
        )
    tally.touch()
    environment = callers_environment()
    environment[b"LD_PRELOAD"] = b":".join(
        filter(None, [environment.get(b"LD_PRELOAD"), bytes(preload)])
    )
    environment[b"BANDATTN_GGML_TALLY"] = bytes(tally)
    report = ctypes.CDLL(str(preload)).bandattn_ggml_report

    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it loses the exit status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    with _Bystander() as bystander:
        try:
            child = _start(command, environment, mask, on_child)
        except FileNotFoundError:
            return _fail(_NOT_FOUND, f"command not found: {command[0]}")
        except OSError as error:
            return _fail(_CANNOT_EXECUTE, f"cannot run {command[0]}: {error.strerror}")
        status = _wait(child, bystander)
    report(bytes(tally))
    return status


def _die_of(number: int) -> None:
    """A shell stops a script only if its child died of SIGINT, whatever status it exits with."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core dump is the useful one
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)


def main(library: str, *command: str) -> int:
    with tempfile.TemporaryDirectory(prefix="bandattn-", ignore_cleanup_errors=True) as folder:
        status = _run(Path(library), list(command), Path(folder))
    if status < 0:
        _die_of(-status)
        return 128 - status  # the first process of a container survives its own signal
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
