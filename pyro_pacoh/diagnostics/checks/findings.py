"""What a check found, and all of them together."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Literal

import pandas as pd

Status = Literal["warning", "note", "ok", "skipped"]
_ORDER = ("warning", "note", "ok", "skipped")


@dataclass(frozen=True)
class Finding:
    """The verdict of one check.

    Attributes:
        status: a "warning" wants action; a "note" is a limit that is usual for such a fit.
        value: the figure behind the verdict, if there is one.
    """

    status: Status
    message: str
    value: float | None = None
    advice: str = ""

    @classmethod
    def of(cls, is_bad: bool, value: float, seen: str, meaning: str, advice: str) -> "Finding":
        """What was `seen`; and if that is bad, a warning with its meaning and the advice."""
        if is_bad:
            return cls("warning", f"{meaning} {seen}", float(value), advice)
        return cls("ok", seen, float(value))


def gravest(findings: list[Finding]) -> Finding:
    """The first of those that most need attention."""
    return min(findings, key=lambda finding: _ORDER.index(finding.status))


@dataclass(frozen=True, repr=False)
class Diagnosis(Mapping[str, Finding]):
    """The findings on a fit, by the name of the check. Print it to read them, warnings first."""

    findings: Mapping[str, Finding]

    @property
    def warnings(self) -> list[str]:
        """The names of the checks that found a fault."""
        return [name for name, finding in self.items() if finding.status == "warning"]

    @property
    def ok(self) -> bool:
        """Whether no check that ran found a fault."""
        return not self.warnings

    @property
    def headline(self) -> str:
        """One sentence for all."""
        ran = sum(finding.status != "skipped" for finding in self.values())
        if not ran:
            return "No check could run."
        skipped = f"; {len(self) - ran} could not run" if ran < len(self) else ""
        return f"{len(self.warnings) or 'None'} of {ran} checks found a fault{skipped}."

    def to_frame(self) -> pd.DataFrame:
        """One row for each check."""
        return pd.DataFrame([asdict(each) for each in self.values()], pd.Index(self, name="check"))

    def __getitem__(self, name: str) -> Finding:
        return self.findings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.findings, key=lambda name: _ORDER.index(self[name].status)))

    def __len__(self) -> int:
        return len(self.findings)

    def __repr__(self) -> str:
        lines = [self.headline]
        for name, finding in self.items():
            head = f"  {finding.status:<8} {name:<12} "
            text = f"{finding.message} {finding.advice}"
            lines += textwrap.wrap(
                text, 100, initial_indent=head, subsequent_indent=" " * len(head)
            )
        return "\n".join(lines)
