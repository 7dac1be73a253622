"""Ascend's msame and ais_bench: a file for each input and numbered output, in a time-stamped folder."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from binfeed.core.checked_json import from_json
from binfeed.core.errors import first_line
from binfeed.core.progress import Remarks
from binfeed.runtime.vendors.formats import BadOutputError, Timings, VendorFormat, files_named, milliseconds
from binfeed.runtime.vendors.plain import NPY, RAW, TEXT, read_text

AIS_BENCH = "ais_bench"

_MSAME_FOLDER = re.compile("20[0-9]{4,6}(_[0-9]+)+")
_AIS_FOLDER = re.compile("20[0-9]{2}(_[0-9]{2}){2}-[0-9]{2}(_[0-9]{2}){2}")


@dataclass(frozen=True)
class _Summary:
    """The keys of ais_bench's summary that are used.

    The times are milliseconds. With --pipeline and several threads, each is a start and an end.
    """

    npu_compute_time_list: list[float | tuple[float, float]]
    throughput: float


def _summary(folder: Path) -> Path:
    return Path(f"{os.path.abspath(folder)}_summary.json")


def _read_summary(folder: Path, samples_a_file: int, remarks: Remarks) -> Timings | None:
    """Read the timings in the summary that ais_bench leaves beside its folder of outputs.

    ais_bench joins files to fill the model's batch, whose size shows only in the throughput that it states.
    """
    if not (path := _summary(folder)).is_file():
        return None
    try:
        summary = from_json(_Summary, json.loads(read_text(path)))
        times = np.array(summary.npu_compute_time_list, np.float64)
        call_ms = milliseconds(times if times.ndim == 1 else times[:, 1] - times[:, 0])
        busy_ms = float(call_ms.sum()) if times.ndim == 1 else _covered_ms(times)
        stated_batch_size = summary.throughput * busy_ms / len(call_ms) / 1000
        batch_size = max(round(stated_batch_size / samples_a_file), 1) * samples_a_file
    except (OSError, BadOutputError, ValueError, OverflowError, RecursionError) as error:
        remarks.warn(f"There are no timings, because {path.name} cannot be used: {first_line(error)}.")
        return None
    remarks.note(
        f"The timings are ais_bench's NPU compute times, from {path.name}. They leave out the copies to and "
        "from the device, which bench's include."
    )
    if not math.isclose(stated_batch_size, batch_size, rel_tol=0.01):
        batch_size = samples_a_file
        remarks.warn(
            f"ais_bench's own throughput counts {stated_batch_size:.4g} a call, and a file of the set holds "
            f"{batch_size:,} samples. The throughput here counts {batch_size:,}."
        )
    return Timings(call_ms, batch_size, includes_copies=False, elapsed_ms=busy_ms)


def _covered_ms(calls: NDArray[np.float64]) -> float:
    """Give the time in which any of `calls` [count, start and end] ran, which ais_bench's throughput uses."""
    starts, ends = calls[np.argsort(calls[:, 0])].T
    latest = np.maximum.accumulate(ends)
    return float(latest[-1] - starts[0] - (starts[1:] - latest[:-1]).clip(0).sum())


_MSAME = [
    VendorFormat(
        tool="msame",
        file_type=file_type,
        find_files=files_named("(?P<input>.+)_output_(?P<output>[0-9]+)"),
        example="{}_output_0",
        is_proven=lambda folder: bool(_MSAME_FOLDER.fullmatch(folder.resolve().name)),
        run_folder=_MSAME_FOLDER,
    )
    for file_type in (TEXT, RAW, NPY)
]
_AIS_BENCH = [
    VendorFormat(
        tool=AIS_BENCH,
        file_type=file_type,
        find_files=files_named("(?P<input>.+)_(?P<output>[0-9]+)"),
        example="{}_0",
        read_timings=_read_summary,
        is_proven=lambda folder: (
            bool(_AIS_FOLDER.fullmatch(folder.resolve().name)) or _summary(folder).is_file()
        ),
        run_folder=_AIS_FOLDER,
    )
    for file_type in (RAW, TEXT, NPY)
]
FORMATS = (*_MSAME, *_AIS_BENCH)
