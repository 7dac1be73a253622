"""The options that choose and label a dataset's samples. Every script imports this, so it is light."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from binfeed.core.flags import flag_words, given_flags, option
from binfeed.data.labels.listing import BY_FOLDERS, Labelling

Split = Literal["train", "test"]
LabelKind = Literal["fine", "coarse"]

LABEL_FLAGS = (
    "--labels",
    "--class-map",
    "--label-offset",
    "--ignore-index",
    "--file-column",
    "--label-column",
    "--where",
)
CONFIG_FLAGS = ("--config", "--cfg-options", "--phase")
CHECKED_PHASE = "train"
"""Which of a config's datasets verify-dataset checks by default, as mmpretrain's own script does."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The options given to a source. Each source names the flags that it honours, and the rest are refused.

    None leaves the choice to the source.
    """

    labelling: Labelling = BY_FOLDERS
    split: str | None = option("--split", None)
    cifar_labels: LabelKind | None = option("--cifar-labels", None)
    config: str | None = option("--config", None)
    cfg_options: Sequence[str] = option("--cfg-options", ())
    phase: str | None = option("--phase", None)
    ann_file: Path | None = option("--ann-file", None)
    data_root: Path | None = option("--data-root", None)
    time_limit_s: float | None = option("--time-limit", None)

    def given(self) -> list[str]:
        """List the flags that were set."""
        return [words[0] for part in (self.labelling, self) for words in given_flags(part).values()]

    def flags(self) -> list[str]:
        """Give the words that ask for this on a command line."""
        return [*self.labelling.flags(), *flag_words(self)]

    @property
    def has_class_map(self) -> bool:
        return isinstance(self.labelling.class_map, Path)

    def to_json(self) -> dict[str, Any]:
        """Give the options that were set, by field. A path is `{"path": ...}`."""
        values = {name: getattr(part, name) for part in (self.labelling, self) for name in given_flags(part)}
        if self.labelling.model_classes:
            values["model_classes"] = list(self.labelling.model_classes)
        if self.labelling.labels and self.labelling.task in ("segmentation", "image"):
            values["task"] = self.labelling.task
        return {
            name: {"path": str(each)} if isinstance(each, Path) else each for name, each in values.items()
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], base: Path) -> Self:
        """Read `to_json`, whose relative paths begin at `base`. Raises TypeError for an unknown option."""
        values = {
            name: base / each["path"] if isinstance(each, dict) else each for name, each in stored.items()
        }
        labelling = {each.name: values.pop(each.name) for each in fields(Labelling) if each.name in values}
        return cls(labelling=Labelling(**labelling), **values)


NO_OPTIONS = SourceOptions()
