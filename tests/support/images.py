"""Generated pictures and folders of them."""

import io

import numpy as np
from PIL import Image


def picture(width=64, height=48, seed=0):
    """An RGB picture with smooth areas, edges and noise, so that any change in resampling shows."""
    rng = np.random.default_rng(seed)
    blocks = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8))
    smooth = np.asarray(blocks.resize((width, height), Image.Resampling.BILINEAR), np.int16)
    noisy = smooth + rng.integers(-60, 61, smooth.shape, np.int16)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def save_picture(path, width=64, height=48, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(width, height, seed).save(path, **options)
    return path


def class_folders(root, counts, suffix=".jpg"):
    """A folder for each class in `counts`, with that many distinct pictures. Returns `root`."""
    seed = 0
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            seed += 1
            save_picture(root / name / f"{name}_{index}{suffix}", 60 + seed % 7, 44 + seed % 5, seed)
    return root


def encoded(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()
