import os
from pathlib import Path

import pytest

from tests.support.ck import opencv_pixels, opencv_tensor
from tests.support.images import class_folders, save_picture

LISTS = {"image_list.txt", "val.txt", "synset_words.txt"}


@pytest.fixture
def write(run):
    class_folders(Path("photos"), {"cat": 2, "dog": 1})

    def command(*flags, source="photos", ok=True):
        return run(
            "preprocess-images", source, "-o", "ck", "--format", "ck", "--recipe", "ck-resnet", *flags, ok=ok
        )

    return command


def lines(name):
    return Path("ck", name).read_text().splitlines()


def visible():
    return {name for name in os.listdir("ck") if not name.startswith(".")}


def test_files_and_lists(write, run):
    assert "Next: binfeed bench-ck --data ck" in write().stdout
    assert lines("image_list.txt") == ["cat_0.rgbf32", "cat_1.rgbf32", "dog_0.rgbf32"]
    assert lines("val.txt") == ["cat_0.JPEG 0", "cat_1.JPEG 0", "dog_0.JPEG 1"]
    assert lines("synset_words.txt") == ["cat", "dog"]
    assert (
        Path("ck/dog_0.rgbf32").read_bytes() == opencv_tensor("photos/dog/dog_0.jpg", "ck-resnet").tobytes()
    )
    again = write()
    assert "already up to date" in again.stdout
    assert not again.stderr
    run("verify-dataset", "ck")

    assert "--overwrite" in write("--dtype", "uint8", ok=False).stderr
    write("--dtype", "uint8", "--overwrite")
    assert visible() == {"cat_0.rgb8", "cat_1.rgb8", "dog_0.rgb8", *LISTS}
    assert Path("ck/cat_1.rgb8").read_bytes() == opencv_pixels("photos/cat/cat_1.jpg", "INTER_AREA").tobytes()

    write("--format", "bin", "--batch-size", 3, "--overwrite")
    assert visible() == {"test_0.bin"}


def test_no_labels_leave_no_truth_behind(write):
    write()
    for name in ("b10", "b9", "C"):
        save_picture(Path(f"flat/{name}.png"))
    write("--overwrite", source="flat")
    assert lines("image_list.txt") == ["C.rgbf32", "b10.rgbf32", "b9.rgbf32"]
    assert visible() & LISTS == {"image_list.txt"}


@pytest.mark.parametrize(
    ("sources", "stems"),
    [
        (["a/x.jpg", "b/X.jpg"], ["a_x", "b_X"]),
        (["a/x.jpg", "a/x.png"], ["0_x", "1_x"]),
        (["a/#1 b.jpg", "a/c\nd.jpg"], ["_1_b", "c_d"]),
        (["a/" + "x" * 250 + ".jpg", "a/y.jpg"], ["0_" + "x" * 50, "1_y"]),
    ],
)
def test_each_image_gets_a_name_of_its_own(write, sources, stems):
    for seed, source in enumerate(sources):
        save_picture(Path("odd", source), seed=seed)
    write(source="odd")
    assert lines("image_list.txt") == [f"{stem}.rgbf32" for stem in stems]
    for source, stem in zip(sources, stems, strict=True):
        assert Path(f"ck/{stem}.rgbf32").read_bytes() == opencv_tensor(f"odd/{source}", "ck-resnet").tobytes()


def test_broken_and_excluded_images_leave_the_lists(write):
    Path("photos/cat/cat_1.jpg").write_bytes(b"<html>")
    assert "cat/cat_1.jpg" in write(ok=False).stderr
    assert not visible() & LISTS
    Path("exclude.txt").write_text("cat/cat_0.jpg\n")
    write("--on-error", "skip", "--exclude", "exclude.txt")
    assert (lines("image_list.txt"), lines("val.txt")) == (["dog_0.rgbf32"], ["dog_0.JPEG 1"])
    assert visible() == {"dog_0.rgbf32", *LISTS}


@pytest.mark.parametrize("lost", ["cat_1.rgbf32", "val.txt", ".binfeed/manifest.json"])
def test_a_rerun_restores_what_is_missing(write, lost):
    write()
    before = {name: Path("ck", name).read_bytes() for name in visible()}
    written = Path("ck/cat_0.rgbf32").stat().st_ino
    Path("ck", lost).unlink()
    write()
    assert {name: Path("ck", name).read_bytes() for name in visible()} == before
    assert Path("ck/cat_0.rgbf32").stat().st_ino == written


@pytest.mark.parametrize("name", ["val.txt", "image_list.txt", "cat_0.rgbf32"])
def test_a_users_file_is_never_replaced(write, name):
    Path("ck").mkdir()
    Path("ck", name).write_text("mine")
    assert name in write("--overwrite", ok=False).stderr
    assert os.listdir("ck") == [name]
    assert lines(name) == ["mine"]


def test_an_edited_list_is_the_users(write):
    write()
    Path("ck/synset_words.txt").write_text("Katze\nHund\n")
    assert "synset_words.txt" in write("--overwrite", ok=False).stderr
    write("--format", "bin", "--overwrite")
    assert lines("synset_words.txt") == ["Katze", "Hund"]


@pytest.mark.parametrize(
    "flags", [("--batch-size", 2), ("--dtype", "float16"), ("--layout", "nchw"), ("--channel-order", "bgr")]
)
def test_what_the_layout_cannot_hold_is_refused(write, flags):
    assert write(*flags, ok=False).exit_code == 2
    assert not Path("ck").exists()
