import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.engines import SAMPLE, fake_engine, profile, write_three_outputs
from tests.support.models import write_graph

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(6, -1).astype(np.float32)


@pytest.fixture
def bench(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "cache"))
    for index, image in enumerate(PIXELS):
        image.tofile(f"{index}.rgb8")
    Path("list.txt").write_text("".join(f"{index}.rgb8\n" for index in range(6)))
    Path("names.txt").write_text("thing\n" * ROWS.shape[1])
    Path("val.txt").write_text("".join(f"{index}.JPEG {row.argmin()}\n" for index, row in enumerate(ROWS)))
    usual = {
        "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR": ".",
        "CK_ENV_DATASET_IMAGENET_PREPROCESSED_SUBSET_FOF": "list.txt",
        "CK_CAFFE_IMAGENET_SYNSET_WORDS_TXT": "names.txt",
        "ML_MODEL_IMAGE_HEIGHT": str(SAMPLE[1]),
        "ML_MODEL_IMAGE_WIDTH": str(SAMPLE[2]),
        "ML_MODEL_SUBTRACT_MEAN": "NO",
        "CK_BATCH_SIZE": "3",
        "CK_BATCH_COUNT": "2",
    }
    return lambda model, ok=True, **more: run(
        "bench-ck", env=usual | more | {"CK_ENV_TENSORRT_MODEL_FILENAME": str(model)}, ok=ok
    )


def write_echo(dtype, shape):
    nodes = [
        helper.make_node("Cast", ["input"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["rows"]),
    ]
    outputs = {"rows": ("float32", [shape[0], "values"])}
    return write_graph("echo.onnx", nodes, inputs={"input": (dtype, shape)}, outputs=outputs)


def results():
    return np.array([np.loadtxt(f"predictions/{index}.rgb8.txt") for index in range(6)])


def test_an_engine_gives_its_last_output_or_the_one_named(gpu, bench):
    engine = gpu.build(write_three_outputs(), profile(1, 4))
    assert "tensorrt on cuda:0" in bench(engine, CUDA_DEVICE="0").stdout
    assert np.array_equal(results(), -ROWS)
    assert json.loads(Path("tmp-ck-timer.json").read_text())["accuracy_top1"] == 1
    bench(engine, CK_ENV_ONNX_MODEL_OUTPUT_LAYER_NAME="rows")
    assert np.array_equal(results(), ROWS)


def test_an_onnx_file_is_built_for_the_padded_batch(gpu, bench):
    said = bench(write_three_outputs(), ML_MODEL_USE_DLA="YES", ML_MODEL_MAX_BATCH_SIZE="8").stdout
    assert "tensorrt on cuda:0" in said
    assert np.array_equal(results(), -ROWS)


def test_an_open_height_and_width_are_built_as_the_variables_give_them(gpu, bench):
    model = write_echo("float32", ["batch", 3, "height", "width"])
    assert "tensorrt on cuda:0" in bench(model, ML_MODEL_IMAGE_HEIGHT="4", ML_MODEL_IMAGE_WIDTH="16").stdout
    assert np.array_equal(results(), ROWS)
    said = bench(model, ok=False, ML_MODEL_DATA_LAYOUT="NHWC").stderr
    assert "takes samples of [3,?,?], and the variables give [8,8,3]. Check ML_MODEL_DATA_LAYOUT" in said


@pytest.mark.parametrize(("rows", "channels", "height"), [("batch", 3, 4), (3, 3, 4), ("batch", 1, 12)])
def test_an_int8_engine_with_a_vectorised_input(one_fake_gpu, bench, rows, channels, height):
    sample = (channels, height, 16)
    profiles = [{"input": [(size, *sample) for size in (1, 4, 4)]}]
    model = write_echo("int8", [rows, *sample])
    engine = fake_engine(one_fake_gpu, model, profiles, formats={"input": "CHW4"})
    variables = {
        "ML_MODEL_INPUT_DATA_TYPE": "int8",
        "ML_MODEL_IMAGE_CHANNELS": str(channels),
        "ML_MODEL_IMAGE_HEIGHT": str(height),
        "ML_MODEL_IMAGE_WIDTH": "16",
        "ML_MODEL_GIVEN_CHANNEL_MEANS": "128 " * channels,
    }
    bench(engine, ML_MODEL_DATA_LAYOUT="CHW4", **variables)
    planes = PIXELS.reshape(6, -1, channels).transpose(0, 2, 1)
    assert np.array_equal(results(), planes.reshape(6, -1) - 128.0)
    assert f"{height},16,4], and the variables give" in bench(engine, ok=False, **variables).stderr


@pytest.mark.parametrize(("cores", "width", "doubted"), [(2, 8, True), (2, 16, False), (0, 8, False)])
def test_vectorised_rows_that_a_dla_core_would_pad(one_fake_gpu, bench, cores, width, doubted):
    one_fake_gpu.device.dla_cores, height = cores, 64 // width
    engine = fake_engine(one_fake_gpu, write_echo("int8", [3, 3, height, width]), formats={"input": "CHW4"})
    sides = {"ML_MODEL_IMAGE_HEIGHT": str(height), "ML_MODEL_IMAGE_WIDTH": str(width)}
    said = bench(
        engine, ML_MODEL_DATA_LAYOUT="CHW4", ML_MODEL_INPUT_DATA_TYPE="int8", ok=not doubted, **sides
    ).stderr
    assert ("--accept dla-padding" in said) == doubted
