"""The options that choose and label a dataset's samples. Every script imports this, so it is light."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from binfeed.labels.listing import BY_FOLDERS, Labelling

Split = Literal["train", "test"]
LabelKind = Literal["fine", "coarse"]

LABEL_FLAGS = ("--labels", "--class-map", "--label-offset")
CONFIG_FLAGS = ("--config", "--cfg-options", "--phase")
CHECKED_PHASE = "train"
"""Which of a config's datasets verify-dataset checks by default, as mmpretrain's own script does."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """What was asked of a source. Each source names the flags that it honours, and the rest are refused.

    A field is named after its flag, less any unit, and None leaves the choice to the source.
    """

    labelling: Labelling = BY_FOLDERS
    split: Split | None = None
    cifar_labels: LabelKind | None = None
    config: str | None = None
    cfg_options: Sequence[str] = ()
    phase: str | None = None
    ann_file: Path | None = None
    data_root: Path | None = None
    time_limit_s: float | None = None

    def given(self) -> dict[str, list[str]]:
        """The flags that were set, each with its values."""
        words = self.labelling.flags()
        given = {flag: [value] for flag, value in zip(words[::2], words[1::2], strict=True)}
        for field in fields(self):
            value = getattr(self, field.name)
            values = value if isinstance(value, list | tuple) else [] if value is None else [value]
            if values and field.name != "labelling":
                given[_flag_of(field.name)] = list(map(str, values))
        return given

    def flags(self) -> list[str]:
        """The words that ask for this on a command line."""
        return [word for flag, values in self.given().items() for word in (flag, *values)]


NO_OPTIONS = SourceOptions()


def field_of(flag: str) -> str:
    """The name of the field that `flag` sets, here or in `Labelling`."""
    names = (field.name for field in (*fields(SourceOptions), *fields(Labelling)))
    return next(name for name in names if _flag_of(name) == flag)


def _flag_of(field: str) -> str:
    return "--" + field.removesuffix("_s").replace("_", "-")
