"""What `check` returns."""

import json
from dataclasses import asdict, dataclass, field
from textwrap import indent

from .._cases.case import Case, counted


@dataclass
class Finding:
    kind: str
    sentence: str
    case: Case
    """The smallest case that shows the fault."""
    call: str
    """That case's arguments, in the kernel's convention."""
    count: int
    masks: str
    """Expected and actual side by side, or empty if they agree."""
    reproduce: str
    where: str = ""
    """The sequences, heads and rows that are wrong in that case."""
    pattern: str = ""
    """How the wrong rows or keys follow a tile size, if they do."""
    in_common: list[str] = field(default_factory=list)
    """What all calls with the fault have, and many others lack."""

    def __str__(self) -> str:
        case = self.case
        unusual: list[str] = [case.inputs] * (case.inputs != "normal")
        unusual += [case.layout] * (case.layout != "contiguous")
        unusual += [f"pages of {case.page_size}"] * bool(case.page_size)
        unusual += [
            f"{name}={case.options[name]}"
            for name in ("q_len", "kv_len")
            if name in case.options and f"{name}=" not in self.call
        ]
        call = [case.form, f"D = {case.dim}", *unusual, self.call or "no options"]
        parts = [
            self.sentence,
            f"smallest call: {', '.join(call)}",
            self.where and f"wrong there: {self.where}",
            self.pattern,
            f"every wrong call has: {', '.join(self.in_common)}" * bool(self.in_common),
            self.masks,
            f"to reproduce:\n{indent(self.reproduce, '  ')}",
        ]
        return f"{self.kind}, in {counted(self.count, 'call', 'calls')}\n" + indent(
            "\n".join(filter(None, parts)), "  "
        )


@dataclass
class Report:
    convention: str
    dtype: str = ""
    calls: int = 0
    backward_calls: int = 0
    findings: list[Finding] = field(default_factory=list)
    unsupported: dict[str, str] = field(default_factory=dict)
    """What the kernel refused, and its message."""
    complete: bool = True
    """False if it crashed or hung so often that the sweep was given up."""
    not_examined: list[str] = field(default_factory=list)
    """What the report says nothing about."""

    @property
    def clean(self) -> bool:
        return not self.findings

    def to_json(self) -> str:
        return json.dumps({"version": 1, "clean": self.clean, **asdict(self)}, indent=1)

    def __str__(self) -> str:
        refused = [f"unsupported: {what} ({message})" for what, message in self.unsupported.items()]
        verdict = counted(len(self.findings), "fault", "faults") if self.findings else "No fault"
        summary = f"{verdict} in {counted(self.calls, 'call', 'calls')} as {self.convention}"
        summary += (
            f" in {self.dtype}" * bool(self.dtype)
            + f", {self.backward_calls} with their gradients."
        )
        summary += " The sweep was given up." * (not self.complete)
        gaps = ["Not examined:", *(f"  {what}" for what in self.not_examined)]
        return "\n\n".join([*map(str, self.findings), "\n".join([*refused, summary, *gaps])])
