"""Renders sections as one self-contained HTML page, and writes that of several runs."""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.core.files import write_lines
from binfeed.core.locks import require_not_held
from binfeed.core.ownership import require_replaceable
from binfeed.core.sections import Section
from binfeed.core.text import printable
from binfeed.reports.changed import Evidence
from binfeed.reports.comparison import comparison_sections
from binfeed.reports.plots import plot_image
from binfeed.reports.run import run_sections
from binfeed.verdict.comparison.result import Comparison
from binfeed.verdict.run_folder import StoredRun

if TYPE_CHECKING:
    from jinja2 import Template

_MARK = re.compile(rb'<!DOCTYPE html>\n<html lang="en" data-written-by="binfeed"(?: data-made-by="(\w+)")?>')
_LONGEST_MARK = 100
_PICTURE_SIDE = 160


class Port(NamedTuple):
    """A run after the first, as judged against it."""

    comparison: Comparison
    evidence: Evidence


def write_page(path: Path, reference: StoredRun, ports: Sequence[Port], made_by: str) -> None:
    if ports:
        comparisons, shown = zip(*(port.evidence.sections(port.comparison) for port in ports), strict=True)
        write_sections(path, comparison_sections(comparisons, shown), made_by)
    else:
        write_sections(path, run_sections(reference.run), made_by)


def write_sections(path: Path, sections: Iterable[Section], made_by: str) -> None:
    page = html(sections, made_by)
    _earlier_page(path, made_by)
    write_lines(path, [page])


def withdraw_page(path: Path, made_by: str) -> None:
    """Delete an earlier page, so that a failure leaves no earlier PASS."""
    require_not_held(path)
    for page in _earlier_page(path, made_by):
        page.resolve().unlink()


def _earlier_page(path: Path, made_by: str) -> list[Path]:
    """Give `path` if an earlier page of this command's is there, and refuse anything else."""

    def is_page(file: Path) -> bool:
        with file.open("rb") as stream:
            mark = _MARK.match(stream.read(_LONGEST_MARK))
        return mark is not None and mark[1] in (None, made_by.encode())

    return require_replaceable(
        [path], is_page, what=f"a page that {made_by} wrote", way_out="Give another -o."
    )


def html(sections: Iterable[Section], made_by: str) -> str:
    return _template().render(
        sections=list(filter(None, sections)),
        made_by=made_by,
        plot_address=lambda plot: _data_address(plot_image(plot), "png"),
        picture_address=_picture_address,
    )


@cache
def _template() -> "Template":
    import jinja2

    # Whatever is written into the page is escaped, and loses its control characters.
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=printable, trim_blocks=True
    )
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))


def _picture_address(frames: NDArray[np.uint8], side: int | None) -> str:
    strip = Image.fromarray(np.concatenate(frames if side else frames[:4], axis=1))
    if side:
        return _data_address(strip, "jpeg")
    width = max(1, strip.width * _PICTURE_SIDE // strip.height)
    sharp = Image.Resampling.NEAREST if strip.height < _PICTURE_SIDE else Image.Resampling.LANCZOS
    return _data_address(strip.resize((width, _PICTURE_SIDE), sharp), "jpeg")


def _data_address(image: Image.Image, kind: str) -> str:
    content = io.BytesIO()
    image.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
