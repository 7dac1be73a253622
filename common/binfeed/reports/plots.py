"""Draws plots, and renders sections as report.png.

Pillow does it in a tenth of the time that matplotlib takes, whose import alone outlasts a small comparison.
"""

import math
import textwrap
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from binfeed.core.sections import Heading, Plot, Section, Table, Text
from binfeed.core.text import printable

_WIDTH, _MARGIN, _LINE, _ROW = 640, 20, 24, 48  # in pixels
_LINE_CHARACTERS = 125
_INK, _BAR, _RULE = "#1d232a", "#1f5f99", "#9aa3ad"
_COLOURS = {"PASS": "#1b7837", "INCONCLUSIVE": "#8a5300", "FAIL": "#b2182b"}


def plot_image(plot: Plot) -> Image.Image:
    """Draw a row for each bar, with its label and its text above it."""
    bottom = _LINE + _MARGIN // 2 + _ROW * len(plot.bars)
    image = Image.new("RGB", (_WIDTH, bottom + _LINE + _MARGIN // 2), "white")
    pen, left, right = ImageDraw.Draw(image), _MARGIN, _WIDTH - _MARGIN
    marks = [0.0] if plot.limit is None else [0.0, plot.limit]
    values = [*marks, *(end for bar in plot.bars for end in (bar.value, *bar.interval))]
    values = list(filter(math.isfinite, values))
    low, span = min(values), max(values) - min(values) or 1

    def x(value: float) -> float:
        return left + max(0, min((value - low) / span, 1)) * (right - left)

    pen.text((left, 0), printable(plot.title), _INK, _font(bold=True))
    for row, bar in enumerate(plot.bars):
        y, colour = _LINE + _ROW * (row + 1), _COLOURS.get(bar.verdict or "", _BAR)
        label = _shortened(
            printable(bar.label)[-_LINE_CHARACTERS:], right - left - _MARGIN - _font().getlength(bar.text)
        )
        pen.text((left, y - 15), label, _INK, _font(), anchor="ls")
        pen.text((right, y - 15), printable(bar.text), _INK, _font(), anchor="rs")
        pen.line([(left, y), (right, y)], "#f3f5f7", 16)
        if bar.interval:
            pen.line([(x(end), y) for end in bar.interval], colour, 4)
            pen.circle((x(bar.value), y), 6, colour)
        else:
            pen.line([(x(0), y), (x(bar.value), y)], colour, 16)
        for mark, ink in zip(marks, (_RULE, _COLOURS["FAIL"]), strict=False):
            pen.line([(x(mark), y - 10), (x(mark), y + 10)], ink, 2)
    if plot.limit is not None:
        label = f"limit {plot.limit:g}"
        start = min(max(left, x(plot.limit) - _font().getlength(label) / 2), right - _font().getlength(label))
        pen.text((start, bottom + 2), label, _COLOURS["FAIL"], _font())
    return image


def report_image(sections: Iterable[Section]) -> Image.Image:
    """Draw the words of the first sheet, so that no figure travels without its caveats, and every plot."""
    first, *others = filter(None, sections)
    paragraphs = [(first.title, _INK, True)]
    for section in takewhile(lambda each: not isinstance(each, Heading), others):
        if isinstance(section, Text) and section.style in _COLOURS:
            finding, *grounds = section.lines
            paragraphs += [(section.title, _INK, False), (finding, _COLOURS[section.style], True)]
            paragraphs += [(line, _INK, False) for line in grounds]
        elif isinstance(section, Text):
            paragraphs += [(" ".join(line.split()), _INK, False) for line in section.lines]
        elif isinstance(section, Table) and section.text_columns > 1:  # it is of words, not figures
            paragraphs += [(f"{name}: {'; '.join(facts)}", _INK, False) for name, *facts in section.cells[1:]]
    lines = [
        (line, ink, bold)
        for text, ink, bold in paragraphs
        for line in textwrap.wrap(printable(text), _LINE_CHARACTERS, max_lines=4)
    ]
    plots = [plot_image(each) for each in others if isinstance(each, Plot)]
    top, down = 2 * _MARGIN + _LINE * len(lines), max((plot.height for plot in plots), default=0)
    image = Image.new("RGB", (2 * _WIDTH, top + down * ((len(plots) + 1) // 2)), "white")
    for row, (line, ink, bold) in enumerate(lines):
        ImageDraw.Draw(image).text((_MARGIN, _MARGIN + _LINE * row), line, ink, _font(bold=bold))
    for place, plot in enumerate(plots):
        image.paste(plot, (place % 2 * _WIDTH, top + place // 2 * down))
    return image


def _shortened(label: str, width: float) -> str:
    """Cut a label's start off until it fits, since names differ at their ends."""
    while len(label) > 2 and _font().getlength(label) > width:
        label = f"…{label[2:]}"
    return label


@cache
def _font(*, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Load the font that matplotlib ships, without importing that. Pillow's own has only Latin letters."""
    spec = find_spec("matplotlib")
    assert spec
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    file = Path(str(spec.origin)).parent / "mpl-data/fonts/ttf" / name
    return ImageFont.truetype(file, 16, layout_engine=ImageFont.Layout.BASIC)
