"""validate --stop-early. tests/slow/check_early_stopping.py has the simulations for every task."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import binfeed
from binfeed.core.boxes import Box, Objects
from binfeed.core.sample import Sample
from binfeed.data.images.producer import ImageProducer
from binfeed.verdict.comparison.looks import plan_looks, random_order, share_of_look
from binfeed.verdict.run_folder import read_run
from binfeed.verdict.tasks import task
from binfeed.verdict.tasks.choose import task_named
from tests.support import masks
from tests.support.guessers import write_guesser, write_samples
from tests.support.models import write_classifier
from tests.support.packed import photo, write_archive, write_parquet
from tests.support.scenes import make_scenes
from tests.support.sets import write_arrays
from tests.verdict import test_image
from tests.verdict.detection.test_decoders import yolov8, yolov8_in_shares


def validate(port="port.onnx", source="set", reference="model.onnx", **options):
    return binfeed.validate(
        source, port, reference=reference, stop_early=True, **{"time_budget": 0, "batch_size": 10} | options
    )


@pytest.fixture
def _models():
    write_samples("set", 4000)
    write_guesser("model.onnx")
    write_guesser("port.onnx", 0.01)
    write_guesser("ruined.onnx", 2)


@pytest.mark.parametrize("samples", [1, 100, 130, 5_000, 50_000, 1_300_000])
@pytest.mark.parametrize("step", [1, 16, 1000])
def test_the_looks_share_one_risk_and_take_each_sample_once(samples, step):
    looks = plan_looks(samples, step, 0)
    assert sum(share_of_look(looks, count) for count in looks.counts) == pytest.approx(1)
    assert looks.counts == sorted(set(looks.counts))
    assert not any(count % step for count in looks.counts[:-1])
    assert sorted(random_order(looks)) == list(range(samples))


@pytest.mark.usefixtures("_models")
def test_a_ruined_port_fails_at_the_first_look_on_samples_of_every_class():
    result = validate("ruined.onnx")
    assert (result.verdict, result.run.samples, result.reference.samples) == ("FAIL", 90, 90)
    assert "FAIL (from 90 of 4,000 samples)" in str(result)
    assert len(set(read_run(result.run.folder).labels)) == 10
    assert not list(Path("out/validate").rglob("looks"))


@pytest.mark.usefixtures("_models")
def test_a_faithful_port_passes_early_and_compare_gives_the_same_interval():
    result = validate(batch_size=(7, 16))
    assert (result.verdict, result.run.samples) == ("PASS", 1440)
    assert "its figures are from 1,440 of the set's 4,000 samples" in Path(
        "out/validate/report.html"
    ).read_text().replace("&#39;", "'")
    again = binfeed.compare(result.reference, result.run)
    [interval] = {
        tuple(row["top1"]["interval"]) for each in (result, again) for row in each.to_json()["rows"]
    }
    z = 2.865  # for a sixth of half of 2.5%
    assert interval[0] == pytest.approx(-(z**2) / (1440 + z**2), rel=1e-3)


@pytest.mark.usefixtures("_models")
def test_the_outputs_are_those_of_a_whole_run_and_the_seed_chooses_them():
    whole = read_run(binfeed.bench("set", "port.onnx", time_budget=0).folder)
    parts = [read_run(validate(seed=seed, max_drop=3, out=f"out/{seed}").run.folder) for seed in (0, 1)]
    assert parts[0].sources != parts[1].sources
    for part in parts:
        rows = list(map(int, part.sources))
        np.testing.assert_allclose(part.outputs[10], whole.outputs[250][rows], rtol=1e-5)
        assert part.labels.tolist() == whole.labels[rows].tolist()


@pytest.mark.usefixtures("_models")
@pytest.mark.parametrize("gate", [{"max_error": 0.5}, {"min_cosine": 0.9}, {"max_class_drop": 30}])
def test_a_gate_without_an_interval_fails_early_but_never_passes_early(gate):
    passed, failed = validate(**gate), validate("ruined.onnx", **gate)
    assert (passed.verdict, passed.run.samples) == ("PASS", 4000)
    assert (failed.verdict, failed.run.samples) == ("FAIL", 90)


@pytest.mark.usefixtures("_models")
def test_equal_outputs_without_labels_pass_by_their_agreement():
    write_samples("bare", 4000, labelled=False)
    result = validate("model.onnx", "bare", task="classification")
    assert (result.verdict, result.run.samples) == ("PASS", 1440)
    assert validate("model.onnx", "bare").run.samples == 4000  # a tensor has no interval


def test_a_dataset_is_streamed_and_no_other_picture_is_decoded(monkeypatch):
    random = np.random.default_rng(0)
    Path("photos").mkdir()
    for number in range(300):
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(f"photos/{number}.png")
    write_classifier(Path("model.onnx"))
    decoded, fill = Counter(), ImageProducer.fill
    monkeypatch.setattr(
        ImageProducer, "fill", lambda *given: (decoded.update([given[1].source]), fill(*given))[1]
    )
    steps = {"recipe": "resnet50", "size": 8, "task": "classification", "batch_size": 16}
    result = validate("model.onnx", "photos", min_agreement=80, **steps)
    assert (result.verdict, result.run.samples) == ("PASS", 96)
    assert decoded == Counter(read_run(result.run.folder).sources)
    assert not Path("out/validate/batches").exists()


def assert_fails_early_and_ends_as_a_whole_run(ruined, faithful, **options):
    """The faithful port must need every sample."""
    early = binfeed.validate(model=ruined, stop_early=True, **options)
    assert early.verdict == "FAIL"
    assert early.run.samples <= 96
    assert binfeed.compare(early.reference, early.run).verdict == "FAIL"
    assert "data:image/" in Path("out/validate/report.html").read_text()
    whole, shuffled = (
        binfeed.validate(model=faithful, stop_early=each, max_drop=1e-6, **options) for each in (False, True)
    )
    assert shuffled.run.samples == whole.run.samples == 130
    assert shuffled.run.figures == pytest.approx(whole.run.figures, abs=1e-6)


def test_detectors():
    scenes = make_scenes(Path("scenes"), 130)
    model, ruined = scenes.model(yolov8), scenes.model(yolov8_in_shares)
    options = {"source": scenes.batches, "reference": model, "decoder": "yolov8", "time_budget": 0}
    assert_fails_early_and_ends_as_a_whole_run(ruined, model, **options)


@pytest.mark.parametrize("is_large", [False, True])
def test_segmenters(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(task, "_MOST_RAW_BYTES", 1000)
    options = masks.write_dataset(masks.draw_masks(130)) | masks.RECIPE | {"reference": masks.segmenter}
    assert_fails_early_and_ends_as_a_whole_run(masks.blind_to_the_small_class, masks.segmenter, **options)


def test_upscalers():
    test_image.write_pairs(130)
    options = test_image.OPTIONS | {"reference": test_image.upscaler}
    noisy = lambda batch: test_image.upscaler(batch) + np.float32(1e-7)  # noqa: E731
    assert_fails_early_and_ends_as_a_whole_run(test_image.nearest, noisy, **options)


@pytest.mark.parametrize("name", ["photos.tar", "photos.zip", "photos.parquet"])
def test_packed_pictures_give_the_outputs_of_a_whole_run(name):
    pictures = {f"{number:03}.jpg": photo(number) for number in range(200)}
    if name.endswith("parquet"):
        write_parquet(Path(name), list(pictures.values()), paths=list(pictures), rows_in_group=30)
    else:
        write_archive(name, pictures)
    write_classifier(Path("model.onnx"))
    steps = {"recipe": "resnet50", "size": 8, "task": "classification", "batch_size": 16}
    part = read_run(validate("model.onnx", name, min_agreement=80, **steps).run.folder)
    whole = read_run(binfeed.bench(name, "model.onnx", time_budget=0, **steps).folder)
    rows = [whole.sources.index(source) for source in part.sources]
    assert len(rows) == 96
    np.testing.assert_allclose(part.outputs[16], whole.outputs[16][rows], rtol=1e-5)


def test_a_mean_does_not_pass_on_the_first_few_samples():
    test_image.write_pairs(130)
    options = test_image.OPTIONS | {"model": test_image.upscaler, "reference": test_image.upscaler}
    result = binfeed.validate(stop_early=True, max_drop=1, **options)
    assert (result.verdict, result.run.samples) == ("PASS", 130)
    options = masks.write_dataset(masks.draw_masks(130)) | masks.RECIPE | {"labels": None}
    result = validate(masks.segmenter, reference=masks.segmenter, task="segmentation", **options)
    assert (result.verdict, result.run.samples) == ("PASS", 130)


@pytest.mark.usefixtures("_models")
def test_a_look_waits_for_a_whole_batch():
    def wrong_in_later_rows(batch):
        return np.where(np.arange(len(batch))[:, None] < 96, batch, -batch)

    result = validate(wrong_in_later_rows, max_drop=5, batch_size=256)
    assert (result.verdict, result.run.samples) == ("FAIL", 256)


def test_it_goes_on_while_a_class_seems_lost():
    labels = np.r_[np.arange(5980) % 9, [9] * 20]
    data = np.float32(np.random.default_rng(0).random((6000, 10)) + 2 * np.eye(10)[labels])
    write_arrays(Path("set"), data, labels, batch_size=250, layout="nc")
    result = validate(lambda batch: batch * (np.arange(10) < 9), reference=np.copy)
    assert (result.verdict, "class 9 has lost more than 50 points" in str(result)) == ("FAIL", True)


def test_it_goes_on_while_a_class_of_the_masks_is_unseen():
    drawn = masks.draw_masks(130)
    rare = random_order(plan_looks(130, 16, 0))[-1]
    for number, mask in enumerate(drawn):
        mask[(mask == masks.SMALL_CLASS) & (number != rare)] = 0
    options = masks.write_dataset(drawn) | masks.RECIPE | {"reference": masks.segmenter, "batch_size": 16}
    assert validate(masks.segmenter, max_drop=50, **options).run.samples == 130
    assert validate(masks.segmenter, max_drop=50, seed=1, **options).run.samples == 96


def test_it_goes_on_while_a_class_of_the_boxes_is_unseen():
    def boxes(*labels):
        return Objects(tuple(Box(label, 0, 0, 1, 1) for label in labels))

    part, lacks = [Sample("a.jpg", boxes(0, 1))], task_named("detection").lacks_a_class
    assert (lacks(part, {}, [boxes(0), boxes(1)]), lacks(part, {}, [boxes(0, 1), boxes(2)])) == (False, True)
