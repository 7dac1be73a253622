"""Writes files the way binfeed does, and computes nothing. Arguments: OUT FILES FILE_BYTES WORKERS."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from binfeed.batches.batch_file import write_behind

_CHUNK = memoryview(os.urandom(768 << 10))


def main(out: Path, files: int, file_bytes: int, workers: int) -> None:
    def write(index: int) -> None:
        path = out / f"{index}.bin"
        with path.open("xb") as file:
            for start in range(0, file_bytes, len(_CHUNK)):
                file.write(_CHUNK[: file_bytes - start])
        finished(path)

    out.mkdir(parents=True)
    with write_behind(files * file_bytes, file_bytes) as finished, ThreadPoolExecutor(workers) as pool:
        list(pool.map(write, range(files)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
