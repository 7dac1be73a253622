"""The timings in the summary that ais_bench leaves beside its folder of outputs."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from binfeed.core.progress import Remarks
from binfeed.evaluate.run import Result
from binfeed.evaluate.timing import summarise


def with_ais_bench_timings(result: Result, folder: Path, remarks: Remarks) -> Result:
    """`result` has the set's batch size, which becomes the model's where ais_bench joined files."""
    path = Path(f"{os.path.abspath(folder)}_summary.json")
    if not path.is_file():
        return result
    try:
        summary = json.loads(path.read_bytes())
        ms = np.array(summary["npu_compute_time_list"], np.float64)
        if ms.ndim != 1 or not ms.size or not (np.isfinite(ms) & (ms > 0)).all():
            raise ValueError("its compute times are not a list of milliseconds")
        stated = float(summary["throughput"]) * float(ms.mean()) / 1000
        files_a_call = round(stated / result.batch_size)
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        remarks.warn(f"There are no timings, because {path.name} cannot be used: {cause}.")
        return result
    remarks.note(
        f"The timings are ais_bench's NPU compute times, from {path.name}. They leave out the copies to and "
        "from the device, which bench's include."
    )
    batch_size = max(files_a_call, 1) * result.batch_size
    if not math.isclose(stated, batch_size, rel_tol=0.01):
        batch_size = result.batch_size
        remarks.warn(
            f"ais_bench's own throughput counts {stated:.4g} a call, and a file of the set holds "
            f"{batch_size:,} samples. The throughput here counts {batch_size:,}."
        )
    latency = summarise(ms / 1000)
    return replace(
        result, batch_size=batch_size, throughput=1000 * batch_size / latency.mean, latency_ms=latency
    )
