"""Photos from a tar, from WebDataset shards and from parquet against the folder, and memory as they grow."""

import io
import shutil
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import click
import numpy as np
import simplejpeg

from benchmarks.photos import photo_folder
from benchmarks.race import (
    Bench,
    Contender,
    binfeed,
    checksums,
    print_table,
    race,
    require_same_bytes,
    run_once,
)
from binfeed.batches.format import Record
from binfeed.core.extras import require_extra
from binfeed.core.text import reason_table
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.listing import BY_FOLDERS
from binfeed.data.labels.tree import walk_images

_PHOTOS = 5_000
_GROWTH = 10
_SHARD_SAMPLES = 1_000
_TINY_FILE_BYTES = 10_000  # quick to decode, and yet 500 MB if a source were to keep them all
_GROUP_ROWS = 100  # as the Hub writes images
_ENDS = {"folder": "", "tar": ".tar", "shards": "-shards", "parquet": "-parquet"}


def run(bench: Bench) -> None:
    require_extra("parquet", "This benchmark")
    photos = _contenders(
        bench, photo_folder(bench, _PHOTOS), "--recipe", "volo", "--dtype", "uint8", "--batch-size", 16
    )
    outputs: dict[str, Mapping[str, str]] = {}
    race(bench, photos, lambda each: outputs.update({each.name: checksums(bench.out)}))
    print_table(f"{_PHOTOS:,} photos to uint8 batches of 16", photos)
    require_same_bytes(outputs)
    for each in photos[1:]:
        ratio = each.median_s / photos[0].median_s
        click.echo(f"  {each.name}: {ratio:.2f} times the folder's time.")

    peaks: dict[str, list[str]] = {}
    for count in (_PHOTOS, _GROWTH * _PHOTOS):
        for each in _contenders(
            bench, _tiny_folder(bench, count), "--size", 8, "--overwrite", "--batch-size", 250
        ):
            peaks.setdefault(each.name, []).append(f"{run_once(bench, each).peak_mb:,.0f} MB")
    rows = [(name, " and ".join(figures)) for name, figures in peaks.items()]
    click.echo(f"\nMemory for {_PHOTOS:,} and {_GROWTH * _PHOTOS:,} tiny pictures in files of 10 kB")
    click.echo(reason_table(rows))
    shutil.rmtree(bench.out)


def _contenders(bench: Bench, folder: Path, *flags: object) -> list[Contender]:
    """Pack the folder in each form, and give the command that preprocesses each."""
    records = label_files(walk_images(folder), BY_FOLDERS).records
    forms = {name: Path(f"{folder}{end}") for name, end in _ENDS.items()}
    _write_tar(forms["tar"], ((record.source, (folder / record.source).read_bytes()) for record in records))
    for first in range(0, len(records), _SHARD_SAMPLES):
        some, name = records[first : first + _SHARD_SAMPLES], f"val-{first // _SHARD_SAMPLES:05}"
        _write_tar(forms["shards"] / f"{name}.tar", _samples(folder, some))
        _write_parquet(forms["parquet"] / f"{name}.parquet", folder, some)
    words = ("-o", bench.out, *flags)
    return [Contender(name, binfeed("preprocess_images", path, *words)) for name, path in forms.items()]


def _samples(folder: Path, records: Sequence[Record]) -> Iterator[tuple[str, bytes]]:
    for record in records:
        name = Path(record.source)
        yield name.name, (folder / name).read_bytes()
        yield f"{name.stem}.cls", str(record.label).encode()


def _write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def _write_parquet(path: Path, folder: Path, records: Sequence[Record]) -> None:
    import pyarrow.parquet

    path.parent.mkdir(exist_ok=True)
    images = [{"bytes": (folder / each.source).read_bytes(), "path": each.source} for each in records]
    table = pyarrow.table({"image": images, "label": [record.label for record in records]})
    # A photo that repeats would be stored once in a dictionary, and so be quicker to read.
    pyarrow.parquet.write_table(table, path, row_group_size=_GROUP_ROWS, use_dictionary=False)


def _tiny_folder(bench: Bench, count: int) -> Path:
    folder = bench.folder / f"tiny-{count}"
    rng = np.random.default_rng(0)
    pictures = rng.integers(0, 256, (count, 8, 8, 3), np.uint8)
    for index, pixels in enumerate(pictures):
        path = folder / f"class{index % 10}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(simplejpeg.encode_jpeg(pixels) + rng.bytes(_TINY_FILE_BYTES))
    return folder
