"""The label file that Ascend's VOLO scorer reads: a line a batch, with its file's name and its labels."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from binfeed.batches.options import Written
from binfeed.core import ownership
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_lines
from binfeed.core.progress import note, warn
from binfeed.core.text import counted

_PADDED_ROW = -1
_OUR_BEGINNING = re.compile(rb"test_0\.(bin|npy)( -?\d+)+ ")


def default_label_file(batch_size: int) -> Path:
    return Path(f"volo_val_bs{batch_size}.txt")


def require_replaceable(path: Path) -> None:
    """Fail before the work if the label file could not be written, or would replace something else."""
    way_out = "--label-file names the file to write: choose another."
    ownership.require_replaceable([path], _is_label_file, what="a VOLO label file", way_out=way_out)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise BinfeedError(f"Cannot write {path}: {folder} is not a writable folder. Pass --label-file.")


def _is_label_file(path: Path) -> bool:
    with path.open("rb") as file:
        beginning = file.read(64)
    return not beginning or bool(_OUR_BEGINNING.match(beginning))


def write_label_file(path: Path, written: Written) -> bool:
    """Write the label file. Returns False, and writes nothing, for a set without labels."""
    labels, settings, files = written.batch_set.labels, written.contents.settings, written.contents.files
    if labels is None:
        stale = " The one there is from another set." if path.exists() else ""
        warn(f"The set has no labels, so {path} was not written.{stale}")
        return False

    def lines() -> Iterator[str]:
        for index, file in enumerate(files):
            row_labels = labels[index * settings.batch_size :][: file.rows].tolist()
            row_labels += [_PADDED_ROW] * (settings.stored_rows(file) - file.rows)
            # The scorer drops each line's last field, so the trailing space matters.
            yield " ".join(map(str, [file.name, *row_labels, ""]))

    write_lines(path, lines())
    if missing := settings.batch_size - files[-1].rows:
        rows = counted(missing, "row")
        fact = f"ends in {rows} of padding, labelled -1" if settings.tail == "pad" else f"is {rows} short"
        note(f"{files[-1].name} {fact}. The old scorer, volo_postprocess.py, needs --tail drop.")
    return True
