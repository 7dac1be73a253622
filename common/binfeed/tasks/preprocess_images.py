"""The earlier entry point for images, over `tasks.preprocess`."""

from pathlib import Path
from typing import Any

from binfeed.images.cifar.choice import NO_CHOICE, CifarChoice
from binfeed.labels.listing import BY_FOLDERS, Labelling
from binfeed.sources.options import SourceOptions
from binfeed.tasks.preprocess import Preprocessed, preprocess
from binfeed.tasks.sources import open_source

__all__ = ["Preprocessed", "preprocess_images"]


def preprocess_images(
    source: Path, out: Path, *, labelling: Labelling = BY_FOLDERS, cifar: CifarChoice = NO_CHOICE, **how: Any
) -> Preprocessed:
    options = SourceOptions(labelling=labelling, split=cifar.split, cifar_labels=cifar.labels)
    return preprocess(open_source(source, options), out, **how)
