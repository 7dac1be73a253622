"""Which part of CIFAR is wanted. Scripts import this, so it is light."""

from dataclasses import dataclass

from binfeed.sources.options import LabelKind, Split

__all__ = ["NO_CHOICE", "CifarChoice", "LabelKind", "Split"]


@dataclass(frozen=True, kw_only=True)
class CifarChoice:
    """A split and a kind of label. None leaves the choice to the command."""

    split: Split | None = None
    labels: LabelKind | None = None

    def flags(self) -> list[str]:
        """The flags that were given."""
        return [flag for flag, value in (("--split", self.split), ("--cifar-labels", self.labels)) if value]


NO_CHOICE = CifarChoice()
