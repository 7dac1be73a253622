"""How often a port whose true drop in mAP is exactly the limit passes, on a real detector's boxes.

The real photos are the population, and sets are drawn from them with replacement. `-s` prints the table.
"""

import numpy as np
import pytest

import binfeed
from binfeed.verdict.run_folder import read_run
from binfeed.verdict.tasks.detection.average_precision import average_precisions, jackknife, mean_ap
from binfeed.verdict.tasks.detection.boxes import Detections
from binfeed.verdict.tasks.detection.interval import MAP, MISSING_ALIKE
from binfeed.verdict.tasks.detection.matching import match
from binfeed.verdict.tasks.jackknife import Jackknife, JackknifeDifference
from binfeed.verdict.tasks.task import of_rows

DROPS = (0.5, 1, 2)
DRAWS = {100: 400, 300: 400, 1000: 200, 2000: 200}


def population(runs):
    stored = [read_run(each.folder) for each in runs]
    detections = [Detections.of(row) for each in stored for row in next(iter(each.outputs.values()))]
    return detections, [sample for each in stored for sample in each.samples]


def damaged(detections, samples, classes, points, seed):
    """Shift these classes' boxes at random until that costs `points`. Gives stats, true drop and classes."""
    random, whole = np.random.default_rng(seed), mean_ap(average_precisions(match(detections, samples)))
    shifts = [
        random.normal(size=each.corners.shape)
        * np.tile(each.corners[:, 2:] - each.corners[:, :2], 2)
        * np.isin(each.labels, classes)[:, None]
        for each in detections
    ]
    low, high, found = 0, 4, None
    for _ in range(13):
        strength = (low + high) / 2
        moved = [
            each._replace(corners=each.corners + strength * shift)
            for each, shift in zip(detections, shifts, strict=True)
        ]
        stats = match(moved, samples)
        if (drop := whole - mean_ap(average_precisions(stats))) >= points / 100:
            high, found = strength, (stats, drop, classes)
        else:
            low = strength
    assert found, "these classes have too little to lose"
    return found


def ports(detections, samples):
    reference = match(detections, samples)
    precisions, pictures = (
        average_precisions(reference).mean(axis=1),
        (reference["truths"][..., 0] > 0).sum(axis=0),
    )
    present = np.flatnonzero(pictures)
    by_frequency = present[np.argsort(pictures[present], kind="stable")]
    orders = {
        "the commonest": by_frequency[::-1],
        "a few at random": np.random.default_rng(0).permutation(present),
        "the rarest": by_frequency,
    }
    found = {}
    for points in DROPS:
        found["all classes", points] = damaged(detections, samples, present, points, 0)
        for name, order in orders.items():  # the fewest that can lose so much
            count = np.searchsorted(precisions[order].cumsum(), 1.1 * points / 100 * len(present)) + 1
            found[name, points] = damaged(detections, samples, order[:count], points, 0)
    return reference, found


def draws(reference, damaged_ports, size, count):
    """Yield the jackknives of the reference and of each port, on each of `count` sets."""
    random = np.random.default_rng(size)
    for _ in range(count):
        rows = random.integers(len(reference["order"]), size=size)
        drawn = of_rows(reference, rows) | {"order": np.arange(size)}
        ours, objects, theirs = jackknife(drawn), drawn["truths"][..., 0], {}
        for name, (stats, _, classes) in damaged_ports.items():
            is_damaged = np.isin(range(objects.shape[1]), classes)  # the others need no second computing
            own = of_rows(stats, rows) | {
                "order": drawn["order"],
                "truths": drawn["truths"] * is_damaged[:, None],
            }
            own["labels"] = np.where(np.isin(own["labels"], classes), own["labels"], -1)
            theirs[name] = Jackknife.of(np.where(is_damaged, jackknife(own), ours), objects, MISSING_ALIKE)
        yield Jackknife.of(ours, objects, MISSING_ALIKE), theirs


def detectors(coco, yolox_nano):
    options = {
        "model": yolox_nano,
        "recipe": "yolox",
        "size": 416,
        "decoder": "yolox",
        "time_budget": 0,
        "stream": True,
    }
    runs = [
        binfeed.bench(coco / "json", labels=coco / "json/instances_train2017.json", **options),
        binfeed.bench(coco / "yolo", labels=coco / "yolo/data.yaml", **options),
    ]
    return ports(*population(runs))


@pytest.mark.parametrize("size", DRAWS)
def test_wrong_passes(coco, yolox_nano, size):
    reference, damaged_ports = detectors(coco, yolox_nano)
    verdicts, reaches = {name: [] for name in damaged_ports}, []
    for ours, theirs in draws(reference, damaged_ports, size, DRAWS[size]):
        reaches.append(JackknifeDifference.of(MAP, ours, ours).interval[1])
        for name, (_, drop, _) in damaged_ports.items():
            verdicts[name].append(JackknifeDifference.of(MAP, ours, theirs[name]).verdict_at(drop))
    print(f"\n{size} pictures. An unchanged port passes from {100 * np.median(reaches):.2f} points.")
    for (classes, points), own in verdicts.items():
        shares = ", ".join(f"{own.count(each) / len(own):.1%} {each}" for each in ("PASS", "FAIL"))
        print(f"  {points} points ({100 * damaged_ports[classes, points][1]:.3f}) in {classes}: {shares}")
    assert max(own.count("PASS") for own in verdicts.values()) <= 0.05 * DRAWS[size]
