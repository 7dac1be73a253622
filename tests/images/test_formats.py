"""Which files are samples, and pictures that are sound but lose their content or pass Pillow's limits."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from binfeed import open_batches
from binfeed.commands.preprocess import plan_set, stream_set
from binfeed.commands.sources import open_source
from binfeed.core.doubts import accepting
from binfeed.core.errors import BrokenSampleError, UnusableSamplesError
from binfeed.data.images.decode import decode
from binfeed.data.labels.tree import IMAGE_FORMATS, IMAGE_SUFFIXES
from binfeed.recipes.catalog import find_recipe
from tests.support.images import encoded, picture, save_picture

RAMP = np.tile(np.linspace(0.1, 0.9, 16), (16, 1))
INK = Image.merge("LA", [Image.new("L", (16, 16)), Image.fromarray((RAMP * 255).astype("u1"))])
PALETTE = Image.fromarray((RAMP > 0.5).astype("u1")).convert("P")
PALETTE.putpalette(bytes(6))
PALETTE.info["transparency"] = 1
DEEP = {
    "full.png": Image.fromarray((RAMP * 65535).astype("u2")),
    "12-bit.png": Image.fromarray((RAMP * 2000).astype("u2")),
    "8-in-16.png": Image.fromarray((RAMP * 255).astype("u2")),
    "unit.tif": Image.fromarray(RAMP.astype("f4")),
    "bytes.tif": Image.fromarray((RAMP * 255).astype("f4")),
    "ink.png": INK,
    "palette.png": PALETTE,
    "white.png": Image.fromarray(np.full((16, 16), 65535, "u2")),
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


IN_ALPHA = {"ink.png": "blank", "palette.png": "blank"}
LOST = {
    "resnet50": {"full.png": "blank", "12-bit.png": "clipped", "unit.tif": "blank", **IN_ALPHA},
    "mlperf-resnet50": {"8-in-16.png": "blank", **IN_ALPHA},
}


@pytest.fixture
def deep():
    Path("data").mkdir()
    for name, image in DEEP.items():
        image.save(Path("data", name))


@pytest.mark.parametrize("recipe", LOST)
def test_what_comes_out_blank_or_clipped_is_a_broken_sample_unless_accepted(recipe, deep, run):
    for name in ("unit.tif", "bytes.tif") if recipe != "resnet50" else ():
        Path("data", name).unlink()  # OpenCV reads no floats as colours
    command = ("preprocess-images", "data", "--recipe", recipe, "--size", 16, "--crop", 1, "--dtype", "uint8")
    assert "--accept blank-pictures" in run(*command, "-o", "set", ok=False).stderr
    run(*command, "-o", "fewer", "--on-error", "skip")
    assert open_batches("fewer").skipped.keys() == LOST[recipe].keys()
    assert not open_batches("fewer").caveats

    command += ("--accept", "blank-pictures")
    run(*command, "-o", "set")
    for shard in ("0/2", "1/2"):
        run(*command, "-o", "shared", "--shard", shard)
    Path("set/test_0.bin").unlink()
    assert (
        "made from something else" in run(*command[:-2], "-o", "set", ok=False).stderr
    )  # which would hide it
    assert "Resuming" in run(*command, "-o", "set").stderr
    for folder in ("set", "shared"):
        assert [caveat.name for caveat in open_batches(folder).caveats] == ["blank-pictures"]
        for index, source in enumerate(open_batches(folder).sources):
            is_flat = np.ptp(np.fromfile(f"{folder}/test_{index}.bin", np.uint8)) <= 1
            assert is_flat == (LOST[recipe].get(source) == "blank" or source == "white.png")


def test_verify_dataset_lists_them_for_exclude(deep, run):
    report = json.loads(run("verify-dataset", "data", "--json", ok=False).stdout)
    assert {each["source"]: each["kind"] for each in report["broken"]} == LOST["resnet50"]
    run("preprocess-images", "data", "-o", "set", "--size", 8, "--exclude", "brokenfiles.log")
    run("verify-dataset", "data", "--accept", "blank-pictures")


@pytest.mark.parametrize("recipe", LOST)
def test_a_producer_takes_the_choice_to_a_clusters_node(recipe, deep):
    def check_on_a_node():
        plan = plan_set(open_source("data"), recipe=find_recipe(recipe))
        [ink] = (record for record in plan.records if record.source == "ink.png")
        return pickle.dumps(plan.production.producer), ink

    producer, ink = check_on_a_node()
    with pytest.raises(BrokenSampleError, match="comes out blank"):
        pickle.loads(producer).check(ink)
    with accepting(["blank-pictures"]):
        producer, ink = check_on_a_node()
    pickle.loads(producer).check(ink)


def test_a_stream_stops_at_them_too(deep):
    with pytest.raises(UnusableSamplesError, match="--accept blank-pictures"):
        list(stream_set(open_source("data")).read())
    with accepting(["blank-pictures"]):
        streamed = stream_set(open_source("data"))
    assert (len(list(streamed.read())), streamed.caveats[0].name) == (1, "blank-pictures")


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
