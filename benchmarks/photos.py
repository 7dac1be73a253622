"""A dataset of any size, copied from the photos at hand."""

import shutil
from pathlib import Path

import click

from benchmarks.race import Bench
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.tree import walk_images


def photo_folder(bench: Bench, count: int) -> Path:
    """`count` files in class folders, spread evenly over the photos, which repeat if there are fewer."""
    folder = bench.folder / f"photos-{count}"
    if folder.exists():
        return folder
    if bench.data is None:
        raise click.UsageError("This benchmark needs photos in class folders. Give --data, or DATA to make.")
    records = label_files(walk_images(bench.data), Labelling(class_map="folders")).records
    for index in range(count):
        record = records[index * len(records) // count]
        copy = folder / f"class{record.label or 0:04}" / f"{index}{Path(record.source).suffix}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bench.data / record.source, copy)
    click.echo(f"{count:,} files copied from {min(count, len(records)):,} photos in {bench.data}", err=True)
    return folder
