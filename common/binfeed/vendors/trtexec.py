"""TensorRT's trtexec: the JSON of --exportOutput, a file for each batch with all the model's outputs."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from binfeed.core.checked_json import from_json
from binfeed.core.text import counted
from binfeed.vendors.formats import (
    BadOutputError,
    FaultKind,
    FileType,
    Values,
    VendorFormat,
    choose_output,
    files_named,
)
from binfeed.vendors.plain import read_text

# C++ streams write these bare, which is not JSON.
_NOT_FINITE = re.compile(r"(?<=[\[,\s])-?(?:nan(?:\(\w*\))?|inf)(?=[\s,\]])")
_NOT_AN_EXPORT = "short, or not the JSON of trtexec --exportOutput"


@dataclass(frozen=True)
class _Output:
    """One entry of the file's list, whose order means nothing. `dimensions` is like "16x1000"."""

    name: str
    dimensions: str
    values: list[float]


def _read_export(path: Path, output_name: str | None) -> Values:
    text = read_text(path)
    if "nan" in text or "inf" in text:
        text = _NOT_FINITE.sub("NaN", text)
    try:
        outputs = {output.name: output for output in from_json(list[_Output], json.loads(text))}
        if not outputs:
            raise BadOutputError(_NOT_AN_EXPORT)
        output = outputs[choose_output(path, sorted(outputs), output_name)]
        shape = tuple(map(int, re.findall("[0-9]+", output.dimensions)))
        with np.errstate(over="ignore"):
            array = np.array(output.values, np.float32)
        if not array.size or 0 in shape or array.size % math.prod(shape):
            held = f"{counted(array.size, 'value')} for the dimensions {output.dimensions}"
            raise BadOutputError(held, FaultKind.SHORT)
        # An engine with an implicit batch leaves that axis out of its dimensions.
        return Values.shaped(array.reshape(-1, *shape))
    except (ValueError, OverflowError, RecursionError) as error:
        raise BadOutputError(_NOT_AN_EXPORT) from error


FORMATS = (
    VendorFormat(
        tool="trtexec",
        file_type=FileType(suffix=".json", read=_read_export, names_outputs=True),
        find_files=files_named("(?P<input>.+)"),
        example="{}",
    ),
)
