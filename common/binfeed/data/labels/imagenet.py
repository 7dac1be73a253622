"""ImageNet's lists of labels alone, where line N is the label of validation image N."""

import re
from collections.abc import Sequence
from pathlib import Path

from binfeed.batches.class_names import is_wnid
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import printable
from binfeed.data.labels.dataset import OUT_OF_RANGE, Fault
from binfeed.data.labels.table import DELIMITERS, is_number, unquoted, whole_number
from binfeed.data.labels.text import Line

_FIRST_DEVKIT_ID = 490
_DEVKIT_NAME = re.compile(r"ground.?truth", re.IGNORECASE)
_DEVKIT_FOLDERS = (".", "data", "ILSVRC2012_devkit_t12/data")


def image_name(position: int) -> str:
    return f"ILSVRC2012_val_{position:08d}"


def bare_labels(lines: Sequence[Line]) -> list[Line]:
    """Give the lines below any title, if they are only numbers or only WordNet ids."""
    beginning = [_cell(line) for _, line in lines[:20]]
    first = next((index for index, cell in enumerate(beginning) if _is_label(cell)), None)
    if first is None or not all(map(_is_label, beginning[first:])):
        return []
    return [(number, cell) for number, line in lines[first:] if (cell := _cell(line))]


def wordnet_ids(path: Path, root: Path, bare: Sequence[Line]) -> tuple[list[str], dict[int, Fault]]:
    """Give each line's WordNet id, and the faults by line. The devkit's own ids are translated."""
    if is_wnid(bare[0][1]):
        return [cell for _, cell in bare], {}
    if not (_DEVKIT_NAME.search(path.name) or whole_number(bare[0][1]) == _FIRST_DEVKIT_ID):
        raise BinfeedError(
            f"{printable(path)} has numbers and no file names, so neither the images nor the class order "
            "is known. Put each file's name before its label. If these are the devkit's ids, call the file "
            "ILSVRC2012_validation_ground_truth.txt, and put meta.mat beside it."
        )
    wnids = _devkit_wnids(path, root)
    translated = [wnids.get(whole_number(cell) or 0, "") for _, cell in bare]
    return translated, {
        line: Fault(OUT_OF_RANGE, f"{cell} is not the devkit's id of a class")
        for (line, cell), wnid in zip(bare, translated, strict=True)
        if not wnid
    }


def _devkit_wnids(path: Path, root: Path) -> dict[int, str]:
    """Read the WordNet id of each devkit id, from the meta.mat near the label file or the images."""
    near = (path.parent, path.resolve().parent, root, root.absolute().parent, root.resolve().parent)
    places = (folder / inside / "meta.mat" for folder in near for inside in _DEVKIT_FOLDERS)
    meta = next((place for place in places if place.is_file()), None)
    if meta is None:
        raise BinfeedError(
            f"{printable(path)} holds the devkit's ids, which are not in a model's class order, and "
            "meta.mat, which translates them, is not beside it. Copy it from ILSVRC2012_devkit_t12/data, "
            "or use val.txt or LOC_val_solution.csv."
        )
    from scipy.io import loadmat

    try:
        synsets = loadmat(meta, squeeze_me=True)["synsets"]
        wnids = {int(s["ILSVRC2012_ID"]): str(s["WNID"]) for s in synsets if not s["num_children"]}
    except Exception as error:  # scipy reports damage as almost any exception
        raise BinfeedError(
            f"{printable(meta)} is not the 2012 devkit's list of classes ({printable(error)}). "
            "Copy it again from ILSVRC2012_devkit_t12/data."
        ) from error
    note(f"{printable(path)} holds the devkit's ids, which {printable(meta)} translates.")
    return wnids


def _is_label(cell: str) -> bool:
    """Whether the cell is a label and nothing else. `7,1` is a file and its label."""
    return (is_number(cell) and "," not in cell) or is_wnid(cell)


def _cell(line: str) -> str:
    return unquoted(line.strip(DELIMITERS + " "))
