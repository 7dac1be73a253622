"""A small demonstration dataset, cut from the openly licensed photos that scikit-image installs."""

import io
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from binfeed.datasets.tree import DEMO_MARKER
from binfeed.errors import BinfeedError
from binfeed.extras import require_extra
from binfeed.files import replacing
from binfeed.text import printable


class Subject(NamedTuple):
    wnid: str
    name: str
    photo: str
    box: tuple[int, int, int, int]  # left, top, right, bottom
    credit: str


_NASA = "NASA, public domain"
SUBJECTS = (
    Subject("n02123045", "tabby", "chelsea.png", (0, 0, 451, 300), "Stefan van der Walt, CC0"),
    Subject("n03127747", "crash_helmet", "astronaut.png", (262, 322, 512, 512), _NASA),
    Subject("n03773504", "missile", "rocket.jpg", (170, 90, 480, 427), "SpaceX, public domain"),
    Subject("n04266014", "space_shuttle", "astronaut.png", (322, 0, 512, 290), _NASA),
    Subject("n04485082", "tripod", "camera.png", (150, 110, 460, 512), "Lav Varshney, CC0"),
    Subject("n07920052", "espresso", "coffee.png", (0, 0, 600, 400), "Rachel Michetti, CC0"),
)


class _View(NamedTuple):
    """`share` of the box's sides is kept; `across` and `down` place that window, from 0 to 1."""

    share: float
    across: float
    down: float
    long_side: int


_VIEWS = (
    _View(1.0, 0.5, 0.5, 500),
    _View(0.9, 0.0, 0.0, 480),
    _View(0.9, 1.0, 0.0, 375),
    _View(0.9, 0.0, 1.0, 333),
    _View(0.9, 1.0, 1.0, 640),
    _View(0.8, 0.5, 0.2, 400),
    _View(0.8, 0.5, 0.8, 450),
    _View(0.7, 0.5, 0.5, 300),
)


def make_sample_data(folder: Path) -> int:
    """Write the photos, and return how many there are. A file that is right already is not touched."""
    require_extra("demo", "The sample data")
    photos = {name: data for subject in SUBJECTS for name, data in _photos(subject)}
    write_demo_folder(folder, _credits(), photos)
    return len(photos)


def write_demo_folder(folder: Path, credits: str, contents: Mapping[str, bytes]) -> None:
    marker = folder / DEMO_MARKER
    if folder.exists() and not marker.exists() and any(folder.glob("[!.]*")):
        raise BinfeedError(f"{printable(folder)} holds other files. Choose a new or empty folder.")
    # The marker comes first, so that no part of the files can pass for real data.
    _write_if_changed(marker, credits.encode())
    for name, data in contents.items():
        _write_if_changed(folder / name, data)


def _photos(subject: Subject) -> Iterator[tuple[str, bytes]]:
    # Read as a file, because skimage.data's functions download what they lack.
    source = files("skimage") / "data" / subject.photo
    if not source.is_file():
        raise BinfeedError(f"This scikit-image has no {subject.photo}. Install version 0.26, which does.")
    photo = Image.open(io.BytesIO(source.read_bytes())).crop(subject.box)
    for number, view in enumerate(_VIEWS, 1):
        width, height = photo.width * view.share, photo.height * view.share
        left, top = (photo.width - width) * view.across, (photo.height - height) * view.down
        scale = view.long_side / max(width, height)
        window = (round(left), round(top), round(left + width), round(top + height))
        scaled = photo.resize((round(width * scale), round(height * scale)), Image.Resampling.LANCZOS, window)
        jpeg = io.BytesIO()
        scaled.save(jpeg, "JPEG", quality=92)
        yield f"{subject.wnid}/{subject.name}_{number}.jpg", jpeg.getvalue()


def _credits() -> str:
    lines = [
        "binfeed's sample photos, cropped and scaled from those in scikit-image.",
        "Their labels are model-labelled. This file marks the folder as a demonstration.",
        "",
        *(f"{subject.wnid} {subject.name}: {subject.photo}, {subject.credit}" for subject in SUBJECTS),
    ]
    return "\n".join(lines) + "\n"


def _write_if_changed(path: Path, data: bytes) -> None:
    """A new modification time would make every set built from the file look outdated."""
    if not (path.is_file() and path.read_bytes() == data):
        with replacing(path) as draft:
            draft.write_bytes(data)
