"""The fastest peer: OpenCV and a table, on threads. Its bytes are not timm's.

Arguments: SRC OUT BATCH_SIZE WORKERS.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

_SIZE, _SHORT_SIDE = 224, 233
_MEAN, _STD = np.array([[0.485], [0.456], [0.406]]), np.array([[0.229], [0.224], [0.225]])
_TABLE = ((np.arange(256) / 255 - _MEAN) / _STD).astype(np.float32)


def main(source: Path, out: Path, batch_size: int, workers: int) -> None:
    paths = sorted(source.glob("*/*"))

    def write(first: int) -> None:
        batch = np.empty((len(paths[first : first + batch_size]), 3, _SIZE, _SIZE), np.float32)
        for row, path in zip(batch, paths[first : first + batch_size], strict=True):
            picture = cv2.imread(str(path))
            scale = _SHORT_SIDE / min(picture.shape[:2])
            resized = cv2.resize(picture, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
            top, left = ((side - _SIZE) // 2 for side in resized.shape[:2])
            planes = cv2.split(resized[top : top + _SIZE, left : left + _SIZE])
            for channel, plane in enumerate(reversed(planes)):
                cv2.LUT(plane, _TABLE[channel], row[channel])
        batch.tofile(out / f"test_{first // batch_size}.bin")

    cv2.setNumThreads(1)
    out.mkdir()
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(write, range(0, len(paths), batch_size)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
