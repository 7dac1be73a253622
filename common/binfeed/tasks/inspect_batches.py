"""What a batch set holds, and a contact sheet of what the model will see."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from binfeed import contact_sheet
from binfeed.batches.format import Contents
from binfeed.batches.manifest import read_manifest, read_samples
from binfeed.batches.reader import BatchSet, is_batch_set, open_batches
from binfeed.datasets.imagenet import readable_name
from binfeed.errors import BinfeedError
from binfeed.evaluate.views import is_video_set
from binfeed.recipes.pictures import sample_pictures
from binfeed.tasks.inspect_values import Values, measure_values, spread
from binfeed.text import counted, printable, tensor_type

_IMAGES_DRAWN, _VIDEOS_DRAWN = 32, 8


class ClassCount(NamedTuple):
    label: int
    name: str | None
    samples: int


@dataclass(frozen=True)
class Inspection:
    """`classes` has every class that the set names or uses. `drawn` are the samples in `png`."""

    batch_set: BatchSet
    contents: Contents
    classes: list[ClassCount]
    unlabelled: int
    values: Values
    png: Path | None
    drawn: list[int]

    @property
    def noun(self) -> str:
        return _noun(self.batch_set)

    @property
    def total_bytes(self) -> int:
        return sum(map(self.contents.settings.file_bytes, self.contents.files))

    @property
    def padded_rows(self) -> int:
        last = self.contents.files[-1]
        return self.contents.settings.stored_rows(last) - last.rows

    def to_json(self) -> dict[str, Any]:
        settings = self.contents.settings.to_json()
        del settings["class_names"]
        return {
            "path": str(self.batch_set.path),
            "identity": self.batch_set.identity,
            "samples": self.batch_set.sample_count,
            "files": len(self.batch_set),
            "bytes": self.total_bytes,
            "subset": None,
            **settings,
            "padded_rows": self.padded_rows,
            "classes": [each._asdict() for each in self.classes],
            "unlabelled": self.unlabelled,
            "skipped": [sample._asdict() for sample in self.contents.skipped],
            "values": {
                "samples_read": self.values.samples_read,
                "complete": self.values.complete,
                "channels": [channel._asdict() for channel in self.values.channels],
            },
            "png": self.png and {"path": str(self.png), "samples": self.drawn},
        }


def inspect_batches(path: Path, *, png: Path | None = None, everything: bool = False) -> Inspection:
    batch_set = open_batches(path)
    if png:
        _require_outside_sets(png)
        contact_sheet.require_replaceable(png)
    manifest = read_manifest(path)
    # BatchSet.labels is None as soon as one sample has no label.
    labels = [label for _, label in read_samples(path, manifest)]
    counts = Counter(label for label in labels if label is not None)
    classes = [
        ClassCount(label, _class_name(batch_set, label), counts[label])
        for label in sorted({*counts, *range(len(batch_set.class_names))})
    ]
    values = measure_values(batch_set, everything=everything)
    drawn = _draw_sheet(batch_set, labels, png) if png else []
    return Inspection(batch_set, manifest.contents, classes, labels.count(None), values, png, drawn)


def class_title(batch_set: BatchSet, label: int | None) -> str:
    """`0 tench`, or `class 0` where the set has no other name for it."""
    if label is None:
        return "no label"
    name = _class_name(batch_set, label)
    return f"{label} {printable(readable_name(name))}" if name and name != str(label) else f"class {label}"


def _class_name(batch_set: BatchSet, label: int) -> str | None:
    return batch_set.class_names[label] if 0 <= label < len(batch_set.class_names) else None


def _noun(batch_set: BatchSet) -> str:
    return "video" if is_video_set(batch_set) else "image"


def _require_outside_sets(png: Path) -> None:
    if holder := next(filter(is_batch_set, Path(os.path.realpath(png)).parents), None):
        raise BinfeedError(
            f"Cannot write {png}: it would lie inside the batch set {holder}, where vendor tools would read "
            "it as an input. Give a path outside."
        )


def _draw_sheet(batch_set: BatchSet, labels: list[int | None], png: Path) -> list[int]:
    drawn = spread(batch_set.sample_count, _VIDEOS_DRAWN if is_video_set(batch_set) else _IMAGES_DRAWN)
    captions = [
        f"{class_title(batch_set, labels[index])}\n{printable(batch_set.sources[index])}" for index in drawn
    ]
    title = (
        f"{batch_set.path}: {len(drawn)} of {counted(batch_set.sample_count, _noun(batch_set))}, "
        f"{tensor_type(batch_set.dtype, batch_set.sample_shape)}, recipe {batch_set.recipe.get('name')}"
    )
    contact_sheet.draw(sample_pictures(batch_set, drawn), captions, png, title=title)
    return drawn
