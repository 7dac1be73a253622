"""Writes a run folder, whole or not at all, over nothing but an earlier run's own files."""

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

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.check import file_checksum
from binfeed.errors import BinfeedError
from binfeed.evaluate.figure import save_figure
from binfeed.evaluate.report import markdown_report
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_reader import (
    FIGURE,
    FORMAT,
    MARKDOWN,
    OUTPUTS,
    REPORT,
    SAMPLES,
    load_report,
    outputs_name,
)
from binfeed.files import write_json, write_lines, writing
from binfeed.text import some_names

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
