"""Reads and writes a run's folder."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.manifest import file_checksum
from binfeed.core.checked_json import from_json, parsing
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_json, write_lines, writing
from binfeed.core.text import some_names
from binfeed.evaluate.run import Run

FORMAT = 1
_WAY_OUT = "Copy the run again, or repeat it."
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
    with parsing(folder / REPORT, _WAY_OUT):
        run = from_json(Run, report)
        if not run.results:
            raise ValueError("it has no results")
        checksums = dict(report["checksums"])
        samples_checksum = checksums[SAMPLES]
    with parsing(folder / SAMPLES, _WAY_OUT):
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
            with parsing(folder / name, _WAY_OUT):
                _require_checksum(folder / name, checksums[name])
                outputs[result.batch_size] = np.load(folder / name, mmap_mode="r")
    return StoredRun(run, sources, labels, outputs)


def load_report(folder: Path) -> dict[str, Any]:
    """report.json, once it is known to be binfeed's and in a format that this version reads."""
    path = folder / REPORT
    with parsing(path, _WAY_OUT):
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


_DRAFT = ".binfeed-draft"
_SWAPPING = ".binfeed-swapping"  # while it exists, the folder is a run's although it has no report
_OWN_OUTPUTS = re.compile(r"bs[0-9]+\.npy")


@dataclass(frozen=True)
class RunDraft:
    """A run being made in the hidden folder `draft`. `publish` makes it `folder`."""

    folder: Path
    draft: Path

    def outputs_path(self, batch_size: int) -> Path:
        return self.draft / outputs_name(batch_size)

    def publish(self, run: Run, sources: Sequence[str], labels: NDArray[np.int64] | None) -> None:
        from binfeed.reports.figures import save_figure
        from binfeed.reports.run import markdown_report

        listed = [None] * len(sources) if labels is None else labels.tolist()
        samples = ({"source": source, "label": label} for source, label in zip(sources, listed, strict=True))
        with writing(self.folder):
            write_lines(self.draft / SAMPLES, map(json.dumps, samples))
            write_lines(self.draft / MARKDOWN, markdown_report(run))
            save_figure(run, self.draft / FIGURE)
            data = [SAMPLES, *sorted(f"{OUTPUTS}/{name}" for name in os.listdir(self.draft / OUTPUTS))]
            header = {"format": FORMAT, "written_by": f"binfeed {version('binfeed')}"}
            checksums = {name: file_checksum(self.draft / name) for name in data}
            write_json(self.draft / REPORT, header | asdict(run) | {"checksums": checksums})
            if self.folder.exists():
                self._swap_files([*data, MARKDOWN, FIGURE, REPORT])
            else:
                self.draft.rename(self.folder)

    def _swap_files(self, names: Sequence[str]) -> None:
        """The folder itself stays: it may be a mount point, or hold the user's files beside the run's.

        The report leaves first and arrives last, so no reader sees a mix of two runs.
        """
        _require_replaceable(self.folder)
        (self.folder / _SWAPPING).touch()
        (self.folder / REPORT).unlink(missing_ok=True)
        (self.folder / OUTPUTS).mkdir(exist_ok=True)
        for earlier in (self.folder / OUTPUTS).iterdir():
            if _OWN_OUTPUTS.fullmatch(earlier.name):
                earlier.unlink()
        for name in names:
            (self.draft / name).replace(self.folder / name)
        (self.folder / _SWAPPING).unlink()


@contextmanager
def drafting_run(folder: Path) -> Iterator[RunDraft]:
    """Check at once that a run can be written at `folder`. What is not published leaves nothing behind."""
    with writing(folder):
        _require_replaceable(folder)
        draft = folder / _DRAFT if folder.exists() else folder.with_name(f".{folder.name}{_DRAFT}")
        draft.mkdir(parents=True, exist_ok=True)
    with _locked(draft, folder):
        try:
            with writing(folder):
                _empty(draft)  # of what a killed run left
                (draft / OUTPUTS).mkdir()
            yield RunDraft(folder, draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _require_replaceable(folder: Path) -> None:
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise BinfeedError(f"{folder} is not a folder. Give -o a new or empty folder for the run.")
    entries = sorted(set(os.listdir(folder)) - {_DRAFT})
    if not entries or _SWAPPING in entries:
        return
    try:
        load_report(folder)
    except BinfeedError as error:
        raise BinfeedError(
            f"{folder} holds {some_names(entries)}, and is not a run that this binfeed can replace. "
            "Give -o a new or empty folder."
        ) from error


@contextmanager
def _locked(draft: Path, folder: Path) -> Iterator[None]:
    with writing(folder):
        descriptor = os.open(draft, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise BinfeedError(
                    f"Another binfeed is writing {folder}. Wait for it, or give -o another folder."
                ) from error
        yield
    finally:
        os.close(descriptor)


def _empty(draft: Path) -> None:
    for entry in draft.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
