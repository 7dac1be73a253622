"""Pictures in a grid with a caption beneath each, as a PNG file."""

import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngImageFile, PngInfo

from binfeed.core import ownership
from binfeed.core.files import replacing
from binfeed.core.text import printable

Picture = NDArray[np.uint8]
"""RGB [height, width, 3], or [frames, height, width, 3] for frames side by side."""

_MARK = ("Software", "binfeed")
_SHEET_WIDTH = 1900
_MOST_COLUMNS = 8
_SMALLEST_SIDE, _LARGEST_SIDE = 160, 224
_GAP, _FRAME_GAP = 10, 2
_FONT_SIZE, _LINE_HEIGHT = 14, 18
_PAPER, _INK, _FAINT_INK = "#f0f0f0", "#000000", "#555555"


def require_replaceable(path: Path) -> None:
    """Refuse a path that holds anything but an earlier contact sheet or an empty file."""
    ownership.require_replaceable(
        [path], _is_sheet_or_empty, what="a contact sheet of binfeed's", way_out="Give another name."
    )


def _is_sheet_or_empty(path: Path) -> bool:
    with suppress(OSError, SyntaxError, ValueError), PngImageFile(path) as image:
        return _MARK in image.info.items()
    return not path.stat().st_size


def draw(
    pictures: Sequence[Picture],
    captions: Sequence[str],
    path: Path,
    *,
    title: str = "",
    side: int | None = None,
) -> None:
    """Write the sheet to `path`. A caption's lines after the first are fainter; long ones are shortened."""
    if not pictures:
        raise ValueError("a contact sheet needs a picture")
    require_replaceable(path)
    tiles = [_tile(picture, side or _LARGEST_SIDE) for picture in pictures]
    cell_width = max(_SMALLEST_SIDE, *(tile.width for tile in tiles))
    tile_height = max(tile.height for tile in tiles)
    caption_lines = 1 + max(caption.count("\n") for caption in captions)
    across, down = cell_width + _GAP, tile_height + caption_lines * _LINE_HEIGHT + _GAP
    columns = max(1, min(len(tiles), _MOST_COLUMNS, _SHEET_WIDTH // across))
    top = _GAP + (_LINE_HEIGHT + _GAP if title else 0)
    size = _GAP + columns * across, top + -(-len(tiles) // columns) * down
    sheet = Image.new("RGB", size, _PAPER)
    canvas = ImageDraw.Draw(sheet)
    _write(canvas, title, _GAP, _GAP, sheet.width - 2 * _GAP, _INK)
    for place, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        x, y = _GAP + place % columns * across, top + place // columns * down
        sheet.paste(tile, (x, y))
        for number, line in enumerate(caption.split("\n")):
            line_top = y + tile_height + 2 + number * _LINE_HEIGHT
            _write(canvas, line, x, line_top, cell_width, _FAINT_INK if number else _INK)
    mark = PngInfo()
    mark.add_text(*_MARK)
    with replacing(path) as draft:
        sheet.save(draft, "PNG", pnginfo=mark, compress_level=3)


def _tile(picture: Picture, side: int) -> Image.Image:
    frames = [_sized(Image.fromarray(frame), side) for frame in picture.reshape(-1, *picture.shape[-3:])]
    step = frames[0].width + _FRAME_GAP
    tile = Image.new("RGB", (len(frames) * step - _FRAME_GAP, frames[0].height), _PAPER)
    for place, frame in enumerate(frames):
        tile.paste(frame, (place * step, 0))
    return tile


def _sized(image: Image.Image, side: int) -> Image.Image:
    """Resize a frame for its tile. A small one grows by a whole factor, so that its pixels stay sharp."""
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    factor = max(1, _SMALLEST_SIDE // max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def _write(canvas: ImageDraw.ImageDraw, line: str, x: int, y: int, width: int, colour: str) -> None:
    """Write as much of a line as fits. What the font lacks becomes escapes, which stay distinct."""
    font, characters = _font()
    text = unicodedata.normalize("NFC", printable(line))
    text = "".join(char if ord(char) in characters else ascii(char)[1:-1] for char in text)
    most = min(len(text), width)  # no character is narrower than a pixel
    shorter = (_shortened(text, kept) for kept in range(most, 0, -1))
    fitting = next((each for each in shorter if font.getlength(each) <= width), "")
    canvas.text((x, y + _FONT_SIZE), fitting, colour, font, anchor="ls")


def _shortened(text: str, kept: int) -> str:
    """Cut out the middle, since file names and long class names tend to differ at their ends."""
    return text if kept >= len(text) else f"{text[: kept - kept // 2]}…{text[len(text) - kept // 2 :]}"


@cache
def _font() -> tuple[ImageFont.FreeTypeFont, frozenset[int]]:
    """Give the font that matplotlib ships, and the code points that it has."""
    import matplotlib
    from matplotlib.ft2font import FT2Font

    file = os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(file, _FONT_SIZE), frozenset(FT2Font(file).get_charmap())
