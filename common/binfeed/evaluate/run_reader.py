"""Where a run's files lie, and reading them back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.check import file_checksum
from binfeed.errors import BinfeedError
from binfeed.evaluate.run import Run
from binfeed.evaluate.stored import from_json

FORMAT = 1
REPORT = "report.json"
MARKDOWN = "report.md"
FIGURE = "report.png"
SAMPLES = "samples.jsonl"
OUTPUTS = "outputs"


def outputs_name(batch_size: int) -> str:
    return f"{OUTPUTS}/bs{batch_size}.npy"


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A run and its samples. `outputs` maps a batch size to its scores [samples, width], memory-mapped."""

    run: Run
    sources: tuple[str, ...]
    labels: NDArray[np.int64] | None
    outputs: dict[int, NDArray[Any]]


def read_run(folder: Path) -> StoredRun:
    """Read a run folder. Raises BinfeedError if it is not one, is damaged, or has a newer format."""
    if not (folder / REPORT).is_file():
        cause = f"it has no {REPORT}" if folder.exists() else "it does not exist"
        raise BinfeedError(f"{folder} is not a run: {cause}. Give a folder that bench or score wrote.")
    report = load_report(folder)
    with _parsing(folder / REPORT):
        run = from_json(Run, report)
        if not run.results:
            raise ValueError("it has no results")
        checksums = dict(report["checksums"])
        samples_checksum = checksums[SAMPLES]
    with _parsing(folder / SAMPLES):
        _require_checksum(folder / SAMPLES, samples_checksum)
        samples = [json.loads(line) for line in (folder / SAMPLES).read_bytes().splitlines()]
        if len(samples) != run.batch_set.samples:
            raise ValueError(f"it has {len(samples):,} samples, and {REPORT} says {run.batch_set.samples:,}")
        sources = tuple(sample["source"] for sample in samples)
        listed = [sample["label"] for sample in samples]
        labels = None if None in listed else np.array(listed, np.int64)
    outputs = {}
    for result in run.results:
        if (name := outputs_name(result.batch_size)) in checksums:
            with _parsing(folder / name):
                _require_checksum(folder / name, checksums[name])
                outputs[result.batch_size] = np.load(folder / name, mmap_mode="r")
    return StoredRun(run, sources, labels, outputs)


def load_report(folder: Path) -> dict[str, Any]:
    """report.json, once it is known to be binfeed's and in a format that this version reads."""
    path = folder / REPORT
    with _parsing(path):
        report: dict[str, Any] = json.loads(path.read_bytes())
        version = report["format"]
        if type(version) is not int or version < 1 or not report["written_by"].startswith("binfeed"):
            raise ValueError("it is not a report of binfeed's")
    if version > FORMAT:
        raise BinfeedError(
            f"{path} has format {version}, and this binfeed reads up to format {FORMAT}. Upgrade binfeed."
        )
    return report


def _require_checksum(path: Path, expected: object) -> None:
    if file_checksum(path) != expected:
        raise ValueError(f"its checksum is not the one in {REPORT}")


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else getattr(error, "strerror", error)
        fault = "cannot be read" if isinstance(error, OSError) else "is damaged"
        raise BinfeedError(f"{path} {fault}: {cause}. Copy the run again, or repeat it.") from error
