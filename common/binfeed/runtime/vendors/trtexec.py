"""TensorRT's trtexec: the JSON of --exportOutput, a file a batch with every output, and of --exportTimes."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from binfeed.core.checked_json import from_json
from binfeed.core.errors import first_line
from binfeed.core.progress import Remarks
from binfeed.core.text import counted, some_names
from binfeed.runtime.vendors.formats import (
    BadOutputError,
    FaultKind,
    FileType,
    Timings,
    Values,
    VendorFormat,
    files_named,
    milliseconds,
)
from binfeed.runtime.vendors.plain import read_text

# C++ streams write these bare, which is not JSON.
_NOT_FINITE = re.compile(r"(?<=[\[,\s])-?(?:nan(?:\(\w*\))?|inf)(?=[\s,\]])")
_NOT_AN_EXPORT = "short, or not the JSON of trtexec --exportOutput"
_MOST_AXES = 8
_TIMES = re.compile(r"(.*[._-])?times([._-].*)?\.json")


@dataclass(frozen=True)
class _Output:
    """One entry of the file's list, whose order means nothing. `dimensions` is like "16x1000"."""

    name: str
    dimensions: str
    values: list[float]


class _Call(msgspec.Struct):
    """The keys of an entry of --exportTimes that are used."""

    start_ms: float = msgspec.field(name="startH2dMs")
    end_ms: float = msgspec.field(name="endD2hMs")
    compute_ms: float = msgspec.field(name="computeMs")
    latency_ms: float = msgspec.field(name="latencyMs")


def _read_outputs(path: Path) -> dict[str, _Output]:
    text = read_text(path)
    if "nan" in text or "inf" in text:
        text = _NOT_FINITE.sub("NaN", text)
    try:
        outputs = from_json(list[_Output], json.loads(text))
    except (ValueError, OverflowError, RecursionError) as error:
        raise BadOutputError(_NOT_AN_EXPORT) from error
    if not outputs:
        raise BadOutputError(_NOT_AN_EXPORT)
    return {output.name: output for output in outputs}


def _read_export(path: Path, output_name: str | None) -> Values:
    outputs = _read_outputs(path)
    if (output := outputs.get(output_name or min(outputs))) is None:
        raise BadOutputError(f"it has no output {output_name}, as other files do", FaultKind.SHORT)
    shape = tuple(map(int, re.findall("[0-9]{1,18}", output.dimensions)))
    with np.errstate(over="ignore"):
        array = np.array(output.values, np.float32)
    if not array.size or 0 in shape or array.size % math.prod(shape) or len(shape) > _MOST_AXES:
        held = f"{counted(array.size, 'value')} for the dimensions {output.dimensions}"
        raise BadOutputError(held, FaultKind.SHORT)
    # An engine with an implicit batch leaves that axis out of its dimensions.
    return Values.shaped(array.reshape(shape if array.size == math.prod(shape) else (-1, *shape)))


def _read_times(folder: Path, samples_a_file: int, remarks: Remarks) -> Timings | None:
    """Pool the folder's traces. As in trtexec, throughput is from a trace's first copy to its last."""
    if not (names := sorted(path.name for path in folder.iterdir() if _TIMES.fullmatch(path.name))):
        return None
    latencies, elapsed_ms, copies = [], 0.0, False
    for name in names:
        try:
            calls = from_json(list[_Call], json.loads(read_text(folder / name)))
            latencies.append(milliseconds([call.latency_ms for call in calls]))
            span_ms = max(call.end_ms for call in calls) - min(call.start_ms for call in calls)
            elapsed_ms += float(milliseconds(span_ms))
        except (OSError, BadOutputError, ValueError, OverflowError, RecursionError) as error:
            remarks.warn(f"There are no timings, because {name} cannot be used: {first_line(error)}.")
            return None
        copies |= any(call.latency_ms > call.compute_ms for call in calls)
    lacking = "" if copies else " They leave out the copies to and from the device, which bench's include."
    remarks.note(f"The timings are trtexec's, from {some_names(names)}.{lacking}")
    return Timings(np.concatenate(latencies), samples_a_file, copies, elapsed_ms)


FORMATS = (
    VendorFormat(
        tool="trtexec",
        file_type=FileType(
            name="json",
            suffix=".json",
            read=_read_export,
            output_names=lambda path: list(_read_outputs(path)),
        ),
        find_files=files_named("(?P<input>.+)"),
        example="{}",
        read_timings=_read_times,
        timings_name=_TIMES,
    ),
)
