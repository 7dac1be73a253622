"""Prints each image that mmpretrain's LoadImageFromFile fails on. Arguments: SRC PROCESSES."""

import multiprocessing
import sys

from mmpretrain.datasets import CustomDataset
from mmpretrain.registry import TRANSFORMS

_LOAD = TRANSFORMS.build({"type": "LoadImageFromFile"})


def failure(path: str) -> str | None:
    try:
        _LOAD({"img_path": path})
    except Exception:
        return path
    return None


def main(source: str, processes: int) -> None:
    dataset = CustomDataset(data_root=source)
    paths = [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))]
    # Forked workers do not import mmpretrain again.
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        for path in filter(None, pool.imap_unordered(failure, paths, chunksize=64)):
            print(path)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
