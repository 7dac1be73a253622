"""subset-cifar: writes a class-balanced subset of CIFAR, in as many pickles as there are classes."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import new_checksum
from binfeed.core.errors import BinfeedError
from binfeed.core.files import replacing, sync_folder, writing
from binfeed.core.locks import holding
from binfeed.core.ownership import require_replaceable
from binfeed.core.text import counted, printable, reason_table
from binfeed.data.images.cifar.contents import SubsetStamp, read_stamp, subset_bytes, subset_name
from binfeed.data.images.cifar.reader import Cifar, read_cifar
from binfeed.data.sources.options import LabelKind, Split

_SUBSET_NAME = re.compile(r"data_batch_[0-9]+\.pkl")


@dataclass(frozen=True)
class CifarSubset:
    """The subset that was written. `removed` counts the files that only an earlier, larger subset had."""

    stamp: SubsetStamp
    noun: str
    removed: int
    is_beside_source: bool


def subset_cifar(
    source: Path,
    out: Path,
    *,
    chunk_size: int,
    seed: int = 0,
    split: Split | None = None,
    kind: LabelKind | None = None,
) -> CifarSubset:
    """Write the first images of each class, shuffled into as many pickles as there are classes.

    Args:
        source: CIFAR's folder or archive.
        out: The folder to write.
        chunk_size: The images of each class, and so of each file.
        seed: Decides only their order.
        split: None prefers train.
        kind: CIFAR-100's fine or coarse labels.
    """
    if os.path.lexists(out) and not out.is_dir():
        raise BinfeedError(f"{printable(out)} is not a folder. Give another --output_dir.")
    with holding(out):
        earlier = _earlier_files(out)
        data = read_cifar(source, split, kind, prefer="train")
        is_beside_source = out.samefile(data.archive.root)
        if earlier and is_beside_source and data.archive.data[0].name.endswith(".pkl"):
            raise BinfeedError(
                f"The subset would replace its own source, {printable(out)}. Give another folder."
            )
        caveats = data.require_whole()
        labels = np.concatenate([rows.labels for _, rows in data.files])
        chosen = _shuffle_into_files(_first_of_each_class(data, labels, chunk_size), seed)
        images = _gather(data, chosen)
        assert data.split
        stamp = SubsetStamp(
            dataset=data.name,
            split=data.split,
            labels=data.labels,
            class_names=data.class_names,
            seed=seed,
            checksum=new_checksum(images.data).hexdigest(),
            caveats=tuple(caveat.text for caveat in caveats),
        )
        removed = _replace_files(out, earlier, stamp, images, labels[chosen])
    return CifarSubset(stamp, data.noun, removed, is_beside_source)


def _replace_files(
    out: Path, earlier: list[Path], stamp: SubsetStamp, images: NDArray[np.uint8], labels: NDArray[np.int64]
) -> int:
    """Write `images` [file, row, 3072] over the earlier subset, and count the files that only that had."""
    paths = [out / subset_name(index) for index in range(len(images))]
    stale = set(earlier) - set(paths)
    with ExitStack() as drafts:  # no file takes its name until all are written
        for path, file_images, file_labels in zip(paths, images, labels, strict=True):
            draft = drafts.enter_context(replacing(path))
            draft.write_bytes(subset_bytes(stamp, file_images, file_labels.tolist()))
    for path in stale:
        with writing(path):
            path.unlink()
    sync_folder(out)
    return len(stale)


def _earlier_files(out: Path) -> list[Path]:
    """List the files of an earlier subset in `out`, and refuse any that binfeed did not write."""
    paths = sorted(path for path in out.iterdir() if _SUBSET_NAME.fullmatch(path.name))
    way_out = "Give another --output_dir."
    return require_replaceable(paths, _has_stamp, what="part of a subset that binfeed wrote", way_out=way_out)


def _has_stamp(path: Path) -> bool:
    with path.open("rb") as file:
        return read_stamp(file) is not None


def _first_of_each_class(data: Cifar, labels: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Find the first `count` images of each class, as positions [class, count] in the split."""
    sizes = np.bincount(labels, minlength=len(data.class_names))
    short = [
        (f"{label} ({name})", counted(size, "image"))
        for label, (name, size) in enumerate(zip(data.class_names, sizes.tolist(), strict=True))
        if size < count
    ]
    if short:
        way_out = f"Use --chunk_size {sizes.min()} or less." if sizes.min() else "Give the whole dataset."
        raise BinfeedError(
            f"The {data.split} split of {printable(data.archive.root)} has too few images for --chunk_size "
            f"{count} in {counted(len(short), 'class', 'classes')}:\n{reason_table(short, 10)}\n{way_out}"
        )
    starts = np.cumsum(sizes) - sizes
    return np.argsort(labels, kind="stable")[starts[:, None] + np.arange(count)]


def _shuffle_into_files(by_class: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """Spread the positions over [file, row], so that the classes' counts in a file differ by 1 at most."""
    random = np.random.RandomState(seed)  # unlike Generator, the same in every numpy
    shuffled = np.array([random.permutation(positions) for positions in random.permutation(by_class)])
    return np.array([random.permutation(file) for file in shuffled.T.reshape(by_class.shape)])


def _gather(data: Cifar, positions: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Copy the images at `positions` out of the split's files, without joining those first."""
    images = np.empty((*positions.shape, data.files[0][1].images.shape[1]), np.uint8)
    first = 0
    for _, rows in data.files:
        inside = (first <= positions) & (positions < first + len(rows.labels))
        images[inside] = rows.images[positions[inside] - first]
        first += len(rows.labels)
    return images
