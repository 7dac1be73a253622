"""An image dataset to a batch set."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from binfeed.batches.format import Settings, Tail
from binfeed.batches.writer import WriteOptions, Written, write_set
from binfeed.datasets.listing import BY_FOLDERS, Labelling, list_images
from binfeed.recipes.decode import decoder_versions
from binfeed.recipes.image import ImageRecipe
from binfeed.recipes.image_producer import ImageProducer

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
    labelling: Labelling = BY_FOLDERS,
    tuned: bool | None = None,
    options: WriteOptions = _DEFAULT_OPTIONS,
) -> Preprocessed:
    producer = ImageProducer(source, recipe, tuned=tuned)
    dataset = list_images(source, labelling)
    settings = Settings(
        sample_shape=recipe.sample_shape,
        dtype=recipe.dtype,
        layout=recipe.layout,
        batch_size=batch_size,
        tail=tail,
        recipe=recipe.to_json(),
        class_names=dataset.class_names,
        versions=decoder_versions(),
        demo=dataset.demo,
    )
    return Preprocessed(write_set(out, settings, dataset.records, producer, options), dataset.ignored)
