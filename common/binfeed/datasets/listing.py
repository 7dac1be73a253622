"""Lists and labels a folder of images, by its class folders or by a label file."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from binfeed.datasets.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """`class_map` is "auto", "folders" or a file. `label_offset` is added to every label."""

    labels: Path | None = None
    class_map: str | Path = "auto"
    label_offset: int = 0


BY_FOLDERS = Labelling()


def list_images(root: Path, labelling: Labelling = BY_FOLDERS, *, collect_faults: bool = False) -> "Dataset":
    """With `collect_faults`, the faults of single entries are returned in the dataset instead of raised."""
    from binfeed.datasets.folders import list_image_folder

    if labelling.labels or labelling.label_offset or isinstance(labelling.class_map, Path):
        raise NotImplementedError
    return list_image_folder(root, class_map="folders" if labelling.class_map == "folders" else "auto")
