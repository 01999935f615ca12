"""Results as Markdown rows and as a chart."""

from pathlib import Path
from typing import Any

from .peers import NAMES

Row = dict[str, Any]

HEADER = (
    f"| Workload | Type | ms | Ceiling | {' | '.join(NAMES)} | "
    "Error: ours, theirs | Extra MiB: ours, theirs |\n"
    f"|---|---|{'--:|' * (4 + len(NAMES))}"
)


def fastest_peer(row: Row) -> Row | None:
    """Among those that were timed in every round."""
    return min(
        (p for p in row["peers"].values() if p["rounds"]), key=lambda p: p["speedup"], default=None
    )


def markdown(row: Row) -> str:
    """The fastest peer is bold, and one that was timed only in its trial is in brackets."""
    fastest = fastest_peer(row)

    def speedup(peer: Row | None) -> str:
        if peer is None:
            return ""
        if not peer["rounds"]:
            return f"({peer['speedup']:.1f})"
        return f"**{peer['speedup']:.2f}**" if peer is fastest else f"{peer['speedup']:.2f}"

    both = [row, fastest] if fastest else [row]
    cells = [
        row["workload"],
        row["dtype"],
        f"{row['ms']:.3g}" if row["ms"] < 100 else f"{row['ms']:.0f}",
        f"{row['share']:.0%}" + " of reads" * (row["ceiling"] == "reads"),
        *(speedup(row["peers"].get(name)) for name in NAMES),
        ", ".join(f"{x['error']:.0e}" for x in both),
        ", ".join(f"{x['extra_mib']:.0f}" for x in both),
    ]
    return f"| {' | '.join(cells)} |"


def draw(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and only needed here

    names = list(dict.fromkeys(row["workload"] for row in rows))
    dtypes = list(dict.fromkeys(row["dtype"] for row in rows))
    figure = Figure(figsize=(8, 1.2 + 0.16 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(dtypes)
    for n, dtype in enumerate(dtypes):
        points = [(row["workload"], fastest_peer(row)) for row in rows if row["dtype"] == dtype]
        places = [names.index(name) + (n + 0.5) * height - 0.4 for name, peer in points if peer]
        bars = axes.barh(
            places, [peer["speedup"] for _, peer in points if peer], height, label=dtype
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("bandattn's speed, with the fastest peer as 1")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
