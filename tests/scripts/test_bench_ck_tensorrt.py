import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.engines import SAMPLE, profile, write_three_outputs

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(6, -1).astype(np.float32)


@pytest.fixture
def bench(run, gpu, tmp_path, monkeypatch):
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
    return lambda model, **more: run(
        "bench-ck", env=usual | more | {"CK_ENV_TENSORRT_MODEL_FILENAME": str(model)}
    )


def results():
    return np.array([np.loadtxt(f"predictions/{index}.rgb8.txt") for index in range(6)])


def test_an_engine_gives_its_last_output_or_the_one_named(gpu, bench):
    engine = gpu.build(write_three_outputs(), profile(1, 4))
    assert "tensorrt on cuda:0" in bench(engine, CUDA_DEVICE="0").stdout
    assert np.array_equal(results(), -ROWS)
    assert json.loads(Path("tmp-ck-timer.json").read_text())["accuracy_top1"] == 1
    bench(engine, CK_ENV_ONNX_MODEL_OUTPUT_LAYER_NAME="rows")
    assert np.array_equal(results(), ROWS)


def test_an_onnx_file_is_built_for_the_padded_batch(bench):
    said = bench(write_three_outputs(), ML_MODEL_USE_DLA="YES", ML_MODEL_MAX_BATCH_SIZE="8").stdout
    assert "tensorrt on cuda:0" in said
    assert np.array_equal(results(), -ROWS)
