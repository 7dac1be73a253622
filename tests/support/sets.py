"""Small batch sets, and a deterministic producer to make them with."""

import zlib

import numpy as np

from binfeed.batches.format import CREATED, Record, Settings
from binfeed.batches.options import WriteOptions
from binfeed.batches.writer import write_set
from binfeed.core.errors import BrokenSampleError


def settings(**changes):
    usual = {"sample_shape": (3, 4, 5), "dtype": "float32", "layout": "NCHW", "batch_size": 4, "tail": "pad"}
    return Settings(**usual | {"recipe": {"kind": "test"}} | changes)


def records(count):
    return [Record(f"c{number % 3}/{number}.jpg", number % 3, 100 + number, 7) for number in range(count)]


def sample(record, shape=(3, 4, 5), dtype="float32"):
    """The tensor of a record, which depends on its source and size and holds no zero."""
    seed = zlib.crc32(ascii((record.source, record.size)).encode())
    return np.random.default_rng(seed).integers(1, 256, shape).astype(dtype)


class Samples:
    """Produces `sample` for each record but the `broken` sources, and remembers what it was asked."""

    def __init__(self, broken=()):
        self.broken = broken
        self.prepared, self.checked, self.filled = [], [], []

    def prepare(self, sample_count):
        self.prepared.append(sample_count)

    def check(self, record):
        self.checked.append(record.source)
        self._read(record)

    def fill(self, record, row):
        self._read(record)
        row[...] = sample(record, row.shape, row.dtype)
        self.filled.append(record.source)

    def _read(self, record):
        if record.source in self.broken:
            raise BrokenSampleError("truncated", f"truncated after {record.size} bytes")


def write(folder, given=10, producer=None, **choices):
    """Write a set of `given` records, or of that many. `choices` are write options and settings."""
    options = {name: choices.pop(name) for name in WriteOptions.__annotations__ if name in choices}
    given = records(given) if isinstance(given, int) else given
    return write_set(folder, settings(**choices), given, producer or Samples(), WriteOptions(**options))


def write_arrays(folder, data, labels=None, **choices):
    """The BatchSet of `data` [samples, *sample_shape], whose sources are "0", "1", ...

    `choices` are settings, such as batch_size, tail, layout, recipe, class_names and demo.
    """

    class Rows(Samples):
        def fill(self, record, row):
            row[...] = data[int(record.source)]

    labels = [None] * len(data) if labels is None else map(int, labels)
    given = [Record(str(number), label, 0, 0) for number, label in enumerate(labels)]
    return write(
        folder, given, Rows(), sample_shape=data.shape[1:], dtype=data.dtype.name, **choices
    ).batch_set


def snapshot(folder):
    """Every file under a folder, with its bytes, but for the time at which a set was finished."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.match(str(CREATED)))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
