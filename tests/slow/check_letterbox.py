"""The recipe yolo against Ultralytics' own preprocessing, from the file on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import binfeed
from tests.support.letterbox import odd_pictures


@pytest.fixture
def ultralytics(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setattr("PIL.Image.open", pytest.importorskip("PIL.Image").open)  # which it replaces
    return pytest.importorskip("ultralytics")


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
