"""The `check`, `explain` and `mask` commands. Each returns its exit status."""

import ast
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import track

from ._analysis.drawing import keys_in_words, lines_of, save_picture
from ._cases.case import Options, UsageError, canonical_options, offset_of, visible_by_definition
from ._cases.sweep import sweep
from ._checking.check import check as check_kernel
from ._conventions.from_convention import from_convention
from ._conventions.to_convention import WITH_BANDS, as_text, to_convention
from ._explain import explain as explain_file

_LARGEST_MASK, _LARGEST_IN_TEXT = 1 << 26, 256


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _pairs(words: list[str]) -> dict[str, str]:
    """NAME=VALUE words. A name alone is a flag."""
    pairs = (word.rstrip(",").partition("=") for word in words)
    return {name.strip(): text.strip() if equals else "True" for name, equals, text in pairs}


def _in_words_of(convention: str, words: list[str]) -> dict[str, Any]:
    if convention == "ck":
        return {"mask": "".join(words)}
    return {name: _value(text) for name, text in _pairs(words).items()}


def check(args: Namespace) -> int:
    console = Console(stderr=True)
    cases = track(
        sweep(args.convention),
        "checking",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    report = check_kernel(
        args.target,
        args.convention,
        dtype=args.dtype,
        device=args.device,
        cases=cases,
        timeout=args.timeout,
    )
    print(report.to_json() if args.json else report)
    return int(not report.clean)


def explain(args: Namespace) -> int:
    keywords = _in_words_of(args.convention, args.options)
    if own := keywords.keys() & {"path", "layout", "names", "convention"}:
        raise UsageError(f"{min(own)} is no option of attention: see bandattn explain --help")
    found = explain_file(
        args.file,
        layout=args.layout,
        names=_pairs(args.name),
        convention=args.convention,
        **keywords,
    )
    print(found.to_json() if args.json else found)
    return int(found.verdict != "rounding")


def _in_every_convention(options: Options, sq: int, sk: int) -> Iterator[str]:
    options = canonical_options(options | {"sink_tokens": options.get("sink_tokens") or None})
    length = options.get("kv_len", options.get("kv_origin", 0) + sk)
    if options.keys() & {"left", "right", "chunk"}:
        options["q_offset"] = offset_of(options, sq, sk)
    options.pop("align", None)
    for name in WITH_BANDS:
        if (keywords := to_convention(name, options, sq, sk)) is None:
            yield f"{name:10}  cannot say it without a dense mask"
            continue
        filled = f", over {length} keys" * ("kv_len" in options and name in ("flash-attn", "aiter"))
        yield f"{name:10}  {as_text(keywords) or 'no arguments'}{filled}"


def mask(args: Namespace) -> int:
    sq, sk, convention = args.sq, args.sk, args.convention
    if min(sq, sk) < 1 or sq * sk > _LARGEST_MASK:
        raise UsageError(
            f"a mask needs at least 1 query and 1 key, and at most {_LARGEST_MASK} pairs"
        )
    keywords = _in_words_of(convention, args.options)
    try:
        options = from_convention(convention, keywords)
        visible = visible_by_definition(sq, sk, options)
        if args.picture:
            save_picture(visible, args.picture)
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(str(error)) from error
    if max(sq, sk) <= _LARGEST_IN_TEXT:
        print(*lines_of(visible), sep="\n")
    print(f"the last query sees {keys_in_words(visible[-1])}\n")
    print(*_in_every_convention(options, sq, sk), sep="\n")
    return 0
