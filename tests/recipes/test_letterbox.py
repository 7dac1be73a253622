"""The letterbox, with each library, and the recipes of detectors."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import binfeed
from binfeed.core.errors import UsageError
from binfeed.recipes.catalog import BY_NAME, find_recipe, named_for_its_steps
from binfeed.recipes.placement import place
from binfeed.recipes.recipe import LETTERBOX, ImageRecipe
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from tests.recipes.test_steps import LIBRARIES, made, resized
from tests.support.images import class_folders, save_picture
from tests.support.letterbox import odd_pictures, yolo_tensor, yolox_tensor

TENSORS = {"yolo": yolo_tensor, "yolox": yolox_tensor}


def assert_set_holds(folder, data, name, size):
    for batch in binfeed.open_batches(folder):
        for source, tensor in zip(batch.sources, batch.data, strict=False):
            assert tensor.tobytes() == TENSORS[name](data / source, size).tobytes(), source


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize(
    ("size", "path"), [((64, 64), "--tuned"), ((64, 64), "--plain"), ((32, 96), "--tuned")]
)
def test_detectors_recipes_give_opencvs_bytes(run, name, size, path):
    count = len(odd_pictures(Path("data/a")))
    flags = ("--recipe", name, "--size", f"{size[0]},{size[1]}", "--batch-size", count, path)
    run("preprocess-images", "data", "-o", "set", *flags)
    assert binfeed.open_batches("set").sample_count == count
    assert_set_holds("set", Path("data"), name, size)


@pytest.mark.parametrize("name", TENSORS)
def test_real_photos_at_the_recipes_own_size(run, photos, name):
    run("preprocess-images", photos, "-o", "set", "--recipe", name, "--limit", 10, "--class-map", "folders")
    assert_set_holds("set", photos, name, (640, 640))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("position", "top"), [("center", 4), ("top-left", 0)])
@pytest.mark.parametrize(("order", "colour"), [("rgb", (1, 2, 3)), ("bgr", (1, 2, 3)), ("grey", (9, 9, 9))])
def test_every_library_pads_alike(library, position, top, order, colour):
    path = save_picture(Path("a.jpg"), width=100, height=58)
    expected = np.full((20, 20, 3), colour, np.uint8)
    expected[top : top + 11] = resized(path, library, 11, 20, order == "grey")
    expected = {"rgb": expected, "bgr": expected[..., ::-1], "grey": expected[..., :1]}[order]
    steps = {**LETTERBOX, "pad_value": colour, "pad_position": position, "channel_order": order}
    for tuned in (False, True):
        np.testing.assert_array_equal(made(path, tuned, library=library, **steps), expected)
        planes = made(path, tuned, library=library, layout="nchw", **steps)
        np.testing.assert_array_equal(planes, expected.transpose(2, 0, 1))


@given(
    sides=st.tuples(st.integers(1, 3000), st.integers(1, 3000)),
    size=st.tuples(st.integers(2, 700), st.integers(2, 700)),
    name=st.sampled_from(sorted(BY_NAME.keys() - {"yolox"})),
)
def test_a_letterbox_on_any_recipe_keeps_the_picture_and_fills_a_side(sides, size, name):
    axes = place(BY_NAME[name].with_changes({"crop_mode": "letterbox", "size": size}), *sides)
    assert all(0 < axis.kept == axis.resized <= side for axis, side in zip(axes, size, strict=True))
    assert any(axis.kept == side for axis, side in zip(axes, size, strict=True))


@pytest.mark.parametrize(
    ("rounding", "sides"),
    [("floor", (39, 64)), ("round", (39, 64)), ("ceil", (40, 64)), ("factor", (39, 63))],
)
def test_the_roundings(rounding, sides):
    recipe = find_recipe("yolo").with_changes({"size": (64, 64), "resize_rounding": rounding})
    assert tuple(axis.kept for axis in place(recipe, 30, 49)) == sides


@pytest.mark.parametrize("flags", ["--recipe yolo", "--recipe yolox", "--crop-mode letterbox --exif apply"])
def test_the_geometry_leads_to_the_picture_in_the_tensor(run, flags):
    Path("data").mkdir()
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (90, 50), "white").save("data/a.jpg", exif=exif)
    run("preprocess-images", "data", "-o", "set", "--size", "40,60", "--dtype", "uint8", *flags.split())
    batch_set = binfeed.open_batches("set")
    rows, columns = np.nonzero(batch_set[0].data[0, 0] == 255)
    corners = batch_set.geometry_at(0).to_tensor(np.array([0, 0, 50, 90]))
    assert corners == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert "pad value 114,114,114; pad position" in run("inspect-batches", "set").output


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--pad-value 114", "--pad-value is for a letterbox"),
        ("--recipe yolo --crop-mode squash --pad-position center", "--pad-position is for a letterbox"),
        ("--recipe yolo --crop 0.9", "Leave --crop out"),
        ("--recipe yolo --pad-value 256", "from 0 to 255"),
        ("--recipe yolo --pad-value 0.5", "such as 114"),
        ("--recipe yolo --pad-value 1,2,3 --channel-order grey", "one number as --pad-value"),
    ],
)
def test_steps_that_do_not_go_together_are_refused(run, flags, said):
    photos = class_folders(Path("photos"), {"a": 1})
    assert said in run("preprocess-images", photos, "-o", "set", *flags.split(), ok=False).output


@pytest.mark.parametrize("name", ["resnet50", "yolox"])
@pytest.mark.parametrize("first", ["letterbox", "squash"])
@pytest.mark.parametrize("then", ["letterbox", "center", "first"])
def test_the_recorded_changes_give_the_recipe_again(name, first, then):
    recipe = BY_NAME[name].with_changes({"crop_mode": first}).with_changes({"crop_mode": then})
    for each in (recipe, named_for_its_steps(recipe)):
        assert "None" not in each.title
        assert BY_NAME[each.name].with_changes(each.changes) == each == ImageRecipe.from_json(each.to_json())


def test_a_detectors_recipe_keeps_its_name_at_another_size():
    smaller = find_recipe("yolox").with_changes({"size": (416, 416)})
    assert named_for_its_steps(smaller).title == "yolox, changed by --size 416,416"
    assert named_for_its_steps(smaller.with_changes({"pad_value": (0, 0, 0)})).name == "custom"


def test_a_stored_letterbox_needs_its_padding():
    with pytest.raises(UsageError, match="needs --pad-value"):
        ImageRecipe(name="mine", crop_mode="letterbox", crop=1)


@pytest.mark.parametrize(
    ("shape", "name", "changes", "size"),
    [
        ((3, 32, 48), "yolox", {}, (32, 48)),
        ((32, 48, 3), "yolo", {"layout": "nhwc"}, (32, 48)),
        ((32, 48, 3), "yolo", {}, (640, 640)),
        ((3, "h", "w"), "yolo", {}, (640, 640)),
        ((3, 32, 48), "yolo", {"size": (64, 64)}, (64, 64)),
        ((3, 32, 48), "resnet50", {"crop_mode": "letterbox"}, (224, 224)),
    ],
)
def test_a_file_gives_its_fixed_size_to_a_detectors_recipe(shape, name, changes, size):
    x, y = ([onnx.helper.make_tensor_value_info(each, 1, (1, *shape))] for each in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "relu", x, y)
    onnx.save(onnx.helper.make_model(graph), "model.onnx")
    assert find_model("model.onnx", ModelOptions(recipe=name, recipe_changes=changes)).recipe.size == size
