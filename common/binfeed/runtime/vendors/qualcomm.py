"""Qualcomm's qnn-net-run and snpe-net-run: a list of inputs, and a folder Result_N for its Nth line."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from binfeed.batches.options import Written
from binfeed.batches.reader import require_outside_sets
from binfeed.core.errors import UsageError
from binfeed.core.files import write_lines
from binfeed.core.ownership import require_outside, require_replaceable
from binfeed.runtime.vendors.formats import OutputFile, VendorFormat
from binfeed.runtime.vendors.plain import RAW

_RESULT = re.compile("Result_([0-9]+)")
_SUFFIX, _NATIVE = ".raw", "_native"
_LISTED_FILE = re.compile(rb"\S+/(test_0\.bin|\S+\.rgb(8|f32))\n")


def check_input_list(path: Path, batches: Path) -> None:
    """Refuse, before the set `batches` is written, a list that could not be written or used."""
    require_outside(batches, path, "--input-list")
    require_outside_sets(path, "--input-list")
    require_replaceable(
        [path], _is_input_list, what="an input list", way_out="Give --input-list another name."
    )
    if re.search(r"\s|:=|^[#%]", folder := _from_list(path, batches)):
        raise UsageError(f"Qualcomm's tools would misread {folder!r} in a list. Give -o a plainer path.")


def write_input_list(path: Path, written: Written) -> None:
    """List the set's files in their order, by paths from the list's own folder, so that both can be moved."""
    folder = _from_list(path, written.batch_set.path)
    write_lines(path, (f"{folder}/{file.name}" for file in written.contents.files))


def _from_list(path: Path, batches: Path) -> str:
    return os.path.relpath(os.path.realpath(batches), os.path.realpath(path.parent))


def _is_input_list(path: Path) -> bool:
    with path.open("rb") as file:
        return not (line := file.readline(5000)) or bool(_LISTED_FILE.fullmatch(line))


def _find_files(folder: Path, _names: Sequence[str]) -> Iterator[OutputFile]:
    """Find NAME.raw, which is float32, or else NAME_native.raw. A / in a tensor's name makes a folder."""
    for entry in sorted(os.listdir(folder)):
        if result := _RESULT.fullmatch(entry):
            paths = (folder / entry).rglob(f"[!.]*{_SUFFIX}")
            stems = sorted(path.relative_to(folder / entry).with_suffix("").as_posix() for path in paths)
            for stem in stems:
                output, name = stem.removesuffix(_NATIVE), f"{entry}/{stem}{_SUFFIX}"
                if output == stem:
                    yield OutputFile(name, int(result[1]), output, "float32")
                elif output not in stems:
                    yield OutputFile(name, int(result[1]), output)


FORMATS = (
    VendorFormat(
        tool="qualcomm",
        file_type=replace(RAW, suffix=_SUFFIX),
        find_files=_find_files,
        example="Result_0/NAME",
    ),
)
