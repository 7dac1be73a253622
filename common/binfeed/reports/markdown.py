"""Renders sections as report.md, which links to the pictures that lie beside it."""

import re
from collections.abc import Iterable, Iterator

from binfeed.core.sections import Heading, Pictures, Plot, Section, Table, Text
from binfeed.core.text import markdown_text, printable
from binfeed.verdict.run_folder import FIGURE


def markdown(sections: Iterable[Section]) -> str:
    first, *others = filter(None, sections)
    blocks, level = [f"# {markdown_text(first.title)}"], "##"
    plots = f"![The plots]({FIGURE})"  # one file has them all
    for section in others:
        title = markdown_text(section.title)
        match section:
            case Heading():
                blocks.append(f"## {title}")
                level = "###"
            case Plot() if plots not in blocks:
                blocks.append(plots)
            case Pictures() if section.file:
                blocks += [f"{level} {title}", f"![{title}]({section.file})"]
            case Table():
                legend = markdown_text(" ".join(section.legend))
                blocks += [f"{level} {title}", "\n".join(_table(section)), legend]
            case Text():
                blocks += [f"{level} {title}", "\n".join(_text(section))]
    return "\n\n".join(filter(None, blocks))


def _table(table: Table) -> Iterator[str]:
    headings, *rows = table.cells
    rule = ["---" if place < table.text_columns else "--:" for place in range(len(headings))]
    return (f"| {' | '.join(map(markdown_text, cells))} |" for cells in (headings, rule, *rows))


def _text(text: Text) -> list[str]:
    if text.style == "commands":
        longest = max(map(len, re.findall("`+", " ".join(text.lines))), default=0)
        fence = "`" * max(3, longest + 1)
        return [f"{fence}sh", *map(printable, text.lines), fence]
    lines = list(map(markdown_text, text.lines))
    if text.style in ("list", "caveats"):
        return [f"- {line}" for line in lines]
    return [" ".join([f"**{lines[0]}**", *lines[1:]])]
