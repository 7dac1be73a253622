"""The classes in a model's order, and the names that each goes by."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from binfeed.datasets.lists.cells import title_key
from binfeed.datasets.lists.matching import folded
from binfeed.errors import BinfeedError
from binfeed.progress import warn
from binfeed.text import printable, some_names

BACKGROUND = "background"

_BACKGROUND_NAMES = {BACKGROUND, "dummy", "unused", ""}


@dataclass(frozen=True)
class Classes:
    """`aliases` are further names, by index. `first_id` is what the class map `file` calls class 0."""

    names: tuple[str, ...]
    aliases: Mapping[int, Sequence[str]] = field(default_factory=dict)
    file: Path | None = None
    first_id: int = 0

    def find(self, name: str) -> list[int]:
        """The indices that go by this name. ImageNet has two classes called crane."""
        return self._exact.get(name) or self._loose.get(_loose(name), [])

    @property
    def has_background(self) -> bool:
        return self.file is not None and title_key(self.names[0]) in _BACKGROUND_NAMES

    def shifted_names(self, offset: int) -> tuple[str, ...]:
        """The names once every class has moved. bench tells by their number that it must not shift again."""
        if offset > 0 and self.has_background:
            raise BinfeedError(
                f"{printable(self.file)} begins with a background class, so --label-offset {offset} would "
                "shift the labels twice. Leave it out."
            )
        return (BACKGROUND,) * offset + self.names[max(-offset, 0) :]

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
            for key in {_loose(alias) for alias in (name, *self.aliases.get(index, ()))}:
                indices.setdefault(key, []).append(index)
        return indices


def warn_of_torchvision_order(names: Sequence[str]) -> None:
    for label, (ours, theirs) in enumerate(zip(names, sorted(names), strict=True)):
        if ours != theirs:
            warn(
                f"Labels follow timm's order of classes, where {label} is {printable(ours)}. In "
                f"torchvision's it is {printable(theirs)}: a model trained in that order scores wrongly. "
                "--class-map FILE sets the order."
            )
            return


def warn_of_unused_first_class(classes: Classes, used: Collection[int]) -> None:
    """Nothing else tells a title above a list of names from a class."""
    first = min(used, default=0)
    if classes.file and first and len(used) == len(classes.names) - first > 1 and not classes.has_background:
        warn(
            f"{printable(classes.file)} begins with {some_names(classes.names[:first])}, and no image is in "
            "that class. If it is a title, remove it: it shifts every label."
        )


def _loose(name: str) -> str:
    return " ".join(folded(name).replace("_", " ").split())
