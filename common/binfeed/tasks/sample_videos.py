"""A few generated clips with their list and an mmaction2 config, to try binfeed on."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from binfeed.extras import require_extra
from binfeed.tasks.sample_data import write_demo_folder

# A disc moves this way, in pixels a frame.
_MOTIONS = {"down": (0, 3), "left": (-3, 0), "right": (3, 0), "up": (0, -3)}
_COLOURS = ((240, 200, 40), (230, 70, 60))
_WIDTH, _HEIGHT, _FRAMES, _RADIUS = 340, 256, 48, 32
_CREDITS = "binfeed's sample clips, which it generated. This file marks the folder as a demonstration.\n"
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


def make_sample_videos(folder: Path) -> int:
    """Write the clips, list.txt and tsn.py, and return how many clips there are."""
    require_extra("openmmlab", "The sample clips")
    files, lines = {}, []
    for label, (name, motion) in enumerate(_MOTIONS.items()):
        for number, colour in enumerate(_COLOURS, 1):
            files[source := f"{name}/{name}_{number}.mp4"] = _clip(motion, colour)
            lines.append(f"{source} {label}\n")
    write_demo_folder(
        folder, _CREDITS, files | {"list.txt": "".join(lines).encode(), "tsn.py": _CONFIG.encode()}
    )
    return len(files)


def _clip(motion: tuple[int, int], colour: tuple[int, int, int]) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=24)  # every build of FFmpeg has it
        stream.width, stream.height = _WIDTH, _HEIGHT
        stream.codec_context.thread_count = 1  # the same bytes each time
        for time in range(-_FRAMES // 2, _FRAMES // 2):
            picture = _picture(_WIDTH // 2 + motion[0] * time, _HEIGHT // 2 + motion[1] * time, colour)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _picture(x: int, y: int, colour: tuple[int, int, int]) -> NDArray[np.uint8]:
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    picture = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    picture[..., 0], picture[..., 1], picture[..., 2] = 30, rows // 2, 64 + columns // 2
    picture[(columns - x) ** 2 + (rows - y) ** 2 < _RADIUS**2] = colour
    return picture
