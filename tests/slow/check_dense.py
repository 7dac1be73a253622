"""A small segmenter that is trained on real masks, and upscalers on real photos: verdicts and intervals.

For the intervals the real photos are the population, and sets are drawn from them with replacement. Each port
has truly lost the limit. `-s` prints the tables.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional

import binfeed
from binfeed.core.target_files import read_mask
from binfeed.verdict.tasks import image
from binfeed.verdict.tasks.jackknife import JackknifeDifference
from binfeed.verdict.tasks.segmentation.class_maps import classes_at
from binfeed.verdict.tasks.segmentation.iou import MIOU, class_ious, miou_jackknife
from binfeed.verdict.tasks.task import of_rows

SIDE, DRAWS, SIZES = 192, 400, (100, 300, 1000, 2000)
RECIPE = {"recipe": "custom", "size": SIDE, "crop": 1, "crop_mode": "squash", "time_budget": 0}


class Segmenter(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
        self.head = torch.nn.Conv2d(128 + 256 + 512, classes, 1)

    def features(self, batch):
        maps = self.body(batch)[2:]
        return torch.cat(
            [functional.interpolate(each, maps[0].shape[2:], mode="bilinear") for each in maps], 1
        )

    def forward(self, batch):
        return self.head(self.features(batch))


def trained(run, coco, class_count):
    """Give a set of the commonest classes, with the others as background, and a segmenter fitted to it."""
    files = sorted((coco / "yolo/masks").rglob("*.png"))
    pictures = Counter(value for file in files for value in np.unique(Image.open(file)).tolist())
    kept = [value for value, _ in pictures.most_common(class_count)]
    Path("map.txt").write_text("".join(f"{n} {kept.index(n) if n in kept else 0}\n" for n in pictures))
    steps = ["--recipe", "custom", "--size", SIDE, "--crop", 1, "--crop-mode", "squash", "--on-error", "skip"]
    labels = ["--labels", coco / "yolo/masks", "--class-map", "map.txt"]
    run("preprocess-images", coco / "yolo/images", *labels, *steps, "-o", "set")
    batches = binfeed.open_batches("set")
    torch.manual_seed(0)
    model = Segmenter(len(kept))
    with torch.no_grad():
        features = torch.cat([model.features(torch.tensor(each.data)) for each in batches.read(10)])
    masks = [torch.tensor(read_mask(each))[None, None].float() for each in batches.targets]
    small = torch.cat([functional.interpolate(each, SIDE // 8, mode="nearest-exact") for each in masks])[
        :, 0
    ].long()
    weights = (1 + torch.bincount(small.ravel(), minlength=len(kept))) ** -0.5
    optimiser = torch.optim.Adam(model.head.parameters(), 0.01)
    for _ in range(60):
        for rows in torch.randperm(len(small)).chunk(5):
            optimiser.zero_grad()
            functional.cross_entropy(model.head(features[rows]), small[rows], weights).backward()
            optimiser.step()
    return batches, model.eval(), model.head(features).detach().numpy()


def test_a_segmenter_passes_in_float16_and_fails_without_a_small_class(run, coco):
    batches, model, _ = trained(run, coco, 6)
    result = binfeed.validate("set", model, precision="fp16", max_drop=5, time_budget=0)
    print(result)
    assert result.verdict == "PASS"
    assert result.reference.figures["miou"] > 0.5

    pixels = sum(np.bincount(read_mask(each).ravel(), minlength=6) for each in batches.targets)
    assert pixels.min() < 0.02 * pixels.sum()
    port = Segmenter(6)
    port.load_state_dict(model.state_dict())
    port.head.bias.data[pixels.argmin()] = -100
    result = binfeed.validate("set", port.eval(), reference=model, time_budget=0)
    print(result)
    assert result.verdict == "FAIL"
    assert f"The run has lost class {pixels.argmin()}" in str(result)


def counts(scores, masks):
    rows = []
    for own, mask in zip(scores, masks, strict=True):
        classes = classes_at(own, mask.shape)
        kinds = mask[mask == classes], mask, classes
        rows.append([np.bincount(each.ravel(), minlength=len(own)) for each in kinds])
    return dict(zip(("both", "labelled", "predicted"), np.swapaxes(rows, 0, 1), strict=True))


def damaged(scores, masks, classes, points):
    """Add noise to these classes' scores, and lower them, until that costs `points`. Gives stats and drop."""
    noise = np.random.default_rng(0).normal(-1, 1, scores.shape).astype(np.float32)
    noise *= np.isin(range(scores.shape[1]), classes)[:, None, None]
    whole, low, high, found = np.nanmean(class_ious(counts(scores, masks))), 0, 32, None
    for _ in range(12):
        stats = counts(scores + (strength := (low + high) / 2) * noise, masks)
        if (drop := whole - np.nanmean(class_ious(stats))) >= points / 100:
            high, found = strength, (stats, drop)
        else:
            low = strength
    assert found, "these classes have too little to lose"
    return found


def report(title, verdicts, reaches):
    """Print a table of the wrong PASSes, by port and size, and give the highest share."""
    print(f"\n{title}. Wrong PASSes / FAILs at {SIZES}, where an unchanged port passes from {reaches}")
    for name, by_size in verdicts.items():
        print(f"  {name}:", *(f"{own['PASS'] / DRAWS:.1%} / {own['FAIL'] / DRAWS:.1%}," for own in by_size))
    return max(own["PASS"] for by_size in verdicts.values() for own in by_size) / DRAWS


def segmenters(run, coco, class_count):
    """Give a trained one's stats, and those of its damaged ports with their true drops."""
    batches, _, scores = trained(run, coco, class_count)
    masks = [read_mask(each)[::6, ::6] for each in batches.targets]
    reference = counts(scores, masks)
    ious, by_frequency = (
        np.nan_to_num(class_ious(reference)),
        np.count_nonzero(reference["labelled"], 0).argsort(),
    )
    orders = {
        "the commonest": by_frequency[::-1],
        "a few at random": np.random.default_rng(0).permutation(by_frequency),
        "the rarest": by_frequency,
    }
    ports = {}
    for points in (0.5, 1, 2):
        ports[f"{points} in all classes"] = damaged(scores, masks, by_frequency, points)
        for name, order in orders.items():  # the fewest that can lose so much
            count = np.searchsorted(ious[order].cumsum(), 1.3 * points / 100 * len(ious)) + 1
            ports[f"{points} in {name}"] = damaged(scores, masks, order[:count], points)
    return reference, ports


@pytest.mark.parametrize("class_count", [6, 19, 81])
def test_wrong_passes_of_miou(run, coco, class_count):
    reference, ports = segmenters(run, coco, class_count)
    verdicts, reaches = {name: [Counter() for _ in SIZES] for name in ports}, []
    for place, size in enumerate(SIZES):
        unchanged = []
        for rows in np.random.default_rng(size).integers(len(reference["both"]), size=(DRAWS, size)):
            ours = miou_jackknife(of_rows(reference, rows))
            unchanged.append(100 * ours.unseen)
            for name, (stats, drop) in ports.items():
                paired = JackknifeDifference.of(MIOU, ours, miou_jackknife(of_rows(stats, rows)))
                verdicts[name][place][paired.verdict_at(drop)] += 1
        reaches.append(round(float(np.median(unchanged)), 2))
    assert report(f"{class_count} classes", verdicts, reaches) <= 0.05


def upscaler(batch, mode="bilinear"):
    return functional.interpolate(torch.tensor(batch), scale_factor=2, mode=mode).numpy()


@pytest.fixture
def pairs(photos):
    for folder in ("lr", "hr"):
        Path(folder).mkdir()
    for number, file in enumerate(sorted(photos.rglob("*.JPEG"))):
        whole = Image.open(file).convert("RGB").resize((SIDE, SIDE))
        whole.save(f"hr/{number}.png")
        whole.resize((SIDE // 2, SIDE // 2)).save(f"lr/{number}.png")
    return {"source": "lr", "labels": "hr", "recipe": "plain", "size": SIDE // 2, "time_budget": 0}


def test_an_upscaler_fails_by_nearest(pairs):
    for labels in ({}, {"labels": None, "task": "image"}):
        options = pairs | labels | {"reference": upscaler}
        assert binfeed.validate(model=lambda batch: np.float16(upscaler(batch)), **options).verdict == "PASS"
        result = binfeed.validate(model=lambda batch: upscaler(batch, "nearest"), **options)
        print(result)
        assert result.verdict == "FAIL"


def upscalers(random):
    """Give one's PSNRs on the `pairs`, and those of its damaged ports with their true drops."""
    small, whole = (
        np.float32([Image.open(file) for file in sorted(Path(folder).iterdir())]).transpose(0, 3, 1, 2) / 255
        for folder in ("lr", "hr")
    )
    given = upscaler(small)
    noise = random.normal(size=given.shape).astype(np.float32)
    reference = np.array(list(map(image.psnr, whole, given)))
    ports = {}
    for limit in (0.05, 0.1, 0.2):
        for one_in in (1, 5, 20):
            rows, strength, psnrs = random.permutation(len(given))[::one_in], 1e-3, reference.copy()
            while (drop := (reference - psnrs).mean()) < limit:
                strength *= 1.05
                psnrs[rows] = list(map(image.psnr, whole[rows], given[rows] + strength * noise[rows]))
            ports[f"{limit} dB in one of {one_in}"] = psnrs, drop
    return reference, ports


def test_wrong_passes_of_psnr(pairs):
    reference, ports = upscalers(random := np.random.default_rng(0))
    verdicts = {name: [Counter() for _ in SIZES] for name in ports}

    def paired(psnrs, rows):
        return image.TASK.difference({"psnr": reference[rows]}, {"psnr": psnrs[rows]}, rows >= 0)

    for place, size in enumerate(SIZES):
        for rows in random.integers(len(reference), size=(DRAWS, size)):
            for name, (psnrs, drop) in ports.items():
                verdicts[name][place][paired(psnrs, rows).verdict_at(drop)] += 1
    reaches = [round(paired(reference, np.zeros(size, int)).interval[1], 3) for size in SIZES]
    assert report("PSNR", verdicts, reaches) <= 0.05
