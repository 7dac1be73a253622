"""rebatch against `cp -r` of the same set."""

from pathlib import Path

import click
import numpy as np

from benchmarks.race import Bench, Contender, binfeed, print_table, race
from binfeed import open_batches
from binfeed.batches.format import Record, SampleExtras, Settings
from binfeed.batches.options import WriteOptions
from binfeed.batches.producer import Write
from binfeed.batches.writer import write_set

_SAMPLES = 3_200
_SHAPE = (3, 224, 224)
_STORED_SIZE = 16
_SIZES = (64, 1)


class _Noise:
    """A copy's speed does not depend on the values, so long as no file system can compress them."""

    def __init__(self) -> None:
        self._row = np.random.default_rng(0).random(_SHAPE, np.float32)

    def prepare(self, sample_count: int) -> None:
        """Nothing to load."""

    def check(self, record: Record) -> None:
        """No sample is broken."""

    def stream(self, record: Record, write: Write) -> SampleExtras:
        write((self._row + int(record.source)).data.cast("B"))
        return {}


def run(bench: Bench) -> None:
    source = bench.folder / "stored"
    identities = {}
    for size in (*_SIZES, _STORED_SIZE):  # each replaces the one before
        identities[size] = _write(source, size)
    contenders = [Contender("cp -r", ["cp", "-r", source, bench.out])] + [
        Contender(f"rebatch to {size}", binfeed("rebatch", source, "-o", bench.out, "--batch-size", size))
        for size in _SIZES
    ]

    def inspect(contender: Contender) -> None:
        made = open_batches(bench.out)
        if made.identity != identities[made.batch_size]:
            raise click.ClickException(f"{contender.name} differs from the set written at that size.")

    race(bench, contenders, inspect)
    print_table(f"{_SAMPLES:,} images in batches of {_STORED_SIZE} (1.9 GB), copied", contenders)
    for path in source.glob("*.bin"):  # the next benchmark needs the space
        path.unlink()


def _write(folder: Path, batch_size: int) -> str:
    settings = Settings(
        sample_shape=_SHAPE, dtype="float32", layout="nchw", batch_size=batch_size, tail="pad", recipe={}
    )
    records = [Record(str(number), None, 0, 0) for number in range(_SAMPLES)]
    return write_set(
        folder, settings, records, _Noise(), WriteOptions(existing="overwrite")
    ).batch_set.identity
