"""The label file that Ascend's VOLO scorer reads: a line a batch, with its file's name and its labels."""

import os
import re
from pathlib import Path

from binfeed.batches.options import Written
from binfeed.core import ownership
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_lines, writing
from binfeed.core.progress import note
from binfeed.core.text import counted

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
    """Write the label file, or return False if the set has a row without a label: the scorer counts them all.

    An earlier label file is then removed, so that it is not taken for this set's.
    """
    labels, size, files = written.batch_set.labels, written.batch_set.batch_size, written.contents.files
    if labels is not None and files[-1].rows == size:
        batches = zip(files, labels.reshape(-1, size).tolist(), strict=True)
        # The scorer drops each line's last field, so the trailing space matters.
        write_lines(path, (" ".join(map(str, [file.name, *row_labels, ""])) for file, row_labels in batches))
        return True
    cause = (
        "the set has no labels."
        if labels is None
        else f"{files[-1].name} has only {counted(files[-1].rows, 'sample')}, and Ascend's scorer would "
        f"count {size:,}. Use --tail drop for that scorer, or else binfeed score, which needs no label file."
    )
    note(f"{path} is {'removed' if path.exists() else 'not written'}, since {cause}")
    with writing(path):
        path.unlink(missing_ok=True)
    return False
