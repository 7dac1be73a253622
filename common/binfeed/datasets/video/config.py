"""What binfeed needs of an mmaction2 config, 0.x or 1.x, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

Generation = Literal["0.x", "1.x"]


@dataclass(frozen=True, kw_only=True)
class VideoConfig:
    name: str
    generation: Generation
    dataset: dict[str, Any]
    pipeline: list[dict[str, Any]]
    preprocessor: dict[str, Any] | None
    average_clips: str | None
    num_classes: int | None
    custom_imports: dict[str, Any] | None = None
