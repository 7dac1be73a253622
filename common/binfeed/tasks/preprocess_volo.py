"""An image dataset to VOLO's batch set and label file."""

from pathlib import Path
from typing import Any

from binfeed.recipes.catalog import BUILT_IN
from binfeed.tasks.preprocess_images import Preprocessed, preprocess_images
from binfeed.vendors.volo_labels import default_label_file, require_replaceable, write_label_file


def preprocess_volo(
    source: Path, out: Path, *, batch_size: int, label_file: Path | None, **choices: Any
) -> tuple[Preprocessed, Path | None]:
    """Also returns the label file, if the set has labels. `choices` go to `preprocess_images`."""
    label_file = label_file or default_label_file(batch_size)
    require_replaceable(label_file)
    result = preprocess_images(source, out, recipe=BUILT_IN["volo"], batch_size=batch_size, **choices)
    return result, label_file if write_label_file(label_file, result.written) else None
