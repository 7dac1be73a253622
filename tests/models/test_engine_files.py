"""The facts beside an engine, and the cache of engines."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
from numpy.random import _common

from binfeed.core.doubts import Caveat
from binfeed.core.errors import BinfeedError
from binfeed.core.files import cache_folder
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.backends.tensorrt.build import build_engine, cached_engine
from binfeed.runtime.models.calibration_samples import SAMPLES_KEY
from binfeed.runtime.models.engine import read_sidecar
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.onnx import CAVEATS_KEY, CLASSES_KEY, TASK_KEY, read_onnx_file
from tests.support.fake_gpu import builder
from tests.support.models import write_classifier

ENGINE = Path("m.engine")


@pytest.fixture(autouse=True)
def _a_model_and_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "cache"))
    write_classifier("m.onnx")


def build():
    build_engine(read_onnx_file(Path("m.onnx")), ENGINE, Device(0), BackendOptions())


def test_an_engine_keeps_the_task_and_the_classes_of_its_source(one_fake_gpu):
    source = onnx.load("m.onnx")
    onnx.helper.set_model_props(source, {TASK_KEY: "classification", CLASSES_KEY: '["dog", "cat"]'})
    onnx.save(source, "m.onnx")
    build()
    model = find_model(str(ENGINE))
    assert (model.task, model.class_names) == ("classification", ("dog", "cat"))
    sidecar = Path("m.engine.json")
    stored = json.loads(sidecar.read_text())
    del stored["task"], stored["calibrated_on"]  # as the first release wrote it
    sidecar.write_text(json.dumps(stored))
    assert find_model(str(ENGINE)).task is None


def test_an_engine_keeps_its_calibration_samples_however_many(one_fake_gpu):
    samples = tuple(f"{index:08x}:{index:016x}" for index in range(50_000))
    source = onnx.load("m.onnx")
    caveats = '[{"name": "collapse", "text": "It has collapsed."}]'
    onnx.helper.set_model_props(source, {SAMPLES_KEY: " ".join(samples), CAVEATS_KEY: caveats})
    onnx.save(source, "m.onnx")
    build()
    assert find_model(str(ENGINE)).calibrated_on == samples
    assert find_model(str(ENGINE)).caveats == (Caveat("collapse", "It has collapsed."),)


def test_a_sidecar_is_used_only_for_the_bytes_that_it_describes(one_fake_gpu, capsys):
    build()
    whole = ENGINE.read_bytes()
    Path("latest.engine").symlink_to(ENGINE)
    assert read_sidecar(Path("latest.engine")).engine_bytes == len(whole)
    for other in (whole[:100] + bytes(1000), whole[:-1]):
        ENGINE.write_bytes(other)
        assert read_sidecar(ENGINE) is None
        said = capsys.readouterr().err
        assert "describes another engine" in said
        assert f"had {len(whole):,} bytes, and this has {len(other):,}" in said
    ENGINE.write_bytes(whole)
    sidecar = Path("m.engine.json")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"untrained": "no"}))
    with pytest.raises(BinfeedError, match=r"m\.engine\.json is damaged.* or remove it"):
        find_model(str(ENGINE))
    sidecar.unlink()
    assert find_model(str(ENGINE)).metadata is None


def test_bench_builds_once_for_each_model_gpu_version_and_set_of_options(one_fake_gpu):
    def builds(gpu=0, **options):
        before = len(builder.workshop.builds)
        options = one_fake_gpu.options(**{"batch_sizes": (1, 8)} | options)
        path = cached_engine(read_onnx_file(Path("m.onnx")), Device(gpu), options)
        assert read_sidecar(path)
        return len(builder.workshop.builds) - before

    assert [builds(), builds(), builds(batch_sizes=[8, 1], output_name="y", cuda_graph=False)] == [1, 0, 0]
    assert [builds(batch_sizes=[8]), builds(tf32=False), builds(precision="fp16"), builds(gpu=1)] == [1] * 4
    plugin = Path(shutil.copy(_common.__file__, "plugin.so"))  # any library that loads
    assert [builds(plugins=[plugin]), builds(plugins=[plugin])] == [1, 0]
    with plugin.open("ab") as file:
        file.write(b"rebuilt")
    assert builds(plugins=[plugin]) == 1
    for engine in cache_folder("engines").glob("*.engine"):
        engine.write_bytes(engine.read_bytes()[:-1])
    assert [builds(), builds()] == [1, 0]
    one_fake_gpu.trt.__version__ = "11.5.0.1"
    assert builds() == 1
    write_classifier("m.onnx", batch=4)
    assert [builds(), builds(batch_sizes=[2])] == [1, 0]
