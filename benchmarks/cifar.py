"""subset-cifar against only unpickling a full-size CIFAR-10, and the time to preprocess all of it."""

import pickle
import tarfile
from pathlib import Path

import click
import numpy as np

from benchmarks.race import Bench, Contender, baseline, binfeed, print_table, race

_ROWS = 10_000
_MOST_TIMES_AS_LONG = 3


def run(bench: Bench) -> None:
    folder = _write_cifar(bench.folder / "cifar-10-batches-py")
    archive = bench.folder / "cifar-10-python.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        tar.add(folder, folder.name)
    ratios = []
    for source in (folder, archive):
        contenders = [
            Contender("only unpickling", baseline("unpickle_only", source)),
            Contender("subset-cifar", binfeed("subset_cifar", "--input_dir", source, "-o", bench.out)),
        ]
        if source is folder:
            flags = ("--split", "train", "--recipe", "cifar10", "--batch-size", 100)
            contenders.append(
                Contender("preprocess-images", binfeed("preprocess_images", source, "-o", bench.out, *flags))
            )
        race(bench, contenders)
        print_table(f"{5 * _ROWS:,} images in {source.name}", contenders)
        ratios.append(contenders[1].median_s / contenders[0].median_s)
        click.echo(f"  A subset takes {ratios[-1]:.2f} times as long as unpickling.")
    if max(ratios) >= _MOST_TIMES_AS_LONG:
        raise click.ClickException(f"A subset must take under {_MOST_TIMES_AS_LONG} times as long.")


def _write_cifar(folder: Path) -> Path:
    """Protocol 3 holds raw bytes without frames, as Python 2's files do. 7-bit noise makes gzip work."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        batch = {
            b"data": rng.integers(0, 128, (_ROWS, 3072), np.uint8),
            b"labels": rng.permutation(np.arange(_ROWS) % 10).tolist(),
            b"batch_label": name.encode(),
            b"filenames": [f"picture_s_{row:06}.png".encode() for row in range(_ROWS)],
        }
        (folder / name).write_bytes(pickle.dumps(batch, 3))
    return folder
