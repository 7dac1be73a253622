import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from binfeed import open_batches
from binfeed.core.errors import BrokenSampleError, UsageError
from binfeed.data.images.opencv import OpenCvProducer
from binfeed.data.images.source import image_producer
from binfeed.recipes.catalog import find_recipe
from binfeed.recipes.quantisation import Quantisation
from binfeed.recipes.recipe import ImageRecipe, upgrade_recipe
from tests.support.ck import opencv_pixels, opencv_tensor
from tests.support.images import class_folders, encoded, picture, save_picture
from tests.support.reference import record_of

NAMES = ["mlperf-resnet50", "ck-resnet", "ck-mobilenet"]
PNG = encoded(picture(), "PNG")


def tensor(path, name, **changes):
    recipe = replace(find_recipe(name), layout="nhwc", **changes)
    rows = np.full((2, *recipe.sample_shape), 77, recipe.dtype)
    for tuned, row in zip((True, False), rows, strict=True):
        producer = OpenCvProducer(path.parent, recipe, tuned=tuned)
        producer.prepare(1)
        assert producer.tuned == tuned
        producer.fill(record_of(path), row)
    assert rows[0].tobytes() == rows[1].tobytes()
    return rows[0]


def assert_exact(path, name="mlperf-resnet50"):
    assert tensor(path, name).tobytes() == opencv_tensor(path, name).tobytes(), path.name


@pytest.mark.parametrize("name", NAMES)
def test_real_photos(photos, name):
    paths = sorted(path for path in photos.glob("*/*") if path.is_file())[NAMES.index(name) :: 3][:70]
    assert paths
    for path in paths:
        assert_exact(path, name)


@pytest.mark.parametrize("size", [(24, 24), (20, 32), (32, 20)])
def test_the_blob_mode_has_the_bytes_of_blob_from_image(size):
    plain = {"size": size, "scale": 1.0, "mean": (123.0, 117.0, 104.0), "std": (1.0,) * 3}
    recipe = find_recipe("resnet50").with_changes({"crop_mode": "blob", **plain})
    producer, chance = image_producer(Path(), recipe, None), np.random.default_rng(0)
    row = np.empty(recipe.sample_shape, np.float32)
    # At 80 and 48 pixels, many a longer side ends on half a pixel.
    halves = [(short, long) for short in (80, 48) for long in range(80, 120)]
    for sides in [size, (1, 9), *halves, *chance.integers(2, 150, (200, 2))]:
        pixels = chance.integers(0, 256, (*sides, 3), np.uint8)
        producer.store(pixels, row)
        blob = cv2.dnn.blobFromImage(pixels, 1, size[::-1], recipe.mean, crop=True)
        assert row.tobytes() == blob.tobytes(), sides


def test_the_blob_mode_refuses_steps_that_blob_from_image_lacks():
    with pytest.raises(UsageError, match="Leave --resize-library out"):
        find_recipe("resnet50").with_changes({"crop_mode": "blob", "library": "pillow"})


def test_every_kind_of_png(pngsuite):
    paths = sorted(pngsuite.glob("*.png"))
    assert paths
    for path in paths:
        assert_exact(path)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(3, 200), st.integers(3, 200)),
    size=st.tuples(st.integers(1, 60), st.integers(1, 60)),
    percent=st.sampled_from([87.5, 100.0, 57.0, 95.0]),
    name=st.sampled_from(NAMES),
)
def test_any_shape_size_and_crop(shape, size, percent, name):
    path = save_picture(Path("a.png"), *shape)
    expected = opencv_tensor(path, name, size=size, percent=percent)
    assert tensor(path, name, size=size, crop=percent / 100).tobytes() == expected.tobytes()


def test_ck_and_mlperf_round_the_means_differently():
    path = save_picture(Path("a.png"))
    assert 0 < abs(tensor(path, "ck-resnet") - tensor(path, "mlperf-resnet50")).max() < 1e-4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_exif_is_applied_unless_ignored(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_picture(Path(f"turned{suffix}"), exif=exif)
    assert_exact(path)
    plain = opencv_pixels(save_picture(Path(f"plain{suffix}")), "INTER_AREA")
    assert np.array_equal(tensor(path, "ck-resnet", exif="ignore", dtype="uint8"), plain)


def test_odd_exif_data_is_read_as_opencv_reads_it():
    def segment(content):
        return b"\xff\xe1" + (len(content) + 2).to_bytes(2) + content

    (exif := Image.Exif())[0x0112] = 6
    turn, xmp = exif.tobytes(), b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="3"/>'
    plain = encoded(picture())
    for contents in (
        [xmp],
        [xmp, turn],
        [turn, xmp],
        [b"", turn],
        [turn[:-5]],
        [turn[:20]],
        [b"X" + turn[1:]],
    ):
        Path("a.jpg").write_bytes(plain[:2] + b"".join(map(segment, contents)) + plain[2:])
        assert_exact(Path("a.jpg"))


def test_opencv_decodes_where_simplejpeg_gives_other_pixels(monkeypatch, capsys):
    real = simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: real(*a, **k | {"fastdct": True}))
    path, recipe = save_picture(Path("a.jpg")), replace(find_recipe("ck-resnet"), layout="nhwc")
    producer, row = OpenCvProducer(Path(), recipe), np.empty(recipe.sample_shape, recipe.dtype)
    producer.prepare(1)
    producer.fill(record_of(path), row)
    assert "so OpenCV decodes" in capsys.readouterr().err
    assert row.tobytes() == opencv_tensor(path, "ck-resnet").tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int8"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("order", ["rgb", "bgr", "grey"])
@pytest.mark.parametrize("sides", [(9, 20), (20, 9), (1, 20), (20, 1)])
def test_every_kind_of_tensor_is_stored_as_with_pillow(dtype, layout, order, sides):
    steps = {"size": (20, 20), "dtype": dtype, "layout": layout, "channel_order": order}
    steps["quantisation"] = Quantisation(0.02, 3) if dtype == "int8" else None
    steps |= {"mean": (0.4,) * 3, "std": (0.3,) * 3} if order == "grey" else {}
    recipe = find_recipe("volo").with_changes({"crop_mode": "letterbox", **steps})
    pixels = np.asarray(picture(*sides).convert("L" if order == "grey" else "RGB").convert("RGB"))
    rows = np.full((2, *recipe.sample_shape), 77, dtype)
    for library, row in zip(("pillow", "opencv"), rows, strict=True):
        image_producer(Path(), replace(recipe, library=library), False).store(pixels, row)
    assert rows[0].tobytes() == rows[1].tobytes()


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "BMP"), ("RGBA", "TIFF"), ("I;16", "TIFF")],
)
def test_colour_modes(mode, format):
    image = picture().convert(mode) if mode != "I;16" else Image.fromarray(np.uint16(picture())[..., 0] * 257)
    Path("a.JPEG").write_bytes(encoded(image, format))
    assert_exact(Path("a.JPEG"))


def test_a_thin_picture_and_a_jpeg_with_data_after_its_end():
    assert_exact(save_picture(Path("thin.png"), 1, 320))
    Path("a.jpg").write_bytes(encoded(picture()) + b"a phone's notes")
    assert_exact(Path("a.jpg"))


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (encoded(picture(200, 200))[:5000], "truncated"),
        (encoded(picture(200, 200))[:3000] + bytes(4096) + encoded(picture(200, 200))[7096:], "damaged"),
        (PNG[:5000], "truncated"),
        (PNG[:5000] + bytes(8) + PNG[5008:], "damaged"),
        (PNG[:33] + encoded(picture(64, 20), "PNG")[33:], "unreadable"),  # too few rows, and right checksums
        (b"<html>", "unreadable"),
        (encoded(picture(32, 32), "ICO"), "unreadable"),
        (encoded(Image.new("L", (70_000, 1)), "PNG"), "too-large"),
        (encoded(Image.new("L", (60_000, 1)), "PNG"), "too-thin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_check_finds_all_that_filling_would(data, kind):
    path = Path("a.jpg")
    path.write_bytes(data)
    with pytest.raises(BrokenSampleError) as checked:
        OpenCvProducer(Path(), find_recipe("ck-resnet")).check(record_of(path))
    with pytest.raises(BrokenSampleError) as filled:
        tensor(path, "ck-resnet")
    assert checked.value.kind == filled.value.kind == kind


def test_a_batch_set_records_opencvs_version(run):
    photos = class_folders(Path("photos"), {"a": 2, "b": 1})
    run("preprocess-images", photos, "-o", "set", "--recipe", "mlperf-resnet50", "--batch-size", 3)
    [batch] = open_batches("set")
    expected = [opencv_tensor(photos / source, "mlperf-resnet50") for source in batch.sources]
    assert np.array_equal(batch.data, np.stack(expected).transpose(0, 3, 1, 2))
    assert json.loads(Path("set/.binfeed/manifest.json").read_text())["versions"] == {
        "opencv": cv2.__version__
    }


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("volo", {"interpolation": "area"}),
        ("ck-resnet", {"interpolation": "hamming"}),
        ("volo", {"library": "torchvision", "interpolation": "box"}),
    ],
)
def test_steps_that_the_library_lacks_are_refused(name, change):
    with pytest.raises(UsageError, match=name):
        replace(find_recipe(name), **change)


def test_stored_recipes():
    for recipe in map(find_recipe, NAMES):
        assert ImageRecipe.from_json(recipe.to_json()) == recipe
    # A step that older sets leave unsaid must not make them look outdated.
    keys = "kind name model size crop crop_mode interpolation scale mean std channel_order layout dtype exif"
    stored = find_recipe("volo").to_json()
    assert upgrade_recipe({key: stored[key] for key in keys.split()}) == stored
