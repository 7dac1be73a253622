"""Letterboxes as detectors' own code makes them, stated with plain OpenCV, and files that try decoders."""

import math

import cv2
import numpy as np
from PIL import Image

from tests.support.images import picture

ROUNDINGS = {"round": round, "ceil": math.ceil, "factor": int}


def letterboxed(pixels, size, rounding="round", position="center", colour=(114, 114, 114)):
    factor = min(size[0] / pixels.shape[0], size[1] / pixels.shape[1])
    height, width = (
        np.clip(ROUNDINGS[rounding](pixels.shape[axis] * factor), 1, size[axis]) for axis in (0, 1)
    )
    spare_rows, spare_columns = size[0] - height, size[1] - width
    top, left = (spare_rows // 2, spare_columns // 2) if position == "center" else (0, 0)
    margins = top, spare_rows - top, left, spare_columns - left
    return cv2.copyMakeBorder(
        cv2.resize(pixels, (width, height)), *margins, cv2.BORDER_CONSTANT, None, colour
    )


def yolo_tensor(path, size):
    return letterboxed(cv2.imread(str(path)), size).transpose(2, 0, 1)[::-1].astype(np.float32) / 255


def yolox_tensor(path, size):
    padded = letterboxed(cv2.imread(str(path)), size, "factor", "top-left")
    return padded.transpose(2, 0, 1).astype(np.float32)


def odd_pictures(folder):
    """Write each orientation and colour mode, and sizes at which the roundings part. Give the paths."""
    folder.mkdir(parents=True)
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        for suffix in ("jpg", "png"):
            picture(75, 50, orientation).save(folder / f"turned{orientation}.{suffix}", exif=exif)
    # Pillow would turn this one.
    picture().save(folder / "xmp.jpg", xmp=b'<x tiff:Orientation="6"/>')
    picture().save(folder / "progressive.jpg", progressive=True)
    for name in ("L.jpg", "CMYK.jpg", "L.png", "P.png", "RGB.bmp", "RGB.webp", "RGB.tif"):
        picture(51, 70).convert(name.partition(".")[0]).save(folder / name)
    Image.merge("RGBA", [*picture().split(), picture(seed=1).convert("L")]).save(folder / "alpha.png")
    Image.fromarray(np.uint16(picture())[..., 0] * 257).save(folder / "deep.png")
    for width, height in ((49, 30), (77, 77), (128, 5), (128, 7), (64, 64), (128, 128), (1, 300), (700, 333)):
        picture(width, height).save(folder / f"{width}x{height}.jpg")
    return sorted(folder.iterdir())
