"""What a set's batch files are called."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from binfeed.batches.format import Record
from binfeed.errors import BinfeedError

FileName = Callable[[int, Sequence[Record]], str]
Naming = Literal["labels", "index"]

LONGEST_NAME_BYTES = 255


def file_namer(naming: Naming, batch_size: int) -> FileName:
    return partial(_name_with_labels, batch_size) if naming == "labels" else index_name


def index_name(index: int, records: Sequence[Record]) -> str:
    return f"test_{index}.bin"


def _name_with_labels(batch_size: int, index: int, records: Sequence[Record]) -> str:
    """`bin0-1_3_7.bin`. A short last batch is named with the full range too."""
    labels = "".join(f"_{record.label}" for record in records if record.label is not None)
    name = f"bin{index * batch_size}-{(index + 1) * batch_size - 1}{labels}.bin"
    if len(name) > LONGEST_NAME_BYTES:
        raise BinfeedError(
            f"With its labels, the file name {name[:30]}... would be {len(name):,} bytes long, "
            f"and file systems allow {LONGEST_NAME_BYTES}. Pass --naming index, or use a smaller batch size."
        )
    return name
