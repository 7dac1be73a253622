"""Generated pictures of flat colours with their masks, and a segmenter that tells those colours apart."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = np.array([(30, 30, 30), (220, 40, 40), (40, 220, 40), (40, 40, 220)], np.uint8)
SMALL_CLASS = 3
RECIPE = {"recipe": "plain", "size": 32, "crop_mode": "squash", "interpolation": "bilinear", "time_budget": 0}


def draw_masks(count=40, seed=0):
    """Give masks of several sizes. One class is small, and a line along the top is to be ignored."""
    random, masks = np.random.default_rng(seed), []
    for _ in range(count):
        mask = np.zeros(random.integers(40, 64, 2), np.uint8)
        for label, side in ((1, 20), (2, 14), (SMALL_CLASS, 6)):
            top, left = (random.integers(1, each - side) for each in mask.shape)
            mask[top : top + side, left : left + side] = label
        mask[0] = 255
        masks.append(mask)
    return masks


def write_dataset(masks, stored=lambda mask: Image.fromarray(mask), root=Path("data")):
    """Write images/ and masks/, and give the options that read them."""
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for number, mask in enumerate(masks):
        Image.fromarray(COLOURS[np.where(mask == 255, 0, mask)]).save(root / f"images/{number}.png")
        stored(mask).save(root / f"masks/{number}.png")
    return {"source": root / "images", "labels": root / "masks"}


def segmenter(batch):
    """Score each colour by its nearness, at half the input's size."""
    small = batch[:, :, ::2, ::2] / 2 + batch[:, :, 1::2, 1::2] / 2
    distances = np.square(small[:, None] - COLOURS[None, :, :, None, None] / 255).sum(axis=2)
    return np.float32(np.arange(len(COLOURS))[:, None, None] / 301 - distances)  # without ties


def blind_to_the_small_class(batch):
    return segmenter(batch) - 9 * np.eye(len(COLOURS), dtype=np.float32)[SMALL_CLASS, :, None, None]
