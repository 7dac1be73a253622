"""What a CK benchmark is to run: its images, their labels, and its batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from binfeed.core.progress import note
from binfeed.runtime.vendors.ck.loading import Loading


@dataclass(frozen=True)
class Image:
    """One image to run. `entry` is its line in the list, and `original` its name in val.txt."""

    entry: str
    original: str
    label: int | None


@dataclass(frozen=True, kw_only=True)
class CkSettings:
    """What to run, and how. `class_names` is empty where the model is to tell their number."""

    folder: Path
    images: Sequence[Image]
    loading: Loading
    batch_size: int
    padded_size: int | None
    class_names: Sequence[str]
    truth_file: Path | None
    silent: bool

    @property
    def batch_count(self) -> int:
        return len(self.images) // self.batch_size

    def in_order_of(self, model_classes: Sequence[str]) -> "CkSettings":
        """Number the classes as the model does, if it has the same names in another order."""
        names = list(self.class_names)
        if names == list(model_classes) or sorted(set(names)) != sorted(model_classes):
            return self
        note("The model names the same classes in another order, so they are numbered as it does.")
        labels: dict[int | None, int] = {label: model_classes.index(name) for label, name in enumerate(names)}
        images = [replace(image, label=labels.get(image.label, image.label)) for image in self.images]
        return replace(self, images=images, class_names=model_classes)
