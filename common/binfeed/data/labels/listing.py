"""The options that label a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from binfeed.core.errors import UsageError
from binfeed.core.flags import flag_words, option

CITYSCAPES, BINARY = "cityscapes", "binary"
NAMED_CLASS_MAPS = ("auto", "folders", CITYSCAPES, BINARY)


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """How a dataset is labelled, and which columns and rows of its list count.

    `class_map` is a name or a file. `label_offset` is added to every label, and 0 confirms a list's numbers.
    A column is a title, or a number from 1. `where` holds COLUMN=VALUE words.
    `needs_every_file` says that the caller will refuse a missing file, so that a long list of them need not
    be read to its end. `model_classes` are the model's own names for its outputs, if it has any, and its
    `task` tells masks from target pictures.
    """

    labels: Path | None = option("--labels", None)
    class_map: str | Path = option("--class-map", "auto")
    label_offset: int | None = option("--label-offset", None)
    ignore_index: int | None = option("--ignore-index", None)
    file_column: str | None = option("--file-column", None)
    label_column: str | None = option("--label-column", None)
    where: Sequence[str] = option("--where", ())
    needs_every_file: bool = field(default=False, compare=False)
    model_classes: Sequence[str] = ()
    task: str | None = None

    @property
    def names_columns(self) -> bool:
        return bool(self.file_column or self.label_column or self.where)

    def flags(self) -> list[str]:
        """Give the words that ask for this on a command line. A file called auto is ./auto."""
        is_file = self.class_map in [Path(name) for name in NAMED_CLASS_MAPS]
        return flag_words(replace(self, class_map=f"./{self.class_map}") if is_file else self)

    def refuse_columns(self, cause: str = "no list is given as --labels") -> None:
        """Refuse the options that choose from a table, where there is none."""
        if flags := replace(
            self, labels=None, class_map="auto", label_offset=None, ignore_index=None
        ).flags():
            raise UsageError(f"{flags[0]} would have no effect, since {cause}.")


BY_FOLDERS = Labelling()
