"""A sample's geometry leads from its tensor back to its picture, in a set and in a run."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed import BinfeedError, open_batches
from binfeed.verdict.run_folder import read_run
from tests.support.models import write_classifier

PICTURES = {"a/tall.png": (150, 90), "a/wide.png": (80, 200), "b/small.png": (40, 44)}


def spot(height, width):
    """Off centre, and inside every crop."""
    return int(height * 0.45), int(width * 0.56)


@pytest.fixture(autouse=True)
def _photos():
    for name, size in PICTURES.items():
        pixels, (row, column) = np.zeros((*size, 3), np.uint8), spot(*size)
        pixels[row - 3 : row + 3, column - 3 : column + 3] = 255
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("photos", name))


@pytest.mark.parametrize("library", ["pillow", "opencv", "torchvision"])
@pytest.mark.parametrize("mode", ["center", "squash", "border", "first"])
def test_a_spot_in_the_tensor_is_found_again_in_the_picture(run, mode, library):
    steps = ["--size", "96,128", "--crop-mode", mode, "--resize-library", library, "--mean", 0, "--std", 1]
    run("preprocess-images", "photos", *steps, "--interpolation", "bilinear", "-o", "set")
    batch_set = open_batches("set")
    for sample, tensor in zip(batch_set.samples, next(batch_set.read(3)).data, strict=True):
        placed, light = sample.geometry, tensor[0] / tensor[0].sum()
        row, column = ((light * (places + 0.5)).sum() for places in np.indices(light.shape))
        found = (
            (row - placed.top) * placed.height / placed.box_height,
            (column - placed.left) * placed.width / placed.box_width,
        )
        assert (placed.height, placed.width) == PICTURES[sample.source]
        assert found == pytest.approx(spot(placed.height, placed.width), abs=0.2)


def test_it_survives_a_resume_and_a_rebatch_and_reaches_the_run(run):
    command = ["preprocess-images", "photos", "--size", 8, "--batch-size", 2, "-o", "set"]
    run(*command)
    samples = open_batches("set").samples
    assert [(sample.target, sample.geometry[:2]) for sample in samples] == list(
        zip([0, 0, 1], PICTURES.values(), strict=True)
    )
    for name in ("test_1.bin", ".binfeed/manifest.json", ".binfeed/geometry.jsonl"):
        Path("set", name).unlink()
    run(*command)
    run("rebatch", "set", "--batch-size", 3, "-o", "other")
    run("bench", "other", "--model", write_classifier("m.onnx", classes=2), "--time-budget", 0, "-o", "run")
    assert tuple(read_run(Path("run")).samples) == samples


def test_a_damaged_file_is_refused_and_a_copy_without_it_has_none(run):
    run("preprocess-images", "photos", "-o", "set")
    file = Path("set/.binfeed/geometry.jsonl")
    file.write_text(file.read_text().replace("150", "151"))
    with pytest.raises(BinfeedError, match=r"geometry\.jsonl"):
        list(open_batches("set").samples)
    assert "geometry.jsonl" in run("verify-dataset", "set", ok=False).output
    file.unlink()
    assert [sample.geometry for sample in open_batches("set").samples] == [None] * 3
    assert "geometry.jsonl  missing" in run("verify-dataset", "set", ok=False).stdout
    assert "geometry.jsonl is damaged" in run("preprocess-images", "photos", "-o", "set", ok=False).stderr
    run("preprocess-images", "photos", "-o", "set", "--overwrite")
    assert all(sample.geometry for sample in open_batches("set").samples)


def test_a_set_that_was_begun_without_any_is_finished_without(run):
    run("preprocess-images", "photos", "-o", "set")
    receipts = Path("set/.binfeed/receipts-all.jsonl")
    first = json.loads(receipts.read_text().splitlines()[0])
    receipts.write_text(json.dumps({"file": first["file"], "checksum": first["checksum"]}) + "\n")
    for name in ("manifest.json", "geometry.jsonl"):
        Path("set/.binfeed", name).unlink()
    run("preprocess-images", "photos", "-o", "set")
    assert [sample.geometry for sample in open_batches("set").samples] == [None] * 3
