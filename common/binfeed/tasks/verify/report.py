"""What verify-dataset found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from binfeed.tasks.verify.checking import Finding

_FORMAT = 1


@dataclass(frozen=True)
class Report:
    """Sources lie under `root`. `checked` and `ignored` count by singular phrases, for `text.counted`."""

    target: str
    root: Path
    checked: Mapping[str, int]
    ignored: Mapping[str, int]
    layout_fault: str | None
    broken: Sequence[Finding]
    notes: Sequence[Finding]
    ways_out: Sequence[str]
    out_path: Path | None = None

    @property
    def ok(self) -> bool:
        return not self.broken and self.layout_fault is None

    def path_of(self, finding: Finding) -> str:
        return str(self.root / finding.source)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "target": self.target,
            "ok": self.ok,
            "checked": dict(self.checked),
            "ignored": dict(self.ignored),
            "layout_fault": self.layout_fault,
            "broken": [{"path": self.path_of(each), **each._asdict()} for each in self.broken],
            "notes": [{"path": self.path_of(each), **each._asdict()} for each in self.notes],
            "out_path": self.out_path and str(self.out_path),
        }
