"""The task for models that give a picture: PSNR and SSIM, against targets or against the reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BrokenSampleError, UsageError
from binfeed.core.sample import Geometry, Sample, TargetFile
from binfeed.core.sections import Captioned
from binfeed.core.target_files import read_picture
from binfeed.core.text import counted
from binfeed.recipes.recipe import IMPORTED, ImageRecipe, Normalisation, Recipe
from binfeed.verdict.tasks.figures import FigureKind, PairedDifference, mean_difference
from binfeed.verdict.tasks.maps import DRAWN_SIDE, MapScorer, is_map, picture_area, planes_of, strip
from binfeed.verdict.tasks.statistics import wilson_interval
from binfeed.verdict.tasks.task import (
    Closeness,
    Findings,
    LowestPsnr,
    OutputPair,
    ScoredSide,
    Scoring,
    Stats,
    Task,
)

PSNR = FigureKind("psnr", "PSNR", "dB", legend="PSNR and SSIM are the means of each picture's own.")

_HIGHEST_PSNR = 100.0  # for equal pictures, since JSON has no infinity
_CHANCE_PSNR, _CLOSE_PSNR = 10.0, 40.0
_UNSEEN_LOSS_DB = 2.0  # of each picture of a kind that the set has missed
_SKEW = 1.45  # (2 z^2 + 1) / 6, from Cornish and Fisher's expansion
_SSIM_WINDOW = 7
_NARROWEST_SPAN, _OVERSHOOT, _MOST_BEYOND = 0.6, 0.25, 0.01
_NAME_THE_RANGE = "Give the values of black and white as --output-range LOW,HIGH"

_Pixels = NDArray[np.float32]


class _Levels(NamedTuple):
    """How an output's values become pixels from 0 to 1."""

    normalisation: Normalisation
    is_bgr: bool

    @classmethod
    def of(cls, recipe: Recipe | None, named: tuple[float, float] | None, channels: int) -> "_Levels | None":
        """Take the range that was `named`, or else that of the input. Gives None if neither is known."""
        is_bgr = recipe is not None and recipe.channel_order == "bgr"
        if named:
            step = 255 / (named[1] - named[0])
            return cls(Normalisation((-named[0] * step,), (step,)), is_bgr)
        if recipe is None or recipe.name == IMPORTED:
            return None
        own = Normalisation((0.0,), (1.0,)) if recipe.dtype == "uint8" else recipe.normalisation
        return None if channels == 1 and len({*own.mean}) + len({*own.std}) > 2 else cls(own, is_bgr)

    def pixels(self, planes: NDArray[Any]) -> _Pixels:
        """Give grey or RGB [height, width, channels], not clipped."""
        mean, std = np.array(self.normalisation.for_channels(len(planes)), np.float32) / 255
        pixels: _Pixels = np.moveaxis(planes, 0, -1).astype(np.float32) * std + mean
        return pixels[..., ::-1] if self.is_bgr else pixels


@dataclass
class _Spread:
    """How far a run's pixels reach, which shows a range that is not theirs."""

    low: float = math.inf
    high: float = -math.inf
    beyond: int = 0
    count: int = 0

    def add(self, pixels: _Pixels) -> None:
        self.low, self.high = min(self.low, float(pixels.min())), max(self.high, float(pixels.max()))
        self.beyond += int(np.count_nonzero(abs(pixels - 0.5) > 0.5 + _OVERSHOOT))
        self.count += pixels.size

    @property
    def fault(self) -> str | None:
        if self.high - self.low >= _NARROWEST_SPAN and self.beyond <= _MOST_BEYOND * self.count:
            return None
        return (
            f"Read in the input's range, the outputs run from {255 * self.low:.3g} to {255 * self.high:.3g}, "
            "where pixels run from 0 to 255."
        )


def psnr(one: _Pixels, other: _Pixels) -> float:
    error = float(np.mean(np.square(one - other), dtype=np.float64))
    return min(_HIGHEST_PSNR, -10 * math.log10(error)) if error else _HIGHEST_PSNR


class _PictureScorer(MapScorer):
    def __init__(self, sample_output: NDArray[Any], scoring: Scoring) -> None:
        super().__init__(scoring)
        recipe = scoring.batch_set.parsed_recipe
        levels = _Levels.of(recipe, scoring.decoding.black_and_white, len(self.planes(sample_output)))
        if levels is None:
            raise UsageError(f"The recipe does not tell the range of the model's output. {_NAME_THE_RANGE}.")
        self._levels, self._spread, self._resized = levels, _Spread(), set[str]()
        self._is_upright = isinstance(recipe, ImageRecipe) and recipe.exif == "apply"

    def measure(self, planes: NDArray[Any], target: Any, geometry: Geometry) -> Mapping[str, Any]:
        from skimage.metrics import structural_similarity
        from skimage.transform import resize

        scales = np.divide(planes.shape[1:], self.size)
        top, left = (scales * (geometry.top, geometry.left)).round().astype(int).tolist()
        height, width = (scales * (geometry.box_height, geometry.box_width)).round().astype(int).tolist()
        truth = read_picture(target, len(planes), upright=self._is_upright)
        spare = np.subtract(truth.shape[:2], (height, width))
        if ((spare < 0) | (spare >= scales.clip(1))).any():  # the field crops what the factor does not divide
            self._resized.add(target.name)
            truth = resize(truth, (height, width), order=3, anti_aliasing=True)
        pixels = self._levels.pixels(planes[:, max(top, 0) : top + height, max(left, 0) : left + width])
        truth = truth[max(-top, 0) :, max(-left, 0) :][: pixels.shape[0], : pixels.shape[1]]
        if min(pixels.shape[:2]) < _SSIM_WINDOW:
            raise BrokenSampleError("too-thin", f"SSIM needs {_SSIM_WINDOW} pixels a side")
        self._spread.add(pixels)
        pixels = pixels.clip(0, 1)
        ssim = structural_similarity(truth, pixels, data_range=1, channel_axis=-1)
        return {"psnr": psnr(truth, pixels), "ssim": float(ssim)}

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        super().review(outputs)
        if self.no_accuracy_reason:
            return
        if self.scoring.decoding.output_range is None and (fault := self._spread.fault):
            self.withhold("output-range", "the outputs' range is not known", fault, _NAME_THE_RANGE)
        elif self._resized:
            self.withhold(
                "resized-targets",
                "the outputs have not the targets' size",
                f"The outputs have another size than {counted(len(self._resized), 'target')}, which must be "
                "resized to meet them.",
                "Pass --crop-mode keep, so that the pictures are not resized either",
            )


def _pixels_of(side: ScoredSide, sample_output: NDArray[Any]) -> _Pixels | None:
    planes = planes_of(sample_output, side.picture_size, side.channels_last)
    levels = _Levels.of(side.recipe, side.output_range, len(planes))
    return levels.pixels(planes) if levels and len(planes) in (1, 3) else None


def _compare(pair: OutputPair) -> Findings:
    reference, run = pair.sides

    def pictures(row: int) -> list[Any]:
        return [_pixels_of(reference, pair.reference[row]), _pixels_of(run, pair.run[pair.order[row]])]

    def draw(row: int, picture: NDArray[np.uint8], sample: Sample) -> Captioned:
        before, after = (each.clip(0, 1) for each in pictures(row))
        apart = abs(before - after)
        frames = {
            "reference": before,
            "run": after,
            "difference": apart / max(np.quantile(apart, 0.99), 1e-6),
        }
        drawn = {
            name: np.broadcast_to(each.clip(0, 1) * 255, (*each.shape[:2], 3)).astype(np.uint8)
            for name, each in frames.items()
        }
        return strip(picture, sample, drawn, f"{psnrs[row]:.1f} dB against the reference")

    if not is_map(pair.run[0]) or any(each is None for each in pictures(0)):
        return Findings()
    if len({each.shape for each in pictures(0)}) > 1:
        return Findings()
    psnrs, spread = np.empty(len(pair.order)), _Spread()
    for row, sample in enumerate(reference.samples):
        before, after = pictures(row)
        area = picture_area(sample.geometry, reference.picture_size, before.shape[:2])
        spread.add(before[area])
        psnrs[row] = psnr(before[area].clip(0, 1), after[area].clip(0, 1))
    if reference.output_range is None and spread.fault:
        return Findings(cautions=[spread.fault])
    errors = _HIGHEST_PSNR - psnrs
    if reference.stats and run.stats and (losses := reference.stats["psnr"] - run.stats["psnr"]).max() > 0:
        errors = losses.clip(0)
    return Findings(
        psnr=LowestPsnr(float(psnrs.min()), pair.sources[int(psnrs.argmin())], float(psnrs.mean())),
        sample_errors=errors,
        draw=draw,
        drawn_side=DRAWN_SIDE,
    )


@dataclass(frozen=True, kw_only=True)
class _PsnrDifference(PairedDifference):
    @property
    def method(self) -> str:
        return f"{super().method} It is widened by what a few pictures that are not in the set could lose."


class ImageToImage(Task[NDArray[Any]]):
    name = "image"
    target_type = TargetFile
    figure_kinds = (PSNR, FigureKind("ssim", "SSIM", "", decimals=4))
    max_drop = 0.1
    gate_without_figures: ClassVar = {"min_psnr": 40.0}
    gates_on_a_mean = ("--max-drop",)

    def reads(self, sample_output: NDArray[Any]) -> bool:
        sides = sample_output.squeeze().shape
        return is_map(sample_output) and (len(sides) == 2 or 3 in (sides[0], sides[-1]))

    def scorer(self, sample_output: NDArray[Any], scoring: Scoring) -> _PictureScorer:
        return _PictureScorer(sample_output, scoring)

    def difference(
        self, reference: Stats, run: Stats, distinct: NDArray[np.bool_]
    ) -> PairedDifference | None:
        if (paired := mean_difference(PSNR, reference["psnr"], run["psnr"], distinct)) is None:
            return None
        # Student's interval is too short where a few pictures make most of the difference.
        worst = float(abs((run["psnr"] - reference["psnr"])[distinct] - paired.difference).max())
        low, high = np.add(paired.interval, np.array([-_SKEW, _SKEW]) * worst / paired.samples).tolist()
        skewed = replace(_PsnrDifference(**vars(paired)), interval=(low, high))
        return skewed.widened(_UNSEEN_LOSS_DB * wilson_interval(0, paired.samples)[1])

    def is_near_chance(self, value: float, sample_shape: Any) -> bool:
        return value < _CHANCE_PSNR

    def closeness(self, pair: OutputPair, findings: Findings) -> Closeness | None:
        if findings.psnr is None:
            return None
        return Closeness(
            -findings.psnr.mean, -_CLOSE_PSNR, f"the mean PSNR against float is {findings.psnr.mean:.1f} dB"
        )

    def explain(self, pair: OutputPair) -> Findings:
        return _compare(pair)


TASK = ImageToImage()
