"""A dataset of any size, copied from the photos at hand."""

import shutil
from pathlib import Path

import click
from PIL import Image

from benchmarks.race import Bench
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.tree import walk_images


def photo_folder(bench: Bench, count: int) -> Path:
    """`count` files in class folders, spread evenly over the photos, which repeat if there are fewer."""
    folder = bench.folder / f"photos-{count}"
    if folder.exists():
        return folder
    records = label_files(walk_images(_data(bench)), Labelling(class_map="folders")).records
    for index in range(count):
        record = records[index * len(records) // count]
        copy = folder / f"class{record.label or 0:04}" / f"{index}{Path(record.source).suffix}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_data(bench) / record.source, copy)
    click.echo(f"{count:,} files copied from {min(count, len(records)):,} photos in {bench.data}", err=True)
    return folder


def cropped_photos(bench: Bench, count: int, longest_side: int | None = None) -> Path:
    """`count` different crops of the photos, in their classes' own folders. Copies would count only once."""
    folder, paths = bench.folder / f"crops-{count}", sorted(_data(bench).glob("*/*"))[:count]
    for place, path in enumerate(paths):
        with Image.open(path) as opened:
            photo = opened.convert("RGB")
        photo.thumbnail((longest_side or max(photo.size),) * 2)
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy, index in enumerate(range(place, count, len(paths))):
            crop = photo.crop((*divmod(copy, 16), *photo.size))
            crop.save(folder / path.parent.name / f"{index}.jpg", quality=92)
    return folder


def _data(bench: Bench) -> Path:
    if bench.data is None:
        raise click.UsageError("This benchmark needs photos in class folders. Give --data, or DATA to make.")
    return bench.data
