"""Both paths against real timm."""

import ctypes
import mmap
import platform
import random
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from binfeed.core.errors import BrokenSampleError
from binfeed.data.images.kernel import resizer
from binfeed.data.images.kernel.machine_code import host_cpu
from binfeed.recipes.apply import resize_and_crop
from binfeed.recipes.catalog import BUILT_IN
from binfeed.recipes.placement import place
from binfeed.recipes.recipe import ImageRecipe, Interpolation, TimmCropMode
from binfeed.recipes.tensor import TensorFormat, noise
from tests.support.images import picture, save_picture
from tests.support.reference import assert_both_paths_give, binfeed_tensor, timm_tensor

VOLO = BUILT_IN["volo"]
SMALL = ImageRecipe(name="small", size=(24, 24))

sides = st.integers(1, 12) | st.integers(1, 300)
recipes = st.builds(
    ImageRecipe,
    name=st.just("any"),
    size=st.integers(2, 70).map(lambda side: (side, side))
    | st.tuples(st.integers(2, 70), st.integers(2, 70)),
    crop=st.sampled_from([0.875, 0.9, 0.95, 0.96, 1.0, 1.15]) | st.floats(0.3, 1.5),
    crop_mode=st.sampled_from(get_args(TimmCropMode)),
    interpolation=st.sampled_from(get_args(Interpolation)),
    mean=st.tuples(*[st.floats(0, 1)] * 3),
    std=st.tuples(*[st.floats(0.1, 2)] * 3),
)


class FencedScratch:
    """Gives buffers of just the size asked for, before a page that ends the process if it is touched."""

    def take(self, size):
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
        self.address = memory.ctypes.data + pages - size
        return memory[pages - size : pages]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@settings(max_examples=400)
@given(recipe=recipes, width=sides, height=sides, grey=st.booleans())
def test_any_size_and_recipe(folder, recipe, width, height, grey):
    path = folder / "any.bmp"
    picture(width, height).convert("L" if grey else "RGB").save(path)
    try:
        expected = timm_tensor(path, recipe)
    except ValueError:  # a side resizes to 0
        with pytest.raises(BrokenSampleError, match="too thin"):
            binfeed_tensor(path, recipe, tuned=True)
    else:
        assert_both_paths_give(expected, path, recipe)


def x86_build(cpu, feature):
    has_it = platform.machine() == "x86_64" and f"+{feature}" in host_cpu()[1].split(",")
    return pytest.param((cpu, ""), id=cpu, marks=pytest.mark.skipif(not has_it, reason=f"needs {feature}"))


@pytest.mark.parametrize(
    "target",
    [pytest.param(host_cpu(), id="native"), x86_build("x86-64-v3", "avx2"), x86_build("x86-64", "sse2")],
)
def test_the_kernel_gives_pillows_bytes_on_any_cpu_and_stays_in_its_buffers(monkeypatch, target):
    monkeypatch.setattr(resizer, "host_cpu", lambda: target)
    monkeypatch.setattr(resizer, "Scratch", FencedScratch)
    draw = random.Random(0)
    for _ in range(250):
        recipe = ImageRecipe(
            name="any",
            size=(draw.randint(1, 70), draw.randint(1, 70)),
            crop=draw.choice([0.5, 0.875, 1.0]),
            crop_mode="squash",
            interpolation=draw.choice(get_args(Interpolation)),
            dtype=draw.choice(["float32", "float32", "float16", "uint8"]),
            layout=draw.choice(["nchw", "nchw", "nhwc"]),
            channel_order=draw.choice(["rgb", "bgr"]),
        )
        height, width = (draw.randint(1, draw.choice([8, 100, 900])) for _ in range(2))
        pixels = noise(height, width, draw.choice([1, 3]))
        pixels = pixels // 128 * 255 if draw.random() < 0.5 else pixels  # overshoots, and is clipped
        tensor, placement = TensorFormat(recipe), place(recipe, height, width)
        expected, actual = np.zeros((2, *recipe.sample_shape), recipe.dtype)
        resized = resize_and_crop(pixels, placement, recipe.interpolation)
        tensor.store(resized, tensor.picture_area(expected, placement))
        kernel = resizer.checked_resizer(recipe.interpolation, tensor)
        kernel.store(pixels, placement, tensor.picture_area(actual, placement))
        assert actual.tobytes() == expected.tobytes(), (recipe, pixels.shape)


@pytest.mark.parametrize("name", ["volo", "resnet50"])
def test_the_usual_normalisations_need_no_lookup(name):
    assert TensorFormat(BUILT_IN[name]).formula is not None
    assert TensorFormat(replace(BUILT_IN[name], arithmetic="float64")).formula is None


@settings(max_examples=120)
@given(
    width=sides,
    height=sides,
    subsampling=st.sampled_from(["444", "422", "420", "440", "411", "Gray"]),
    quality=st.integers(5, 100),
)
def test_any_chroma_subsampling(folder, width, height, subsampling, quality):
    path = folder / "any.jpg"
    path.write_bytes(simplejpeg.encode_jpeg(np.asarray(picture(width, height)), quality, "RGB", subsampling))
    assert_both_paths_give(timm_tensor(path, SMALL), path, SMALL)


@pytest.mark.parametrize(
    "size", [(500, 990), (500, 1010), (241, 500), (233, 233), (233, 700), (500, 375), (7, 5), (3000, 2000)]
)
def test_volo_on_both_sides_of_the_pass_order_rule(tmp_path, size):
    path = save_picture(tmp_path / "a.jpg", *size)
    assert_both_paths_give(timm_tensor(path, VOLO), path, VOLO)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "JPEG", {"restart_marker_blocks": 2}),
        ("L", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("RGB", "MPO", {"save_all": True, "append_images": [picture(20, 20)]}),
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("1", "PNG", {}),
        ("I;16", "PNG", {}),
        ("P", "GIF", {}),
        ("RGB", "BMP", {}),
        ("RGBA", "WEBP", {}),
        ("CMYK", "TIFF", {}),
        ("F", "TIFF", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Palette images")
def test_any_mode_and_format_under_a_jpeg_name(tmp_path, mode, format, options):
    image = picture(70, 50)
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 2)
    else:
        image = image.convert(mode)
    if mode in ("RGBA", "LA"):
        image.putalpha(picture(70, 50, seed=1).convert("L"))
    path = tmp_path / "a.JPEG"
    image.save(path, format, **options)
    assert_both_paths_give(timm_tensor(path, SMALL), path, SMALL)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_exif_is_ignored_unless_asked_for(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_picture(tmp_path / f"a{suffix}", exif=exif)
    assert_both_paths_give(timm_tensor(path, SMALL), path, SMALL)
    ImageOps.exif_transpose(Image.open(path)).save(tmp_path / "upright.bmp")
    assert_both_paths_give(timm_tensor(tmp_path / "upright.bmp", SMALL), path, replace(SMALL, exif="apply"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_type_layout_and_channel_order(tmp_path, dtype, layout, order):
    recipe = ImageRecipe(name="padded", size=(20, 30), crop_mode="border", mean=(0.2, 0.4, 0.6))
    path = save_picture(tmp_path / "a.jpg", 50, 70)
    expected = timm_tensor(path, recipe)
    if dtype == "uint8":
        expected = np.rint((expected.T * recipe.std + recipe.mean).T * 255)
    expected = expected[::-1] if order == "bgr" else expected
    expected = expected.transpose(1, 2, 0) if layout == "nhwc" else expected
    changed = replace(recipe, dtype=dtype, layout=layout, channel_order=order)
    assert_both_paths_give(expected.astype(dtype), path, changed)


def test_real_photos(photos):
    paths = sorted(photos.glob("*/*"))
    assert paths
    for path in paths:
        assert_both_paths_give(timm_tensor(path, VOLO), path, VOLO)


@pytest.mark.filterwarnings("ignore:Palette images")
def test_pngsuite(pngsuite):
    paths = sorted(pngsuite.rglob("*.png"))
    assert paths
    for path in paths:
        if not path.name.startswith("x"):  # the suite's corrupt files
            assert_both_paths_give(timm_tensor(path, SMALL), path, SMALL)
            continue
        for tuned in (True, False):
            with pytest.raises(BrokenSampleError):
                binfeed_tensor(path, SMALL, tuned=tuned)
