"""What COCO's results JSON calls each picture of a set."""

from collections import Counter
from pathlib import PurePosixPath

from binfeed.batches.reader import BatchSet
from binfeed.core.boxes import Objects
from binfeed.core.text import printable


def image_ids(batch_set: BatchSet) -> list[int | str]:
    """Give the labels' own ids. Without any it is the file's stem, as in Ultralytics, or else its path."""
    own = [each.image_id if isinstance(each, Objects) else None for each in batch_set.targets]
    if None not in own:
        return [each for each in own if each is not None]
    stems = [plain_id(PurePosixPath(source).stem) for source in batch_set.sources]
    counts = Counter(stems)
    return [
        stem if counts[stem] == 1 else printable(source)
        for stem, source in zip(stems, batch_set.sources, strict=True)
    ]


def plain_id(name: int | str) -> int | str:
    """Give an id in one spelling: 139 for "000139"."""
    if isinstance(name, int) or (name.isascii() and name.isdecimal() and len(name) < 19):
        return int(name)
    return printable(name)
