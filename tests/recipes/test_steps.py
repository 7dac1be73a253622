"""Each library with each way to crop, against that library called directly."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode, functional

from binfeed import open_batches
from binfeed.data.images.source import image_producer
from binfeed.recipes.catalog import find_recipe
from binfeed.recipes.recipe import ImageRecipe
from tests.support.images import class_folders, save_picture
from tests.support.reference import record_of

LIBRARIES = ["pillow", "opencv", "torchvision"]
PIXELS = ImageRecipe(
    name="pixels", size=(20, 20), mean=(0.2,) * 3, std=(0.5,) * 3, dtype="uint8", layout="nhwc"
)


def resized(path, library, height, width, grey=False):
    if library == "opencv":
        read = cv2.imread(str(path), 0) if grey else cv2.imread(str(path))[..., ::-1]
        return np.atleast_3d(cv2.resize(read, (width, height), interpolation=cv2.INTER_CUBIC))
    image = Image.open(path).convert("L" if grey else "RGB")
    if library == "pillow":
        return np.atleast_3d(image.resize((width, height), Image.Resampling.BICUBIC))
    planes = functional.pil_to_tensor(image).contiguous()
    return functional.resize(planes, [height, width], InterpolationMode.BICUBIC).permute(1, 2, 0).numpy()


def made(path, tuned=False, **changes):
    recipe = replace(PIXELS, **changes)
    producer, row = image_producer(Path(), recipe, tuned), np.full(recipe.sample_shape, 77, recipe.dtype)
    producer.prepare(1)
    producer.fill(record_of(path), row)
    return row


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("rounding", "first"), [("round", 2), ("floor", 1)])
@pytest.mark.parametrize("order", ["rgb", "grey"])
def test_every_crop(library, rounding, first, order):
    path, grey = save_picture(Path("a.jpg"), width=100, height=50), order == "grey"
    choices = {"library": library, "crop_rounding": rounding, "channel_order": order}
    padded = np.full((20, 20, 1 if grey else 3), 51, np.uint8)
    padded[5:15] = resized(path, library, 10, 20, grey)
    expected = {
        ("center", 0.86): resized(path, library, 23, 46, grey)[first : first + 20, 13:33],
        ("squash", 0.86): resized(path, library, 23, 23, grey)[first : first + 20, first : first + 20],
        ("center", 1.25): np.pad(resized(path, library, 16, 32, grey)[:, 6:26], [(2, 2), (0, 0), (0, 0)]),
        ("border", 1.0): padded,
    }
    for ((mode, crop), pixels), tuned in itertools.product(expected.items(), (False, True)):
        np.testing.assert_array_equal(made(path, tuned, crop_mode=mode, crop=crop, **choices), pixels)


@pytest.mark.parametrize("path", ["--plain", "--tuned"])
def test_a_grey_set_is_torchvision_s(run, path):
    from torchvision import transforms

    photos = class_folders(Path("photos"), {"a": 2, "b": 1})
    command = ("preprocess-images", photos, "-o", "set", "--size", 16, "--crop", 1, "--channel-order", "grey")
    assert "one number each" in run(*command, ok=False).output
    run(*command, "--mean", 0.13, "--std", 0.3, "--batch-size", 3, path)
    steps = (
        transforms.Grayscale(),
        transforms.Resize(16, InterpolationMode.BICUBIC),
        transforms.CenterCrop(16),
    )
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.13, 0.3)])
    [batch] = open_batches("set")
    expected = torch.stack([transform(Image.open(photos / source)) for source in batch.sources])
    np.testing.assert_array_equal(batch.data, expected.numpy())
    run("inspect-batches", "set", "--png", "sheet.png")


def test_a_recipe_that_does_not_state_its_rounding_has_its_library_s_usual_one():
    for name, usual, other in (("volo", "round", "floor"), ("ck-resnet", "floor", "round")):
        recipe = find_recipe(name)
        older = {step: value for step, value in recipe.to_json().items() if step != "crop_rounding"}
        assert ImageRecipe.from_json(older).crop_rounding == usual
        assert ImageRecipe.from_json(replace(recipe, crop_rounding=other).to_json()).crop_rounding == other


def test_a_changed_recipe_says_so_and_an_older_set_of_it_is_still_up_to_date(run):
    photos = class_folders(Path("photos"), {"a": 2})
    flags = ("--recipe", "volo", "--size", 8, "--crop", 0.96, "--resize-library", "opencv")
    run("preprocess-images", photos, "-o", "set", *flags)
    assert "custom: --size 8,8 --crop 0.96 --resize-library opencv" in run("inspect-batches", "set").output
    for file in Path("set/.binfeed").glob("*.json"):
        stored = json.loads(file.read_text())
        del stored["recipe"]["changed"]
        file.write_text(json.dumps(stored))
    assert "already up to date" in run("preprocess-images", photos, "-o", "set", *flags).output
