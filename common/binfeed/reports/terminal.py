"""Renders sections for a terminal, which shows only their words and tables."""

from collections.abc import Iterable, Sequence

from binfeed.core.sections import Section, Table, Text
from binfeed.core.text import printable


def terminal_text(sections: Iterable[Section]) -> str:
    """Give a paragraph for each section. The verdict and the caveats come last, where the eye rests."""
    paragraphs = []
    last: list[str] = []
    for section in (each for each in sections if each and each.in_terminal):
        match section:
            case Table():
                paragraphs.append([*aligned(section.cells, section.text_columns), *section.legend])
            case Text(style="commands"):
                paragraphs.append([f"{section.title}:", *(f"  {line}" for line in section.lines)])
            case Text(style="list"):
                paragraphs.append(list(section.lines))
            case Text():
                last += section.lines
    return "\n\n".join("\n".join(map(printable, lines)) for lines in [*paragraphs, last] if lines)


def aligned(rows: Iterable[Sequence[str]], text_columns: int = 0) -> list[str]:
    """Line a table's cells up: the first `text_columns` to the left, and the others to the right."""
    columns = []
    for place, cells in enumerate(zip(*rows, strict=True)):
        texts = list(map(printable, cells))
        pad, width = str.ljust if place < text_columns else str.rjust, max(map(len, texts))
        columns.append([pad(text, width) for text in texts])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
