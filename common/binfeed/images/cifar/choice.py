"""Which part of CIFAR is wanted. Scripts import this, so it is light."""

from dataclasses import dataclass
from typing import Literal

Split = Literal["train", "test"]
LabelKind = Literal["fine", "coarse"]


@dataclass(frozen=True, kw_only=True)
class CifarChoice:
    """None leaves the choice to the command."""

    split: Split | None = None
    labels: LabelKind | None = None

    def flags(self) -> list[str]:
        """The flags that were given."""
        return [flag for flag, value in (("--split", self.split), ("--cifar-labels", self.labels)) if value]


NO_CHOICE = CifarChoice()
