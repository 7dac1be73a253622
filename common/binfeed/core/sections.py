"""What a report is made of. A section holds plain text, which each renderer escapes in its own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # the terminal's summaries load no NumPy
    import numpy as np
    from numpy.typing import NDArray

ABSENT = "-"


@dataclass(frozen=True)
class Section:
    """A part of a report. One that is empty is false, and is left out."""

    title: str
    in_terminal: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class Heading(Section):
    """The first one names the report, and the second ends its first sheet."""


@dataclass(frozen=True)
class Text(Section):
    """Sentences or commands, one to a line. A verdict's first line is followed by its grounds."""

    lines: Sequence[str]
    style: Literal["list", "caveats", "commands", "PASS", "FAIL", "INCONCLUSIVE"] = "list"

    def __bool__(self) -> bool:
        return bool(self.lines)


@dataclass(frozen=True)
class Table(Section):
    """Rows by their columns' headings. The first `text_columns` hold words, and the others figures."""

    rows: Sequence[Mapping[str, str]]
    legend: Sequence[str] = ()
    text_columns: int = 0

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def cells(self) -> list[list[str]]:
        """The headings and then the rows, without the columns that are ABSENT in every row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        headings = [name for name in names if any(row.get(name, ABSENT) != ABSENT for row in self.rows)]
        return [headings, *([row.get(name, ABSENT) for name in headings] for row in self.rows)]


class Bar(NamedTuple):
    """A value, with `text` to write beside it. One with an `interval` is drawn as a point within that."""

    label: str
    value: float
    text: str
    interval: Sequence[float] = ()
    verdict: str | None = None


@dataclass(frozen=True)
class Plot(Section):
    """Values on one scale, which takes in 0 and a gate's `limit`."""

    bars: Sequence[Bar]
    limit: float | None = None

    def __bool__(self) -> bool:
        return bool(self.bars)


class Captioned(NamedTuple):
    """RGB [frames, height, width, 3], and the lines of its caption."""

    picture: "NDArray[np.uint8]"
    lines: Sequence[str]


@dataclass(frozen=True)
class Pictures(Section):
    """Samples to look at. Beside report.md they are a contact sheet, if they name its `file`."""

    samples: Sequence[Captioned]
    file: str | None = None
    side: int | None = None  # in pixels, for pictures that need more than a thumbnail's

    def __bool__(self) -> bool:
        return bool(self.samples)
