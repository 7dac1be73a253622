from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed.reports.contact_sheet import draw

RED = np.full((32, 32, 3), (255, 0, 0), np.uint8)


def sheet(pictures, captions):
    draw(pictures, captions, Path("sheet.png"))
    with Image.open("sheet.png") as image:
        return np.asarray(image)


def test_small_pictures_are_enlarged_without_blur():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    assert np.array_equal(sheet([pixels], ["a"])[10:170, 10:170], pixels.repeat(5, 0).repeat(5, 1))


def test_every_frame_is_drawn_and_a_long_strip_has_a_row_to_itself():
    drawn = sheet([np.stack([RED] * 8)] * 2, ["a", "b"])
    red = (drawn == RED[0, 0]).all(axis=-1)
    assert (red.any(axis=0).sum(), red.any(axis=1).sum()) == (8 * 160, 2 * 160)


@pytest.mark.parametrize("caption", ["W" * 5000, "crème brûlée", "$\\frac{a$", "猫と犬", "a\x1b\udcffb"])
def test_any_caption_is_drawn_within_its_own_cell(caption):
    blank, drawn = sheet([RED, RED], ["", ""]), sheet([RED, RED], [caption, ""])
    rows, columns = np.nonzero((blank != drawn).any(axis=-1))
    assert rows.min() >= 170
    assert columns.max() <= 171


def test_only_characters_that_the_font_lacks_become_escapes():
    assert np.array_equal(sheet([RED], ["猫"]), sheet([RED], ["\\u732b"]))
    assert not np.array_equal(sheet([RED], ["ж"]), sheet([RED], ["\\u0436"]))
