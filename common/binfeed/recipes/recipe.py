"""A recipe as data: how a sample becomes a model's input."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self, get_args

from binfeed.core.errors import BinfeedError, UsageError

CropMode = Literal["center", "squash", "border"]
Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
Filter = Literal[Interpolation, "area"]
"""Pillow's, and one that only OpenCV has."""
ChannelOrder = Literal["rgb", "bgr"]
Layout = Literal["nchw", "nhwc"]
Dtype = Literal["float32", "float16", "uint8"]
Exif = Literal["ignore", "apply"]
Library = Literal["pillow", "opencv"]
Arithmetic = Literal["float32", "float64"]

MAX_SIZE = 4096
CROP_RANGE = (0.1, 2.0)

_CHOICES = {
    "crop_mode": CropMode,
    "interpolation": Filter,
    "channel_order": ChannelOrder,
    "layout": Layout,
    "dtype": Dtype,
    "exif": Exif,
    "library": Library,
    "arithmetic": Arithmetic,
}
_FOREIGN_FILTERS = {"pillow": ("area",), "opencv": ("box", "hamming")}
# Left out of the stored form at these values, so that sets and models from before them still compare equal.
_IMPLIED = {"library": "pillow", "arithmetic": "float32"}


@dataclass(frozen=True, kw_only=True)
class ImageRecipe:
    """Resize so that `size` is the share `crop` of the picture, cut out the centre, then normalise.

    Normalising is (pixel / scale - mean) / std in `arithmetic`; uint8 tensors hold the pixels themselves.
    `library` decodes and resizes: Pillow with timm's geometry, or OpenCV with that of MLPerf and CK.
    `size` is height, width. `mean` and `std` are in RGB order, whatever `channel_order` is.
    `model` names the timm weights that the recipe belongs to.
    """

    name: str
    model: str | None = None
    size: tuple[int, int] = (224, 224)
    crop: float = 0.875
    crop_mode: CropMode = "center"
    interpolation: Filter = "bicubic"
    scale: float = 255.0
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    channel_order: ChannelOrder = "rgb"
    layout: Layout = "nchw"
    dtype: Dtype = "float32"
    exif: Exif = "ignore"
    library: Library = "pillow"
    arithmetic: Arithmetic = "float32"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in get_args(choices):
                raise UsageError(f"{name} is {getattr(self, name)!r}. Use {', '.join(get_args(choices))}.")
        if len(self.size) != 2 or not all(1 <= side <= MAX_SIZE for side in self.size):
            raise UsageError(f"The size is {self.size}. Give a height and a width from 1 to {MAX_SIZE}.")
        if not CROP_RANGE[0] <= self.crop <= CROP_RANGE[1] or min(self.size) < self.crop:
            raise UsageError(
                f"The crop is {self.crop:g}. Give the share of the picture to keep, such as 0.875 "
                f"({CROP_RANGE[0]:g} to {CROP_RANGE[1]:g})."
            )
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) != 3 or not all(map(math.isfinite, values)):
                raise UsageError(f"The {name} is {values}. Give three numbers, for red, green and blue.")
        if not all(0 < divisor < math.inf for divisor in (self.scale, *self.std)):
            raise UsageError(f"The scale is {self.scale:g} and the std {self.std}. Both must be above 0.")
        if max(self.mean) * self.scale > 255:
            raise UsageError(
                f"The mean is {self.mean}, but pixels are divided by {self.scale:g} first. "
                "Give it on that scale, or pass --scale 1 for a mean and std on the 0 to 255 scale."
            )
        self._require_library_can()

    def _require_library_can(self) -> None:
        foreign = _FOREIGN_FILTERS[self.library]
        if self.interpolation in foreign:
            usable = ", ".join(name for name in get_args(Filter) if name not in foreign)
            raise UsageError(
                f"The recipe {self.name} resizes with {self.library}, which has no {self.interpolation} "
                f"filter. Use {usable}."
            )
        if self.library == "opencv" and (self.crop_mode != "center" or self.crop > 1):
            raise UsageError(
                f"The recipe {self.name} only cuts out the centre. Leave --crop-mode out, and keep --crop "
                "at 1 or below."
            )

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        return (3, *self.size) if self.layout == "nchw" else (*self.size, 3)

    def to_json(self) -> dict[str, Any]:
        values = {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(self).items()}
        stated = {name: v for name, v in values.items() if name not in _IMPLIED or v != _IMPLIED[name]}
        return {"kind": "image", **stated}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self | None:
        """The recipe that `to_json` stored, or None if `stored` is not an image recipe."""
        if stored.get("kind") != "image":
            return None
        known = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in known.items()}
        try:
            return cls(**values)
        except (TypeError, UsageError) as error:
            raise BinfeedError(f"A stored recipe is damaged, so make its file again: {error}") from error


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
