"""An image dataset to a batch set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from binfeed.batches.format import Record, Settings, Tail
from binfeed.batches.writer import WriteOptions, Written, write_set
from binfeed.datasets.dataset import MISSING, Dataset, refuse_faults
from binfeed.datasets.listing import BY_FOLDERS, Labelling, list_images
from binfeed.datasets.lists.exclusions import read_exclusions
from binfeed.datasets.tree import IMAGE_SUFFIXES
from binfeed.recipes.decode import decoder_versions
from binfeed.recipes.image import ImageRecipe
from binfeed.recipes.image_producer import ImageProducer
from binfeed.recipes.opencv_producer import OpenCvProducer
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
    records, options = planned_records(dataset, labelling.labels, exclude_file, options)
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


def planned_records(
    dataset: Dataset, label_file: Path | None, exclude_file: Path | None, options: WriteOptions
) -> tuple[list[Record], WriteOptions]:
    """The records to write, and `options` with the exclusions. Refuses a list's other faults."""
    # Files that a list names and that are not there join the plan, so that it records them as left out.
    present = {record.source for record in dataset.records} if dataset.faults else set()
    absent = dict.fromkeys(fault.source for fault in dataset.faults if fault.source not in present)
    records = [*dataset.records, *(Record(name, None, 0, 0) for name in absent)]
    if exclude_file:
        excluded = read_exclusions(
            exclude_file, dataset.root, [record.source for record in records], IMAGE_SUFFIXES
        )
        options = replace(options, exclude={*options.exclude, *excluded})
    skippable = MISSING if options.on_error == "skip" else None
    refuse_faults(
        label_file,
        [
            fault
            for fault in dataset.faults
            if fault.kind != skippable and fault.source not in options.exclude
        ],
    )
    return records, options
