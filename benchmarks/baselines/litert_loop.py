"""LiteRT alone, on a few batches that are in memory already: no reading, checking or saving."""

import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

_HELD_BATCHES = 8
_WARM_UP_S = 0.4


def main(model: str, source: Path, out: Path, batch_size: int, samples: int, workers: int) -> None:
    interpreter = Interpreter(model_path=model, num_threads=workers)
    [given], [taken] = interpreter.get_input_details(), interpreter.get_output_details()
    rows = np.concatenate([np.fromfile(source / f"test_{i}.bin", np.float32) for i in range(_HELD_BATCHES)])
    batches = rows.reshape(-1, batch_size, *given["shape"][1:])[:_HELD_BATCHES]
    interpreter.resize_tensor_input(given["index"], batches.shape[1:])
    interpreter.allocate_tensors()

    def run(call: int) -> object:
        interpreter.set_tensor(given["index"], batches[call % len(batches)])
        interpreter.invoke()
        return interpreter.get_tensor(taken["index"])

    warm_at = time.perf_counter() + _WARM_UP_S
    while time.perf_counter() < warm_at:
        first_output = np.asarray(run(0))
    marks = [time.perf_counter()]
    for call in range(samples // batch_size):
        run(call)
        marks.append(time.perf_counter())
    out.mkdir()
    np.savez(out / "loop.npz", seconds=np.diff(marks), first_output=first_output)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:]))
