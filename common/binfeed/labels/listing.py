"""Lists and labels a folder of images, by its class folders or by a label file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from binfeed.core.flags import flag_words, option
from binfeed.execution.resources import gc_paused

if TYPE_CHECKING:
    from binfeed.labels.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """How a dataset is labelled: --labels, --class-map and --label-offset.

    `class_map` is "auto", "folders" or a file. `label_offset` is added to every label.
    """

    labels: Path | None = option("--labels", None)
    class_map: str | Path = option("--class-map", "auto")
    label_offset: int = option("--label-offset", 0)

    def flags(self) -> list[str]:
        """The words that ask for this on a command line. A file called auto or folders is ./auto."""
        is_file = self.class_map in (Path("auto"), Path("folders"))
        return flag_words(replace(self, class_map=f"./{self.class_map}") if is_file else self)


BY_FOLDERS = Labelling()


@gc_paused()  # it would go over a million records again and again
def list_images(root: Path, labelling: Labelling = BY_FOLDERS, *, collect_faults: bool = False) -> "Dataset":
    """List a folder of images. With `collect_faults`, a list's wrong entries are returned, not raised."""
    # Every script imports Labelling, and these bring numpy.
    from binfeed.labels.classes import chosen_classes
    from binfeed.labels.dataset import refuse_faults
    from binfeed.labels.folders import label_by_folders
    from binfeed.labels.listed import label_by_list
    from binfeed.labels.tree import walk_images

    class_map = chosen_classes(labelling.class_map)
    tree = walk_images(root)
    if labelling.labels is None:
        return label_by_folders(tree, class_map, labelling.label_offset)
    dataset = label_by_list(tree, labelling.labels, class_map, labelling.label_offset)
    if not collect_faults:
        refuse_faults(labelling.labels, dataset.faults)
    return dataset
