"""Unpickles CIFAR-10's training files, and does nothing with them. Argument: the folder or the .tar.gz."""

import pickle
import sys
from pathlib import Path


def main(source: Path) -> None:
    if source.is_dir():
        for path in sorted(source.glob("data_batch_*")):
            with path.open("rb") as file:
                pickle.load(file, encoding="bytes")
        return
    import tarfile

    with tarfile.open(source) as tar:
        for entry in tar:
            if "data_batch_" in entry.name and (member := tar.extractfile(entry)):
                pickle.load(member, encoding="bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
