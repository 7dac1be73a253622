"""What timm itself makes of an image, and what binfeed makes of it."""

import numpy as np
from PIL import Image

from binfeed.batches.format import Record
from binfeed.data.images.producer import ImageProducer


def timm_tensor(path, recipe):
    from timm.data import create_transform

    transform = create_transform(
        input_size=(3, *recipe.size),
        interpolation=recipe.interpolation,
        mean=recipe.mean,
        std=recipe.std,
        crop_pct=recipe.crop,
        crop_mode=recipe.crop_mode,
    )
    with Image.open(path) as image:
        return transform(image.convert("RGB")).numpy()


def record_of(path):
    status = path.stat()
    return Record(path.name, None, status.st_size, status.st_mtime_ns)


def binfeed_tensor(path, recipe, *, tuned):
    producer = ImageProducer(path.parent, recipe, tuned=tuned)
    producer.prepare(1)
    assert producer.tuned == tuned
    row = np.full(recipe.sample_shape, 77, recipe.dtype)
    producer.fill(record_of(path), row)
    return row


def assert_both_paths_give(expected, path, recipe):
    for tuned in (True, False):
        actual = binfeed_tensor(path, recipe, tuned=tuned)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        same = actual.tobytes() == expected.tobytes()
        assert same, f"{path.name}, tuned={tuned}: {np.count_nonzero(actual != expected)} values differ"
