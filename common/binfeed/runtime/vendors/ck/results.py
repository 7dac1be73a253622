"""CK's result files: NAME.rgb8.txt or NAME.rgbf32.txt for each image, with a number a line."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing
from binfeed.core.ownership import require_replaceable
from binfeed.runtime.vendors.ck import variables as ck
from binfeed.runtime.vendors.ck.layout import SUFFIXES
from binfeed.runtime.vendors.formats import VendorFormat, files_named
from binfeed.runtime.vendors.plain import TEXT

_BEGINNING_BYTES = 4096
_NUMBERS = re.compile(rb"((-?[0-9]+(\.[0-9]+)?(e[+-][0-9]+)?|-?inf|nan)\r?\n)*")

FORMATS = (
    VendorFormat(
        tool="ck",
        file_type=TEXT,
        find_files=files_named(f"(?P<input>.+(?:{'|'.join(map(re.escape, SUFFIXES.values()))}))"),
        example="{}.rgb8",
    ),
)


def result_path(folder: Path, entry: str) -> Path:
    return folder / f"{entry}.txt"


def old_results(folder: Path, entries: Sequence[str]) -> list[Path]:
    """List the files that are named as results and hold only numbers, and refuse any other in the way."""
    targets = {result_path(folder, entry) for entry in entries}
    suffixes = {*SUFFIXES.values(), *(os.path.splitext(entry)[1] for entry in entries)} - {""}
    endings = tuple(f"{suffix}.txt" for suffix in suffixes)
    named = [
        path
        for parent in {folder, *(path.parent for path in targets)}
        if parent.is_dir()
        for path in parent.iterdir()
        if path in targets or path.name.endswith(endings)
    ]
    way_out = f"Move it, or change {ck.RESULTS}."
    require_replaceable(sorted(targets.intersection(named)), _holds_numbers, what="a result", way_out=way_out)
    return [path for path in named if _holds_numbers(path)]


def _holds_numbers(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        beginning = file.read(_BEGINNING_BYTES)
    whole_lines = beginning[: beginning.rfind(b"\n") + 1] if len(beginning) == _BEGINNING_BYTES else beginning
    return bool(whole_lines or not beginning) and _NUMBERS.fullmatch(whole_lines) is not None


def class_scores(output: NDArray[Any], class_count: int, entry: str) -> NDArray[Any]:
    """Give one image's flat output as CK stores it, without a leading background class."""
    if output.size != 1:
        return output[1:] if output.size == class_count + 1 else output
    index = output.item()
    if not (0 <= index < class_count and index == int(index)):
        raise BinfeedError(
            f"The model's output for {entry} is the one value {index}, which is no class from 0 to "
            f"{class_count - 1:,}. Name the output that holds the scores in {ck.OUTPUT_NAME[0]}."
        )
    one_hot = np.zeros(class_count, np.int64)
    one_hot[int(index)] = 1
    return one_hot


def write_result(path: Path, scores: NDArray[Any]) -> None:
    """Write one result, unsynced, as that would be timed. The timer file marks the results as whole."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.write_text("\n".join(map(str, scores.tolist())) + "\n", encoding="ascii")
        except BaseException:
            path.unlink(missing_ok=True)
            raise
