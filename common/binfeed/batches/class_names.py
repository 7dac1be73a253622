"""Finds a class by its name, however it is spelt, and knows ImageNet's and COCO's ids and names.

The package has its own list of ImageNet's ids, since timm's cannot be read without importing torch.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files

from binfeed.core.names import folded

IMAGENET_CLASSES = 1000

_WNID = re.compile(r"n[0-9]{8}", re.IGNORECASE)


def is_wnid(name: str) -> bool:
    """Whether `name` has the form of a WordNet id, in ImageNet-1k or not."""
    return _WNID.fullmatch(name) is not None


@cache
def imagenet_wnids() -> tuple[str, ...]:
    """Give the 1,000 WordNet ids of ImageNet-1k, in the order of a model's outputs."""
    return tuple(files("binfeed.batches").joinpath("imagenet_wnids.txt").read_text("ascii").split())


def readable_name(class_name: str) -> str:
    """Give `tench` for `n01440764`. Any name but an id of ImageNet-1k is returned as it is."""
    return _english_names().get(class_name.lower(), class_name)


@cache
def _english_names() -> dict[str, str]:
    """Read the first word that Princeton's WordNet has for each id."""
    names = files("binfeed.batches").joinpath("imagenet_names.txt").read_text("ascii").splitlines()
    return dict(zip(imagenet_wnids(), names, strict=True))


@cache
def coco_ids() -> dict[str, int]:
    """Give the ids of COCO's 80 classes by name, in the order of a YOLO model's outputs."""
    lines = files("binfeed.batches").joinpath("coco_classes.txt").read_text("ascii").splitlines()
    return {name: int(number) for number, name in (line.split(" ", 1) for line in lines)}


def loose_name(name: str) -> str:
    """Give a class's name as it is compared: `folded`, and with underscores as spaces."""
    return " ".join(folded(name).replace("_", " ").split())


def background_columns(width: int, class_count: int) -> int:
    """Count 1 where the first of 1,001 outputs is a background class. A `class_count` of 0 is unknown."""
    return int(width == IMAGENET_CLASSES + 1 and class_count in (0, IMAGENET_CLASSES))


@dataclass(frozen=True)
class ClassNames:
    """A model's class names, in the order of its outputs. `aliases` are further names, by index."""

    names: tuple[str, ...]
    aliases: Mapping[int, Sequence[str]] = field(default_factory=dict)

    def find(self, name: str) -> list[int]:
        """Find the indices that go by this name. ImageNet has two classes called crane."""
        return self._exact.get(name) or self._loose.get(loose_name(name), [])

    @cached_property
    def _exact(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(name, []).append(index)
        return indices

    @cached_property
    def _loose(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            for key in {loose_name(alias) for alias in (name, *self.aliases.get(index, ()))}:
                indices.setdefault(key, []).append(index)
        return indices
