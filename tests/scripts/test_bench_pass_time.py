from pathlib import Path

import numpy as np

from binfeed.commands import recorder
from binfeed.runtime.backends.onnxruntime import OnnxRuntimeSession
from binfeed.verdict.run_folder import read_run
from tests.support.models import write_classifier
from tests.support.sets import write_arrays


def test_the_accuracy_pass_is_timed_apart_from_the_timing_loop(run, monkeypatch):
    calls, real_run = [], OnnxRuntimeSession.run
    monkeypatch.setattr(OnnxRuntimeSession, "run", lambda *args: calls.append(1) or real_run(*args))
    monkeypatch.setattr(recorder, "perf_counter", lambda: float(len(calls)))  # a second a call
    write_arrays(Path("set"), np.zeros((11, 3, 8, 8), np.float32), np.zeros(11, int), batch_size=4)
    flags = ("--batch-size", "1,4", "--device", "cpu", "--time-budget", 0)
    run("bench", "set", "--model", write_classifier("m.onnx"), "-o", "run", *flags)
    assert [row.accuracy_pass_s for row in read_run(Path("run")).run.results] == [11, 3]
