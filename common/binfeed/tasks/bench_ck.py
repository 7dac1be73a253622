"""bench-ck: CK's variables in, its result files and timer file out."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from binfeed.backends.choose import BackendName, open_backend
from binfeed.backends.session import Backend, BackendInfo, BackendOptions, TensorSpec
from binfeed.batches.reader import BatchSet, is_batch_set, open_batches
from binfeed.batches.writer import WriteOptions
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import write_lines, writing
from binfeed.core.ownership import require_outside
from binfeed.core.progress import note, progress, warn
from binfeed.core.text import counted, some_names, tensor_type
from binfeed.images.tensor import TensorFormat
from binfeed.labels.listing import BY_FOLDERS, Labelling
from binfeed.models.model import Model, WeightsUnavailableError, find_model
from binfeed.models.onnx import read_onnx_file
from binfeed.recipes.catalog import find_recipe
from binfeed.recipes.recipe import ImageRecipe
from binfeed.tasks.bench_inputs import DEFAULT_MODEL, require_own_labels
from binfeed.tasks.preprocess_images import preprocess_images
from binfeed.vendors.ck import layout
from binfeed.vendors.ck import variables as ck
from binfeed.vendors.ck.loading import Loading
from binfeed.vendors.ck.results import class_scores, old_results, result_path, write_result
from binfeed.vendors.ck.settings import CkSettings, read_settings
from binfeed.vendors.ck.timer import TIMER_FILE, Prediction, Times, accuracy_keys, timing_keys, why_unscored

_PIXEL_TOLERANCE = 0.25  # grey levels: forgives rounded constants and float16
_GEOMETRY = ("size", "crop", "crop_mode", "interpolation", "library")


def shape_to_build(loading: Loading, model: Model) -> tuple[int, ...] | None:
    """The sample's shape, where an ONNX file leaves it open. Raises BinfeedError if that cannot fit."""
    inputs = list(read_onnx_file(model.onnx_file).inputs.values()) if model.onnx_file else []
    if len(inputs) != 1 or None not in (sides := inputs[0][1:]):
        return None
    if not _fits(loading.sample_shape, sides):
        raise BinfeedError(
            f"{model.name} takes samples of {tensor_type('', [side or '?' for side in sides])}, and the "
            f"variables give {tensor_type('', loading.sample_shape)}. "
            f"Check {ck.LAYOUT} (NCHW, NHWC or CHW4) and the images' size."
        )
    return loading.sample_shape


def rows_to_feed(settings: CkSettings, model: Model, takes: TensorSpec) -> int:
    """The batch's size with its padding. Raises BinfeedError unless the model takes such a batch."""
    loading, fixed = settings.loading, takes.shape[0]
    rows = settings.batch_size
    if settings.padded_size:
        rows = max(rows, fixed or settings.padded_size)
    if fixed not in (None, rows):
        padding = f", or {ck.USE_DLA}=YES to pad with zeros" if fixed and fixed > rows else ""
        raise BinfeedError(
            f"{model.name} has a fixed batch size of {fixed}, and {ck.BATCH_SIZE} is {rows}. "
            f"Set it to {fixed}{padding}."
        )
    shape = (rows, *loading.sample_shape)
    if not _fits(shape, takes.shape) or takes.dtype != loading.input_type:
        raise BinfeedError(
            f"{model.name} takes {takes}, and the variables give {tensor_type(loading.input_type, shape)}. "
            f"Check {ck.INPUT_TYPE}, {ck.LAYOUT} (NCHW, NHWC or CHW4) and the images' size."
        )
    return rows


def _fits(shape: tuple[int, ...], taken: tuple[int | None, ...]) -> bool:
    return len(shape) == len(taken) and all(
        wanted in (None, side) for side, wanted in zip(shape, taken, strict=True)
    )


def warn_of_doubts(loading: Loading, made: ImageRecipe | None, model: Model) -> None:
    """The variables are obeyed, as in CK. `made` is the images' recipe, where binfeed wrote them."""
    on_disk = loading.normalised_on_disk
    if on_disk and (loading.value_range or loading.means or loading.stds):
        note(f"float32 files are normalised already, so {ck.NORMALISE}, means and deviations are not used.")
    if loading.input_type.kind == "u" and not on_disk and (loading.means or loading.subtract_mean):
        warn(
            f"A mean is subtracted, and {loading.input_type} has no negative values. See {ck.SUBTRACT_MEAN}."
        )
    if (expected := model.recipe) is None:
        return
    if made and (changed := [name for name in _GEOMETRY if getattr(made, name) != getattr(expected, name)]):
        note(
            f"The images differ from the model's recipe in {', '.join(changed)}, which may move the accuracy."
        )
    if loading.bgr != (expected.channel_order == "bgr"):
        order = expected.channel_order.upper()
        warn(f"{model.name} expects {order}, and {ck.BGR} says otherwise, so the accuracy will be wrong.")
    elif loading.shape[2] == 3 and (made or not on_disk) and not _normalises_as(loading, made, expected):
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (expected.mean, expected.std))
        way_out = (
            "Preprocess with the model's recipe."
            if on_disk
            else f"Set {ck.NORMALISE}=YES {ck.LOWER}=0 {ck.UPPER}={255 / expected.scale:g} "
            f"{ck.MEANS}='{mean}' {ck.STDS}='{std}'."
        )
        warn(f"The normalisation is not that of {model.name}, so the accuracy will be wrong. {way_out}")


def _normalises_as(loading: Loading, made: ImageRecipe | None, expected: ImageRecipe) -> bool:
    """Compared by effect, on a picture of every grey level."""
    if expected.dtype == "uint8":
        return True
    levels = TensorFormat(made).table if made else np.tile(np.arange(256), (3, 1))
    ours = loading.normalised(levels.T[None])[0].T
    theirs = TensorFormat(expected).table.astype(np.float32)
    grey_level = abs(theirs[:, -1:] - theirs[:, :1]) / 255
    return bool((abs(ours - theirs) <= _PIXEL_TOLERANCE * grey_level).all())


_IMAGES_FOLDER = "bench-ck-images"  # replaced without asking, so a name that nobody gives a set of their own


@dataclass(frozen=True, kw_only=True)
class CkOptions:
    data: Path | None = None
    model: str | None = None
    recipe: str | None = None
    batch_size: int | None = None
    backend: BackendName = "auto"
    device: str | None = None
    out: Path = Path()
    labelling: Labelling = BY_FOLDERS


def without_overruled(options: CkOptions, given: ck.Variables) -> CkOptions:
    """A variable that is set wins over its flag."""
    rivals = {"model": ck.MODEL, "batch_size": ck.BATCH_SIZE, "data": ck.IMAGES}
    for option, variable in rivals.items():
        if getattr(options, option) is not None and given.found(variable):
            warn(f"{variable} is set, so --{option.replace('_', '-')} is not used.")
    data = None if given.found(ck.IMAGES) else options.data
    if data is None and (flags := ["--recipe"] if options.recipe else options.labelling.flags()):
        warn(f"{flags[0]} is not used: it is for the photos of --data.")
    return replace(options, data=data)


def require_variables(given: ck.Variables, options: CkOptions) -> None:
    if options.data:
        return
    required: dict[ck.Names, str] = {
        ck.MODEL: "the engine or ONNX file (or pass --model)",
        ck.IMAGES: "the folder of .rgb8 or .rgbf32 files",
        ck.IMAGE_LIST: f"their list in that folder, usually {layout.IMAGE_LIST}",
        ck.CLASS_NAMES: "a file with a line for each class",
        ck.HEIGHT: "the images' height",
        ck.WIDTH: "the images' width",
    }
    missing = [
        f"  {names if isinstance(names, str) else names[0]}: {meaning}"
        for names, meaning in required.items()
        if not given.found(names)
    ]
    if missing:
        way_out = "Set them, or " + (f"unset {ck.IMAGES} and " if given.found(ck.IMAGES) else "")
        raise UsageError(
            "\n".join(
                ["These variables are not set:", *missing, f"{way_out}pass a folder of photos as --data."]
            )
        )


def choose_model(given: ck.Variables, data: Path | None) -> Model:
    """The one named; else that of the images' recipe or the default, which may go without its weights."""
    if name := given.text(ck.MODEL):
        return find_model(name)
    recipe = ImageRecipe.from_json(open_batches(data).recipe) if data and is_batch_set(data) else None
    name = (recipe and recipe.model) or DEFAULT_MODEL
    try:
        return find_model(name)
    except WeightsUnavailableError as error:
        warn(f"{error}\nMeanwhile {name} is timed untrained, and no accuracy is reported.")
        return find_model(name, untrained=True)


def with_images(given: ck.Variables, data: Path, model: Model, options: CkOptions) -> ck.Variables:
    """The variables for the images at `data`, which are preprocessed first if they are photos."""
    if is_batch_set(data):
        images = open_batches(data)
        require_own_labels(images, options.labelling)
        made = ImageRecipe.from_json(images.recipe)
        if made is None or not (data / layout.IMAGE_LIST).exists():
            raise BinfeedError(
                f"{data} is a batch set without CK's {layout.IMAGE_LIST}. Give --data the photos, or a "
                "folder from preprocess-images --format ck."
            )
        if options.recipe:
            warn(f"--recipe is not used: {data} is preprocessed already.")
        takes = model.recipe or replace(made, layout="nchw", dtype="float32")
    else:
        takes = find_recipe(options.recipe) if options.recipe else _own_recipe(model)
        # Pixels take a quarter of the space, and CK's float32 steps give the recipe's values from them.
        made = replace(
            takes, dtype="uint8" if takes.arithmetic == "float32" else "float32", channel_order="rgb"
        )
        images = _preprocess(data, made, options)
    class_names = images.path / layout.CLASS_NAMES
    given = given.filled(
        {
            ck.IMAGES: images.path,
            ck.IMAGE_LIST: layout.IMAGE_LIST,
            ck.CLASS_NAMES: class_names if class_names.exists() else None,
            ck.DISK_TYPE: made.dtype,
            ck.HEIGHT: made.size[0],
            ck.WIDTH: made.size[1],
            ck.LAYOUT: takes.layout.upper(),
            ck.BGR: "YES" if takes.channel_order == "bgr" else "NO",
            ck.INPUT_TYPE: takes.dtype,
            ck.SILENT: "YES",
        }
    )
    # Some of these from the user and the rest from a recipe would be nobody's normalisation.
    if made.dtype == "float32" or given.found(ck.NORMALISATION):
        return given
    return given.filled({ck.SUBTRACT_MEAN: "NO"} if takes.dtype == "uint8" else _normalisation(takes))


def _normalisation(recipe: ImageRecipe) -> dict[ck.Names, object]:
    return {
        ck.NORMALISE: "YES",
        ck.LOWER: 0,
        ck.UPPER: 255 / recipe.scale,
        ck.MEANS: " ".join(map(str, recipe.mean)),
        ck.STDS: " ".join(map(str, recipe.std)),
    }


def _own_recipe(model: Model) -> ImageRecipe:
    if model.recipe is None:
        raise BinfeedError(
            f"{model.name} stores no recipe for the photos. Name it, as in --recipe ck-resnet, "
            "or run preprocess-images --format ck with the model's settings and give its folder as --data."
        )
    return model.recipe


def _preprocess(photos: Path, recipe: ImageRecipe, options: CkOptions) -> BatchSet:
    if (photos / layout.IMAGE_LIST).exists() and any(photos.glob("*.rgb*")):
        raise BinfeedError(
            f"{photos} holds CK's files, and no record of their steps. Name it in {ck.IMAGES}."
        )
    out = options.out / _IMAGES_FOLDER
    require_outside(photos, out, "-o")
    try:
        written = preprocess_images(
            photos,
            out,
            recipe=recipe,
            batch_size=1,
            file_format="ck",
            labelling=options.labelling,
            options=WriteOptions(existing="refresh"),
        ).written
    except BinfeedError as error:
        if flag := re.search("--(on-error|exclude|overwrite)", str(error)):
            advice = f"{flag[0]} is an option of preprocess-images: run that with --format ck, for --data."
            raise BinfeedError(f"{error}\n{advice}") from error
        raise
    if written.files_written:
        note(f"Preprocessed {photos} into {out}, with the recipe {recipe.name}.")
    return written.batch_set


_DEFAULT_RESULTS = "predictions"
_WITH_BACKGROUND = 1001


@dataclass(frozen=True, kw_only=True)
class CkRun:
    """`timer` is what `timer_file` holds. `model_type` is only what the environment says of the model."""

    model: str
    model_type: str | None
    backend: BackendInfo
    settings: CkSettings
    demo: bool
    timer: Mapping[str, Any]
    no_accuracy_reason: str | None
    results: Path
    timer_file: Path


def bench_ck(environment: Mapping[str, str], options: CkOptions, say: Callable[[str], None]) -> CkRun:
    """Deletes nothing until the model is loaded and fits. `say` gets a line a batch, unless silent."""
    given = ck.Variables(environment)
    options = without_overruled(options, given)
    given = given.filled({ck.MODEL: options.model, ck.BATCH_SIZE: options.batch_size})
    require_variables(given, options)
    model = choose_model(given, options.data)
    if options.data:
        given = with_images(given, options.data, model, options)
    settings = read_settings(given, whole_list=options.data is not None)
    made = open_batches(settings.folder) if is_batch_set(settings.folder) else None
    if made and (skipped := list(made.skipped)):
        note(f"{made.path} was written without {counted(len(skipped), 'image')}: {some_names(skipped)}.")
    warn_of_doubts(settings.loading, ImageRecipe.from_json(made.recipe) if made else None, model)
    results, timer_file = given.path(ck.RESULTS) or options.out / _DEFAULT_RESULTS, options.out / TIMER_FILE
    gpu = f"cuda:{given.count(ck.CUDA_DEVICE, 0, lowest=0)}" if given.found(ck.CUDA_DEVICE) else None
    backend_options = _backend_options(given, settings)
    sample_shape = shape_to_build(settings.loading, model)

    began = perf_counter()
    stale = old_results(results, [image.entry for image in settings.images])
    with open_backend(
        model,
        backend=options.backend,
        device=options.device or gpu,
        options=backend_options,
        sample_shape=sample_shape,
    ) as backend:
        loop = _Loop(settings, results, rows_to_feed(settings, model, backend.input))
        _clear(timer_file, stale)
        ready = perf_counter()
        loop.run(backend, say)
        info = backend.info
    loop.times.setup, loop.times.test = ready - began, perf_counter() - ready

    timer = timing_keys(loop.times, settings.batch_size)
    reason = why_unscored(settings, loop.class_count, loop.width, untrained=model.untrained)
    if reason is None:
        timer |= accuracy_keys(settings, loop.predictions, loop.times)
    write_lines(timer_file, [json.dumps(timer, indent=4, sort_keys=True)])
    return CkRun(
        model=model.name,
        model_type=given.text(ck.MODEL_TYPE),
        backend=info,
        settings=settings,
        demo=bool(made and made.demo),
        timer=timer,
        no_accuracy_reason=reason,
        results=results,
        timer_file=timer_file,
    )


def _backend_options(given: ck.Variables, settings: CkSettings) -> BackendOptions:
    plugin = given.path(ck.PLUGIN)
    if plugin and not plugin.is_file():
        raise BinfeedError(f"{given.found(ck.PLUGIN)} is {plugin}, which is not a file. Correct or unset it.")
    return BackendOptions(
        batch_sizes=(settings.padded_size or settings.batch_size,),
        output_name=given.text(ck.OUTPUT_NAME),
        last_output=True,
        plugins=(plugin,) if plugin else (),
    )


def _clear(timer_file: Path, results: list[Path]) -> None:
    """The old timer file goes first, so that it never stands beside another run's results."""
    with writing(timer_file):
        timer_file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(timer_file.parent, os.W_OK):
        raise BinfeedError(f"Cannot write {timer_file}: its folder is not writable. Give -o another.")
    for path in (timer_file, *results):
        with writing(path):
            path.unlink(missing_ok=True)


@dataclass
class _Loop:
    """`rows` counts padding too. `width` is the model's outputs for an image, once it has run."""

    settings: CkSettings
    results: Path
    rows: int
    width: int = 0
    times: Times = field(default_factory=Times)
    predictions: list[Prediction] = field(default_factory=list)

    @property
    def class_count(self) -> int:
        return len(self.settings.class_names) or self.width - (self.width == _WITH_BACKGROUND)

    def run(self, backend: Backend, say: Callable[[str], None]) -> None:
        count = self.settings.batch_count
        if self.settings.silent:
            with progress("Classifying", count, "batches") as advance:
                for index in range(count):
                    self._run_batch(backend, index)
                    advance(1)
            return
        for index in range(count):
            self._run_batch(backend, index)
            loading, inference = self.times.loading[-1] * 1000, self.times.prediction[-1] * 1000
            say(f"[batch {index + 1} of {count}] loading={loading:.2f} ms, inference={inference:.2f} ms")

    def _run_batch(self, backend: Backend, index: int) -> None:
        settings, size = self.settings, self.settings.batch_size
        entries = [image.entry for image in settings.images[index * size : (index + 1) * size]]
        began = perf_counter()
        batch = settings.loading.batch([settings.folder / entry for entry in entries], self.rows)
        loaded = perf_counter()
        output = backend.run(batch)
        self.times.prediction.append(perf_counter() - loaded)
        self.times.loading.append(loaded - began)
        outputs = output.reshape(self.rows, -1)
        if index == 0:
            self._take_width(outputs.shape[1])
        for entry, values in zip(entries, outputs, strict=False):
            scores = class_scores(values, self.class_count, entry)
            write_result(result_path(self.results, entry), scores)
            self.predictions.append(Prediction.of(scores))

    def _take_width(self, width: int) -> None:
        self.width = width
        if width == 0:
            raise BinfeedError(f"The model's output is empty. Name another in {ck.OUTPUT_NAME[0]}.")
        if width == 1 and not self.settings.class_names:
            raise BinfeedError(
                f"The model gives a class's index, and not their number. Set {ck.CLASS_NAMES}."
            )
        if width > self.class_count + 1:
            warn(
                f"The model has {width:,} outputs. As in CK, the result files keep only the last "
                f"{self.class_count:,}, one for each class name. Check {ck.CLASS_NAMES}."
            )
