"""Reads and writes a run's folder."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.manifest import file_checksum
from binfeed.core.checked_json import from_json, load_json, parsing
from binfeed.core.doubts import LEFT_OUT, Caveat
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_json, write_lines, writing
from binfeed.core.npy import load_rows
from binfeed.core.publishing import Draft, ResultFolder
from binfeed.core.sample import Geometry, Sample, class_labels, pop_target, target_keys
from binfeed.core.speed import LOG_NAMES
from binfeed.core.text import counted
from binfeed.recipes.recipe import upgrade_recipe
from binfeed.verdict.run import Run
from binfeed.verdict.tasks import CLASSIFICATION, TASKS
from binfeed.verdict.tasks.choose import task_named
from binfeed.verdict.tasks.task import Stats

FORMAT = 1
REPORT = "report.json"
MARKDOWN = "report.md"
FIGURE = "report.png"
SAMPLES = "samples.jsonl"

_WAY_OUT = "Copy the run again, or repeat it."
_Loaded = TypeVar("_Loaded")


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A run and its samples. `first_copy` gives, for each, the first sample with its tensor and label.

    `every_output` maps a batch size to its outputs [samples, ...], memory-mapped, in the run's order.
    `stats` maps it to the task's own, where those need files that the run does not have.
    """

    folder: Path
    run: Run
    checksums: dict[str, str]
    samples: Sequence[Sample]
    first_copy: NDArray[np.int64]
    every_output: dict[int, list[NDArray[Any]]]
    stats: dict[int, Stats]

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(sample.source for sample in self.samples)

    @cached_property
    def labels(self) -> NDArray[np.int64] | None:
        """Each sample's class, or None unless every sample has one."""
        return class_labels(sample.target for sample in self.samples)

    @property
    def outputs(self) -> dict[int, NDArray[Any]]:
        """The main output at each batch size."""
        return {size: outputs[0] for size, outputs in self.every_output.items()}

    @property
    def channels_last(self) -> bool:
        """Whether the model's input has its channels last, as a map among its outputs then has."""
        return self.run.batch_set.recipe.get("layout") == "nhwc"


def outputs_name(batch_size: int, index: int = 0, *, reduced: bool = False) -> str:
    if index:
        return f"outputs/bs{batch_size}-{index}.npy"
    return f"outputs/bs{batch_size}.{'npz' if reduced else 'npy'}"


def _stats_name(batch_size: int) -> str:
    return f"outputs/bs{batch_size}-stats.npz"


def write_stats(draft: Draft, batch_size: int, stats: Stats) -> None:
    with writing(path := draft.file(_stats_name(batch_size))):
        np.savez_compressed(path, **cast(Any, stats))


def read_run(folder: Path) -> StoredRun:
    """Read a run folder. Raises BinfeedError if it is not one, is damaged, or has a newer format."""
    if not (folder / REPORT).is_file():
        cause = f"it has no {REPORT}" if folder.exists() else "it does not exist"
        raise BinfeedError(f"{folder} is not a run: {cause}. Give a folder that bench or score wrote.")
    report = load_record(folder / REPORT, _WAY_OUT)
    with parsing(folder / REPORT, _WAY_OUT):
        run = _from_record(_upgrade(report, folder))
        if not run.results:
            raise ValueError("it has no results")
        checksums = from_json(dict[str, str], report["checksums"])
    with parsing(folder / SAMPLES, _WAY_OUT):
        _require_checksum(folder / SAMPLES, checksums.get(SAMPLES))
        lines = [json.loads(line) for line in (folder / SAMPLES).read_bytes().splitlines()]
        if len(lines) != run.batch_set.samples:
            raise ValueError(f"it has {len(lines):,} samples, and {REPORT} says {run.batch_set.samples:,}")
        placed = from_json(
            list[tuple[str, Geometry | None]], [(each["source"], each.get("geometry")) for each in lines]
        )
        samples = [
            Sample(source, pop_target(line), geometry)
            for line, (source, geometry) in zip(lines, placed, strict=True)
        ]
        first_copy = np.array([line.get("same_as", row) for row, line in enumerate(lines)], np.int64)
    outputs, stats = {}, dict[int, Stats]()
    for size in (result.batch_size for result in run.results):
        names = [outputs_name(size, n, reduced=each.reduced) for n, each in enumerate(run.outputs)]
        if names and names[0] in checksums:
            outputs[size] = [_load(folder, name, checksums, load_rows) for name in names]
        if _stats_name(size) in checksums:
            stats[size] = _load(folder, _stats_name(size), checksums, lambda path: dict(np.load(path)))
    return StoredRun(folder, run, checksums, samples, first_copy, outputs, stats)


def _load(folder: Path, name: str, checksums: dict[str, str], load: Callable[[Path], _Loaded]) -> _Loaded:
    with parsing(folder / name, _WAY_OUT):
        _require_checksum(folder / name, checksums.get(name))
        return load(folder / name)


def write_run(draft: Draft, run: Run, samples: Sequence[Sample], first_copy: NDArray[np.int64]) -> None:
    """Write a run's samples and its record, beside the outputs that are in the draft already."""

    def line(row: int, sample: Sample) -> str:
        stored: dict[str, Any] = {"source": sample.source, **target_keys(sample.target)}
        if sample.geometry:
            stored["geometry"] = sample.geometry
        if first_copy[row] != row:
            stored["same_as"] = int(first_copy[row])
        return json.dumps(stored)

    write_lines(draft.file(SAMPLES), (line(row, sample) for row, sample in enumerate(samples)))
    data = [SAMPLES, *(name for name in draft.names() if name not in (SAMPLES, MARKDOWN, FIGURE))]
    checksums = {name: file_checksum(draft.path / name) for name in data}
    write_json(draft.file(REPORT), record_header(draft) | run_record(run) | {"checksums": checksums})


def run_record(run: Run) -> dict[str, Any]:
    """Give a run as JSON. A figure is NAME and NAME_interval in its row, and null where it is absent."""
    absent = {kind.name: None for task in map(task_named, TASKS) for kind in task.figure_kinds}
    absent |= {f"{name}_interval": None for name in absent}
    record = asdict(run)
    for row in record["results"]:
        figures = row.pop("figures")
        row |= absent | {name: figure["value"] for name, figure in figures.items()}
        row |= {f"{name}_interval": figure["interval"] for name, figure in figures.items()}
    return record


def _from_record(record: dict[str, Any]) -> Run:
    names = [kind.name for kind in task_named(record["task"]).figure_kinds]
    for row in record["results"]:
        row["figures"] = {
            name: {"value": row[name], "interval": row.get(f"{name}_interval")}
            for name in names
            if row.get(name) is not None
        }
    return from_json(Run, record)


def record_header(draft: Draft) -> dict[str, Any]:
    """Give the keys that begin the record of a run or a comparison."""
    return {"format": FORMAT, "written_by": f"binfeed {version('binfeed')}", "made_by": draft.kind.made_by}


def load_record(path: Path, way_out: str) -> dict[str, Any]:
    """Read the record of a run or a comparison, once it is known to be binfeed's and in a known format."""
    record = load_json(path, way_out, newest_format=FORMAT)
    with parsing(path, way_out):
        if not record["written_by"].startswith("binfeed"):
            raise ValueError("it is not a report of binfeed's")
    return record


def _listed_files(folder: Path) -> tuple[str | None, list[str]]:
    report = load_record(folder / REPORT, _WAY_OUT)
    with parsing(folder / REPORT, _WAY_OUT):
        files = [MARKDOWN, FIGURE, *from_json(dict[str, str], report["checksums"])]
        return _upgrade(report, folder).get("made_by"), files


RUN_FOLDER = ResultFolder(
    noun="run",
    record=REPORT,
    listed=_listed_files,
    names=re.compile(
        rf"report\.(json|md|png)|samples\.jsonl|detections\.json|outputs/bs[0-9-]+(stats)?\.np[yz]|{LOG_NAMES}"
    ),
    fixed_names=(REPORT, MARKDOWN, FIGURE, SAMPLES),
    exclusive=True,
    made_by="bench",
)


def _upgrade(report: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add the keys that an older run lacks, as far as its other keys and its files tell."""
    inferred: dict[str, Any] = {"emulated": "(emulated)" in str(report.get("precision"))}
    if str(report.get("command")).startswith("binfeed score"):
        is_compute_only = report.get("backend") == "ais_bench"  # the only scored timings of 0.1.0
        inferred |= {"made_by": "score", "timed_by": "tool, compute only" if is_compute_only else "tool"}
    inferred["task"] = (
        CLASSIFICATION if any(row.get("top1") is not None for row in report["results"]) else None
    )
    if skipped := report["batch_set"]["skipped"]:
        inferred["caveats"] = [Caveat(LEFT_OUT, f"The set left out {counted(skipped, 'sample')}.")]
    if overlap := re.search(r"The model was calibrated on ([0-9,]+) of", str(report.get("warnings"))):
        inferred["calibrated_samples"] = int(overlap[1].replace(",", ""))
    report["batch_set"]["recipe"] = upgrade_recipe(report["batch_set"]["recipe"])
    stored = [name for name in report["checksums"] if re.fullmatch(r"outputs/bs\d+\.npy", name)]
    if stored and not report.get("outputs"):  # 0.1.0 stored class scores alone
        scores: NDArray[Any] = np.empty(0)
        with suppress(OSError, ValueError, EOFError):  # read_run names a damaged file, by its checksum
            scores = np.load(folder / stored[0], mmap_mode="r")
        shape, dtype = list(scores.shape[1:]), scores.dtype.name
        report["outputs"] = [{"name": "scores", "shape": shape, "dtype": dtype, "metric": CLASSIFICATION}]
    return inferred | report


def _require_checksum(path: Path, expected: object) -> None:
    if file_checksum(path) != expected:
        raise ValueError(f"its checksum is not the one in {REPORT}")
