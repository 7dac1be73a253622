"""What no exact way can avoid: decode each photo, then checksum and write a tensor's worth of bytes.

Arguments: SRC OUT BATCH_SIZE WORKERS.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import simplejpeg
import xxhash

from binfeed.batches.batch_file import write_behind
from binfeed.recipes.tensor import Scratch

_ROW = os.urandom(3 * 224 * 224 * 4)


def main(source: Path, out: Path, batch_size: int, workers: int) -> None:
    paths = sorted(source.glob("*/*"))
    pixels = Scratch()

    def write(first: int) -> None:
        checksum = xxhash.xxh3_128()
        target = out / f"test_{first // batch_size}.bin"
        with target.open("xb") as file:
            for path in paths[first : first + batch_size]:
                data = path.read_bytes()
                with suppress(ValueError):  # a rare PNG or CMYK file is free
                    height, width, _, _ = simplejpeg.decode_jpeg_header(data)
                    simplejpeg.decode_jpeg(data, buffer=pixels.take(3 * height * width))
                checksum.update(_ROW)
                file.write(_ROW)
        finished(target)

    out.mkdir()
    behind = write_behind(len(paths) * len(_ROW), batch_size * len(_ROW), out)
    with behind as finished, ThreadPoolExecutor(workers) as pool:
        list(pool.map(write, range(0, len(paths), batch_size)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
