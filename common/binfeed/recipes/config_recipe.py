"""The recipe of an OpenMMLab config, as a set's manifest and a model's metadata store it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from binfeed.errors import BinfeedError

VIDEO = "video"
MMPRETRAIN = "mmpretrain"


@dataclass(frozen=True)
class ConfigRecipe:
    """`mean` and `std` are on the 0 to 255 scale, in the tensor's own order of channels, or empty."""

    stored: Mapping[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def name(self) -> str:
        return str(self.stored.get("name"))

    @property
    def is_video(self) -> bool:
        return bool(self.stored["kind"] == VIDEO)

    @property
    def channel_order(self) -> str | None:
        return self.stored.get("channel_order")

    @property
    def average_clips(self) -> str | None:
        return self.stored.get("average_clips")

    def to_json(self) -> dict[str, Any]:
        return dict(self.stored)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self | None:
        """None if `stored` is another kind of recipe."""
        if stored.get("kind") not in (VIDEO, MMPRETRAIN):
            return None
        try:
            mean, std = (tuple(map(float, stored.get(name) or ())) for name in ("mean", "std"))
            if stored.get("average_clips") not in ("prob", "score", None):
                raise ValueError(f"average_clips is {stored['average_clips']!r}, not prob or score")
        except (TypeError, ValueError) as error:
            raise BinfeedError(f"A stored recipe is damaged, so make its file again: {error}") from error
        return cls(stored, mean, std)
