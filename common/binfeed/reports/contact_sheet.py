"""Pictures in a grid with a caption beneath each, as a PNG file."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngImageFile, PngInfo

from binfeed.core import ownership
from binfeed.core.files import replacing
from binfeed.core.progress import note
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


def draw(pictures: Sequence[Picture], captions: Sequence[str], path: Path, *, title: str = "") -> None:
    """Write the sheet to `path`. A caption's lines after the first are fainter; long ones are shortened."""
    if not pictures:
        raise ValueError("a contact sheet needs a picture")
    require_replaceable(path)
    tiles = [_tile(picture) for picture in pictures]
    cell_width = max(_SMALLEST_SIDE, *(tile.width for tile in tiles))
    tile_height = max(tile.height for tile in tiles)
    caption_lines = 1 + max(caption.count("\n") for caption in captions)
    across, down = cell_width + _GAP, tile_height + caption_lines * _LINE_HEIGHT + _GAP
    columns = max(1, min(len(tiles), _MOST_COLUMNS, _SHEET_WIDTH // across))
    top = _GAP + (_LINE_HEIGHT + _GAP if title else 0)
    size = _GAP + columns * across, top + -(-len(tiles) // columns) * down
    sheet = Image.new("RGB", size, _PAPER)
    pen = _Pen(sheet)
    pen.write(title, _GAP, _GAP, sheet.width - 2 * _GAP, _INK)
    for place, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        x, y = _GAP + place % columns * across, top + place // columns * down
        sheet.paste(tile, (x, y))
        for number, line in enumerate(caption.split("\n")):
            line_top = y + tile_height + 2 + number * _LINE_HEIGHT
            pen.write(line, x, line_top, cell_width, _FAINT_INK if number else _INK)
    mark = PngInfo()
    mark.add_text(*_MARK)
    with replacing(path) as draft:
        sheet.save(draft, "PNG", pnginfo=mark, compress_level=3)
    if pen.lacked_a_font:
        note(
            f"No installed font has every character of the captions, so {path} shows some as escapes. "
            "Install a font that has them, such as Noto."
        )


def _tile(picture: Picture) -> Image.Image:
    frames = [_sized(Image.fromarray(frame)) for frame in picture.reshape(-1, *picture.shape[-3:])]
    step = frames[0].width + _FRAME_GAP
    tile = Image.new("RGB", (len(frames) * step - _FRAME_GAP, frames[0].height), _PAPER)
    for place, frame in enumerate(frames):
        tile.paste(frame, (place * step, 0))
    return tile


def _sized(image: Image.Image) -> Image.Image:
    """Resize a frame for its tile. A small one grows by a whole factor, so that its pixels stay sharp."""
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.LANCZOS)
    factor = max(1, _SMALLEST_SIDE // max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


class _Pen:
    """Writes each line in the first font that has all its characters."""

    def __init__(self, sheet: Image.Image) -> None:
        self._canvas = ImageDraw.Draw(sheet)
        self.lacked_a_font = False

    def write(self, line: str, x: int, y: int, width: int, colour: str) -> None:
        text = unicodedata.normalize("NFC", printable(line))
        text = _shortened(text, min(len(text), width))  # no character is narrower than a pixel
        file = next((file for file in _font_files() if set(map(ord, text)) <= _characters(file)), None)
        if file is None:
            self.lacked_a_font, file = True, next(_font_files())
            text = "".join(char if ord(char) in _characters(file) else ascii(char)[1:-1] for char in text)
        font = _font(file)
        shorter = (_shortened(text, kept) for kept in range(len(text), 0, -1))
        fitting = next((each for each in shorter if font.getlength(each) <= width), "")
        self._canvas.text((x, y + _FONT_SIZE), fitting, colour, font, anchor="ls")


def _shortened(text: str, kept: int) -> str:
    """Cut out the middle, since file names and long class names tend to differ at their ends."""
    return text if kept >= len(text) else f"{text[: kept - kept // 2]}…{text[len(text) - kept // 2 :]}"


def _font_files() -> Iterator[str]:
    """The font that matplotlib ships, then the system's."""
    import matplotlib

    yield os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    yield from _system_fonts()


@cache
def _system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    # A last-resort font claims every character, and draws a box for each.
    files = [file for file in findSystemFonts() if "lastresort" not in file.lower()]
    return sorted(files, key=lambda file: ("regular" not in file.lower(), file))


@cache
def _characters(file: str) -> frozenset[int]:
    """The code points that a font has: none if it is damaged, or has no outlines to scale."""
    from matplotlib.ft2font import FT2Font

    try:
        _font(file)
        return frozenset(FT2Font(file).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()


@cache
def _font(file: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, _FONT_SIZE)
