"""The figures of a comparison, for scripts and in words."""

import math
from statistics import fmean, median, stdev
from typing import Any

from .outputs import Outputs
from .runs import Run

FORMAT_VERSION = 1

# Student's t at 95%, from 1 degree of freedom on. The last also serves for more, on the safe side.
_T = (12.71, 4.31, 3.19, 2.78, 2.58, 2.45, 2.37, 2.31, 2.27, 2.23, 2.21, 2.18, 2.17, 2.15)


def _is_noise(ratios: list[float]) -> bool:
    """Whether the confidence interval of the mean ratio holds 1."""
    if len(ratios) < 2:
        return True
    logs, t = [math.log(ratio) for ratio in ratios], _T[min(len(ratios) - 1, len(_T)) - 1]
    return abs(fmean(logs)) <= t * stdev(logs) / math.sqrt(len(logs))


def _timing(stock: list[Run], ours: list[Run]) -> dict[str, Any]:
    ratios = [a.seconds / b.seconds for a, b in zip(stock, ours, strict=False)]
    if not ratios:
        return dict.fromkeys(("speedup", "spread", "within_noise", "attention_share", "ceiling"))
    speedup, is_noise = median(ratios), _is_noise(ratios)
    # Only our attention is timed. The rest of the work is taken to be the same on both sides.
    share = median(run.tally.seconds / run.seconds for run in ours)
    rest = (1 - share) / (1 if is_noise else speedup)
    is_known = 0 < rest < 1  # parallel workers' times may add up to more than the run's
    return {
        "speedup": speedup,
        "spread": [min(ratios), max(ratios)],
        "within_noise": is_noise,
        "attention_share": {"stock": 1 - rest if is_known else None, "bandattn": share},
        "ceiling": 1 / rest if is_known else None,
    }


def as_json(stock: list[Run], ours: list[Run], outputs: Outputs) -> dict[str, Any]:
    tally = ours[-1].tally
    return {
        "version": FORMAT_VERSION,
        "rounds": min(len(stock), len(ours)),
        "seconds": {"stock": [x.seconds for x in stock], "bandattn": [x.seconds for x in ours]},
        **_timing(stock, ours),
        "calls": {"taken": tally.taken, "left": tally.left, "line": tally.line},
        "output": outputs._asdict(),
    }


def _speed(facts: dict[str, Any]) -> str:
    low, high = facts["spread"]
    rounds = f"{facts['rounds']} round{'s' * (facts['rounds'] > 1)}"
    spread = f"{low:.2f}x to {high:.2f}x in {rounds}"
    if facts["within_noise"]:
        return f"the difference is within the noise ({spread})"
    slower = ", which is slower" * (facts["speedup"] < 1)
    return f"{facts['speedup']:.2f}x with bandattn{slower} ({spread})"


def _attention(facts: dict[str, Any]) -> str:
    share = facts["attention_share"]
    ours = f"{share['bandattn']:.1%} of the time with bandattn"
    if facts["ceiling"] is None:
        return f"{ours}, over workers that ran side by side" if share["bandattn"] >= 1 else ours
    return (
        f"{ours}, and about {share['stock']:.0%} of stock's, so no kernel could gain more than "
        f"{facts['ceiling']:.2f}x"
    )


def _output(output: dict[str, Any]) -> str:
    text = {
        "none": "the command printed nothing to compare",
        "same": "the same",
        "numbers differ": "the same text with other numbers",
        "text differs": "not the same",
    }[output["verdict"]]
    if output["stock_varies"]:
        text += "; stock runs differ from each other too"
    for side in ("stock", "bandattn"):
        if output["stock"] or output["bandattn"]:
            text += "\n".join([f"\n\n{side}:", *(f"  {line}" for line in output[side])])
    return text


def as_text(facts: dict[str, Any]) -> str:
    rows = {
        "Speed": "not compared" + ", since no call came to bandattn" * (not facts["calls"]["taken"])
    }
    if facts["rounds"]:
        stock, ours = (median(facts["seconds"][side]) for side in ("stock", "bandattn"))
        rows = {
            "Speed": _speed(facts),
            "Time": f"{stock:.2f} s stock and {ours:.2f} s with bandattn, for the whole command",
            "Attention": _attention(facts),
        }
    rows |= {"Calls": facts["calls"]["line"], "Output": _output(facts["output"])}
    return "\n".join(f"{name:10} {text}" for name, text in rows.items())
