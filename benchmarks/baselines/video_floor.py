"""Decodes just the frames that a config samples, in one pass, then checksums and writes a tensor's bytes.

Arguments: JOBS OUT VIDEO_BYTES BATCH_SIZE WORKERS. JOBS is JSON: each video's path and frame indices.
With VIDEO_BYTES 0, it only decodes.
"""

import json
import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path

import decord
import xxhash

from binfeed.batches.batch_file import write_behind

_CHUNK = memoryview(os.urandom(768 << 10))


def write(out: Path, video_bytes: int, batch: list[tuple[str, list[int]]]) -> Path:
    checksum = xxhash.xxh3_128()
    path = out / f"{Path(batch[0][0]).name}.bin"
    with path.open("xb") as file:
        for video, indices in batch:
            reader = decord.VideoReader(video, num_threads=1)
            for index in sorted(set(indices)):
                reader[index].asnumpy()
            for start in range(0, video_bytes, len(_CHUNK)):
                checksum.update(chunk := _CHUNK[: video_bytes - start])
                file.write(chunk)
    os.utime(path)  # the work ends with the last change to a file
    return path


def main(jobs_file: Path, out: Path, video_bytes: int, batch_size: int, workers: int) -> None:
    jobs = json.loads(jobs_file.read_text())
    batches = [jobs[first : first + batch_size] for first in range(0, len(jobs), batch_size)]
    out.mkdir()
    behind = write_behind(len(jobs) * video_bytes, batch_size * video_bytes, out)
    with multiprocessing.get_context("fork").Pool(workers) as pool, behind as finished:
        for path in pool.imap_unordered(partial(write, out, video_bytes), batches):
            finished(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
