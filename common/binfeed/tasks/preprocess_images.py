"""An image dataset to a batch set."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from binfeed.batches.format import Settings, Tail
from binfeed.batches.writer import WriteOptions, Written, write_set
from binfeed.datasets.listing import BY_FOLDERS, Labelling, list_images
from binfeed.datasets.tree import IMAGE_SUFFIXES
from binfeed.recipes.decode import decoder_versions
from binfeed.recipes.image import ImageRecipe
from binfeed.recipes.image_producer import ImageProducer
from binfeed.recipes.opencv_producer import OpenCvProducer
from binfeed.tasks.admission import admit
from binfeed.tasks.ck.layout import ck_recipe, write_ck_set

_DEFAULT_OPTIONS = WriteOptions()


@dataclass(frozen=True)
class Preprocessed:
    """`ignored` counts the dataset's entries that are not samples, by a phrase for each kind."""

    written: Written
    ignored: Mapping[str, int]
    noun: str = "image"


def preprocess_images(
    source: Path,
    out: Path,
    *,
    recipe: ImageRecipe,
    batch_size: int,
    tail: Tail = "pad",
    file_format: Literal["bin", "ck"] = "bin",
    labelling: Labelling = BY_FOLDERS,
    exclude_file: Path | None = None,
    tuned: bool | None = None,
    options: WriteOptions = _DEFAULT_OPTIONS,
) -> Preprocessed:
    if file_format == "ck":
        recipe = ck_recipe(recipe, batch_size)
    opencv = OpenCvProducer(source, recipe) if recipe.library == "opencv" else None
    producer = opencv or ImageProducer(source, recipe, tuned=tuned)
    dataset = list_images(source, labelling, collect_faults=True)
    records, options = admit(
        dataset, options, label_file=labelling.labels, exclude_file=exclude_file, suffixes=IMAGE_SUFFIXES
    )
    settings = Settings(
        sample_shape=recipe.sample_shape,
        dtype=recipe.dtype,
        layout=recipe.layout,
        batch_size=batch_size,
        tail=tail,
        recipe=recipe.to_json(),
        class_names=dataset.class_names,
        versions=opencv.versions if opencv else decoder_versions(),
        demo=dataset.demo,
    )
    write = write_ck_set if file_format == "ck" else write_set
    return Preprocessed(write(out, settings, records, producer, options), dataset.ignored)
