"""The code in docs/formats.md, run as it stands, and what the page promises."""

import os
import pickle
import re
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from binfeed import BinfeedError, open_batches
from tests.support.models import classifier_logits, write_classifier
from tests.support.sets import write, write_arrays

PAGE = Path(__file__).parents[2] / "docs/formats.md"
READING, CALIBRATING = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def test_the_reading_example(capsys):
    write(Path("out/volo-bs16"), 20, batch_size=16)
    exec(READING, {})
    shapes = re.findall(r"^\((\d+), 3, 4, 5\)", capsys.readouterr().out, re.MULTILINE)
    assert shapes == ["16", "4", "20"]


@pytest.mark.parametrize(("model_batch", "rows_used"), [(None, 19), (4, 16)])
def test_the_quantiser_is_calibrated_on_the_set(monkeypatch, model_batch, rows_used):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    data = np.random.default_rng(0).uniform(-1, 1, (19, 3, 4, 4)).astype(np.float32)
    data[-1, 0, 0, 0] = 2
    write_arrays(Path("out/calibration"), data, batch_size=5)
    write_classifier("model.onnx", sample_shape=(3, 4, 4), batch=model_batch)
    names = {}
    exec(CALIBRATING, names)

    stored = {each.name: each for each in onnx.load("model-int8.onnx").graph.initializer}
    scale = numpy_helper.to_array(stored["features_scale"])
    assert scale == pytest.approx(np.ptp(data[:rows_used]) / 255, rel=1e-4)
    session = names["onnxruntime"].InferenceSession("model-int8.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"input": data[:4]})[0] == pytest.approx(classifier_logits(data[:4]), abs=0.3)


def test_a_set_outlives_a_change_of_folder_and_a_pickle(monkeypatch):
    write(Path("set"))
    batches = open_batches("set")
    monkeypatch.chdir("set")
    assert pickle.loads(pickle.dumps(batches))[-1].labels.tolist() == [2, 0]
    assert repr(batches) == "<BatchSet set: 10 samples, 3 x float32[4,3,4,5]>"


def test_misuse_fails_where_it_happens():
    batches = write(Path("set")).batch_set
    with pytest.raises(ValueError, match="at least 1"):
        batches.read(0)
    with pytest.raises(IndexError, match="no batch 3 in a set of 3 files"):
        batches[3]
    with pytest.raises(TypeError, match="slice"):
        batches[:2]
    with pytest.raises(ValueError, match="read-only"):
        batches.labels[0] = 1


def test_holding_too_many_batches_is_explained():
    batches = write(Path("set")).batch_set
    assert batches.labels is not None
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = len(os.listdir("/dev/fd")) + 20
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        assert len(list(batches.read(1))) == 10
        with pytest.raises(BinfeedError, match="each memory-mapped batch holds one"):
            [batches[0] for _ in range(allowed)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
