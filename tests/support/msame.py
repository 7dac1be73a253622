"""Stands in for Ascend's msame on the far side of ssh, with ONNX Runtime for the NPU."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

options, home = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True)), Path(os.environ["BOARD_HOME"])
with (home / "calls.txt").open("a") as calls:
    print("call", file=calls)
if (home / "drop").exists() and len((home / "calls.txt").read_text().split()) == 3:
    server = os.getppid()
    while not Path(f"/proc/{server}/comm").read_text().startswith("sshd"):
        server = int(Path(f"/proc/{server}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(server, signal.SIGKILL)  # the process that serves this one connection
    sys.exit()
session = onnxruntime.InferenceSession(options["--model"])
[given], folder = session.get_inputs(), Path(options["--output"], "20260101_12_0_0_1")
folder.mkdir()
for file in Path(options["--input"]).iterdir():
    [scores] = session.run(None, {given.name: np.fromfile(file, "<f4").reshape(-1, *given.shape[1:])})
    scores.tofile(folder / f"{file.stem}_output_0.bin")
