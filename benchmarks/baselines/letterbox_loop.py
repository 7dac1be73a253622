"""A plain OpenCV letterbox on threads, with the bytes of the recipe yolo. It checks nothing.

Arguments: SRC OUT BATCH_SIZE WORKERS.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

_SIZE, _GREY = 640, (114, 114, 114)


def main(source: Path, out: Path, batch_size: int, workers: int) -> None:
    paths = sorted(source.glob("*/*"), key=lambda path: int(path.stem))

    def write(first: int) -> None:
        tensor = np.empty((3, _SIZE, _SIZE), np.float32)
        with (out / f"test_{first // batch_size}.bin").open("wb") as file:
            for path in paths[first : first + batch_size]:
                picture = cv2.imread(str(path))
                height, width = (round(side * (_SIZE / max(picture.shape))) for side in picture.shape[:2])
                top, left = (_SIZE - height) // 2, (_SIZE - width) // 2
                margins = top, _SIZE - height - top, left, _SIZE - width - left
                resized = cv2.resize(picture, (width, height))
                padded = cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=_GREY)
                # blobFromImage multiplies by 1 / 255, which gives other bytes.
                for plane, levels in zip(tensor[::-1], cv2.split(padded), strict=True):
                    np.divide(levels, 255, out=plane, dtype=np.float32)
                tensor.tofile(file)

    cv2.setNumThreads(1)
    out.mkdir()
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(write, range(0, len(paths), batch_size)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
