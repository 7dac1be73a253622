"""Every kind of set gives back the pixels that went into it."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed import BinfeedError, open_batches
from binfeed.recipes.recipe import ImageRecipe
from binfeed.reports.pictures import NOT_FINITE_COLOUR, channel_names, sample_pictures
from tests.support.sets import write_arrays
from tests.support.videos import picture

needs_mmaction = pytest.mark.skipif(not find_spec("mmaction"), reason="mmaction2 has no wheels here")

NORMALISE = {"mean": [100.0, 110.0, 120.0], "std": [50.0, 60.0, 70.0]}
NORMALISE_FLOW = {"mean": [128.0, 100.0], "std": [128.0, 64.0]}


@pytest.fixture
def originals():
    pixels = np.stack([picture(0, (32, 32), seed) for seed in range(3)])
    Path("images/a").mkdir(parents=True)
    for number, each in enumerate(pixels):
        Image.fromarray(each).save(f"images/a/{number}.png")
    return pixels


def redrawn(indices):
    return np.stack(sample_pictures(open_batches("set"), indices))


@pytest.mark.parametrize(
    "words",
    [
        "--batch-size 2",
        "--channel-order bgr",
        "--channel-order bgr --layout nhwc --dtype float16",
        "--channel-order bgr --dtype uint8",
        "--recipe mlperf-resnet50",
        "--recipe ck-mobilenet --format ck",
        "--recipe ck-resnet --format ck --dtype uint8",
    ],
)
def test_image_recipes(run, originals, words):
    run("preprocess-images", "images", "-o", "set", "--size", 32, "--crop", 1, *words.split())
    assert np.array_equal(redrawn([2, 0])[:, 0], originals[[2, 0]])
    assert channel_names(open_batches("set")) == list("BGR" if "bgr" in words else "RGB")


@pytest.mark.parametrize("to_rgb", [True, False])
def test_mmpretrain_configs(run, originals, to_rgb):
    pipeline = [{"type": "LoadImageFromFile"}, {"type": "Resize", "scale": 32}, {"type": "PackInputs"}]
    dataset = {"type": "CustomDataset", "data_root": "images", "pipeline": pipeline}
    Path("config.py").write_text(
        f"default_scope = 'mmpretrain'\ndata_preprocessor = {NORMALISE | {'to_rgb': to_rgb}}\n"
        f"val_dataloader = dict(dataset={dataset})"
    )
    run("preprocess-images", "--config", "config.py", "-o", "set")
    assert np.array_equal(redrawn(range(3))[:, 0], originals)


def video_set(run, generation, shape, *, flow=False, swap=False, crop="CenterCrop", length=4):
    """A set of one video, every frame sampled. Returns the frames' centres, as [frames, 32, 32, 3]."""
    frames = np.stack([picture(number, (64, 32)) for number in range(length)])
    Path("clips/v").mkdir(parents=True)
    for number, frame in enumerate(frames, 1):
        for name, pixels in {"img": frame, "x": frame[..., 0], "y": frame[..., 1]}.items():
            Image.fromarray(pixels).save(f"clips/v/{name}_{number}.png")
    Path("list.txt").write_text(f"v {len(frames)} 0\n")
    sample = {"clip_len": length, "frame_interval": 1, "num_clips": 1, "test_mode": True}
    if shape == "NCHW" and not flow:
        sample |= {"clip_len": 1, "num_clips": length}
    steps = [{"type": "SampleFrames", **sample}, {"type": "RawFrameDecode"}, {"type": crop, "crop_size": 32}]
    formatting = {"type": "FormatShape", "input_format": shape}
    dataset = {"type": "RawframeDataset", "ann_file": "list.txt", "test_mode": True}
    dataset |= {"modality": "Flow", "filename_tmpl": "{}_{}.png"} if flow else {"filename_tmpl": "img_{}.png"}
    normalise = NORMALISE_FLOW if flow else NORMALISE
    if generation == "1.x":
        if flow and shape == "NCHW":
            normalise = {name: values * len(frames) for name, values in normalise.items()}
        pipeline = [*steps, formatting, {"type": "PackActionInputs"}]
        dataset |= {"data_prefix": {"img": "clips"}, "pipeline": pipeline}
        preprocessor = {**normalise, "format_shape": shape, "to_rgb": swap}
        text = f"model = dict(type='Recognizer3D', data_preprocessor={preprocessor})\n"
        text += f"test_dataloader = dict(dataset={dataset})"
    else:
        pipeline = [*steps, {"type": "Normalize", **normalise, "to_bgr": swap}, formatting]
        pipeline += [{"type": "Collect", "keys": ["imgs", "label"], "meta_keys": []}]
        text = f"data = dict(test={dataset | {'data_prefix': 'clips', 'pipeline': pipeline}})"
    Path("config.py").write_text(text)
    run("preprocess-video", "--config", "config.py", "--bts", 1, "-o", "set", "--workers", 1)
    return frames[:, :, 16:48]


@needs_mmaction
@pytest.mark.parametrize(
    ("generation", "shape", "swap", "crop"),
    [
        ("1.x", "NCTHW", False, "ThreeCrop"),
        ("1.x", "NCHW", True, "TenCrop"),
        ("0.x", "NCTHW", True, "CenterCrop"),
    ],
)
def test_a_video_is_its_centre_crop_s_frames_in_order(run, generation, shape, swap, crop):
    frames = video_set(run, generation, shape, swap=swap, crop=crop)
    assert np.array_equal(redrawn([0])[0], frames)


@needs_mmaction
def test_a_long_video_s_frames_are_spread_over_it(run):
    frames = video_set(run, "1.x", "NCTHW", length=22)
    assert np.array_equal(redrawn([0])[0], frames[::3])


@needs_mmaction
@pytest.mark.parametrize(("generation", "shape"), [("0.x", "NCHW_Flow"), ("1.x", "NCHW"), ("1.x", "NCTHW")])
def test_flow_is_x_above_y(run, generation, shape):
    frames = video_set(run, generation, shape, flow=True, crop="TenCrop")
    grey = np.concatenate([frames[..., 0], frames[..., 1]], axis=1)
    assert np.array_equal(redrawn([0])[0], np.stack([grey] * 3, axis=-1))
    assert channel_names(open_batches("set"))[:3] == (["x", "y"] if shape == "NCTHW" else ["x0", "y0", "x1"])


@pytest.mark.parametrize(
    ("layout", "shape", "recipe", "frames"),
    [
        ("nchw", (1, 4, 5), {"kind": "mmpretrain", "channel_order": "rgb"}, 1),
        ("NV???", (3, 2, 4, 5), {"kind": "video", "channel_order": "RGB", "format": "NCTHW"}, 2),
    ],
)
def test_grey_and_collapsed_tensors(layout, shape, recipe, frames):
    recipe = recipe | {"mean": [10], "std": [20]}
    write_arrays(Path("set"), np.ones((1, *shape), np.float32), layout=layout, recipe=recipe)
    assert np.array_equal(redrawn([0])[0], np.full((frames, 4, 5, 3), 30))


def test_nan_and_infinity_stand_out():
    data = np.zeros((1, 3, 1, 3), np.float32)
    data[0, 1, 0, :2] = np.nan, -np.inf
    write_arrays(Path("set"), data, recipe=ImageRecipe(name="r", mean=(0.2, 0.4, 0.6)).to_json())
    assert list(map(tuple, redrawn([0])[0, 0, 0])) == [NOT_FINITE_COLOUR, NOT_FINITE_COLOUR, (51, 102, 153)]


@pytest.mark.parametrize(("layout", "message"), [("NV??", "which axes"), ("nchw", "unknown kind")])
def test_what_cannot_be_drawn_is_refused(layout, message):
    write_arrays(Path("set"), np.ones((1, 3, 4, 5), np.float32), layout=layout)
    with pytest.raises(BinfeedError, match=message):
        redrawn([0])
