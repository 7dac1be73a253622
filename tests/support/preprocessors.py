"""Preprocessors as people write them, with OpenCV, Pillow or torchvision, and none of binfeed's code."""

import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISATIONS = {
    "right": lambda x, mean, std: (x / 255 - mean) / std,
    "right, in grey levels": lambda x, mean, std: (x - mean * 255) * (1 / (std * 255)),
    "no 255": lambda x, mean, std: (x - mean) / std,
    "256": lambda x, mean, std: (x / 256 - mean) / std,
    "0 to 1": lambda x, mean, std: x / 255,
    "-1 to 1": lambda x, mean, std: x / 127.5 - 1,
    "no std": lambda x, mean, std: x / 255 - mean,
    "caffe": lambda x, mean, std: x - np.array([123.68, 116.78, 103.94], "f4"),
    "reversed": lambda x, mean, std: (x / 255 - mean[::-1]) / std[::-1],
    "clip": lambda x, mean, std: (
        (x / 255 - np.array([0.48145466, 0.4578275, 0.40821073], "f4"))
        / np.array([0.26862954, 0.26130258, 0.27577711], "f4")
    ),
    "gamma": lambda x, mean, std: ((x / 255) ** 2.2 - mean) / std,
}
OPENCV_FILTERS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}
SIZES = {
    "floor": lambda side, short, wanted: int(wanted * side / short),
    "round": lambda side, short, wanted: round(side * wanted / short),
    "ceil": lambda side, short, wanted: math.ceil(side * wanted / short),
    "factor": lambda side, short, wanted: int(side * (wanted / short)),
}
OFFSETS = {"round": lambda n: round(n / 2), "floor": lambda n: n // 2, "ceil": lambda n: (n + 1) // 2}


def through_nv12(rgb, written, read):
    """Write RGB pixels as YUV 4:2:0 in one range, limited or full, and read them as if in another."""
    gains = {"full": (255, 255, 255), "limited": (219, 224, 224)}
    zeros = {"full": (0, 128, 128), "limited": (16, 128, 128)}
    yuv = (cv2.cvtColor(rgb.astype("f4") / 255, cv2.COLOR_RGB2YCrCb) - (0, 0.5, 0.5)) * gains[written]
    height, width = rgb.shape[:2]
    chroma = cv2.resize(yuv[..., 1:], (-(-width // 2), -(-height // 2)), interpolation=cv2.INTER_AREA)
    yuv[..., 1:] = chroma.repeat(2, 0).repeat(2, 1)[:height, :width]
    stored = (yuv + zeros[written]).round().clip(0, 255)
    shares = ((stored - zeros[read]) / gains[read] + (0, 0.5, 0.5)).astype("f4")
    return (cv2.cvtColor(shares, cv2.COLOR_YCrCb2RGB) * 255).round().clip(0, 255).astype("u1")


def pixels_of(
    path,
    *,
    size,
    short,
    tool="pillow",
    filter="bicubic",
    squash=False,
    crop_first=False,
    sizing="floor",
    offset="round",
    exif=False,
    decoded=None,
):
    """RGB [size, size, 3]. `tool` is pillow, opencv, torchvision (on Pillow's images) or tensors.

    `decoded` changes the RGB pixels before they are resized.
    """
    if tool == "opencv":
        flags = cv2.IMREAD_COLOR | (0 if exif else cv2.IMREAD_IGNORE_ORIENTATION)
        picture = cv2.cvtColor(cv2.imread(str(path), flags), cv2.COLOR_BGR2RGB)
        sides = picture.shape[:2]
    else:
        with Image.open(path) as opened:
            picture = (ImageOps.exif_transpose(opened) if exif else opened).convert("RGB")
        sides = picture.size[::-1]
    if decoded:
        picture = decoded(picture) if tool == "opencv" else Image.fromarray(decoded(np.asarray(picture)))
    if crop_first:
        side = int(min(sides) * size / short)
        top, left = (OFFSETS[offset](each - side) for each in sides)
        picture = (
            picture[top : top + side, left : left + side]
            if tool == "opencv"
            else picture.crop((left, top, left + side, top + side))
        )
        squash, short = True, size
    height, width = (short if squash else SIZES[sizing](side, min(sides), short) for side in sides)
    if tool == "opencv":
        resized = cv2.resize(picture, (width, height), interpolation=OPENCV_FILTERS[filter])
    elif tool == "pillow":
        resized = np.asarray(picture.resize((width, height), Image.Resampling[filter.upper()]))
    else:
        from torchvision.transforms import v2

        steps = [
            v2.Resize((short, short) if squash else short, v2.InterpolationMode(filter)),
            v2.CenterCrop(size),
        ]
        steps.insert(0 if tool == "tensors" else 2, v2.PILToTensor())
        return v2.Compose(steps)(picture).permute(1, 2, 0).numpy()
    top, left = OFFSETS[offset](height - size), OFFSETS[offset](width - size)
    return resized[top : top + size, left : left + size]


def tensor_of(path, *, normalise="right", bgr=False, nhwc=False, dtype="float32", **geometry):
    values = pixels_of(path, **geometry)
    if dtype == "int8":
        values = values.astype(int) - 128
    elif dtype != "uint8":
        number = "f8" if dtype == "float64" else "f4"
        values = NORMALISATIONS[normalise](
            values.astype(number), np.array(MEAN, number), np.array(STD, number)
        )
    values = values[..., ::-1] if bgr else values
    return np.ascontiguousarray(values if nhwc else values.transpose(2, 0, 1), dtype)


def write_tensors(folder, tensors, names, files="batches.bin", batch_size=4):
    """`files` is batches, padded or pictures, with the suffix .bin or .npy."""
    Path(folder).mkdir(exist_ok=True)
    kind, suffix = files.split(".")
    if kind == "pictures":
        arrays = {Path(name).stem: tensor for name, tensor in zip(names, tensors, strict=True)}
    else:
        rows = [*tensors, *[0 * tensors[0]] * (-len(tensors) % batch_size if kind == "padded" else 0)]
        starts = range(0, len(rows), batch_size)
        arrays = {f"input_{n}": np.stack(rows[first : first + batch_size]) for n, first in enumerate(starts)}
    for stem, array in arrays.items():
        path = Path(folder, f"{stem}.{suffix}")
        np.save(path, array) if suffix == "npy" else array.tofile(path)
