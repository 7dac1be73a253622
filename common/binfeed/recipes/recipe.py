"""A recipe as data: how a sample becomes a model's input."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import cycle, islice
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin

from binfeed.core.checked_json import from_json
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.options import flag_of, listed
from binfeed.recipes.quantisation import Quantisation

TimmCropMode = Literal["center", "squash", "border"]
CropMode = Literal[TimmCropMode, "first", "letterbox", "keep", "blob"]
"""timm's; one that crops and then resizes, as much firmware does; a letterbox; one that never resizes; and
that of OpenCV's blobFromImage with crop=True, which resizes by one exact factor and not to a size.
"""
PadPosition = Literal["center", "top-left"]
CropRounding = Literal["round", "floor", "ceil"]
ResizeRounding = Literal["floor", "round", "ceil", "factor"]
Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
Filter = Literal[Interpolation, "area"]
"""Pillow's, and one that only OpenCV has."""
ChannelOrder = Literal["rgb", "bgr", "grey"]
Layout = Literal["nchw", "nhwc"]
Dtype = Literal["float32", "float16", "uint8", "int8"]
Exif = Literal["ignore", "apply"]
Library = Literal["pillow", "opencv", "torchvision"]
Arithmetic = Literal["float32", "float64"]

CUSTOM = "custom"
"""The name of a recipe that is no model's."""
IMPORTED = "imported"
"""The name of a recipe that is not known, since the tensors were made elsewhere."""
VIDEO = "video"
MMPRETRAIN = "mmpretrain"

MAX_SIZE = 4096
CROP_RANGE = (0.1, 2.0)

_FOREIGN_FILTERS = {
    "pillow": ("area",),
    "opencv": ("box", "hamming"),
    "torchvision": ("area", "box", "hamming"),
}
_GEOMETRY = (
    "size",
    "crop",
    "crop_mode",
    "crop_rounding",
    "resize_rounding",
    "pad_value",
    "pad_position",
    "interpolation",
    "exif",
    "library",
)
LETTERBOX: Mapping[str, Any] = {
    "crop_mode": "letterbox",
    "crop": 1.0,
    "pad_value": (114, 114, 114),
    "pad_position": "center",
}
"""The steps of a letterbox, unless others are chosen."""
BLOB: Mapping[str, Any] = {
    "crop": 1.0,
    "crop_rounding": "floor",
    "resize_rounding": "floor",
    "library": "opencv",
    "interpolation": "bilinear",
}
"""The steps that blobFromImage leaves no choice in."""
_ROUNDING_MODES = ("center", "letterbox")
_KEYWORDS = {"library": "resize_library", "quantisation": "quantize"}
_NOT_GEOMETRY = ("Init", "Decode", "Normalize", "Collect", "ToTensor", "Inputs", "FormatShape")
_GREY_LEVEL_TOLERANCE = 0.05  # forgives rounded constants, and no real difference


class Normalisation(NamedTuple):
    """(pixel - mean) / std on the 0 to 255 scale, in the tensor's own order of channels.

    The values repeat: one stands for every channel, and two for each of several stacked flow frames.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __str__(self) -> str:
        return f"mean {_listed(self.mean)} and std {_listed(self.std)}"

    def for_channels(self, count: int) -> "Normalisation":
        return Normalisation(*(tuple(islice(cycle(values), count)) for values in self))

    def reversed(self) -> "Normalisation":
        """Give the same normalisation for the other order of colours."""
        return Normalisation(self.mean[::-1], self.std[::-1])

    def matches(self, other: "Normalisation") -> bool:
        """Whether black and white, normalised by this one, look the same to a model that expects `other`."""
        channels = math.lcm(*map(len, (*self, *other)))
        columns = zip(*self.for_channels(channels), *other.for_channels(channels), strict=True)
        return all(
            std != 0 and abs((level - mean) / std * other_std + other_mean - level) <= _GREY_LEVEL_TOLERANCE
            for mean, std, other_mean, other_std in columns
            for level in (0, 255)
        )


class Recipe(ABC):
    """How samples become a model's input, as a set's manifest and a model's metadata store it.

    `name` is for people, and `model` names the timm weights that the recipe belongs to, if any.
    """

    name: str
    model: str | None
    dtype: str
    channel_order: str | None
    is_video: ClassVar[bool] = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self | None:
        """Parse what `to_json` stored. A kind that is unknown, or not of this class, gives None."""
        try:
            kind = _KINDS.get(stored.get("kind", ""))
            return kind.parse(stored) if kind and issubclass(kind, cls) else None
        except (TypeError, ValueError, UsageError) as error:
            raise BinfeedError(f"A stored recipe is damaged, so make its file again: {error}") from error

    @property
    def title(self) -> str:
        """The name, and what was changed, if anything."""
        return self.name

    @classmethod
    @abstractmethod
    def parse(cls, stored: Mapping[str, Any]) -> Self: ...

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def normalisation(self) -> Normalisation: ...

    @property
    @abstractmethod
    def normalisation_text(self) -> str:
        """The normalisation as whoever chose it would write it."""

    @property
    @abstractmethod
    def geometry(self) -> dict[str, Any]:
        """The steps that sample, resize and crop, by their names for people."""


@dataclass(frozen=True, kw_only=True)
class ImageRecipe(Recipe):
    """Resize so that `size` is the share `crop` of the picture, cut out the centre, then normalise.

    Normalising is (pixel / scale - mean) / std in `arithmetic`; uint8 tensors hold the pixels themselves.
    `library` resizes: Pillow, as timm does; OpenCV, which also decodes, as MLPerf and CK do; or torchvision,
    on tensors, as transformers does. `crop_rounding` places a crop that would begin on half a pixel,
    and `resize_rounding` gives the longer side. int8 tensors are normalised, then follow `quantisation`.
    A letterbox instead fits the whole picture into `size`, at `pad_position`, amid pixels of `pad_value`.
    `size` is height, width. `mean`, `std` and `pad_value` are in RGB order whatever `channel_order` is, and
    for grey, one value three times. `changed` lists the fields that differ from those of the recipe `name`.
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
    crop_rounding: CropRounding = "round"
    resize_rounding: ResizeRounding = "floor"
    pad_value: tuple[int, ...] | None = None
    pad_position: PadPosition | None = None
    quantisation: Quantisation | None = None
    changed: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} is {getattr(self, name)!r}. Use {', '.join(choices)}.")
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
        if self.channel_order == "grey" and len({*self.mean}) + len({*self.std}) > 2:
            raise UsageError("A grey picture has one channel. Give one number each as --mean and --std.")
        if (self.dtype == "int8") != (self.quantisation is not None):
            raise UsageError(
                "int8 and --quantize go together. Pass --quantize SCALE,ZERO_POINT or an ONNX file."
            )
        self._check_crop_mode()
        foreign = _FOREIGN_FILTERS[self.library]
        if self.interpolation in foreign:
            usable = ", ".join(name for name in get_args(Filter) if name not in foreign)
            raise UsageError(
                f"The recipe {self.name} resizes with {self.library}, which has no {self.interpolation} "
                f"filter. Use {usable}."
            )

    def _check_crop_mode(self) -> None:
        if self.crop_mode == "first" and self.crop > 1:
            raise UsageError("--crop-mode first cuts out a part of the picture. Keep --crop at 1 or below.")
        if self.resize_rounding != "floor" and self.crop_mode not in _ROUNDING_MODES:
            raise UsageError("--resize-rounding is for --crop-mode center or letterbox. Leave it out.")
        if self.crop_mode == "keep" and self.crop != 1:
            raise UsageError("--crop-mode keep resizes nothing. Leave --crop out, or change --crop-mode.")
        if self.crop_mode == "blob" and (
            others := [flag_of(step_keyword(step)) for step in BLOB if getattr(self, step) != BLOB[step]]
        ):
            raise UsageError(
                f"--crop-mode blob resizes and crops as OpenCV's blobFromImage does. Leave {others[0]} out, "
                "or change --crop-mode."
            )
        if self.crop_mode != "letterbox":
            if self.pad_value or self.pad_position:
                flag = "--pad-value" if self.pad_value else "--pad-position"
                raise UsageError(f"{flag} is for a letterbox. Add --crop-mode letterbox, or leave it out.")
            return
        if self.crop != 1:
            raise UsageError("A letterbox keeps the whole picture. Leave --crop out, or change --crop-mode.")
        if not (self.pad_value and self.pad_position):
            raise UsageError("A letterbox needs --pad-value and --pad-position.")
        if len(self.pad_value) != 3 or not all(0 <= level <= 255 for level in self.pad_value):
            raise UsageError(f"--pad-value is {listed(self.pad_value)}. Give pixel levels from 0 to 255.")
        if self.channel_order == "grey" and len({*self.pad_value}) > 1:
            raise UsageError("A grey picture has one channel. Give one number as --pad-value.")

    def with_changes(self, changes: Mapping[str, Any]) -> Self:
        """Change some fields, and remember those that this makes differ. A crop mode brings what it needs."""
        if (mode := changes.get("crop_mode", self.crop_mode)) != self.crop_mode:
            changes = {**steps_of_mode(mode), **changes}
        differing = [name for name, value in changes.items() if getattr(self, name) != value]
        return replace(self, **changes, changed=tuple(dict.fromkeys([*self.changed, *differing])))

    @property
    def changes(self) -> dict[str, Any]:
        """The values of the fields that were `changed`, but for those that another change has unset."""
        values = {name: getattr(self, name) for name in asdict(self) if name in self.changed}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def takes_any_size(self) -> bool:
        """Whether it is a letterbox or keeps pixels, and belongs to no weights, and so serves many models."""
        return self.crop_mode in ("letterbox", "keep") and self.model is None

    @property
    def change_flags(self) -> list[str]:
        return recipe_flags(self.changes)

    @property
    def title(self) -> str:
        if not self.changed:
            return self.name
        flags = " ".join(self.change_flags)
        return f"{CUSTOM}: {flags}" if self.name == CUSTOM else f"{self.name}, changed by {flags}"

    @property
    def channels(self) -> int:
        return 1 if self.channel_order == "grey" else 3

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        return (self.channels, *self.size) if self.layout == "nchw" else (*self.size, self.channels)

    def to_json(self) -> dict[str, Any]:
        values = {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(self).items()}
        return {"kind": "image", **values}

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> Self:
        return from_json(cls, upgrade_recipe(stored))

    @property
    def normalisation(self) -> Normalisation:
        rgb = Normalisation(*(tuple(v * self.scale for v in values) for values in (self.mean, self.std)))
        return rgb.reversed() if self.channel_order == "bgr" else rgb.for_channels(self.channels)

    @property
    def normalisation_text(self) -> str:
        return f"--scale {self.scale:g} --mean {_listed(self.mean)} --std {_listed(self.std)}"

    @property
    def geometry(self) -> dict[str, Any]:
        return {name.replace("_", " "): getattr(self, name) for name in _GEOMETRY}


_CHOICES = {
    each.name: get_args(each.type) for each in fields(ImageRecipe) if get_origin(each.type) is Literal
}


@dataclass(frozen=True, kw_only=True)
class ConfigRecipe(Recipe):
    """The pipeline of an mmpretrain config. `stored` is kept whole, since a set's identity hashes it."""

    stored: Mapping[str, Any]
    name: str = "unnamed"
    model: None = None
    dtype: str = "float32"
    channel_order: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    pipeline: tuple[dict[str, Any], ...] = ()

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> Self:
        order = from_json(str, stored.get("channel_order") or "").lower() or None
        return from_json(cls, {**stored, "stored": stored, "channel_order": order})

    def to_json(self) -> dict[str, Any]:
        return dict(self.stored)

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation(self.mean or (0.0,), self.std or (1.0,))

    @property
    def normalisation_text(self) -> str:
        return str(self.normalisation)

    @property
    def geometry(self) -> dict[str, Any]:
        steps: dict[str, Any] = {}
        for step in self.pipeline:
            if not (name := str(step.get("type"))).endswith(_NOT_GEOMETRY):
                steps.setdefault(name, []).append(step)
        return steps


@dataclass(frozen=True, kw_only=True)
class VideoRecipe(ConfigRecipe):
    """The test pipeline of an mmaction2 config. `average_clips` says how a video's views are averaged."""

    generation: str | None = None
    average_clips: Literal["prob", "score"] | None = None
    is_video: ClassVar[bool] = True

    @property
    def geometry(self) -> dict[str, Any]:
        return super().geometry | {"the version of mmaction2 that samples the frames": self.generation}


_KINDS: dict[str, type[Recipe]] = {"image": ImageRecipe, MMPRETRAIN: ConfigRecipe, VIDEO: VideoRecipe}


def steps_of_mode(crop_mode: str) -> Mapping[str, Any]:
    """Give the steps that a recipe takes on, or gives up, when it changes to this crop mode."""
    if crop_mode == "letterbox":
        return LETTERBOX
    unpadded = {"crop_mode": crop_mode, "pad_value": None, "pad_position": None}
    if crop_mode == "blob":
        return {**unpadded, **BLOB}
    if crop_mode == "keep":
        return unpadded | {"crop": 1.0, "resize_rounding": "floor"}
    return unpadded if crop_mode in _ROUNDING_MODES else unpadded | {"resize_rounding": "floor"}


def upgrade_recipe(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Add the steps that an older image recipe leaves unsaid."""
    if stored.get("kind") != "image":
        return dict(stored)
    unsaid: dict[str, Any] = {
        "library": "pillow",
        "arithmetic": "float32",
        "crop_rounding": "floor" if stored.get("library") == "opencv" else "round",
        "resize_rounding": "floor",
        "pad_value": None,
        "pad_position": None,
        "quantisation": None,
        "changed": [],
    }
    return unsaid | dict(stored)


def recipe_title(stored: Mapping[str, Any]) -> str:
    """Give the `title` of a stored recipe of any kind."""
    recipe = ImageRecipe.from_json(stored)
    return recipe.title if recipe else str(stored.get("name", "unnamed"))


def step_keyword(step: str) -> str:
    """Give the keyword of the option that sets a field of ImageRecipe."""
    return _KEYWORDS.get(step, step)


def recipe_flags(values: Mapping[str, Any]) -> list[str]:
    """Write values of ImageRecipe's fields as the flags that set them."""
    words = []
    for name, value in values.items():
        words += [flag_of(step_keyword(name)), listed(value) if type(value) is tuple else str(value)]
    return words


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)
