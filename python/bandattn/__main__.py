"""Speed up a program's attention, or find out what an attention kernel really computes."""

import argparse
import os
import platform
import re
import sys
from dataclasses import asdict
from pathlib import Path

from . import _core, info

_CONVENTIONS = ["flash-attn", "aiter", "gpt-oss", "sdpa", "onnx", "bandattn"]
_VECTOR_FEATURES = r"\b(?:avx\w+|amx\w+|fma|f16c|asimd\w*|bf16|i8mm|sve\w*)\b"
_GGML_PLUG_IN = Path(_core.__file__).with_name("libbandattn_ggml.so")
_FILES = {
    "header": "bandattn.h",
    "library": "*bandattn.[sd][oyl]*",  # .so, .dylib or .dll
    "cmake": "cmake",
    "pkg-config": "bandattn.pc",
    "ggml": _GGML_PLUG_IN.name,
    "ggml-copy": "libggml-cpu-bandattn.so",
    "onnxruntime": "libbandattn_onnxruntime.*",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bandattn",
        description=__doc__,
        epilog="The exit status is 0 if all is right, 1 for a fault, and 2 for bad usage.",
    )
    parser.add_argument("--version", action="version", version=f"bandattn {_core.version}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        usage="%(prog)s [-h] -- COMMAND [ARGUMENT ...]",
        help="run a program of PyTorch, ONNX Runtime or ggml with bandattn as its CPU attention",
        description="Run an unchanged command on bandattn, and exit as it does. The last line on "
        "stderr says how many attention calls bandattn took, and why it left any.",
    )
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    compare = commands.add_parser(
        "compare",
        usage="%(prog)s [-h] [--rounds N] [--json] -- COMMAND [ARGUMENT ...]",
        help="measure what a command gains from `bandattn run`",
        description="Run a command several times, in turns without and with bandattn, and compare "
        "its time and its standard output. It runs at least 7 times unless --rounds says "
        "otherwise, so it must end by itself, and be safe to repeat.",
    )
    compare.add_argument(
        "--rounds",
        type=int,
        metavar="N",
        help="pairs of runs, after one to warm up; at least 2, and by default 3 to 15, "
        "as fit in a minute",
    )
    compare.add_argument("--json", action="store_true", help="print the result for scripts")
    compare.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    check = commands.add_parser("check", help="compare a kernel with its convention")
    check.add_argument("target", metavar="module:function")
    check.add_argument("--as", dest="convention", choices=[*_CONVENTIONS, "ggml"], required=True)
    check.add_argument(
        "--dtype", choices=["f32", "bf16", "f16"], help="default: the first that it takes"
    )
    check.add_argument("--device", help="default: the first of cuda and cpu that it takes")
    check.add_argument(
        "--timeout", type=float, default=60, help="seconds after which a call counts as hung"
    )
    check.add_argument("--json", action="store_true")

    explain = commands.add_parser("explain", help="say which reading gives the output in a file")
    explain.add_argument("file", type=Path, help="safetensors or npz, with q, k, v and the output")
    explain.add_argument("options", nargs="*", metavar="NAME=VALUE", help="the intended options")
    explain.add_argument(
        "--as",
        dest="convention",
        choices=[*_CONVENTIONS, "ggml", "ck"],
        default="bandattn",
        help="the library whose words the options are in",
    )
    explain.add_argument("--layout", choices=["bshd", "bhsd"])
    explain.add_argument(
        "--name", action="append", default=[], metavar="ROLE=NAME", help="such as out=mine"
    )
    explain.add_argument("--json", action="store_true")

    mask = commands.add_parser("mask", help="draw a mask, and say it in every convention")
    mask.add_argument("sq", type=int, help="queries")
    mask.add_argument("sk", type=int, help="keys")
    mask.add_argument("options", nargs="*", metavar="NAME=VALUE", help="or for ck, its string")
    mask.add_argument("--as", dest="convention", choices=[*_CONVENTIONS, "ck"], default="bandattn")
    mask.add_argument(
        "--picture", type=Path, metavar="FILE", help="also save it, as PNG or the like"
    )

    commands.add_parser("info", help="print the build, the CPU's features and the kernels in use")
    return parser


def _info() -> int:
    cpuinfo, folder = Path("/proc/cpuinfo"), Path(_core.__file__).parent
    flags = set(re.findall(_VECTOR_FEATURES, cpuinfo.read_text() if cpuinfo.exists() else ""))
    facts = asdict(info()) | {
        "kernels": ", ".join(f"{name} in {kind}" for kind, name in info().kernels.items()),
        **{name: next(folder.glob(pattern), False) for name, pattern in _FILES.items()},
        "cpu": " ".join([platform.machine(), *sorted(flags)]),
    }
    print(*(f"{name:12} {fact}" for name, fact in facts.items()), sep="\n")
    return 0


def _start_fork_server() -> None:
    """Importing torch takes most of a check's time, and the kernel's process needs it too. A fork
    server imports it for that process while this one imports it for itself."""
    import multiprocessing.forkserver

    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(["bandattn.doctor"])
    multiprocessing.forkserver.ensure_running()


def _usage_error(message: object) -> int:
    print("bandattn:", *str(message).splitlines(), file=sys.stderr)
    return 2


def _launch(args: argparse.Namespace) -> int:
    """`run` and `compare`."""
    name, command = args.command, args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command:
        return _usage_error(f"{name} needs a command, as in: bandattn {name} -- python app.py")
    if sys.platform != "linux":
        return _usage_error(f"{name} needs Linux's LD_PRELOAD, and this system is {sys.platform}")
    if not _GGML_PLUG_IN.exists():
        return _usage_error(f"{_GGML_PLUG_IN} is missing: install bandattn again")
    from . import _run  # it imports what only Unix has

    if name == "run" and (hook := sys.modules.get("_bandattn_startup")) and hook.is_active():
        return _run.become(command)  # an outer runner serves it already
    if name == "run":  # _run.py says why it needs a fresh interpreter
        runner = [sys.executable, "-I", "-S", _run.__file__, str(_GGML_PLUG_IN)]
        return os.execve(sys.executable, [*runner, *command], _run.callers_environment())
    if args.rounds is not None and args.rounds < 2:
        return _usage_error(f"--rounds is {args.rounds}: it takes 2 or more to tell the noise")
    if "BANDATTN_RUN" in os.environ:
        return _usage_error("compare cannot make a stock run from inside `bandattn run`")
    from ._compare import compare

    return compare(_GGML_PLUG_IN, command, args.rounds, args.json)


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(arguments)  # options may also follow a flag
    if rest and (any(word.startswith("-") for word in rest) or not hasattr(args, "options")):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.options = getattr(args, "options", []) + rest
    try:
        info()
    except ValueError as error:  # an environment variable is malformed
        return _usage_error(error)
    if args.command == "info":
        return _info()
    if args.command in ("run", "compare"):
        return _launch(args)
    if args.command == "check":
        _start_fork_server()
    try:
        from .doctor import UsageError, _commands
    except ModuleNotFoundError as error:
        return _usage_error(f"this command needs {error.name}: install bandattn[doctor]")
    try:
        return int(getattr(_commands, args.command)(args))
    except UsageError as error:
        return _usage_error(error)


if __name__ == "__main__":
    sys.exit(main())
