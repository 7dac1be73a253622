"""ONNX Runtime alone, on a few batches that are in memory already: no reading, checking or saving."""

import os
import sys
import time
from pathlib import Path

import numpy as np

_HELD_BATCHES = 8
_WARM_UP_S = 0.4


def main(model: str, source: Path, out: Path, batch_size: int, samples: int, workers: int) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = workers
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    rows = np.concatenate([np.fromfile(source / f"test_{i}.bin", np.float32) for i in range(_HELD_BATCHES)])
    batches = rows.reshape(-1, batch_size, *session.get_inputs()[0].shape[1:])
    feeds = [{"input": batch} for batch in batches[:_HELD_BATCHES]]
    warm_at = time.perf_counter() + _WARM_UP_S
    while time.perf_counter() < warm_at:
        first_output = session.run(None, feeds[0])[0]
    marks = [time.perf_counter()]
    for call in range(samples // batch_size):
        session.run(None, feeds[call % len(feeds)])
        marks.append(time.perf_counter())
    out.mkdir()
    np.savez(out / "loop.npz", seconds=np.diff(marks), first_output=first_output)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:]))
