"""ONNX Runtime's CPU kernels mostly compute float16 nodes in float32, which would hide an overflow.

So the small graphs also run on onnx's reference evaluator, which rounds after every node as a GPU does.
"""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from binfeed.core.errors import BinfeedError
from binfeed.recipes.catalog import BUILT_IN
from binfeed.runtime.models.fp16 import cached_fp16
from binfeed.runtime.models.hub import WeightsUnavailableError
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.onnx import import_onnxruntime, read_onnx_file
from binfeed.verdict.run_folder import read_run
from tests.support.models import write_classifier, write_graph
from tests.support.quantised import write_quantised


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def graph(path, nodes, shape, out_shape=None, **weights):
    inputs, outputs = {"x": ("float32", shape)}, {"y": ("float32", out_shape or shape)}
    return write_graph(path, nodes, inputs=inputs, outputs=outputs, weights=weights)


def converted(path):
    return cached_fp16(read_onnx_file(path)).path


def on_onnxruntime(path, batch):
    session = import_onnxruntime().InferenceSession(str(path))
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


def assert_close_in_half(path, batch, tolerance=5e-3):
    """Gives the converted model."""
    expected, model = on_onnxruntime(path, batch), onnx.load(converted(path))
    onnx.checker.check_model(model, full_check=True)
    rounded = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: batch})[0]
    for actual in (on_onnxruntime(converted(path), batch), rounded):
        assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
        assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
    return model


def test_the_operators_of_volo_run_in_float16(tmp_path):
    nodes = [
        make_node("ConvTranspose", ["x", "kernel"], ["folded"], group=4, strides=[2, 2]),
        make_node("AveragePool", ["folded"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("LayerNormalization", ["pooled", "gain", "bias"], ["normed"]),
        make_node("MatMul", ["normed", "weights"], ["scores"]),
        make_node("Softmax", ["scores"], ["attention"]),
        make_node("MatMul", ["attention", "normed"], ["mixed"]),
        make_node("Erf", ["mixed"], ["bent"]),
        make_node("Mul", ["mixed", "bent"], ["y"]),
    ]
    weights = {"kernel": noise(4, 1, 2, 2), "gain": noise(8), "bias": noise(8), "weights": noise(8, 8) / 3}
    model = assert_close_in_half(
        graph(tmp_path / "m.onnx", nodes, [2, 4, 8, 8], **weights), noise(2, 4, 8, 8)
    )
    assert {tensor.data_type for tensor in model.graph.initializer} == {TensorProto.FLOAT16}
    assert [node.op_type for node in model.graph.node] == ["Cast", *(node.op_type for node in nodes), "Cast"]


@pytest.mark.parametrize("square", [("Pow", ["centred", "two"]), ("Mul", ["centred", "centred"])])
def test_a_norm_that_is_spelled_out_does_not_overflow(tmp_path, square):
    nodes = [
        make_node("ReduceMean", ["x", "last"], ["mean"]),
        make_node("Sub", ["x", "mean"], ["centred"]),
        make_node(*square, ["squares"]),
        make_node("ReduceMean", ["squares", "last"], ["variance"]),
        make_node("Constant", [], ["epsilon"], value_float=1e-12),
        make_node("Add", ["epsilon", "variance"], ["safe"]),
        make_node("Sqrt", ["safe"], ["deviation"]),
        make_node("Div", ["centred", "deviation"], ["y"]),
    ]
    path = graph(tmp_path / "m.onnx", nodes, [2, 16], last=np.array([-1]), two=np.array(2, np.float32))
    assert_close_in_half(path, noise(2, 16) * 1000)


def test_constants_beyond_float16_are_not_clipped(tmp_path, capsys):
    nodes = [make_node("Div", ["x", "large"], ["small"], name="shrink"), make_node("Relu", ["small"], ["y"])]
    path = graph(tmp_path / "m.onnx", nodes, [2, 4], large=np.full(4, 1e6, np.float32))
    assert_close_in_half(path, noise(2, 4) * 1e6)
    assert "Kept 1 node in float32, for constants beyond float16's range: shrink." in capsys.readouterr().err


def test_the_scales_of_a_resize_keep_their_digits(tmp_path):
    scales = numpy_helper.from_array(np.array([1, 1 / 3], np.float32))  # 1/3 rounds down in float16
    nodes = [
        make_node("Constant", [], ["scales"], value=scales),
        make_node("Resize", ["x", "", "scales"], ["y"]),
    ]
    assert_close_in_half(graph(tmp_path / "m.onnx", nodes, [2, 9], [2, 3]), noise(2, 9))


def test_an_old_file_with_weights_among_its_inputs_and_outside_it(tmp_path):
    path = graph(tmp_path / "m.onnx", [make_node("MatMul", ["x", "w"], ["y"])], [2, 4], w=noise(4, 4))
    model = onnx.load(path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", TensorProto.FLOAT, [4, 4]))
    model.ir_version, model.opset_import[0].version = 3, 8
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert [(each.name, each.shape) for each in read_onnx_file(path).inputs] == [("x", (2, 4))]
    assert_close_in_half(path, noise(2, 4))
    assert read_onnx_file(converted(path)).external_data == ()


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_types_batch_and_recipe_are_kept(tmp_path, dtype):
    path = write_classifier(tmp_path / "m.onnx", dtype=dtype, recipe=BUILT_IN["resnet18"], untrained=True)
    assert_close_in_half(path, np.abs(noise(3, 3, 8, 8) * 40).astype(dtype))
    file = read_onnx_file(converted(path))
    assert (file.weight_type, file.recipe, file.untrained) == ("float16", BUILT_IN["resnet18"], True)
    assert [(each.name, each.shape) for each in file.inputs] == [("input", (None, 3, 8, 8))]


def test_a_model_is_converted_once_and_again_when_it_or_the_copy_changes(tmp_path):
    path = write_classifier(tmp_path / "once.onnx")
    first = converted(path)
    content, inode = first.read_bytes(), first.stat().st_ino
    assert converted(path).stat().st_ino == inode
    assert converted(first) == first
    middle = len(content) // 2  # among the weights, so that the file still loads
    for damaged in (content[:100], content[:middle] + bytes(8) + content[middle + 8 :]):
        first.write_bytes(damaged)
        assert converted(path).read_bytes() == content
    assert cached_fp16(read_onnx_file(path), ["MatMul:logits"]).weight_type == "float32"
    assert converted(write_classifier(path, classes=3)) != first


def test_export_model_converts_all_but_the_nodes_to_keep(run):
    export = ["export-model", "test_resnet", "--untrained", "-o", "m.onnx", "--keep-float", "node_linear"]
    assert run(*export, ok=False).exit_code == 2
    assert "before its conversion to float16" in run(*export, "--precision", "fp16").stdout
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]
    model = onnx.load("m.onnx")
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    weighted = {(n.op_type, types[n.input[1]]) for n in model.graph.node if n.op_type in ("Conv", "Gemm")}
    assert weighted == {("Conv", TensorProto.FLOAT16), ("Gemm", TensorProto.FLOAT)}
    assert read_onnx_file(Path("m.onnx")).origin.name.startswith("test_resnet")


def test_what_cannot_be_converted_is_refused(tmp_path, monkeypatch):
    with pytest.raises(BinfeedError, match="has Q/DQ nodes"):
        converted(write_quantised(tmp_path / "q.onnx"))
    mixed = graph(tmp_path / "bad.onnx", [make_node("Add", ["x", "i"], ["y"])], [2, 4], i=np.arange(4))
    with pytest.raises(BinfeedError, match=r"Cannot convert .*bad\.onnx to float16: .*Add"):
        converted(mixed)
    monkeypatch.setattr("binfeed.runtime.models.onnx.LARGEST_FILE", 1000)
    with pytest.raises(BinfeedError, match=r"conversion to float16 takes 1\.0 kB"):
        converted(write_classifier(tmp_path / "large.onnx"))


@pytest.mark.integration
def test_real_photos_keep_their_classes(run, photos):
    try:
        model = find_model("resnet18.a1_in1k")
    except WeightsUnavailableError:
        pytest.skip("needs the Hugging Face Hub")
    for folder in sorted(path for path in photos.iterdir() if path.is_dir())[::5]:
        shutil.copytree(folder, Path("photos", folder.name))
    options = ["--backend", "onnxruntime", "--device", "cpu", "--batch-size", 8, "--time-budget", 0]
    for precision in ("fp32", "fp16"):
        run("bench", "photos", "--model", model.name, *options, "--precision", precision, "-o", precision)
    single, halved = (read_run(Path(precision)).outputs[8] for precision in ("fp32", "fp16"))
    assert 0 < np.abs(halved - single).max() < 0.01 * np.abs(single).max()
    assert np.array_equal(halved.argmax(axis=1), single.argmax(axis=1))
