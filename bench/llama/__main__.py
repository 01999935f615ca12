"""Stock llama.cpp with and without `bandattn run`: its speed, its perplexity and its answers."""

import argparse
import os
import sys

import bandattn

from . import answers, perplexity, speed
from .programs import MODEL_NAME, convert_model
from .shapes import SHAPES

PARTS = {
    "speed": speed.check,
    "shapes": speed.check_shapes,
    "caches": speed.check_caches,
    "perplexity": perplexity.check,
    "server": answers.check_server,
    "python": answers.check_python,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.llama",
        description=__doc__,
        epilog="The exit status is 1 if a target is missed.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="what to run")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every side")
    types = ["f16", "bf16", "f32", *speed.QUANTISED]
    add("--cache", choices=types, default="f16", help="the KV cache's type")
    add("--caches", nargs="+", choices=types, default=["q8_0", "q4_0"], help="for the caches part")
    add("--cache-depth", type=int, default=16384, help="its tokens in the cache")
    add("--depths", nargs="+", type=int, default=[0, 3072, 4096], help="tokens in the cache")
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="for the shapes part")
    add("--shape-depths", nargs="+", type=int, default=[4096], help="its tokens in the cache")
    add("--rounds", type=int, default=3, help="at each depth, and three times as many at 0")
    add("--prompt", type=int, default=512, help="tokens in a timed prompt")
    add("--generate", type=int, default=64, help="tokens in a timed generation")
    add("--tokens", type=int, default=2048, help="in each batch of a perplexity run")
    return parser


def main() -> int:
    args = _parser().parse_args()
    if set(args.parts) - {"shapes", "caches"}:
        convert_model()
    print(
        f"The KV cache is {args.cache}, on {args.threads} threads with the {bandattn.info().isa} "
        f"kernels. Speeds are in tokens a second. Where no model is named, it is "
        f"{MODEL_NAME} with q8_0 weights."
    )
    misses: list[str] = []
    for part in args.parts:
        print()
        misses += PARTS[part](args)
    for miss in misses:
        print(f"missed: {miss}", file=sys.stderr)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
