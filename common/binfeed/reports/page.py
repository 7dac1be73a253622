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
from binfeed.evaluate.metrics.figures import FigureKind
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
    kind = next(iter(run_words.measured_kinds(reference.run)), None)
    if points := _points(runs, ports, kind):
        save_figure(lambda: _chart(points, names, kind), chart)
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
    shows_changes = row.figure and words.has_predictions(comparison)
    try:
        if shows_changes:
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
            if shows_changes
            else "The samples whose outputs differ most",
            "samples": [(_picture(each), each.lines) for each in samples],
            "notes": notes,
        },
    }


def _results_table(names: Sequence[str], runs: Sequence[Run]) -> list[Sequence[str]]:
    rows = [
        {"run": name, **run_words.result_cells(run, result)}
        for name, run in zip(names, runs, strict=True)
        for result in run.results
    ]
    columns = ["run", "batch", *run_words.summary_columns(*runs), *run_words.SPEED_HEADINGS[:-1]]
    shown = [key for key in columns if any(row.get(key, "-") != "-" for row in rows)]
    return [shown, *([row.get(key, "-") for key in shown] for row in rows)]


class _Point(NamedTuple):
    run: int
    batch_size: int
    throughput: float
    height: float
    interval: Sequence[float]


def _points(runs: Sequence[Run], ports: Sequence[Port], kind: FigureKind | None) -> list[_Point]:
    """Place each timed batch size by the figure of this `kind`, or else by its largest relative error."""
    points = []
    for place, run in enumerate(runs):
        for result in run.results:
            size, throughput = result.batch_size, result.throughput
            if throughput and kind is None:
                error = float(ports[place - 1].evidence.judged[size].errors.max()) if place else 0
                points.append(_Point(place, size, throughput, error * 100, ()))
            elif throughput and kind and (figure := result.figures.get(kind.name)):
                ends = [end * kind.scale for end in figure.interval or ()]
                points.append(_Point(place, size, throughput, figure.value * kind.scale, ends))
    return points


def _chart(points: Sequence[_Point], names: Sequence[str], kind: FigureKind | None) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 4), layout="constrained")
    axes, marks = figure.add_subplot(), {}
    for point in points:
        colour = _COLOURS[point.run % len(_COLOURS)]
        axes.plot([point.throughput] * len(point.interval), point.interval, color=colour, alpha=0.3)
        marker = "o" if point.run else "s"
        [marks[point.run]] = axes.plot(point.throughput, point.height, marker, color=colour, ms=8)
        axes.annotate(
            str(point.batch_size),
            (point.throughput, point.height),
            (6, 5),
            textcoords="offset points",
            size=8,
        )
    axes.set_xlabel("Samples/s. The numbers are batch sizes")
    axes.set_ylabel(
        f"{kind.title} ({kind.unit}), with 95% intervals" if kind else "Largest relative error (%)"
    )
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
