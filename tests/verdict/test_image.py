"""PSNR and SSIM against scikit-image's on the files themselves, and the verdicts on upscalers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import binfeed
from binfeed.verdict.run_folder import read_run

PHOTO = data.astronaut()
OPTIONS = {"source": "lr", "labels": "hr", "recipe": "plain", "size": 24, "time_budget": 0}


def write_pairs(count=32, height=48, width=48):
    for folder in ("lr", "hr"):
        Path(folder).mkdir()
    for number, (top, left) in enumerate(np.random.default_rng(0).integers(0, 450, (count, 2))):
        whole = Image.fromarray(PHOTO[top : top + height, left : left + width])
        whole.save(f"hr/{number}.png")
        whole.crop((0, 0, width // 2 * 2, height // 2 * 2)).reduce(2).save(f"lr/{number}.png")


def upscaler(batch, mode="bilinear"):
    return torch.nn.functional.interpolate(torch.tensor(batch), scale_factor=2, mode=mode).numpy()


def nearest(batch):
    return upscaler(batch, "nearest")


def expected(count):
    figures = []
    for number in range(count):
        small, whole = (np.asarray(Image.open(f"{folder}/{number}.png")) / 255 for folder in ("lr", "hr"))
        given = nearest(small.transpose(2, 0, 1)[None])[0].transpose(1, 2, 0)
        whole = whole[: len(given), : given.shape[1]]
        psnr = peak_signal_noise_ratio(whole, given, data_range=1)
        figures.append([psnr, structural_similarity(whole, given, data_range=1, channel_axis=2)])
    return pytest.approx(dict(zip(("psnr", "ssim"), np.mean(figures, axis=0), strict=True)), abs=1e-3)


@pytest.mark.parametrize(
    ("size", "model", "options"),
    [
        ((48, 48), nearest, {}),
        ((37, 42), nearest, {}),  # padded, and with a row that the factor does not divide
        ((48, 48), nearest, {"mean": (0.4, 0.5, 0.6), "std": 0.2, "channel_order": "bgr"}),
        ((48, 48), lambda batch: nearest(batch) * 2 - 1, {"output_range": (-1, 1)}),
        ((48, 48), lambda batch: batch.repeat(2, 1).repeat(2, 2), {"dtype": "uint8", "layout": "nhwc"}),
    ],
)
def test_figures(size, model, options):
    write_pairs(12, *size)
    assert binfeed.bench(model=model, **OPTIONS | options).figures == expected(12)


@pytest.mark.parametrize("scale", [255, 1 / 255, 0.5])
def test_another_range_than_the_inputs_is_never_guessed(scale):
    write_pairs()
    ports = {
        "model": lambda batch: nearest(batch) * scale,
        "reference": lambda batch: upscaler(batch) * scale,
    }
    for labels in ({}, {"labels": None, "task": "image"}):
        result = binfeed.validate(**ports, **OPTIONS | labels)
        assert result.verdict == "INCONCLUSIVE"
        assert "--output-range" in str(result)
        assert binfeed.validate(**ports, **OPTIONS | labels, output_range=(0, scale)).verdict == "FAIL"


def test_targets_of_resized_pictures_are_doubted():
    write_pairs(12, 60, 60)
    options = OPTIONS | {"model": upscaler, "crop_mode": "squash"}
    assert "--crop-mode keep" in read_run(binfeed.bench(**options).folder).run.doubts[0]
    assert binfeed.bench(**options, accept="resized-targets").figures["psnr"] > 25


def test_verdicts():
    write_pairs(100)
    for labels, finding in (
        ({}, "PSNR drop of more than 0.1 dB"),
        ({"labels": None, "task": "image"}, "limit 40"),
    ):
        options = OPTIONS | labels | {"reference": upscaler}
        assert binfeed.validate(model=lambda batch: np.float16(upscaler(batch)), **options).verdict == "PASS"
        result = binfeed.validate(model=nearest, **options)
        assert result.verdict == "FAIL"
        assert finding in str(result)
        assert "reference, run, difference" in Path("out/validate/report.html").read_text()


def test_min_psnr_says_that_outputs_are_pictures():
    write_pairs()
    runs = [binfeed.bench(model=each, **OPTIONS | {"labels": None}) for each in (upscaler, nearest)]
    assert binfeed.compare(*runs).verdict == "INCONCLUSIVE"
    assert [binfeed.compare(*runs, min_psnr=each).verdict for each in (15, 40)] == ["PASS", "FAIL"]


def test_a_range_for_another_task_is_refused():
    write_pairs(4)
    with pytest.raises(binfeed.BinfeedError, match="is for a model that gives pictures"):
        binfeed.bench(model=upscaler, output_range=(0, 1), **OPTIONS | {"labels": None})


@pytest.mark.parametrize("options", [{}, {"resize_library": "opencv"}, {"layout": "nhwc"}])
def test_padding_does_not_bleed_into_the_figure(options):
    write_pairs(12)

    def model(batch):
        return upscaler(batch.transpose(0, 3, 1, 2) if "layout" in options else batch)

    unpadded = binfeed.bench(model=upscaler, **OPTIONS).figures
    assert binfeed.bench(model=model, **OPTIONS | options | {"size": 40}).figures == pytest.approx(unpadded)
