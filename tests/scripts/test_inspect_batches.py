import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed.batches.class_names import imagenet_wnids, readable_name
from binfeed.commands import inspect_batches as inspect_values
from binfeed.recipes.recipe import ImageRecipe
from tests.support.images import class_folders, save_picture
from tests.support.sets import snapshot, write_arrays

RECIPE = ImageRecipe(name="mine").to_json()


@pytest.fixture
def report(run):
    return lambda *words: json.loads(run("inspect-batches", "set", "--json", *words).stdout)


@pytest.fixture
def _small_set():
    write_arrays(Path("set"), np.ones((5, 3, 4, 4), np.float32), recipe=RECIPE)


def test_a_real_set_is_described(run, report):
    class_folders(Path("images"), {"n01440764": 3, "n01443537": 2})
    Path("images/n01440764/bad.jpg").write_text("<html>")
    run("preprocess-images", "images", "-o", "set", "--batch-size", 4, "--size", 8, "--on-error", "skip")
    words = " ".join(run("inspect-batches", "set").stdout.split())
    for fact in (
        "5 images in 2 files",
        "float32[4,3,8,8], layout nchw",
        "Recipe custom: --size 8,8 --crop 0.95",
        "2 of 1,000, with 2 to 3 images each 0 tench 3 1 goldfish 2",
        "3 rows of zeros at the end of test_1.bin",
        "n01440764/bad.jpg",
        "of every image",
    ):
        assert fact in words
    found = report()
    assert (found["samples"], found["padded_rows"], found["bytes"]) == (5, 3, 8 * 3 * 8 * 8 * 4)
    assert found["classes"][1] == {"label": 1, "name": "n01443537", "samples": 2}
    assert [each["source"] for each in found["skipped"]] == ["n01440764/bad.jpg"]


def test_a_subset_is_shown_as_one(run, report):
    class_folders(Path("images"), {"a": 3, "b": 2})
    run("preprocess-images", "images", "-o", "set", "--size", 8, "--per-class", 1, "--seed", 7)
    assert "5 samples (--per-class 1 --seed 7)" in run("inspect-batches", "set").stdout
    assert report()["subset"] == {"limit": None, "per_class": 1, "seed": 7, "chosen_from": 5}


@pytest.mark.parametrize(
    ("layout", "shape", "dtype"),
    [("nchw", (3, 4, 5), "float32"), ("nhwc", (4, 5, 3), "uint8"), ("NVCTHW", (2, 3, 2, 4, 5), "float16")],
)
def test_ranges_are_numpy_s_without_the_padding(report, monkeypatch, layout, shape, dtype):
    monkeypatch.setattr(inspect_values, "_CHUNK_VALUES", 50)
    data = np.random.default_rng(0).uniform(5, 250, (5, *shape)).astype(dtype)
    write_arrays(Path("set"), data, layout=layout, recipe=RECIPE)
    planes = np.moveaxis(data, layout.upper().index("C"), 0).astype(float)
    for channel, plane in zip(report()["values"]["channels"], planes, strict=True):
        figures = [channel[name] for name in ("min", "max", "mean", "std")]
        assert figures == pytest.approx([plane.min(), plane.max(), plane.mean(), plane.std()])


def test_nan_and_infinity_are_counted_apart(run, report):
    data = np.ones((2, 3, 2, 2), np.float32)
    data[0, 0, 0], data[1, 0, 0, 0], data[:, 2] = (np.inf, -np.inf), np.nan, np.nan
    write_arrays(Path("set"), data, recipe=RECIPE)
    red, _, blue = report()["values"]["channels"]
    assert red == {"name": "R", "min": 1, "max": 1, "mean": 1, "std": 0, "nan": 1, "infinite": 2}
    assert (blue["min"], blue["nan"]) == (None, 8)
    assert run("inspect-batches", "set").stdout.split()[-7:] == ["B", "-", "-", "-", "-", "8", "0"]


def test_a_large_set_is_sampled_all_over_and_says_so(run, report, monkeypatch):
    monkeypatch.setattr(inspect_values, "MOST_BYTES", 10 * 4)
    write_arrays(Path("set"), np.arange(100, dtype=np.float32).reshape(-1, 1, 1, 1), batch_size=16)
    values = report()["values"]
    assert (values["samples_read"], values["complete"]) == (10, False)
    assert values["channels"][0]["min"] < 10 < 90 <= values["channels"][0]["max"]
    assert "a sample only: 10 of 100 images" in run("inspect-batches", "set").stdout
    values = report("--all")["values"]
    assert (values["complete"], values["channels"][0]["mean"]) == (True, 49.5)


@pytest.mark.usefixtures("_small_set")
def test_a_changed_byte_is_an_error(run):
    Path("set/test_0.bin").write_bytes(bytes(Path("set/test_0.bin").stat().st_size))
    assert "test_0.bin is damaged" in run("inspect-batches", "set", ok=False).stderr


def test_the_sheet_meets_every_class_of_an_interleaved_set(report):
    write_arrays(Path("set"), np.ones((128, 3, 2, 2), np.float32), np.arange(128) % 4, recipe=RECIPE)
    drawn = report("--png", "new/sheet.png")["png"]["samples"]
    assert [index // 4 for index in drawn] == list(range(32))
    assert {index % 4 for index in drawn} == {0, 1, 2, 3}
    with Image.open("new/sheet.png") as sheet:
        assert sheet.format == "PNG"


def test_odd_names_stay_text(run):
    names = ("猫", "$a^{$", "two\nlines\x1b[2J")
    write_arrays(Path("set"), np.ones((3, 3, 2, 2), np.uint8), range(3), recipe=RECIPE, class_names=names)
    printed = run("inspect-batches", "set", "--png", "sheet.png").stdout
    assert all(name in printed for name in ("0 猫", "1 $a^{$", r"2 two\nlines\x1b[2J"))


@pytest.mark.usefixtures("_small_set")
@pytest.mark.parametrize("name", ["notes.png", "photo.png", "set/a.png", "link/deep/a.png", "folder"])
def test_the_sheet_replaces_nothing_of_the_user_s_and_stays_out_of_the_set(run, tmp_path, name):
    Path("notes.png").write_text("mine")
    save_picture(Path("photo.png"))
    Path("link").symlink_to("set")
    Path("folder").mkdir()
    before = snapshot(tmp_path)
    cause = "lies in the batch set" if name.endswith("a.png") else "exists, and is not a contact sheet"
    assert f"{name} {cause}" in run("inspect-batches", "set", "--png", name, ok=False).stderr
    assert snapshot(tmp_path) == before


@pytest.mark.usefixtures("_small_set")
def test_an_empty_file_and_an_earlier_sheet_are_replaced(run):
    Path("sheet.png").touch()
    for _ in range(2):
        assert "5 images in sheet.png" in run("inspect-batches", "set", "--png", "sheet.png").stdout


def test_english_names_are_those_in_timm_s_copy_of_wordnet():
    table = Path(find_spec("timm").origin).parent / "data/_info/imagenet_synset_to_lemma.txt"
    words = dict(line.split("\t") for line in table.read_text().splitlines())
    assert all(readable_name(wnid) == words[wnid].split(",")[0] for wnid in imagenet_wnids())
    assert readable_name("n00000000") == "n00000000"
