"""The recipe yolo against Ultralytics' own preprocessing, from the file on, and compare-inputs on photos."""

import json
import random
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import binfeed
from tests.slow.check_inputs import copy_photos
from tests.support.letterbox import ROUNDINGS, letterboxed, odd_pictures
from tests.support.preprocessors import write_tensors


@pytest.fixture
def data(photos):
    odd_pictures(folder := Path("images").absolute())
    for number, photo in enumerate(sorted(photos.glob("*/*"))[::5]):
        shutil.copyfile(photo, folder / f"photo{number}.jpg")
    return folder


def our_tensors(run, data, *flags):
    run("preprocess-images", data, "-o", "set", "--recipe", "yolo", *flags)
    return {batch.sources[0]: batch.data[0] for batch in binfeed.open_batches("set")}


@pytest.mark.parametrize("size", [(640, 640), (64, 64), (224, 416)])
def test_yolo_is_what_predict_gives_a_model_of_fixed_size(run, data, ultralytics, size):
    ours = our_tensors(run, data, "--size", f"{size[0]},{size[1]}")
    model = ultralytics.YOLO("yolo11n.yaml")
    model.predict(np.zeros((*size, 3), np.uint8), imgsz=size, rect=False, device="cpu", verbose=False)
    model.predictor.setup_source(str(data))
    for [path], pictures, _ in model.predictor.dataset:
        theirs = model.predictor.preprocess(pictures).numpy()
        assert theirs.tobytes() == ours.pop(Path(path).name).tobytes(), path
    assert not ours


def test_the_ceiling_is_what_validation_gives_it(run, data, ultralytics):
    from ultralytics.data import YOLODataset

    for thin in ("128x5.jpg", "128x7.jpg", "1x300.jpg"):  # it leaves out those below 10 pixels
        (data / thin).unlink()
    ours = our_tensors(run, data, "--resize-rounding", "ceil", "--dtype", "uint8")
    for sample in YOLODataset(str(data), data={"names": {0: "a"}, "channels": 3}, imgsz=640, augment=False):
        assert np.array_equal(sample["img"], ours.pop(Path(sample["im_file"]).name)), sample["im_file"]
    assert not ours


@pytest.mark.parametrize("seed", range(16))
def test_compare_inputs_finds_a_letterbox_among_other_mistakes(run, photos, monkeypatch, seed):
    monkeypatch.setenv("BINFEED_TEST_DATA", str(photos.parent))
    copy_photos(chance := random.Random(seed), Path("data"))
    own = chance.choice(["resnet50", "resnet50", "yolo --size 320", "yolox --size 224"])
    run("preprocess-images", "data", "-o", "set", "--recipe", *own.split())
    names = binfeed.open_batches("set").sources
    choices = (
        [(224, 224), (320, 320)],
        [*ROUNDINGS],
        ["center", "top-left"],
        [(0, 0, 0), (128,) * 3, (9, 90, 200)],
    )
    how = list(map(chance.choice, choices))
    tensors = np.stack([letterboxed(cv2.imread(f"data/{name}"), *how) for name in names])
    tensors = chance.choice([tensors, tensors.transpose(0, 3, 1, 2)[:, ::-1]])
    tensors = chance.choice([tensors, tensors / np.float32(255), np.float16(tensors / np.float32(128) - 1)])
    order = chance.sample(range(len(names)), len(names)) if seed % 2 else range(len(names))
    write_tensors("theirs", tensors[order], names, "batches.bin", 1)
    found = json.loads(run("compare-inputs", "set", "theirs", "--data", "data", "--json", ok=False).stdout)
    assert found["exact"], (own, how, tensors.shape, tensors.dtype, found["unproven"])
    assert (found["recipe"]["crop_mode"], found["recipe"]["pad_position"]) == ("letterbox", how[2])
    run("preprocess-images", "data", "-o", "again", *found["flags"])
    assert np.array_equal(next(binfeed.open_batches("again").read(len(names))).data, tensors)
