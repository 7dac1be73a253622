"""What bench-ck's flags give where the environment lacks it: the model, the images and their steps."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from binfeed.backends.choose import BackendName
from binfeed.backends.models import Model, WeightsUnavailableError, find_model
from binfeed.batches.reader import BatchSet, is_batch_set, open_batches
from binfeed.batches.writer import WriteOptions
from binfeed.datasets.listing import BY_FOLDERS, Labelling
from binfeed.errors import BinfeedError, UsageError
from binfeed.progress import note, warn
from binfeed.recipes.catalog import find_recipe
from binfeed.recipes.image import ImageRecipe
from binfeed.tasks.bench_inputs import DEFAULT_MODEL, require_outside, require_own_labels
from binfeed.tasks.ck import layout
from binfeed.tasks.ck import variables as ck
from binfeed.tasks.preprocess_images import preprocess_images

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
    for field, variable in rivals.items():
        if getattr(options, field) is not None and given.found(variable):
            warn(f"{variable} is set, so --{field.replace('_', '-')} is not used.")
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
