"""An image dataset to a batch set."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from binfeed.batches.format import Settings, Tail
from binfeed.batches.producer import RowProducer
from binfeed.batches.writer import WriteOptions, Written, write_set
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import note
from binfeed.execution.cluster.node_requirements import NodeRequirements
from binfeed.images.cifar.archive import is_cifar
from binfeed.images.cifar.choice import NO_CHOICE, CifarChoice
from binfeed.images.cifar.producer import CifarProducer
from binfeed.images.cifar.reader import Cifar, read_cifar
from binfeed.images.decode import decoder_versions
from binfeed.images.opencv import OpenCvProducer, opencv_versions
from binfeed.images.producer import ImageProducer
from binfeed.labels.listing import BY_FOLDERS, Labelling, list_images
from binfeed.labels.tree import IMAGE_SUFFIXES
from binfeed.recipes.recipe import ImageRecipe
from binfeed.sources.selection import requirements_of, select_samples
from binfeed.vendors.ck.layout import ck_recipe, write_ck_set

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
    cifar: CifarChoice = NO_CHOICE,
    exclude_file: Path | None = None,
    tuned: bool | None = None,
    options: WriteOptions = _DEFAULT_OPTIONS,
) -> Preprocessed:
    if file_format == "ck":
        recipe = ck_recipe(recipe, batch_size)
    opencv = OpenCvProducer(source, recipe) if recipe.library == "opencv" else None
    from_files = opencv or ImageProducer(source, recipe, tuned=tuned)
    versions = opencv_versions if opencv else decoder_versions
    producer: RowProducer
    if is_cifar(source):
        data = _read_cifar(source, cifar, labelling)
        dataset, noun = data.dataset(), data.noun
        producer = CifarProducer(data.images(), recipe, from_files)
        needs = NodeRequirements(versions=versions)  # the pixels travel with the producer
    elif flags := cifar.flags():
        if not source.exists():
            raise BinfeedError(f"{source} does not exist. Give CIFAR's folder, or its .tar.gz.")
        raise UsageError(f"{source} is not CIFAR, so {flags[0]} would have no effect. Leave it out.")
    else:
        dataset, noun, producer = list_images(source, labelling, collect_faults=True), "image", from_files
        needs = requirements_of(dataset, versions)
    records, options = select_samples(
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
        versions=versions(),
        demo=dataset.demo,
    )
    write = write_ck_set if file_format == "ck" else write_set
    return Preprocessed(write(out, settings, records, producer, options, needs=needs), dataset.ignored, noun)


def _read_cifar(source: Path, choice: CifarChoice, labelling: Labelling) -> Cifar:
    if flags := labelling.flags():
        raise UsageError(f"{source} is CIFAR, which has its own labels. Leave {flags[0]} out.")
    data = read_cifar(source, choice, prefer="test")
    if choice.split is None and len({member.split for member in data.archive.data}) > 1:
        note(f"The test split of {data.name} is used. preprocess-images --split train takes the other.")
    return data
