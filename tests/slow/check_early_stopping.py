"""How often a port whose true drop is exactly the limit passes, with and without looks. `-s` prints it."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from binfeed.verdict.comparison.looks import EARLIEST_MEAN, plan_looks, share_of_look
from binfeed.verdict.tasks import image
from binfeed.verdict.tasks.classification import Top1
from binfeed.verdict.tasks.detection.average_precision import jackknife
from binfeed.verdict.tasks.detection.interval import MAP, MISSING_ALIKE
from binfeed.verdict.tasks.jackknife import Jackknife, JackknifeDifference
from binfeed.verdict.tasks.statistics import interval_verdict, mean_agreement, spending
from binfeed.verdict.tasks.task import of_rows
from tests.slow.check_dense import MIOU, miou_jackknife, pairs, segmenters, upscalers  # noqa: F401
from tests.slow.check_map_interval import detectors


def always(rows, count):
    return True


def as_a_mean(rows, count):
    return count >= EARLIEST_MEAN


def stopped(paired, rows, drop, may_pass=always):
    """Give the first verdict that is certain, and its number of samples. `paired` takes rows."""
    looks = plan_looks(len(rows), 16, 0)
    for count in looks.counts:
        with spending(share_of_look(looks, count)):
            verdict = paired(rows[:count]).verdict_at(drop)
        if verdict == "FAIL" or (verdict == "PASS" and may_pass(rows, count)):
            break
    return verdict, count


def hold(name, paired, drop, population, size, draws, may_pass=always):
    without = early = 0
    for seed in range(draws):
        rows = np.random.default_rng(seed).integers(population, size=size)
        without += paired(rows).verdict_at(drop) == "PASS"
        early += stopped(paired, rows, drop, may_pass)[0] == "PASS"
    print(
        f"\nWRONG PASS {name}, {size} samples: {without / draws:.2%}, and stopping early {early / draws:.2%}"
    )
    assert early <= max(without + without**0.5, 0.025 * draws)  # the root is a count's own noise


def top1(lost, gained):
    """Pair a population of 10,000, of which so many are lost and gained."""
    kinds = np.repeat([0, 1, 2], [lost, gained, 10_000 - lost - gained])
    return lambda rows: Top1.of(kinds[rows] != 1, kinds[rows] != 0, rows >= 0)


@pytest.mark.parametrize("size", [1_000, 50_000])
@pytest.mark.parametrize(("lost", "gained"), [(100, 0), (200, 100), (600, 500), (500, 0)])
def test_top1(lost, gained, size):
    hold(f"top-1, {lost} and {gained}", top1(lost, gained), (lost - gained) / 10_000, 10_000, size, 4_000)


@pytest.mark.parametrize("changed", [0, 5, 10, 50])
def test_when_a_faithful_port_passes(changed):
    draws = np.random.default_rng(0).integers(10_000, size=(500, 50_000))
    ends = [stopped(top1(changed, changed), rows, 0.01) for rows in draws]
    soon = sum(verdict == "PASS" and count <= 1_500 for verdict, count in ends) / len(ends)
    print(f"\nFAITHFUL, {changed / 100}% lost and as many gained: {soon:.0%} pass within 1,500")
    assert {verdict for verdict, _ in ends} == {"PASS"}


@pytest.mark.parametrize("name", ["all classes", "the rarest"])
def test_map(coco, yolox_nano, name):
    reference, ports = detectors(coco, yolox_nano)

    def paired(stats, rows):
        sides = (of_rows(each, rows) | {"order": np.arange(len(rows))} for each in (reference, stats))
        return JackknifeDifference.of(
            MAP, *(Jackknife.of(jackknife(each), each["truths"][..., 0], MISSING_ALIKE) for each in sides)
        )

    def has_every_class(rows, count):
        part, whole = (reference["truths"][each, :, 0].any(axis=0) for each in (rows[:count], rows))
        return np.array_equal(part, whole)

    stats, drop, _ = ports[name, 2]
    hold(
        f"mAP, 2 in {name}",
        partial(paired, stats),
        drop,
        len(reference["order"]),
        1_000,
        200,
        has_every_class,
    )


def test_miou(run, coco):
    reference, ports = segmenters(run, coco, 19)

    def paired(stats, rows):
        return JackknifeDifference.of(
            MIOU, *(miou_jackknife(of_rows(each, rows)) for each in (reference, stats))
        )

    for name, (stats, drop) in ports.items():
        hold(f"mIoU, {name}", partial(paired, stats), drop, len(reference["both"]), 2_000, 400)


def test_psnr(pairs):  # noqa: F811
    reference, ports = upscalers(np.random.default_rng(0))

    def paired(psnrs, rows):
        return image.TASK.difference({"psnr": reference[rows]}, {"psnr": psnrs[rows]}, rows >= 0)

    for name, (psnrs, drop) in ports.items():
        hold(f"PSNR, {name}", partial(paired, psnrs), drop, len(reference), 2_000, 2_000, as_a_mean)


@pytest.mark.parametrize("one_in", [10, 100])
def test_agreement_of_pixels(one_in):
    shares = np.where(np.arange(1_000) % one_in, 1, 1 - one_in / 100)

    def paired(rows):
        interval = np.subtract(mean_agreement(shares[rows]).interval, 1)
        return SimpleNamespace(verdict_at=partial(interval_verdict, interval))

    hold(f"pixels, lost in one of {one_in}", paired, 0.01, len(shares), 10_000, 4_000, as_a_mean)
