"""sample-data and sample-videos: small demonstration datasets to try binfeed on."""

import io
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.core.errors import BinfeedError
from binfeed.core.extras import require_extra
from binfeed.core.files import replacing
from binfeed.core.ownership import require_replaceable
from binfeed.data.labels.tree import DEMO_MARKER


class Subject(NamedTuple):
    """One class of the sample photos: an ImageNet class, and where a scikit-image photo shows it."""

    wnid: str
    name: str
    photo: str
    box: tuple[int, int, int, int]  # left, top, right, bottom
    credit: str


class _View(NamedTuple):
    """One crop of a subject. It keeps `share` of each side, placed from 0 to 1 by `across` and `down`."""

    share: float
    across: float
    down: float
    long_side: int


_NASA = "NASA, public domain"
SUBJECTS = (
    Subject("n02123045", "tabby", "chelsea.png", (0, 0, 451, 300), "Stefan van der Walt, CC0"),
    Subject("n03127747", "crash_helmet", "astronaut.png", (262, 322, 512, 512), _NASA),
    Subject("n03773504", "missile", "rocket.jpg", (170, 90, 480, 427), "SpaceX, public domain"),
    Subject("n04266014", "space_shuttle", "astronaut.png", (322, 0, 512, 290), _NASA),
    Subject("n04485082", "tripod", "camera.png", (150, 110, 460, 512), "Lav Varshney, CC0"),
    Subject("n07920052", "espresso", "coffee.png", (0, 0, 600, 400), "Rachel Michetti, CC0"),
)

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

# A disc moves this way, in pixels a frame.
_MOTIONS = {"down": (0, 3), "left": (-3, 0), "right": (3, 0), "up": (0, -3)}
_COLOURS = ((240, 200, 40), (230, 70, 60))
_WIDTH, _HEIGHT, _FRAMES, _RADIUS = 340, 256, 48, 32
_CLIP_CREDITS = "binfeed's sample clips, which it generated. This file marks the folder as a demonstration.\n"
_CONFIG = f"""\
# TSN on binfeed's sample clips. Give list.txt as --ann-file, and this folder as --data-root.
default_scope = "mmaction"
model = dict(
    type="Recognizer2D",
    backbone=dict(type="ResNet", depth=18),
    cls_head=dict(type="TSNHead", num_classes={len(_MOTIONS)}, in_channels=512, average_clips="prob"),
    data_preprocessor=dict(
        type="ActionDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        format_shape="NCHW",
    ),
)
test_dataloader = dict(
    dataset=dict(
        type="VideoDataset",
        ann_file="list.txt",
        data_prefix=dict(video="."),
        test_mode=True,
        pipeline=[
            dict(type="DecordInit"),
            dict(type="SampleFrames", clip_len=1, frame_interval=1, num_clips=8, test_mode=True),
            dict(type="DecordDecode"),
            dict(type="Resize", scale=(-1, 256)),
            dict(type="CenterCrop", crop_size=224),
            dict(type="FormatShape", input_format="NCHW"),
            dict(type="PackActionInputs"),
        ],
    ),
)
"""


def make_sample_data(folder: Path) -> int:
    """Write the photos, and return how many there are. A file that is right already is not touched.

    Args:
        folder: A new or empty one, or one that holds them already.
    """
    photos = {name: data for subject in SUBJECTS for name, data in _photos(subject)}
    _write_demo_folder(folder, _photo_credits(), photos)
    return len(photos)


def make_sample_videos(folder: Path) -> int:
    """Write the clips, list.txt and tsn.py, and return how many clips there are.

    Args:
        folder: A new or empty one, or one that holds them already.
    """
    require_extra("openmmlab", "The sample clips")
    clips, lines = {}, []
    for label, (name, motion) in enumerate(_MOTIONS.items()):
        for number, colour in enumerate(_COLOURS, 1):
            clips[source := f"{name}/{name}_{number}.mp4"] = _clip(motion, colour)
            lines.append(f"{source} {label}\n")
    _write_demo_folder(
        folder, _CLIP_CREDITS, clips | {"list.txt": "".join(lines).encode(), "tsn.py": _CONFIG.encode()}
    )
    return len(clips)


def _write_demo_folder(folder: Path, credits: str, contents: Mapping[str, bytes]) -> None:
    marker = folder / DEMO_MARKER
    # The marker vouches for the whole folder. Without one, whatever is there is someone else's.
    require_replaceable(
        [marker] if marker.exists() else sorted(folder.glob("[!.]*")),
        lambda path: path == marker,
        what="binfeed's sample data",
        way_out="Choose a new or empty folder.",
    )
    # The marker comes first, so that no part of the files can pass for real data.
    _write_if_changed(marker, credits.encode())
    for name, data in contents.items():
        _write_if_changed(folder / name, data)


def _write_if_changed(path: Path, data: bytes) -> None:
    """Write a file unless it is right already. A new time would make sets built from it look outdated."""
    if not (path.is_file() and path.read_bytes() == data):
        with replacing(path) as draft:
            draft.write_bytes(data)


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


def _photo_credits() -> str:
    lines = [
        "binfeed's sample photos, cropped and scaled from those in scikit-image.",
        "Their labels are model-labelled. This file marks the folder as a demonstration.",
        "",
        *(f"{subject.wnid} {subject.name}: {subject.photo}, {subject.credit}" for subject in SUBJECTS),
    ]
    return "\n".join(lines) + "\n"


def _clip(motion: tuple[int, int], colour: tuple[int, int, int]) -> bytes:
    """Encode an MP4 of a disc that moves across a gradient."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=24)  # every build of FFmpeg has it
        stream.width, stream.height = _WIDTH, _HEIGHT
        stream.codec_context.thread_count = 1  # the same bytes each time
        for time in range(-_FRAMES // 2, _FRAMES // 2):
            picture = _frame(_WIDTH // 2 + motion[0] * time, _HEIGHT // 2 + motion[1] * time, colour)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _frame(x: int, y: int, colour: tuple[int, int, int]) -> NDArray[np.uint8]:
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    picture = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    picture[..., 0], picture[..., 1], picture[..., 2] = 30, rows // 2, 64 + columns // 2
    picture[(columns - x) ** 2 + (rows - y) ** 2 < _RADIUS**2] = colour
    return picture
