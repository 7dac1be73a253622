"""Reads and writes a run's folder."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.manifest import file_checksum
from binfeed.core.checked_json import from_json, load_json, parsing
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_json, write_lines
from binfeed.core.publishing import Draft, ResultFolder
from binfeed.evaluate.run import Run

FORMAT = 1
REPORT = "report.json"
MARKDOWN = "report.md"
FIGURE = "report.png"
SAMPLES = "samples.jsonl"

_WAY_OUT = "Copy the run again, or repeat it."


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A run and its samples. `outputs` maps a batch size to its main output [samples, ...], memory-mapped."""

    folder: Path
    run: Run
    checksums: dict[str, str]
    sources: tuple[str, ...]
    labels: NDArray[np.int64] | None
    outputs: dict[int, NDArray[Any]]


def outputs_name(batch_size: int) -> str:
    return f"outputs/bs{batch_size}.npy"


def read_run(folder: Path) -> StoredRun:
    """Read a run folder. Raises BinfeedError if it is not one, is damaged, or has a newer format."""
    if not (folder / REPORT).is_file():
        cause = f"it has no {REPORT}" if folder.exists() else "it does not exist"
        raise BinfeedError(f"{folder} is not a run: {cause}. Give a folder that bench or score wrote.")
    report = load_record(folder / REPORT, _WAY_OUT)
    with parsing(folder / REPORT, _WAY_OUT):
        run = from_json(Run, _timing_of_first_release(report) | report)
        if not run.results:
            raise ValueError("it has no results")
        checksums = from_json(dict[str, str], report["checksums"])
    with parsing(folder / SAMPLES, _WAY_OUT):
        _require_checksum(folder / SAMPLES, checksums.get(SAMPLES))
        samples = [json.loads(line) for line in (folder / SAMPLES).read_bytes().splitlines()]
        if len(samples) != run.batch_set.samples:
            raise ValueError(f"it has {len(samples):,} samples, and {REPORT} says {run.batch_set.samples:,}")
        sources = tuple(sample["source"] for sample in samples)
        listed = [sample["label"] for sample in samples]
        labels = None if None in listed else np.array(from_json(list[int], listed), np.int64)
    outputs = {}
    for result in run.results:
        if (name := outputs_name(result.batch_size)) in checksums:
            with parsing(folder / name, _WAY_OUT):
                _require_checksum(folder / name, checksums[name])
                outputs[result.batch_size] = np.load(folder / name, mmap_mode="r")
    return StoredRun(folder, run, checksums, sources, labels, outputs)


def write_run(draft: Draft, run: Run, sources: Sequence[str], labels: NDArray[np.int64] | None) -> None:
    """Write a run's samples and its record, beside the outputs that are in the draft already."""
    listed = [None] * len(sources) if labels is None else labels.tolist()
    samples = ({"source": source, "label": label} for source, label in zip(sources, listed, strict=True))
    write_lines(draft.file(SAMPLES), map(json.dumps, samples))
    data = [SAMPLES, *(name for name in draft.names() if name.endswith(".npy"))]
    checksums = {name: file_checksum(draft.path / name) for name in data}
    write_json(draft.file(REPORT), record_header() | asdict(run) | {"checksums": checksums})


def record_header() -> dict[str, Any]:
    """Give the keys that begin the record of a run or a comparison."""
    return {"format": FORMAT, "written_by": f"binfeed {version('binfeed')}"}


def load_record(path: Path, way_out: str) -> dict[str, Any]:
    """Read the record of a run or a comparison, once it is known to be binfeed's and in a known format."""
    record = load_json(path, way_out, newest_format=FORMAT)
    with parsing(path, way_out):
        if not record["written_by"].startswith("binfeed"):
            raise ValueError("it is not a report of binfeed's")
    return record


def _listed_files(folder: Path) -> list[str]:
    report = load_record(folder / REPORT, _WAY_OUT)
    with parsing(folder / REPORT, _WAY_OUT):
        return [MARKDOWN, FIGURE, *from_json(dict[str, str], report["checksums"])]


RUN_FOLDER = ResultFolder(
    noun="run",
    record=REPORT,
    listed=_listed_files,
    names=re.compile(r"report\.(json|md|png)|samples\.jsonl|outputs/bs[0-9-]+\.npy"),
    fixed_names=(REPORT, MARKDOWN, FIGURE, SAMPLES),
    exclusive=True,
)


def _timing_of_first_release(report: dict[str, Any]) -> dict[str, str]:
    """Infer `timed_by`, which 0.1.0 did not record. Its only scored timings were ais_bench's."""
    if not str(report.get("command")).startswith("binfeed score"):
        return {}
    return {"timed_by": "tool, compute only" if report.get("backend") == "ais_bench" else "tool"}


def _require_checksum(path: Path, expected: object) -> None:
    if file_checksum(path) != expected:
        raise ValueError(f"its checksum is not the one in {REPORT}")
