"""Which files are samples, and pictures that are sound but lose their content or pass Pillow's limits."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from binfeed import open_batches
from binfeed.core.errors import BrokenSampleError
from binfeed.images.decode import decode
from binfeed.labels.tree import IMAGE_FORMATS, IMAGE_SUFFIXES
from tests.support.images import encoded, picture, save_picture

RAMP = np.tile(np.linspace(0.1, 0.9, 16), (16, 1))
INK = Image.merge("LA", [Image.new("L", (16, 16)), Image.fromarray((RAMP * 255).astype("u1"))])
DEEP = {
    "full.png": Image.fromarray((RAMP * 65535).astype("u2")),
    "12-bit.png": Image.fromarray((RAMP * 2000).astype("u2")),
    "8-in-16.png": Image.fromarray((RAMP * 255).astype("u2")),
    "unit.tif": Image.fromarray(RAMP.astype("f4")),
    "bytes.tif": Image.fromarray((RAMP * 255).astype("f4")),
    "ink.png": INK,
    "alpha.png": picture().convert("RGBA"),
}


def test_every_suffix_that_pillow_gives_a_decoded_format_is_a_sample(run):
    formats = {*IMAGE_FORMATS, "MPO"}
    assert set(IMAGE_SUFFIXES) == {
        each for each, name in Image.registered_extensions().items() if name in formats
    }
    suffixes = [suffix for suffix in IMAGE_SUFFIXES if suffix != ".psd"]  # which Pillow cannot write
    for seed, suffix in enumerate(suffixes):
        save_picture(Path("data", f"1{suffix}"), 32, 32, seed)
    assert "misnamed" not in run("verify-dataset", "data").stdout
    run("preprocess-images", "data", "-o", "set", "--size", 8)
    assert open_batches("set").sample_count == len(suffixes)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("resnet50", {"full.png": "blank", "12-bit.png": "clipped", "unit.tif": "blank", "ink.png": "blank"}),
        ("mlperf-resnet50", {"8-in-16.png": "blank", "ink.png": "blank"}),
    ],
)
def test_preprocessing_names_what_comes_out_blank_or_clipped(recipe, expected, run):
    Path("data").mkdir()
    for name, image in DEEP.items():
        image.save(Path("data", name))
    flags = ("--recipe", recipe, "--size", 16, "--crop", 1, "--dtype", "uint8", "--on-error", "skip")
    said = run("preprocess-images", "data", "-o", "set", *flags).stderr
    assert {
        words[1]: words[4].strip(":") for words in map(str.split, said.splitlines()) if "comes" in words
    } == expected
    for index, source in enumerate(open_batches("set").sources):
        values = np.fromfile(f"set/test_{index}.bin", np.uint8)
        assert (np.ptp(values) <= 1) == (expected.get(source) == "blank")


def test_a_flood_of_such_pictures_gives_ten_warnings(run):
    Path("data").mkdir()
    for number in range(14):
        INK.save(f"data/{number}.png")
    said = run("preprocess-images", "data", "-o", "set", "--size", 8, "--workers", 1).stderr
    assert (said.count("comes out"), said.count("More pictures come out")) == (10, 1)


def test_a_png_past_pillows_limit_on_metadata_is_decoded_and_its_damage_still_found():
    text = PngImagePlugin.PngInfo()
    text.add_text("note", "x" * 2_000_000, zip=True)
    for options in ({"icc_profile": bytes(1_500_000)}, {"pnginfo": text}):
        data = encoded(picture(), "PNG", **options)
        assert np.array_equal(decode(data, "apply"), picture())
        with pytest.raises(BrokenSampleError, match="truncated"):
            decode(data[:-200], "ignore")


@pytest.mark.parametrize(
    ("data", "what"),
    [
        (encoded(picture()).replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c"), "a 12-bit JPEG"),
        (encoded(picture(), "BMP")[:30] + b"\x04" + encoded(picture(), "BMP")[31:], "BMP compression"),
        (
            encoded(picture(), "TIFF").replace(
                b"\x15\x01\x03\0\x01\0\0\0\x03", b"\x15\x01\x03\0\x01\0\0\0\x0d"
            ),
            "many channels",
        ),
    ],
    ids=["jpeg", "bmp", "tiff"],
)
def test_a_kind_that_pillow_lacks_is_not_called_damaged(data, what):
    with pytest.raises(BrokenSampleError, match=what) as caught:
        decode(data, "ignore")
    assert caught.value.kind == "unreadable"
