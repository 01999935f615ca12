"""`bandattn run` as a wrapper. tests/ggml has what it does to ggml."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from bandattn import __main__ as cli
from bandattn import _run

RUN = [sys.executable, "-m", "bandattn", "run"]
HANG_SECONDS = 900
WARNING = "bandattn: warning: took 0 attention calls. "

# Prints each signal as it comes. SIGWINCH ends it, and is delivered after any that are pending.
LISTENER = """
import os, signal
signals = {signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGWINCH}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", flush=True)
while (number := signal.sigwait(signals)) != signal.SIGWINCH:
    print(number.name, flush=True)
"""


def run(*command, runner=(*RUN, "--"), environment=None, **options):
    environment = os.environ | (environment or {})
    return subprocess.run(
        [*runner, *command], env=environment, capture_output=True, text=True, **options
    )


@contextmanager
def listener(*prefix, **options):
    command = [*RUN, "--", *prefix, sys.executable, "-I", "-S", "-c", LISTENER]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as runner:
        try:
            assert runner.stdout.readline() == "ready\n"
            yield runner
        finally:
            runner.kill()


def assert_gets_once(runner, name):
    assert runner.stdout.readline() == f"{name}\n"
    runner.send_signal(signal.SIGWINCH)
    assert runner.communicate(timeout=HANG_SECONDS)[0] == ""
    assert runner.returncode == 0


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_arrive_as_they_are(separator):
    words = ["-h", "--", "", "two words", "$HOME", "*", "--json", "a=b"]
    result = run("printf", "[%s]", *words, runner=[*RUN, *separator])
    assert result.stdout == "".join(f"[{word}]" for word in words)


def test_a_script_without_ggml_gets_one_warning():
    result = run("sh", "-c", "cat | tr a b; ls / >/dev/null; exit 7", input="aaa")
    assert (result.returncode, result.stdout) == (7, "bbb")
    assert result.stderr.startswith(WARNING)
    assert result.stderr.count("\n") == 1
    assert all(cause in result.stderr for cause in ("ran no model", "static build"))


@pytest.mark.parametrize("name", ["TERM", "KILL", "SEGV"])
def test_the_runner_dies_as_its_command_did(name, tmp_path):
    result = run("sh", "-c", f"ulimit -c 0; kill -{name} $$", environment={"TMPDIR": str(tmp_path)})
    assert result.returncode == -signal.Signals[f"SIG{name}"]
    assert result.stderr.startswith(WARNING)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGUSR1", "SIGTERM"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(send, name):
    with listener() as runner:
        send(runner.pid, signal.Signals[name])
        assert_gets_once(runner, name)


def test_a_signal_reaches_a_command_that_left_the_group():
    with listener("setsid") as runner:
        os.killpg(runner.pid, signal.SIGTERM)
        assert_gets_once(runner, "SIGTERM")


def test_ctrl_c_arrives_once():
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    with listener(preexec_fn=lambda: os.open(name, os.O_RDWR)) as runner:
        os.write(keyboard, b"\x03")
        assert_gets_once(runner, "SIGINT")
    os.close(keyboard)
    os.close(terminal)


def test_the_command_does_not_outlive_a_killed_runner(tmp_path):
    with listener(env=os.environ | {"TMPDIR": str(tmp_path)}) as runner:
        runner.kill()
        # The pipe closes when the command ends.
        assert runner.communicate(timeout=HANG_SECONDS)[0] == ""


def test_the_command_inherits_signal_settings_and_open_files():
    show = ["sh", "-c", "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"]
    with open(__file__) as file:
        direct, wrapped = (
            run(*show, runner=["nohup", *runner], pass_fds=[file.fileno()]) for runner in ([], RUN)
        )
    assert wrapped.stdout == direct.stdout


@pytest.mark.parametrize("given", [{}, {"LC_CTYPE": "C"}, {"B": "\udcff=", "A.b": "", "LANG": "C"}])
def test_the_command_gets_its_callers_environment(given):
    found = subprocess.check_output([*RUN, "--", shutil.which("env"), "-0"], env=given)
    entries = [os.fsdecode(entry).split("=", 1) for entry in found.split(b"\0")[:-1]]
    assert entries[:-2] == [list(item) for item in given.items()]
    assert [name for name, _ in entries[-2:]] == ["LD_PRELOAD", "BANDATTN_RUN"]


@pytest.mark.parametrize("name", ["SIGCHLD", "SIGINT", "SIGTERM"])
def test_the_command_inherits_an_ignored_signal(name):
    def ignore():
        signal.signal(signal.Signals[name], signal.SIG_IGN)

    show = ["grep", "SigIgn", "/proc/self/status"]
    assert run(*show, preexec_fn=ignore).stdout == run(*show, runner=[], preexec_fn=ignore).stdout


def test_an_existing_preload_is_kept():
    result = run("printenv", "LD_PRELOAD", environment={"LD_PRELOAD": "libm.so.6"})
    assert result.stdout.startswith("libm.so.6:")
    assert result.stdout.endswith("libbandattn_ggml.so\n")


@pytest.mark.parametrize("name", ["my files", "a:b", "$LIB"])
def test_an_install_path_that_ld_preload_cannot_hold(name, tmp_path):
    (folder := tmp_path / name).mkdir()
    runner = [sys.executable, "-I", "-S", _run.__file__, shutil.copy(cli._GGML_PLUG_IN, folder)]
    result = run("cat", "/proc/self/maps", runner=runner)
    assert str(folder) in result.stdout
    assert result.stderr.startswith(WARNING)

    result = run("echo", "ran", runner=runner, environment={"TMPDIR": str(folder)})
    assert (result.returncode, result.stdout) == (2, "")
    assert "set TMPDIR" in result.stderr


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ([], 2, "run needs a command"),
        (["no-such-command"], 127, "command not found: no-such-command"),
        ([__file__], 126, "Permission denied"),
    ],
)
def test_a_command_that_cannot_run(command, status, message):
    result = run(*command, environment={"PATH": os.defpath})
    assert result.returncode == status
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_another_system(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cli.main(["run", "--", "false"]) == 2
    assert "needs Linux" in capsys.readouterr().err


def test_a_missing_plug_in(monkeypatch, capsys):
    monkeypatch.setattr(cli, "_GGML_PLUG_IN", Path("libgone.so"))
    assert cli.main(["run", "--", "false"]) == 2
    assert "libgone.so is missing" in capsys.readouterr().err


def test_the_plug_in_is_silent_in_a_process_without_ggml():
    result = run("sh", "-c", "ls /", runner=[], environment={"LD_PRELOAD": str(cli._GGML_PLUG_IN)})
    assert (result.returncode, result.stderr) == (0, "")
