"""Qualcomm's qnn-net-run and snpe-net-run: a list of inputs, and a folder Result_N for its Nth line."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from binfeed.vendors.formats import OutputFile, VendorFormat
from binfeed.vendors.plain import RAW

_RESULT = re.compile("Result_([0-9]+)")
_SUFFIX, _NATIVE = ".raw", "_native"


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
