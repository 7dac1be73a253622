"""Each failure gives one message, through the real command."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from binfeed.core.doubts import DoubtError, accepting
from binfeed.runtime.backends.devices import gpu_names
from tests.support.engines import SAMPLE, batches, fake_engine, opened, write_three_outputs
from tests.support.fake_gpu import builder
from tests.support.fake_gpu.device import OUT_OF_MEMORY
from tests.support.models import write_classifier, write_graph
from tests.support.sets import write_arrays


@pytest.fixture(scope="module")
def batch_set(tmp_path_factory):
    return write_arrays(tmp_path_factory.mktemp("refusals") / "set", *batches(5)).path


@pytest.fixture
def refusal(run, batch_set):
    def message(model, *flags, code=1):
        result = run("bench", batch_set, "--model", model, *flags, ok=False)
        assert (result.exit_code, result.stderr.count("Error:")) == (code, 1), result.stderr
        assert not list(Path().glob("out/runs/*"))
        return result.stderr

    return message


@pytest.mark.skipif(bool(gpu_names()), reason="needs a machine without a GPU")
def test_on_this_machine_with_no_double(refusal):
    assert "TensorRT needs" in refusal(write_classifier("m.onnx"), "--backend", "tensorrt")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"has_driver": False}, "needs NVIDIA's driver"), ({"names": []}, "the driver sees none")],
)
def test_no_driver_or_no_gpu(one_fake_gpu, refusal, change, message):
    vars(one_fake_gpu.device).update(change)
    assert message in refusal(fake_engine(one_fake_gpu))


@pytest.mark.parametrize("version", ["8.6.1", "10.0.1", "12.0.0"])
def test_an_unsupported_tensorrt(one_fake_gpu, refusal, version):
    one_fake_gpu.trt.__version__ = version
    assert f"10.1 to 11, and this is {version}" in refusal(fake_engine(one_fake_gpu))


@pytest.mark.parametrize(
    ("module", "message"),
    [("tensorrt", "needs the [tensorrt] extra"), ("pycuda.driver", "pip install pycuda")],
)
def test_a_missing_package(one_fake_gpu, refusal, module, message):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        assert message in refusal(fake_engine(one_fake_gpu), "--cuda-adapter", "pycuda")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("select", 35, "CUDA does not start on cuda:0: CUDA driver version is insufficient"),
        ("select", OUT_OF_MEMORY, "out of memory before anything is loaded"),
        ("create engine", OUT_OF_MEMORY, "cannot load m.engine: the GPU is out of memory"),
        ("create execution context", OUT_OF_MEMORY, "execution context: the GPU is out of memory"),
        (
            "create device memory",
            OUT_OF_MEMORY,
            "Out of memory on Fake GPU: beyond its weights, m.engine needs",
        ),
        ("create pinned memory", OUT_OF_MEMORY, "pinned host memory"),
    ],
)
def test_a_device_that_cannot_serve(fake_gpu, refusal, call, error, message):
    fake_gpu.device.fail(call, error)
    assert message in refusal(fake_engine(fake_gpu), *fake_gpu.flags)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"version": "8.6.1.6"}, "another version of TensorRT built it. Build it again here"),
        ({"compute_capability": [7, 5]}, "it is for another kind of GPU"),
        ({"plugins": ["libabsent.so"]}, "Pass the plugin's library with --plugin"),
        ({"dla": True}, "Pass --dla-core"),
        ({"formats": {"input": "HWC8"}}, "input of m.engine has the format HWC8"),
        ({"formats": {"input": "CHW4"}}, "8,8,4]"),
        ({"formats": {"logits": "CHW4"}}, "logits of m.engine has the format CHW4"),
        ({"formats": {"logits": "CHW32"}}, "logits of m.engine has the format CHW32"),
        ({"dtypes": {"input": "BF16"}}, "input of m.engine is BF16, a type that NumPy lacks"),
        ({"dtypes": {"logits": "FP8"}}, "logits of m.engine is FP8, a type that NumPy lacks"),
        ({"locations": {"logits": "HOST"}}, "is a shape tensor"),
        ({"data_dependent": ["logits"]}, "depends on the data"),
    ],
)
def test_an_engine_that_cannot_be_used(one_fake_gpu, refusal, extras, message):
    assert message in refusal(fake_engine(one_fake_gpu, **extras))


def test_uint8_q_dq_nodes_are_taken_only_for_dla(one_fake_gpu, run):
    builder.workshop.dla_cores = 1
    scaled, tensor = ["scale", "zero"], ("float32", ["batch", 4])
    nodes = [
        helper.make_node("QuantizeLinear", ["x", *scaled], ["q"]),
        helper.make_node("DequantizeLinear", ["q", *scaled], ["y"]),
    ]
    weights = {"scale": np.array(0.1, "f4"), "zero": np.array(128, "u1")}
    write_graph("m.onnx", nodes, inputs={"x": tensor}, outputs={"y": tensor}, weights=weights)
    assert "UINT8" in run("build-engine", "m.onnx", "-o", "m.engine", ok=False).stderr
    assert "uint8 (Q/DQ" in run("build-engine", "m.onnx", "-o", "m.engine", "--dla-core", 0).stdout


def test_a_chw4_input_of_more_than_four_channels(one_fake_gpu, refusal):
    wide = write_graph(
        "wide.onnx",
        [helper.make_node("Flatten", ["input"], ["rows"])],
        inputs={"input": ("float32", [1, 5, 2, 2])},
        outputs={"rows": ("float32", [1, 20])},
    )
    assert "up to four channels" in refusal(fake_engine(one_fake_gpu, wide, formats={"input": "CHW4"}))


def test_what_plugins_log_is_not_blamed_for_a_truncated_engine(one_fake_gpu, refusal):
    def register(logger, namespace):
        logger.log(logger.Severity.ERROR, "Could not register plugin creator - ::Mine version 1")
        return True

    one_fake_gpu.trt.init_libnvinfer_plugins = register
    engine = fake_engine(one_fake_gpu)
    engine.write_bytes(engine.read_bytes()[:-9])
    assert "it is truncated" in refusal(engine)


def test_unused_outputs_may_be_of_any_kind(one_fake_gpu, run, batch_set):
    odd = {"dtypes": {"rows": "BF16"}, "formats": {"index": "CHW4"}, "data_dependent": ["index"]}
    engine = fake_engine(one_fake_gpu, write_three_outputs(), **odd)
    said = run("bench", batch_set, "--model", engine, "--time-budget", 0).stderr
    assert "Using negated." in said
    assert "Outputs left out: index has the format CHW4; rows is BF16, a type that NumPy lacks." in said


def test_rows_that_a_dla_core_may_pad_are_a_doubt(one_fake_gpu):
    one_fake_gpu.device.dla_cores = 2
    source = write_classifier("m.onnx", dtype="int8")  # a row has 32 bytes
    engine = fake_engine(one_fake_gpu, source, formats={"input": "CHW4"})
    with pytest.raises(DoubtError, match="--accept dla-padding"), opened(one_fake_gpu, engine):
        pass
    with accepting(["dla-padding"]), opened(one_fake_gpu, engine) as session:
        assert [each.name for each in session.caveats] == ["dla-padding"]


def test_an_engine_with_two_inputs_or_no_batch_in_its_output(one_fake_gpu, refusal):
    tensor = ("float32", [4, *SAMPLE])
    add, total = helper.make_node("Add", ["a", "b"], ["c"]), helper.make_node("ReduceSum", ["a"], ["c"])
    write_graph("two.onnx", [add], inputs={"a": tensor, "b": tensor}, outputs={"c": tensor})
    write_graph("sum.onnx", [total], inputs={"a": tensor}, outputs={"c": ("float32", [1, 1, 1, 1])})
    assert "has 2 inputs (a, b)" in refusal(fake_engine(one_fake_gpu, "two.onnx"))
    assert "not a row for each sample" in refusal(fake_engine(one_fake_gpu, "sum.onnx"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "The engine m.plan does not exist"),
        (b"", "The engine m.plan is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<html>" * 9, "it is not an engine"),
    ],
)
def test_a_file_that_is_no_engine(one_fake_gpu, refusal, content, message):
    if content is not None:
        Path("m.plan").write_bytes(content)
    assert message in refusal("m.plan")


def test_an_engine_of_binfeed_s_names_the_version_that_built_it(one_fake_gpu, run, refusal):
    run("build-engine", write_classifier("m.onnx"), "-o", "m.engine")
    one_fake_gpu.trt.__version__ = one_fake_gpu.trt.Runtime._version = "11.9.0"
    assert "TensorRT 11.9.0 cannot load m.engine: TensorRT 11.4.0.106 built it" in refusal("m.engine")


def test_plugins(one_fake_gpu, run, refusal, batch_set):
    engine = fake_engine(one_fake_gpu, plugins=["libscores.so"])
    assert "does not exist" in refusal(engine, "--plugin", "libscores.so")
    assert "The plugin m.onnx does not load" in refusal(engine, "--plugin", "m.onnx")
    shutil.copy(np.fft._pocketfft_umath.__file__, "libscores.so")  # any shared library will do
    run("bench", batch_set, "--model", engine, "--plugin", "libscores.so", "--time-budget", 0)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (
            "m.onnx",
            "--backend onnxruntime --plugin p.so",
            "--plugin does not apply to the onnxruntime backend",
        ),
        ("m.onnx", "--backend onnxruntime --dla-core 0", "--dla-core does not apply"),
        ("m.onnx", "--backend onnxruntime --no-cuda-graph", "--no-cuda-graph does not apply"),
        ("m.onnx", "--backend onnxruntime --cuda-adapter pycuda", "--cuda-adapter does not apply"),
        ("m.onnx", "--backend tensorrt --device cpu", "needs an NVIDIA GPU, and the device is cpu"),
        ("m.onnx", "--dla-core 0 --device cpu", "needs an NVIDIA GPU, and the device is cpu"),
        (
            "m.engine",
            "--backend onnxruntime",
            "is a TensorRT engine, which the onnxruntime backend cannot run",
        ),
        ("m.engine", "--precision fp16", "--precision is settled when an engine is built"),
        ("m.engine", "--no-tf32", "--no-tf32 is settled"),
    ],
)
def test_options_that_do_not_apply(one_fake_gpu, refusal, model, flags, message):
    fake_engine(one_fake_gpu)
    assert message in refusal(model, *flags.split(), code=2)


@pytest.mark.parametrize("flags", ["--no-cuda-graph", "--dla-core 0"])
def test_options_that_torch_lacks(run, flags):
    folder = Path("images")
    folder.mkdir()
    arguments = f"--model resnet18 --untrained --backend torch {flags}".split()
    assert "does not apply to the torch backend" in run("bench", folder, *arguments, ok=False).stderr
