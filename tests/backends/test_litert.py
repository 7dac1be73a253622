"""TFLite files on the real LiteRT, against an ONNX file with the same weights and another layout."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import binfeed
from benchmarks.tflite import Graph
from binfeed.verdict.run_folder import read_run
from tests.support.images import class_folders
from tests.support.models import write_graph

KERNELS = np.random.default_rng(0).integers(-60, 60, (10, 8, 8, 3)).astype(np.float32) / 1024
STEPS = {"recipe": "resnet50", "size": 8, "time_budget": 0}


def write_tflite(path, form="float32", batch=-1):
    """A convolution that gives 10 scores. `form` is a type to compute in, float16 weights, or dynamic."""
    graph, middle = Graph(), 128 if form == "uint8" else 0
    if form in ("int8", "uint8"):
        dtype, scale_in, scale_out = form, (0.021, middle - 14), (0.03, middle + 3)
        kernels = graph.constant((KERNELS * 1024 + middle).astype(form), (1 / 1024, middle))
        biases = graph.constant(np.zeros(10, np.int32), (0.021 / 1024, 0))
    else:
        dtype, scale_in, scale_out, biases = "float32", None, None, graph.constant(np.zeros(10, np.float32))
        if form == "float16":
            half = graph.constant(KERNELS.astype(np.float16))
            kernels = graph.operator("DEQUANTIZE", [half], graph.tensor(KERNELS.shape, "float32"))
        elif form == "dynamic":
            kernels = graph.constant((KERNELS * 1024).astype(np.int8), (1 / 1024, 0))
        else:
            kernels = graph.constant(KERNELS)
    pixels = graph.tensor((batch, 8, 8, 3), dtype, scale_in)
    scores = graph.convolution([pixels, kernels, biases], graph.tensor((batch, 1, 1, 10), dtype, scale_out))
    flat = graph.operator(
        "RESHAPE", [scores, graph.constant(np.int32([-1, 10]))], graph.tensor((batch, 10), dtype, scale_out)
    )
    return graph.write(Path(path), [pixels], [flat])


@pytest.fixture(autouse=True)
def _reference():
    class_folders(Path("photos"), {"a": 11})
    Path("photos/a").rename("flat")
    write_graph(
        "float.onnx",
        [
            helper.make_node("Conv", ["input", "kernels"], ["map"]),
            helper.make_node("Flatten", ["map"], ["scores"]),
        ],
        inputs={"input": ("float32", ["batch", 3, 8, 8])},
        outputs={"scores": ("float32", ["batch", 10])},
        weights={"kernels": KERNELS.transpose(0, 3, 1, 2)},
    )


def outputs(result):
    return next(iter(read_run(result.folder).outputs.values()))


@pytest.mark.parametrize("batch", [1, -1])
@pytest.mark.parametrize(
    ("form", "precision", "error"),
    [
        ("float32", "float32", 1e-5),
        ("float16", "float32 (float16 weights)", 1e-5),
        ("dynamic", "dynamic int8", 0.03),
        ("int8", "int8", 0.04),
        ("uint8", "uint8", 0.04),
    ],
)
def test_each_side_gets_the_same_values_in_its_own_form(form, precision, error, batch):
    port = write_tflite("port.tflite", form, batch)
    result = binfeed.validate("flat", port, reference="float.onnx", max_error=0.5, **STEPS)
    run = read_run(result.run.folder).run
    assert (result.verdict, run.backend, run.precision) == ("PASS", "litert", precision)
    assert run.results[0].batch_size == (1 if batch == 1 else 16)
    np.testing.assert_allclose(outputs(result.run), outputs(result.reference), atol=error)


@pytest.mark.parametrize("form", ["float32", "int8", "uint8"])
@pytest.mark.parametrize(
    "steps", [{"layout": "nhwc"}, {"dtype": "uint8"}, {"dtype": "uint8", "layout": "nhwc"}]
)
def test_any_form_of_set_gives_the_same_outputs(form, steps):
    port = write_tflite("port.tflite", form)
    plain, other = (
        binfeed.bench("flat", port, out=name, **STEPS | each) for name, each in (("a", {}), ("b", steps))
    )
    np.testing.assert_array_equal(outputs(plain), outputs(other))


def test_a_set_may_be_quantised_as_the_file_is_and_no_other_way(run):
    port, words = (
        write_tflite("port.tflite", "int8"),
        ("flat", "--recipe", "resnet50", "--size", 8, "--layout", "nhwc"),
    )
    run("preprocess-images", *words, "--quantize", port, "-o", "own")
    run("preprocess-images", *words, "--quantize", "0.03,0", "-o", "other")
    options = {"reference": "float.onnx", "max_error": 0.5, "time_budget": 0}
    with pytest.raises(binfeed.BinfeedError, match="would not cover that loss"):
        binfeed.validate("own", port, **options)
    result = binfeed.validate("own", port, accept="quantised-inputs", **options)
    np.testing.assert_array_equal(outputs(result.run), outputs(binfeed.bench("flat", port, **STEPS)))
    np.testing.assert_allclose(outputs(result.run), outputs(result.reference), atol=0.016)
    assert "again with --quantize 0.021,-14" in run("bench", "other", "--model", port, ok=False).stderr


def test_flags_for_the_ports_form_leave_the_reference_its_own_values():
    port = write_tflite("port.tflite", "int8")
    plain, flagged = (
        binfeed.validate("flat", port, reference="float.onnx", out=name, **STEPS | form)
        for name, form in (("a", {}), ("b", {"quantize": port, "layout": "nhwc"}))
    )
    np.testing.assert_array_equal(outputs(plain.reference), outputs(flagged.reference))


@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_a_devices_outputs_are_read_by_the_files_own_type_and_scale(run, suffix):
    port = write_tflite("port.tflite", "uint8")
    run("preprocess-images", "flat", "--recipe", "resnet50", "--size", 8, "--batch-size", 11, "-o", "set")
    expected = outputs(binfeed.bench("set", port, time_budget=0))
    Path("result").mkdir()
    integers = np.uint8((expected / 0.03).round() + 131)
    np.save("result/test_0.npy", integers) if suffix == ".npy" else integers.tofile("result/test_0.bin")
    run("score", "result", "--batches", "set", "--model", port, "-o", "run")
    np.testing.assert_array_equal(read_run(Path("run")).outputs[11], expected)


def test_maps_are_compared_whichever_way_their_channels_lie():
    def last(batch):
        return batch.transpose(0, 2, 3, 1)

    class_folders(Path("many"), {"a": 30})
    assert binfeed.validate("many/a", last, reference=np.copy, **STEPS).verdict == "PASS"
    assert (
        binfeed.validate(
            "many/a", lambda batch: last(batch[:, ::-1]), reference=np.copy, max_error=0.01, **STEPS
        ).verdict
        == "FAIL"
    )


def test_a_float_file_can_be_the_reference():
    files = write_tflite("int8.tflite", "int8"), write_tflite("float.tflite")
    result = binfeed.validate("flat", files[0], reference=files[1], max_error=1e-4, **STEPS)
    assert (result.verdict, "LiteRT INT8" in str(result)) == ("FAIL", True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:200], "truncated or damaged"), (lambda data: b"<html>" * 9, "not a TFLite")],
)
def test_a_bad_file_is_named_as_what_it_should_be(damage, message):
    path = write_tflite("port.tflite")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(binfeed.BinfeedError, match=message):
        binfeed.bench("flat", path, **STEPS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "no device 'cuda'"),
        ({"precision": "fp16"}, "does not apply"),
        ({"size": 9}, "does not fit"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(binfeed.BinfeedError, match=message):
        binfeed.bench("flat", write_tflite("port.tflite"), **STEPS | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "verdict", "found"), [("float16", "INCONCLUSIVE", 29.27), ("int8", "FAIL", 1.84)]
)
def test_yolox(coco, yolox_nano, form, verdict, found):
    if not (port := yolox_nano.with_name(f"yolox_nano_{form}_quantize.tflite")).exists():
        pytest.skip(f"needs {port}")
    options = {"labels": coco / "json/instances_train2017.json", "recipe": "yolox", "decoder": "yolox"}
    result = binfeed.validate(coco / "json/train2017", port, reference=yolox_nano, time_budget=0, **options)
    assert (result.verdict, "looks clipped" in str(result)) == (verdict, form == "int8")
    assert 100 * result.run.figures["map"] == pytest.approx(found, abs=0.1)
