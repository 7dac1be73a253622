"""A device's tool, for --run: board.py MODEL INPUTS OUTPUTS [FAULT]. MODEL is a matrix, as in .npy."""

import os
import sys
import time
from pathlib import Path

import numpy as np

model, inputs, outputs = map(Path, sys.argv[1:4])
fault, weights, calls = "".join(sys.argv[4:]), np.load(model), Path("calls.txt")
weights = weights * float(os.environ.get("GAIN", 1))
files = sorted(inputs.iterdir())
with calls.open("a") as log:
    print(len(files), file=log)
if Path("unplugged").exists() and len(calls.read_text().split()) > 3:
    sys.exit("npu: device lost")
if fault == "hang":
    print("loading", flush=True)
    time.sleep(60)
if fault == "stale" and Path("kept").exists():
    outputs.rmdir()
    Path("kept").rename(outputs)
    sys.exit()
for file in files:
    if fault == "last" and files[2:] and file == files[2]:
        np.save(outputs / f"{file.stem}_0.npy", np.load(outputs / f"{files[1].stem}_0.npy"))
        continue
    scores = (np.load(file) if file.suffix == ".npy" else np.fromfile(file, "<f4")).reshape(
        -1, len(weights)
    ) @ weights
    if fault == "raw":
        (scores * 16).round().astype(np.int8).tofile(outputs / file.name)
    else:
        np.save(outputs / f"{file.stem}_0.npy", scores * (fault != "blank"))
    if fault == "stale":
        Path("kept").mkdir(exist_ok=True)
        np.save(f"kept/{file.stem}_0.npy", scores)
if lines := {"timed": len(files), "total": 1, "each": len(files) * len(scores)}.get(fault):
    (outputs / "times.txt").write_text("# ms\n" + "2.5\n" * lines)
