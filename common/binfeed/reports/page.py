"""One self-contained HTML page on several runs, the first being the reference."""

import base64
import io
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_lines
from binfeed.core.locks import require_not_held
from binfeed.core.ownership import require_replaceable
from binfeed.core.text import byte_size, printable_lines
from binfeed.evaluate.comparison.result import Comparison
from binfeed.evaluate.run import Run, now
from binfeed.evaluate.run_folder import StoredRun
from binfeed.reports import comparison as words
from binfeed.reports import run as run_words
from binfeed.reports.changed import Evidence, Shown
from binfeed.reports.figures import save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARK = re.compile(rb'<!DOCTYPE html>\n<html lang="en" data-written-by="binfeed"(?: data-made-by="(\w+)")?>')
_LONGEST_MARK = 100
_COLOURS = ("#555555", "#1f5f99", "#c26a00", "#1b7837", "#8e44ad", "#b2182b", "#008b8b", "#7a5c00")
_PICTURE_SIDE = 160
_RESULT_COLUMNS = (
    "run",
    "batch",
    "top-1",
    "top-1 95% interval",
    "top-5",
    "samples/s",
    "p50 ms",
    "p90 ms",
    "p99 ms",
)


class Port(NamedTuple):
    """A run after the first, as judged against it."""

    comparison: Comparison
    evidence: Evidence


def _earlier_page(path: Path, made_by: str) -> list[Path]:
    """Give `path` if an earlier page of this command's is there, and refuse anything else."""

    def is_page(file: Path) -> bool:
        with file.open("rb") as stream:
            mark = _MARK.match(stream.read(_LONGEST_MARK))
        return mark is not None and mark[1] in (None, made_by.encode())

    return require_replaceable(
        [path], is_page, what=f"a page that {made_by} wrote", way_out="Give another -o."
    )


def write_page(path: Path, reference: StoredRun, ports: Sequence[Port], made_by: str) -> None:
    import jinja2

    runs = [reference.run, *(port.comparison.run.record for port in ports)]
    names = _names([str(reference.folder), *(port.comparison.run.path for port in ports)])
    chart = io.BytesIO()
    if points := _points(runs, ports):
        save_figure(lambda: _chart(points, names, has_top1=runs[0].results[0].top1 is not None), chart)
    # Whatever is written into the page is escaped, and loses its control characters.
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_without_controls, trim_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        title=run_words.run_title(reference.run),
        data=run_words.set_title(reference.run),
        created=now(),
        made_by=made_by,
        runs=[_run_section(*each) for each in zip(names, runs, [None, *ports], strict=True)],
        results=_results_table(names, runs),
        load_legend=run_words.LOAD_LEGEND,
        in_trtexec=run_words.IN_TRTEXEC,
        chart=points and _data_address("png", chart),
        worst_classes=run_words.worst_class_table(reference.run),
    )
    _earlier_page(path, made_by)
    write_lines(path, [page])


def _without_controls(value: object) -> object:
    return value if hasattr(value, "__html__") else printable_lines(value)  # a macro's output is safe already


def _names(paths: Sequence[str]) -> list[str]:
    """Call runs by their folders' own names, where those differ."""
    short = [Path(path).name or path for path in paths]
    return short if len(set(short)) == len(short) else list(paths)


def _run_section(name: str, run: Run, port: Port | None) -> dict[str, Any]:
    recipe = [
        (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for key, value in run.batch_set.recipe.items()
    ]
    section = {
        "name": name,
        "model": run_words.model_title(run),
        "runtime": run_words.runtime_title(run),
        "size": byte_size(run.model.bytes) if run.model.bytes else "-",
        "caveats": run_words.caveats(run),
        "remarks": [*run.warnings, *run.notes, *run_words.accuracy_legend(run)],
        "gpu": run_words.gpu_table(run),
        "gpu_legend": " ".join(run_words.gpu_legend(run)),
        "trtexec": run_words.trtexec_commands(run),
        "under_load": run_words.load_table(run),
        "record": [item for group in run_words.record(run) for item in group.items()],
        "recipe": recipe,
        "commands": [run.command],
        "port": None,
    }
    if port is None:
        return section
    comparison, row = port.comparison, port.comparison.worst
    samples: list[Shown] = []
    notes = [*words.legend(comparison), *comparison.notes]
    try:
        if row.top1:
            samples = port.evidence.changed_samples(row.batch_size) if row.changed else []
        else:
            samples = port.evidence.worst_samples(row.batch_size)
    except BinfeedError as error:
        notes.append(f"No pictures: {error}")
    best = max(comparison.speed_ups, key=lambda speed: speed.run, default=None)
    return section | {
        "commands": [run.command, comparison.command],
        "port": {
            "verdict": comparison.verdict,
            "headline": words.headline(comparison),
            "task": comparison.task,
            "conclusion": words.conclusion(comparison),
            "cautions": words.cautions(comparison),
            "speed_up": f"{run_words.figure_text(best.ratio)}x at batch {best.batch_size}" if best else "-",
            "tables": {
                "Predictions": words.accuracy_table(comparison),
                "Outputs": words.outputs_table(comparison),
                "Classes that lost most": words.class_table(comparison),
                "What differs from the reference": words.differences_table(comparison),
            },
            "shares": words.share_lines(comparison),
            "samples_title": f"{len(samples)} of the {row.changed:,} changed samples"
            if row.top1
            else "The samples whose outputs differ most",
            "samples": [(_picture(each), each.lines) for each in samples],
            "notes": notes,
        },
    }


def _results_table(names: Sequence[str], runs: Sequence[Run]) -> list[Sequence[str]]:
    rows = [
        {"run": name, **run_words.result_cells(result)}
        for name, run in zip(names, runs, strict=True)
        for result in run.results
    ]
    shown = [key for key in _RESULT_COLUMNS if any(row[key] != "-" for row in rows)]
    return [shown, *([row[key] for key in shown] for row in rows)]


class _Point(NamedTuple):
    run: int
    batch_size: int
    throughput: float
    height: float
    interval: Sequence[float]


def _points(runs: Sequence[Run], ports: Sequence[Port]) -> list[_Point]:
    """Place each timed batch size by its top-1, or else by its largest relative error."""
    has_top1, points = runs[0].results[0].top1 is not None, []
    for place, run in enumerate(runs):
        for result in run.results:
            height, interval = result.top1, result.top1_interval or ()
            if not has_top1:
                height = (
                    float(ports[place - 1].evidence.judged[result.batch_size].errors.max()) if place else 0
                )
            if result.throughput and height is not None:
                percent = [end * 100 for end in interval]
                points.append(_Point(place, result.batch_size, result.throughput, height * 100, percent))
    return points


def _chart(points: Sequence[_Point], names: Sequence[str], *, has_top1: bool) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 4), layout="constrained")
    axes, marks = figure.add_subplot(), {}
    for point in points:
        colour = _COLOURS[point.run % len(_COLOURS)]
        axes.plot([point.throughput] * len(point.interval), point.interval, color=colour, alpha=0.3)
        [marks[point.run]] = axes.plot(
            point.throughput, point.height, "os"[not point.run], color=colour, ms=8
        )
        axes.annotate(
            str(point.batch_size),
            (point.throughput, point.height),
            (6, 5),
            textcoords="offset points",
            size=8,
        )
    axes.set_xlabel("Samples/s. The numbers are batch sizes")
    axes.set_ylabel("Top-1 (%), with 95% intervals" if has_top1 else "Largest relative error (%)")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    labels = [printable_lines(names[run])[-48:] for run in marks]
    figure.legend(marks.values(), labels, loc="outside right upper", frameon=False, fontsize=9)
    return figure


def _picture(shown: Shown) -> str:
    strip = Image.fromarray(np.concatenate(shown.picture[:4], axis=1))
    width = max(1, strip.width * _PICTURE_SIDE // strip.height)
    sharp = Image.Resampling.NEAREST if strip.height < _PICTURE_SIDE else Image.Resampling.LANCZOS
    content = io.BytesIO()
    strip.resize((width, _PICTURE_SIDE), sharp).save(content, "JPEG", quality=85)
    return _data_address("jpeg", content)


def _data_address(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def withdraw_page(path: Path, made_by: str) -> None:
    """Delete an earlier page, so that a failure leaves no earlier PASS."""
    require_not_held(path)
    for page in _earlier_page(path, made_by):
        page.resolve().unlink()
