"""mIoU against torch's resizing and a plain count, and the verdicts on segmenters."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import binfeed
from binfeed.verdict.run_folder import read_run
from binfeed.verdict.tasks import task
from tests.support.masks import RECIPE, blind_to_the_small_class, draw_masks, segmenter, write_dataset

MASKS = draw_masks()


@pytest.fixture
def dataset():
    return write_dataset(MASKS) | RECIPE


def resized(scores, size, mode="bilinear"):
    return torch.nn.functional.interpolate(torch.tensor(scores)[None], size, mode=mode)[0].numpy()


def outside_figures(masks, predictions):
    from sklearn.metrics import accuracy_score, jaccard_score

    truth, predicted = (np.concatenate([each.ravel() for each in side]) for side in (masks, predictions))
    truth, predicted = truth[truth != 255], predicted[truth != 255]
    miou = jaccard_score(truth, predicted, labels=np.unique(truth), average="macro")
    return pytest.approx({"miou": miou, "pixel_accuracy": accuracy_score(truth, predicted)}, abs=1e-4)


def outputs_of(result):
    return next(iter(read_run(result.folder).outputs.values()))


def test_scores_are_resized_to_each_mask(dataset):
    result = binfeed.bench(model=segmenter, **dataset)
    classes = [
        resized(each, mask.shape).argmax(0) for each, mask in zip(outputs_of(result), MASKS, strict=True)
    ]
    assert result.figures == outside_figures(MASKS, classes)
    assert 0.7 < result.figures["miou"] < 0.95
    for changes in (
        {"stream": True, "batch_size": 7},
        {"model": lambda x: segmenter(x).transpose(0, 2, 3, 1)},
    ):
        assert binfeed.bench(**{"model": segmenter} | dataset | changes).figures == result.figures


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.float32])
def test_class_numbers_are_resized_by_nearest(dataset, kind):
    result = binfeed.bench(model=lambda batch: segmenter(batch).argmax(1).astype(kind), **dataset)
    pairs = zip(outputs_of(result), MASKS, strict=True)
    classes = [resized(np.float32([each]), mask.shape, "nearest-exact")[0] for each, mask in pairs]
    assert result.figures["miou"] == pytest.approx(outside_figures(MASKS, classes).expected["miou"], abs=2e-3)


def test_padding_is_cropped_before_resizing():
    masks = [mask[:20, :40] for mask in MASKS]
    options = write_dataset(masks) | RECIPE | {"crop_mode": "letterbox"}
    result = binfeed.bench(model=segmenter, **options)
    classes = [resized(each[:, 4:12], (20, 40)).argmax(0) for each in outputs_of(result)]
    assert result.figures == outside_figures(masks, classes)
    assert "crops" not in str(result)


def test_what_a_recipe_crops_does_not_count():
    masks = [mask[:40, :40] for mask in MASKS]
    result = binfeed.bench(model=segmenter, **write_dataset(masks) | RECIPE | {"crop_mode": "keep"})
    classes = [resized(each, (32, 32)).argmax(0) for each in outputs_of(result)]
    assert result.figures == outside_figures([mask[4:36, 4:36] for mask in masks], classes)
    assert "The recipe crops 36% of the labels' pixels away" in str(read_run(result.folder).run.caveats)


@pytest.mark.parametrize(
    ("values", "way_out", "mended"),
    [
        ([1, 2, 3, 4, 0], "--label-offset -1", {"label_offset": -1}),
        ([7, 8, 11, 12, 255], "Give --class-map", {"class_map": "cityscapes"}),
        ([1, 0, 3, 2, 255], "in another order", None),
        ([0, 1, 2, 9, 255], "classes up to 9, and the model has 4", None),
    ],
)
def test_masks_that_do_not_fit_the_model_give_no_figure(values, way_out, mended):
    options = (
        write_dataset(MASKS, lambda mask: Image.fromarray(np.uint8(values)[np.minimum(mask, 4)])) | RECIPE
    )
    result = binfeed.bench(model=segmenter, **options)
    assert not result.figures
    assert way_out in read_run(result.folder).run.doubts[0]
    if mended:
        assert binfeed.bench(model=segmenter, **options | mended).figures["miou"] > 0.7


def test_a_binary_mask_and_one_logit():
    options = write_dataset(MASKS, lambda mask: Image.fromarray((mask == 1) * np.uint8(255))) | RECIPE

    def logit(batch):
        return (scores := segmenter(batch))[:, 1:2] - scores[:, [0, 2, 3]].max(1, keepdims=True)

    assert "--class-map binary" in read_run(binfeed.bench(model=logit, **options).folder).run.doubts[0]
    assert binfeed.bench(model=logit, class_map="binary", **options).figures["miou"] > 0.85


def half(batch):
    return segmenter(batch).astype(np.float16)


@pytest.mark.parametrize("is_large", [False, True])
def test_verdicts(dataset, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(task, "_MOST_RAW_BYTES", 1000)
    options = dataset | {"reference": segmenter}
    assert binfeed.validate(model=half, max_drop=10, **options).verdict == "PASS"
    assert binfeed.validate(model=half, **options).verdict == "INCONCLUSIVE"
    result = binfeed.validate(model=blind_to_the_small_class, max_drop=50, **options)
    assert result.verdict == "FAIL"
    assert "class 3 has lost more than 50 points of IoU" in str(result)
    page = Path("out/validate/report.html").read_text()
    assert "Classes that lost most" in page
    assert "input, truth, reference, run, difference" in page
    assert Path("out/validate/deployed/outputs/bs1.npz").exists() == is_large

    for folder in ("data", "out/validate/batches"):
        shutil.rmtree(folder)
    runs = "out/validate/reference", "out/validate/deployed"
    assert "an mIoU drop of more than 1 point is established" in str(binfeed.compare(*runs))
    distance = [
        each for each in binfeed.compare(*runs, max_error=1e9).to_json()["gates"] if "error" in each["gate"]
    ]
    assert distance[0]["verdict"] == ("INCONCLUSIVE" if is_large else "PASS")


@pytest.mark.parametrize("is_large", [False, True])
def test_without_labels_a_port_may_resize_and_choose_classes_itself(dataset, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(task, "_MOST_RAW_BYTES", 1000)
    options = dataset | {"labels": None, "reference": segmenter, "task": "segmentation"}

    def with_argmax(batch):
        return np.array([resized(each, (32, 32)).argmax(0) for each in segmenter(batch)])

    assert "PASS: 100.00% of the pixels agree" in str(binfeed.validate(model=with_argmax, **options))
    assert binfeed.validate(model=blind_to_the_small_class, **options).verdict == "FAIL"


def test_a_port_with_other_classes_fails(dataset):
    result = binfeed.validate(model=lambda batch: segmenter(batch)[:, ::-1], reference=segmenter, **dataset)
    assert result.verdict == "FAIL"


def test_large_outputs_that_are_not_finite_are_refused(dataset, monkeypatch):
    monkeypatch.setattr(task, "_MOST_RAW_BYTES", 1000)
    with pytest.raises(binfeed.BinfeedError, match=r"NaN or infinite outputs .*0\.png"):
        binfeed.bench(model=lambda batch: segmenter(batch) * np.nan, **dataset)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_devices_files(dataset, run, monkeypatch, is_large):
    expected = binfeed.bench(model=segmenter, **dataset).figures["miou"]
    if is_large:
        monkeypatch.setattr(task, "_MOST_RAW_BYTES", 1000)
    [folder] = Path("out/batches").iterdir()
    shutil.rmtree("data")
    Path("result").mkdir()
    for index, batch in enumerate(binfeed.open_batches(folder)):
        segmenter(batch.data).tofile(f"result/test_{index}_0.bin")
    run("score", "result", "--batches", folder, "--shape", "4,16,16", "-o", "run")
    assert read_run(Path("run")).run.results[0].figures["miou"].value == expected


def test_class_numbers_that_are_not_the_masks_give_no_figure():
    options = write_dataset(MASKS, lambda mask: Image.fromarray((mask == 1) * np.uint8(128))) | RECIPE
    assert not binfeed.bench(model=lambda batch: np.int32(segmenter(batch).argmax(1) == 1), **options).figures
