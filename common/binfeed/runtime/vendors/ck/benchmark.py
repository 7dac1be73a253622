"""CK's benchmark: whether its variables suit a model, and its loop over the images."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from binfeed.batches.class_names import background_columns
from binfeed.core.doubts import Caveat, doubt
from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing
from binfeed.core.progress import note, progress
from binfeed.core.text import tensor_type
from binfeed.recipes.recipe import ImageRecipe, Recipe
from binfeed.runtime.backends.session import BackendInfo, Session
from binfeed.runtime.compatibility import geometry_notes, same_normalisation
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.vendors.ck import variables as ck
from binfeed.runtime.vendors.ck.loading import Loading
from binfeed.runtime.vendors.ck.results import class_scores, result_path, write_result
from binfeed.runtime.vendors.ck.settings import CkSettings
from binfeed.runtime.vendors.ck.timer import Times

_OTHER_STEPS = "other-preprocessing"


@dataclass(frozen=True, kw_only=True)
class CkRun:
    """A finished benchmark. `timer` is what `timer_file` holds, and `model_type` the environment's claim."""

    model: str
    model_type: str | None
    backend: BackendInfo
    settings: CkSettings
    demo: bool
    caveats: Sequence[Caveat]
    timer: Mapping[str, Any]
    no_accuracy_reason: str | None
    results: Path
    timer_file: Path


def shape_to_build(loading: Loading, model: Model) -> tuple[int, ...] | None:
    """Give the sample's shape, where an ONNX file leaves it open. Raises BinfeedError if that cannot fit."""
    if model.input is None or None not in (sides := model.input.shape[1:]):
        return None
    if not model.input.takes_samples(loading.sample_shape):
        raise BinfeedError(
            f"{model.name} takes samples of {tensor_type('', [side or '?' for side in sides])}, and the "
            f"variables give {tensor_type('', loading.sample_shape)}. "
            f"Check {ck.LAYOUT} (NCHW, NHWC or CHW4) and the images' size."
        )
    return loading.sample_shape


def rows_to_feed(settings: CkSettings, model: Model, input_spec: TensorSpec) -> int:
    """Give the batch's size with its padding. Raises BinfeedError unless the model takes such a batch."""
    loading, fixed = settings.loading, input_spec.shape[0]
    rows = settings.batch_size
    if settings.padded_size:
        rows = max(rows, fixed or settings.padded_size)
    if fixed not in (None, rows):
        padding = f", or {ck.USE_DLA}=YES to pad with zeros" if fixed and fixed > rows else ""
        raise BinfeedError(
            f"{model.name} has a fixed batch size of {fixed}, and {ck.BATCH_SIZE} is {rows}. "
            f"Set it to {fixed}{padding}."
        )
    fed = tensor_type(loading.input_type, (rows, *loading.sample_shape))
    if not input_spec.takes_samples(loading.sample_shape) or input_spec.dtype != loading.input_type:
        raise BinfeedError(
            f"{model.name} takes {input_spec}, and the variables give {fed}. "
            f"Check {ck.INPUT_TYPE}, {ck.LAYOUT} (NCHW, NHWC or CHW4) and the images' size."
        )
    return rows


def check_steps(loading: Loading, set_recipe: ImageRecipe | None, name: str, expected: Recipe | None) -> None:
    """Doubt variables that do not follow `expected`, the recipe of the model `name`."""
    on_disk = loading.normalised_on_disk
    if on_disk and (loading.value_range or loading.means or loading.stds):
        note(f"float32 files are normalised already, so {ck.NORMALISE}, means and deviations are not used.")
    if loading.input_type.kind == "u" and not on_disk and (loading.means or loading.subtract_mean):
        doubt(
            _OTHER_STEPS,
            f"A mean is subtracted, and {loading.input_type} has no negative values.",
            f"Set {ck.SUBTRACT_MEAN}=NO and unset {ck.MEANS}",
        )
    if not isinstance(expected, ImageRecipe):
        return
    for line in geometry_notes(set_recipe, expected) if set_recipe else ():
        note(line)
    if loading.bgr != (is_bgr := expected.channel_order == "bgr"):
        doubt(
            _OTHER_STEPS,
            f"{name} expects {expected.channel_order.upper()}, and {ck.BGR} says otherwise.",
            f"Set {ck.BGR}={'YES' if is_bgr else 'NO'}",
        )
    elif (
        expected.dtype != "uint8"
        and (applied := loading.normalisation(set_recipe))
        and not same_normalisation(applied, expected)
    ):
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (expected.mean, expected.std))
        way_out = (
            "Preprocess with the model's recipe"
            if on_disk
            else f"Set {ck.NORMALISE}=YES {ck.LOWER}=0 {ck.UPPER}={255 / expected.scale:g} "
            f"{ck.MEANS}='{mean}' {ck.STDS}='{std}'"
        )
        doubt(_OTHER_STEPS, f"The normalisation is not that of {name}.", way_out)


def clear_results(timer_file: Path, results: list[Path]) -> None:
    """Delete an earlier run's files, the timer file first, so that it never stands beside others."""
    with writing(timer_file):
        timer_file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(timer_file.parent, os.W_OK):
        raise BinfeedError(f"Cannot write {timer_file}: its folder is not writable. Give -o another.")
    for path in (timer_file, *results):
        with writing(path):
            path.unlink(missing_ok=True)


@dataclass
class BatchLoop:
    """Loads, runs and writes each batch of `rows`, padding included. `width` is the outputs an image."""

    settings: CkSettings
    results: Path
    rows: int
    width: int = 0
    times: Times = field(default_factory=Times)
    scores: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def class_count(self) -> int:
        return len(self.settings.class_names) or self.width - background_columns(self.width, 0)

    def run(self, session: Session, say: Callable[[str], None]) -> None:
        count = self.settings.batch_count
        if self.settings.silent:
            with progress("Classifying", count, "batches") as advance:
                for index in range(count):
                    self._run_batch(session, index)
                    advance(1)
            return
        for index in range(count):
            self._run_batch(session, index)
            loading, inference = self.times.loading[-1] * 1000, self.times.prediction[-1] * 1000
            say(f"[batch {index + 1} of {count}] loading={loading:.2f} ms, inference={inference:.2f} ms")

    def _run_batch(self, session: Session, index: int) -> None:
        settings, size = self.settings, self.settings.batch_size
        images = settings.images[index * size : (index + 1) * size]
        began = perf_counter()
        batch = settings.loading.batch([settings.folder / image.entry for image in images], self.rows)
        loaded = perf_counter()
        output = session.main_output(batch)
        self.times.prediction.append(perf_counter() - loaded)
        self.times.loading.append(loaded - began)
        outputs = output.reshape(self.rows, -1)
        if index == 0:
            self.width = outputs.shape[1]
            self._check_width()
        for image, values in zip(images, outputs, strict=False):
            scores = class_scores(values, self.class_count, image.entry)
            write_result(result_path(self.results, image.entry), scores)
            self.scores[image.entry] = scores

    def _check_width(self) -> None:
        if self.width == 0:
            raise BinfeedError(f"The model's output is empty. Name another in {ck.OUTPUT_NAME[0]}.")
        if self.width == 1 and not self.settings.class_names:
            raise BinfeedError(
                f"The model gives a class's index, and not their number. Set {ck.CLASS_NAMES}."
            )
