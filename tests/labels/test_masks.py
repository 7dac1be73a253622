"""Masks and target pictures as labels: how they are paired, read, refused and kept in a set."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from binfeed import open_batches
from binfeed.core.sample import Mask, TargetFile
from binfeed.core.target_files import read_mask
from tests.support.masks import draw_masks, write_dataset

MASKS = draw_masks(4)
CLASSES = [np.where(mask == 255, -1, mask.astype(int)) for mask in MASKS]
FOLDERS = ("data/images", "--labels", "data/masks")


@pytest.fixture
def preprocess(run):
    def preprocess(*words, out="set", **how):
        printed = run("preprocess-images", *(words or FOLDERS), "--size", 64, "-o", out, **how)
        return open_batches(out) if how.get("ok", True) else printed.output

    return preprocess


def assert_classes(batch_set, expected=CLASSES):
    for target, classes in zip(batch_set.targets, expected, strict=True):
        np.testing.assert_array_equal(read_mask(target), classes)


def with_palette(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8))
    return image


@pytest.mark.parametrize(
    "stored",
    [
        Image.fromarray,
        with_palette,
        lambda mask: Image.fromarray(mask.astype(np.uint16)),
        *(lambda mask, mode=mode: Image.fromarray(mask).convert(mode) for mode in ("RGB", "RGBA", "LA")),
    ],
)
def test_masks_are_read_by_their_indices(preprocess, stored):
    write_dataset(MASKS, stored)
    assert_classes(preprocess())


@pytest.mark.parametrize(
    ("values", "flags", "class_map"),
    [
        ([1, 2, 3, 4, 0], ["--label-offset", -1], ""),
        ([0, 1, 2, 3, 9], ["--ignore-index", 9], ""),
        ([7, 8, 11, 12, 3], ["--class-map", "cityscapes"], ""),
        (
            [0, 85, 170, 255, 1],
            ["--class-map", "map.csv"],
            "id,class,name\n0,0,void\n85,1,a b\n170,2,c\n255,3,d\n",
        ),
        ([5, 6, 7, 8, 9], ["--class-map", "map.csv"], "5 0\r\n6\t1\r\n7: 2\r\n8;3\r\n9 255\r\n"),
        ([0, 1, 2, 3, 255], ["--class-map", "map.csv"], "void\nred\ngreen\nblue\n"),
    ],
)
def test_values_become_classes(preprocess, values, flags, class_map):
    write_dataset(MASKS, lambda mask: Image.fromarray(np.uint8(values)[np.minimum(mask, 4)]))
    Path("map.csv").write_text(class_map)
    batch_set = preprocess(*FOLDERS, *flags)
    assert_classes(batch_set)
    assert ("void" in class_map) == (batch_set.class_names[:1] == ("void",))


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        ("5 0\n5 1\n", "gives the value 5 two classes"),
        ("5 0\n6\n", "has no two numbers in line 2"),
        ("name,id,trainId\na,1,2\nb,2,1\n", "nor gives the masks' values a class"),
    ],
)
def test_a_faulty_class_map_is_refused(preprocess, class_map, message):
    write_dataset(MASKS)
    Path("map.txt").write_text(class_map)
    assert message in preprocess(*FOLDERS, "--class-map", "map.txt", ok=False)


def test_cityscapes_is_read_as_it_is_published(preprocess):
    for folder in ("leftImg8bit/val/ulm", "gtFine/val/ulm"):
        Path(folder).mkdir(parents=True)
    for number, mask in enumerate(MASKS):
        Image.fromarray(mask).save(f"leftImg8bit/val/ulm/ulm_{number}_leftImg8bit.png")
        ids = Image.fromarray(np.uint8([7, 8, 11, 12, 0])[np.minimum(mask, 4)])
        for ending, image in (("labelIds", ids), ("color", with_palette(mask)), ("instanceIds", ids)):
            image.save(f"gtFine/val/ulm/ulm_{number}_gtFine_{ending}.png")
        Path(f"gtFine/val/ulm/ulm_{number}_gtFine_polygons.json").write_text("{}")
    assert_classes(batch_set := preprocess("leftImg8bit/val", "--labels", "gtFine"))
    assert len(batch_set.class_names) == 19


@pytest.mark.parametrize(
    ("source", "header", "line"),
    [
        ("data", "", "images/{0}.png masks/{0}.png"),
        ("data", "", "/images/{0}.png /masks/{0}.png"),
        ("data/images", "mask,image\n", "masks\\{0}.png,{0}.png"),
        ("data", "id;file;annotation\n", "{0};images/{0}.png;masks/{0}.png"),
    ],
)
def test_a_list_of_pairs(preprocess, source, header, line):
    write_dataset(MASKS)
    Path("data/list.txt").write_text(header + "\n".join(map(line.format, range(4))))
    assert_classes(batch_set := preprocess(source, "--labels", "data/list.txt"))
    assert not batch_set.caveats


def test_a_root_that_holds_both_needs_labels(preprocess):
    write_dataset(MASKS)
    assert "Pass --labels data/masks" in preprocess("data", ok=False)
    assert_classes(preprocess("data", "--labels", "data/masks"))


def test_a_subset_is_chosen_from_the_pictures_that_have_masks(preprocess):
    write_dataset(draw_masks(12))
    for number in range(8):
        Path(f"data/masks/{number}.png").unlink()
    assert preprocess(*FOLDERS, "--on-error", "skip", "--limit", 3).sample_count == 3


def test_masks_beside_their_pictures_are_doubted(preprocess):
    write_dataset(MASKS)
    for number in range(4):
        shutil.move(f"data/masks/{number}.png", f"data/images/{number}_mask.png")
    assert "come in pairs of one name" in preprocess("data/images", ok=False)
    assert preprocess("data/images", "--class-map", "folders").sample_count == 8


def test_faulty_masks_are_named(preprocess, run):
    write_dataset(masks := draw_masks(9))
    with_palette(masks[0]).convert("RGB").save("data/masks/0.png")
    Image.fromarray(masks[1][1:]).save("data/masks/1.png")
    Image.fromarray(masks[2]).save("data/masks/2.png", "JPEG")
    Path("data/masks/3.png").write_bytes(Path("data/masks/3.png").read_bytes()[:60])
    Path("data/masks/4.png").unlink()
    broken = json.loads(run("verify-dataset", *FOLDERS, "--json", "--exit-zero").stdout)["broken"]
    kinds = ["not-a-mask", "wrong-size", "not-a-mask", "damaged", "missing"]
    assert {each["source"]: each["kind"] for each in broken} == {f"{n}.png": k for n, k in enumerate(kinds)}
    assert "4.png  data/masks: has no file of this name" in preprocess(ok=False)
    assert preprocess(*FOLDERS, "--on-error", "skip").sources == ("5.png", "6.png", "7.png", "8.png")


def test_photos_are_targets_and_flat_pictures_only_by_the_task(preprocess):
    noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    write_dataset(MASKS, lambda mask: Image.fromarray(noise[: 2 * len(mask), : 2 * mask.shape[1]]))
    assert {type(each) for each in preprocess().targets} == {TargetFile}
    assert "has colours" not in preprocess(*FOLDERS, "--ignore-index", 0, out="other", ok=False)
    own = ("data/images", "--labels", shutil.copytree("data/images", "copy"))
    assert "pass --task image" in preprocess(*own, out="flat", ok=False)
    assert {type(each) for each in preprocess(*own, "--task", "image", out="flat").targets} == {TargetFile}


def test_a_set_keeps_its_masks(preprocess, run):
    write_dataset(MASKS)
    first = preprocess()
    assert isinstance(first.targets[0], Mask)
    first.targets[1].path.unlink()
    assert "for 1.png, its mask 1.png cannot be read" in run("verify-dataset", "set", ok=False).output
    assert preprocess().identity == first.identity

    Image.fromarray(MASKS[2] // 2).save("data/masks/2.png")
    assert "2.png  has another mask" in preprocess(ok=False)
    Image.fromarray(MASKS[2]).save("data/masks/2.png")
    for shard in (0, 1):
        run("preprocess-images", *FOLDERS, "--size", 64, "-o", "sharded", "--shard", f"{shard}/2")
    assert open_batches("sharded").identity == first.identity
    shutil.rmtree("data")
    run("rebatch", "set", "--batch-size", 3, "-o", "other")
    shutil.rmtree("set")
    assert_classes(open_batches("other"))
    classes = json.loads(run("inspect-batches", "other", "--png", "sheet.png", "--json").stdout)["classes"]
    assert [each["samples"] for each in classes] == [4] * 4
    assert Image.open("sheet.png").width > 400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\nmasks/0.png,images/0.png", "Give --file-column and --label-column"),
        ("input,target\nimages/0.png,images/0.png", "is its own target"),
    ],
)
def test_a_list_that_leaves_the_target_open_is_refused(preprocess, text, message):
    write_dataset(MASKS)
    Path("list.csv").write_text(text)
    assert message in preprocess("data", "--labels", "list.csv", ok=False)


def test_a_list_of_classes_may_name_masks_too(preprocess):
    write_dataset(MASKS)
    Path("list.csv").write_text(
        "filename,label,mask_path\n" + "".join(f"{n}.png,{n % 2},m{n}.png\n" for n in range(4))
    )
    assert preprocess("data/images", "--labels", "list.csv").targets == (0, 1, 0, 1)


def test_a_class_may_be_called_mask(preprocess):
    for name in ("face/0", "face/1", "mask/0", "mask/1"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(
            f"data/{name}.png"
        )
    assert preprocess("data").targets == (0, 0, 1, 1)


def test_names_with_endings_and_vocs_splits(preprocess):
    write_dataset(MASKS)
    for number in range(4):
        shutil.move(f"data/masks/{number}.png", f"data/masks/{number}_mask.png")
        shutil.move(f"data/images/{number}.png", f"data/images/{number}x2.png")
    assert_classes(preprocess())
    Path("data/ImageSets/Segmentation").mkdir(parents=True)
    for split, text in (("train", "0\n2\n"), ("val", "1\n3\n")):
        Path(f"data/ImageSets/Segmentation/{split}.txt").write_text(text)
    assert "--split val" in preprocess(ok=False)
    assert_classes(preprocess(*FOLDERS, "--split", "val", out="val"), CLASSES[1::2])
