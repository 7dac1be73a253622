"""The openvino backend and IR files, on OpenVINO's real CPU device."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from binfeed import open_batches
from binfeed.core.errors import BinfeedError
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.backends import openvino
from binfeed.runtime.backends.choose import backends_to_try, open_session
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.calibration_samples import SAMPLES_KEY, fingerprints
from binfeed.runtime.models.kinds import find_model
from binfeed.verdict.run_folder import read_run
from tests.support.models import classifier_logits, write_classifier, write_graph
from tests.support.sets import write_arrays

DATA = np.random.default_rng(0).standard_normal((7, 3, 8, 8), np.float32)
RECIPE = ImageRecipe(name="small", size=(8, 8))


@pytest.fixture
def bench(run):
    write_classifier("m.onnx", recipe=RECIPE)
    write_arrays(Path("set"), DATA, classifier_logits(DATA).argmax(1), recipe=RECIPE.to_json())
    return lambda model, *words, ok=True: run(
        "bench", "set", "--model", model, "--time-budget", 0, "-o", "run", *words, ok=ok
    )


def write_ir(source, path, compressed=False):
    library = openvino._import_openvino()
    library.save_model(library.convert_model(source), path, compress_to_fp16=compressed)


@pytest.mark.parametrize("fixed_batch", [None, 3])
def test_an_onnx_file_gives_the_models_own_outputs(bench, run, fixed_batch):
    write_classifier("m.onnx", batch=fixed_batch)
    bench("m.onnx", "--backend", "openvino", "--batch-size", 3)
    stored = read_run(Path("run"))
    assert stored.outputs[3] == pytest.approx(classifier_logits(DATA), abs=1e-4)
    assert (stored.run.backend, stored.run.device, stored.run.precision) == ("openvino", "cpu", "float32")
    assert "--backend openvino --device cpu" in stored.run.command


def test_an_ir_file_goes_to_openvino_and_keeps_its_recipe(bench):
    write_ir("m.onnx", "m.xml")
    assert "Chose openvino on cpu." in bench("m.xml").stderr
    assert read_run(Path("run")).outputs[4] == pytest.approx(classifier_logits(DATA), abs=1e-4)
    before = find_model("m.xml")
    assert before.recipe == RECIPE
    assert "Pass --backend openvino" in bench("m.xml", "--backend", "onnxruntime", ok=False).stderr
    Path("m.bin").write_bytes(Path("m.bin").read_bytes()[:-1] + b"\x07")
    assert find_model("m.xml").sha256 != before.sha256


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: Path("m.bin").unlink(), "m.bin, which is missing"),
        (lambda: os.truncate("m.bin", 100), "OpenVINO cannot load m.xml"),
        (lambda: os.truncate("m.xml", 100), "truncated or damaged"),
        (lambda: Path("m.xml").write_text("<annotation/>"), "not an OpenVINO IR file"),
    ],
)
def test_a_damaged_ir_file_is_refused(bench, damage, cause):
    write_ir("m.onnx", "m.xml")
    damage()
    message = bench("m.xml", ok=False).stderr
    assert cause in message
    assert ".cpp" not in message


def test_an_ir_file_knows_the_samples_that_calibrated_its_source(bench):
    source = onnx.load("m.onnx")
    samples = fingerprints(open_batches("set"))[:3]
    source.metadata_props.add(key=SAMPLES_KEY, value=" ".join(samples))
    onnx.save(source, "m.onnx")
    write_ir("m.onnx", "m.xml")
    bench("m.xml")
    assert read_run(Path("run")).run.calibrated_samples == 3


def test_compressed_weights_are_computed_in_float32(bench):
    write_ir("m.onnx", "m.xml", compressed=True)
    assert 'element_type="f16"' in Path("m.xml").read_text()
    bench("m.xml")
    assert read_run(Path("run")).run.precision == "float32"


def test_the_threads_are_those_that_openvino_took(bench, monkeypatch):
    monkeypatch.setattr("binfeed.runtime.backends.session.usable_cores", lambda: 4096)
    monkeypatch.setattr("binfeed.runtime.backends.devices.usable_cores", lambda: 4096)
    with open_session(find_model("m.onnx"), backend="openvino") as session:
        assert 1 <= int(session.info.device_name.split()[-2].replace(",", "")) <= os.cpu_count()


def test_auto_leaves_openvino_out_for_a_model_that_another_backend_runs(bench):
    candidates = backends_to_try(find_model("m.onnx"), "auto", None, BackendOptions())
    assert "openvino" not in [backend.name for backend, _ in candidates]
    assert "Use cpu, cuda or cuda:N" in bench("m.onnx", "--device", "gpu", ok=False).stderr


def test_device_names(bench):
    names = [openvino.BACKEND.devices(text)[0].name for text in (None, "gpu", "GPU.1", "gpu:1", "npu")]
    assert names == ["CPU", "GPU", "GPU.1", "GPU.1", "NPU"]
    assert "Use cpu, gpu" in bench("m.onnx", "--backend", "openvino", "--device", "cuda", ok=False).stderr
    absent = bench("m.onnx", "--backend", "openvino", "--device", "gpu:99", ok=False)
    assert "OpenVINO has no device gpu:99 here, only cpu" in absent.stderr


def test_float16_is_computed_or_refused(bench):
    has_it = "FP16" in openvino._core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    result = bench("m.onnx", "--backend", "openvino", "--precision", "fp16", ok=has_it)
    assert ("float16" if has_it else "cannot compute in fp16") in result.output


def test_outputs_are_chosen_by_name_and_outlive_the_next_call():
    shape = ["batch", 2]
    write_graph(
        "two.onnx",
        [make_node("Neg", ["x"], ["minus"]), make_node("Abs", ["x"], ["size"])],
        inputs={"x": ("float32", shape)},
        outputs={"minus": ("float32", shape), "size": ("float32", shape)},
    )
    options = BackendOptions(output_name="size")
    with open_session(find_model("two.onnx"), backend="openvino", options=options) as session:
        first = session.main_output(np.array([[1, -2]], np.float32))
        session.main_output(np.zeros((1, 2), np.float32))
        assert first.tolist() == [[1, 2]]
        with pytest.raises(BinfeedError, match="The model takes float32"):
            session.main_output(np.zeros((1, 3), np.float32))


def test_telemetry_is_off_before_openvino_is_imported():
    Path("openvino.py").write_text("import os\nprint(os.environ['OPENVINO_TELEMETRY_OPTOUT'])")
    code = "from binfeed.runtime.backends.openvino import _import_openvino; _import_openvino()"
    env = os.environ | {"PYTHONPATH": os.getcwd(), "OPENVINO_TELEMETRY_OPTOUT": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1\n"
