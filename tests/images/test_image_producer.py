import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from binfeed.core.errors import BrokenSampleError
from binfeed.data.images.kernel import machine_code
from binfeed.data.images.producer import TUNED_FROM_IMAGES, ImageProducer
from binfeed.recipes.catalog import BUILT_IN
from binfeed.recipes.recipe import ImageRecipe
from tests.support.images import save_picture
from tests.support.reference import assert_both_paths_give, binfeed_tensor, record_of, timm_tensor

VOLO = BUILT_IN["volo"]


def filled(path, producer, recipe=VOLO):
    row = np.empty(recipe.sample_shape, recipe.dtype)
    producer.fill(record_of(path), row)
    return row


@pytest.mark.parametrize(("count", "tuned"), [(TUNED_FROM_IMAGES - 1, False), (TUNED_FROM_IMAGES, True)])
def test_the_number_of_images_picks_the_path(tmp_path, count, tuned):
    producer = ImageProducer(tmp_path, VOLO)
    producer.prepare(count)
    assert producer.tuned == tuned


def resize_in_order(monkeypatch, vertical_first):
    """Make Pillow run its passes in another order, as its other releases do."""
    real = Image.Image.resize

    def resize(image, size, resample, *args):
        middle = (image.width, size[1]) if vertical_first(image, size) else (size[0], image.height)
        return real(real(image, middle, resample), size, resample)

    monkeypatch.setattr(Image.Image, "resize", resize)


@pytest.mark.parametrize(
    "vertical_first",
    [
        lambda image, size: False,
        lambda image, size: image.height > 100 * image.width and size[1] < image.height,
    ],
)
def test_the_kernel_follows_older_pillows(tmp_path, monkeypatch, vertical_first):
    path = save_picture(tmp_path / "tall.jpg", 241, 500)
    newest = timm_tensor(path, VOLO)
    resize_in_order(monkeypatch, vertical_first)
    older = timm_tensor(path, VOLO)
    assert older.tobytes() != newest.tobytes()
    assert_both_paths_give(older, path, VOLO)


def test_an_unknown_pillow_is_used_in_place_of_the_kernel(tmp_path, monkeypatch, capsys):
    path = save_picture(tmp_path / "a.jpg", 300, 260)
    resize_in_order(monkeypatch, lambda image, size: True)
    producer = ImageProducer(tmp_path, VOLO, tuned=True)
    producer.prepare(1)
    assert not producer.tuned
    assert "does not give the bytes of Pillow" in capsys.readouterr().err
    assert filled(path, producer).tobytes() == timm_tensor(path, VOLO).tobytes()


def test_a_decoder_that_differs_from_pillow_is_not_used(tmp_path, monkeypatch, capsys):
    path = save_picture(tmp_path / "a.jpg")
    real = simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: real(*a, **k | {"fastdct": True}))
    assert binfeed_tensor(path, VOLO, tuned=True).tobytes() == timm_tensor(path, VOLO).tobytes()
    assert "so Pillow decodes" in capsys.readouterr().err


def test_a_kernel_that_cannot_load_leaves_the_work_to_pillow(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "binfeed.data.images.kernel.resizer", None)
    path = save_picture(tmp_path / "a.jpg")
    producer = ImageProducer(tmp_path, VOLO, tuned=True)
    producer.prepare(1)
    assert "cannot be loaded" in capsys.readouterr().err
    assert filled(path, producer).tobytes() == timm_tensor(path, VOLO).tobytes()


@pytest.mark.parametrize("size", [(1, 5000), (5000, 1)])
def test_a_thin_picture_is_never_resized_whole(tmp_path, monkeypatch, size):
    recipe = ImageRecipe(name="small", size=(16, 16))
    path = save_picture(tmp_path / "thin.png", *size)
    expected = timm_tensor(path, recipe)
    real = Image.Image.resize

    def resize(image, size, *args):
        assert max(size) < 1000
        return real(image, size, *args)

    monkeypatch.setattr(Image.Image, "resize", resize)
    assert_both_paths_give(expected, path, recipe)


def test_a_file_that_changes_after_listing_is_refused(tmp_path):
    path = save_picture(tmp_path / "a.jpg")
    record = record_of(path)
    save_picture(path, seed=1)
    with pytest.raises(BrokenSampleError, match="changed while binfeed was running"):
        ImageProducer(tmp_path, VOLO).check(record)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(BrokenSampleError, match="not a regular file"):
        ImageProducer(tmp_path, VOLO).check(record_of(tmp_path / "a.jpg"))


@pytest.mark.integration
def test_the_kernel_is_cached_outside_the_package_and_compiled_again_if_damaged(tmp_path):
    program = (
        "import sys, pathlib; from binfeed.recipes import catalog;"
        "from binfeed.data.images import producer as p;"
        "producer = p.ImageProducer(pathlib.Path(), catalog.BUILT_IN['volo'], tuned=True);"
        "producer.prepare(1); print(producer.tuned, 'numba' in sys.modules)"
    )

    def tuned_and_compiled():
        env = os.environ | {"BINFEED_CACHE": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", program], text=True, env=env).split()

    assert tuned_and_compiled() == ["True", "True"]
    assert tuned_and_compiled() == ["True", "False"]
    [cached] = tmp_path.glob("kernel/*")
    cached.write_bytes(bytes(100) + cached.read_bytes()[100:])
    assert tuned_and_compiled() == ["True", "True"]


@pytest.mark.skipif(
    not shutil.which("readelf") or platform.machine() != "x86_64", reason="needs x86 binutils"
)
def test_the_kernel_has_no_offset_that_a_crowded_address_space_could_overflow():
    Path("kernel.o").write_bytes(machine_code._compile("x86-64", ""))
    relocations = subprocess.check_output(["readelf", "--wide", "--relocs", "kernel.o"], text=True)
    assert set(re.findall(r"R_X86_64_\w+", relocations)) == {"R_X86_64_64"}


def test_a_picture_too_large_for_the_kept_buffers(tmp_path):
    path = save_picture(tmp_path / "large.jpg", 2600, 2400)
    assert_both_paths_give(timm_tensor(path, VOLO), path, VOLO)
