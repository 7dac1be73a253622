import errno
import os
from pathlib import Path

import pytest
from timm.data import ImageNetInfo
from timm.data.readers.reader_image_folder import ReaderImageFolder

from binfeed.batches.class_names import imagenet_wnids
from binfeed.core.errors import BinfeedError
from binfeed.data.labels.listing import Labelling
from tests.support.labels import list_images

TENCH, SPRINGER, CASSETTE = "n01440764", "n02102040", "n02979186"
PETS = {"cat/1.jpg": 0, "dog/1.jpg": 1}


def tree(*paths):
    """A dataset of files that nothing will decode. A path that ends in a slash is a folder."""
    root = Path("my set")
    for path in paths:
        (root / path.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
        if not path.endswith("/"):
            (root / path).write_bytes(b"abc")
    return root


def labels(dataset):
    return {record.source: record.label for record in dataset.records}


def refusal(root, *labelling):
    with pytest.raises(BinfeedError) as caught:
        list_images(root, *labelling)
    return str(caught.value)


def assert_same_as_timm(root, dataset):
    reader = ReaderImageFolder(str(root))
    assert list(labels(dataset).items()) == [(os.path.relpath(f, root), label) for f, label in reader.samples]
    assert dataset.class_names == tuple(reader.class_to_idx)


def test_order_and_labels_are_timms():
    classes = ["1", "2", "10", "apple", "Zebra", "a b", "a", "a-b", "a_2", "a_10", "café", "x.jpg"]
    files = ["9.jpg", "10.JPEG", "B.png", "a.PNG", "img_2.jpeg", "img_011.jpg", "img.jpg"]
    root = tree(*(f"{name}/{file}" for name in classes for file in files))
    assert_same_as_timm(root, list_images(root, Labelling(class_map="folders")))


def test_real_photos_are_listed_as_timm_lists_them(photos):
    assert_same_as_timm(photos, list_images(photos, Labelling(class_map="folders")))


def test_a_plain_dataset_has_sizes_and_times_and_draws_no_remark(capsys):
    root = tree(*PETS)
    os.utime(root / "cat/1.jpg", ns=(1, 1234567))
    dataset = list_images(root)
    assert dataset.records[0] == ("cat/1.jpg", 0, 3, 1234567)
    assert (dataset.ignored, dataset.demo, capsys.readouterr().err) == ({}, False, "")


def test_litter_is_ignored_and_counted():
    litter = ["cat/._1.jpg", "__MACOSX/cat/._1.jpg", ".ipynb_checkpoints/a.png", "cat/@eaDir/1.jpg/a.jpg"]
    dataset = list_images(tree(*PETS, *litter, "dog/Thumbs.db", "README.txt", "dog/2.xml"))
    assert labels(dataset) == PETS
    assert dataset.ignored == {"hidden or system file": 5, "other file": 2}


def test_binfeeds_own_output_inside_a_dataset_is_no_class():
    run = [f"done/runs/a/{name}" for name in ("report.json", "samples.jsonl", "report.png")]
    dataset = list_images(tree(*PETS, "a-set/.binfeed/", "a-set/sheet.png", "done/b/.binfeed/", *run))
    assert labels(dataset) == PETS
    assert dataset.ignored == {"batch set": 2, "bench run": 1}


def test_every_image_suffix_counts_in_any_case():
    files = [f"a/x.{suffix}" for suffix in ("bmp", "JPEG", "jpg", "Png", "tif", "TIFF", "webp")]
    assert list(labels(list_images(tree(*files)))) == files


def test_the_outermost_folder_is_the_class(capsys):
    dataset = list_images(tree("cat/images/1.JPEG", "dog/images/1.JPEG"))
    assert labels(dataset) == {"cat/images/1.JPEG": 0, "dog/images/1.JPEG": 1}
    assert capsys.readouterr().err == ""


def test_a_flat_folder_has_no_labels_and_says_so(capsys):
    dataset = list_images(tree("10.jpg", "9.jpg", "notes/a.txt"))
    assert list(labels(dataset).items()) == [("9.jpg", None), ("10.jpg", None)]
    assert dataset.class_names == ()
    assert "has no labels" in capsys.readouterr().err


def test_wordnet_ids_are_timms():
    assert list(imagenet_wnids()) == ImageNetInfo().label_names()


def test_wordnet_folders_get_imagenet_indices_unless_told_otherwise(capsys):
    root = tree(f"{TENCH}/a.jpg", f"{SPRINGER}/a.jpg", f"{CASSETTE}/a.jpg")
    dataset = list_images(root)
    assert list(labels(dataset).values()) == [0, 217, 482]
    assert dataset.class_names[217] == SPRINGER
    assert "(0, 217, 482)" in capsys.readouterr().err
    assert_same_as_timm(root, list_images(root, Labelling(class_map="folders")))


def test_all_of_imagenet_is_labelled_as_timm_does_without_a_note(capsys):
    root = tree(*(f"{wnid}/a.JPEG" for wnid in imagenet_wnids()))
    assert_same_as_timm(root, list_images(root))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("other", ["misc", "n00000001"])
def test_wordnet_folders_mixed_with_others_are_refused(other):
    root = tree(f"{TENCH}/a.jpg", f"{other}/a.jpg")
    assert f"not classes of ImageNet-1k: {other}." in refusal(root)
    assert_same_as_timm(root, list_images(root, Labelling(class_map="folders")))


@pytest.mark.parametrize(("extra", "name"), [("cover.jpg", "cover.jpg"), ("cow/", "cow"), ("a/x.txt", "a")])
def test_what_would_shift_labels_is_refused_by_name(extra, name):
    assert f": {name}." in refusal(tree(*PETS, extra))


def test_an_empty_folder_after_the_last_class_shifts_nothing():
    dataset = list_images(tree(*PETS, "zebra/"))
    assert (labels(dataset), dataset.ignored) == (PETS, {"empty folder": 1})


def test_imagenet_labels_depend_on_neither_strays_nor_empty_folders(capsys):
    root = tree("cover.jpg", f"{TENCH}/", "meta/a.txt", f"{SPRINGER}/a.jpg")
    dataset = list_images(root)
    assert labels(dataset) == {f"{SPRINGER}/a.jpg": 217}
    assert dataset.ignored == {"stray image": 1, "empty folder": 2, "other file": 1}
    said = capsys.readouterr().err
    assert "cover.jpg" in said
    assert TENCH in said
    assert labels(list_images(root, Labelling(class_map="folders"))) == {f"{SPRINGER}/a.jpg": 0}


@pytest.mark.parametrize(
    ("folders", "meant"),
    [
        ("train/cat train/dog val/cat val/dog", "val"),
        ("train test", "test"),
        ("Train Test extra", "Test"),
        ("train2017 val2017", "val2017"),
        ("train_images test_images", "test_images"),
        ("val", "val"),
        (f"train/{TENCH} docs figures", "train"),
        ("pets/cat pets/dog", "pets"),
        (f"a/b/{TENCH}", "a/b"),
        (f"ILSVRC/Data/train/{TENCH} ILSVRC/Data/val/{TENCH}", "ILSVRC/Data/val"),
        (f"blur/{TENCH} noise/{TENCH}", "blur"),
    ],
)
def test_splits_and_wrappers_are_refused_with_the_path_to_use(folders, meant):
    root = tree(*(f"{folder}/a.jpg" for folder in folders.split()))
    assert refusal(root).endswith(f" 'my set/{meant}'")
    assert list_images(root / meant).records


@pytest.mark.parametrize(
    "folders", ["bus train", "bus/images train/images", "bus test_tube train", "train_car train_stop"]
)
def test_a_class_may_be_named_like_a_split(folders):
    root = tree(*(f"{folder}/a.jpg" for folder in folders.split()))
    assert list(labels(list_images(root)).values()) == list(range(len(folders.split())))


@pytest.mark.parametrize(
    ("folders", "doubt"),
    [
        ("1 2 3", "1 would be 0, 2 would be 1"),
        ("00 01 05", "05 would be 2"),
        ("apple Zebra", "0 is apple to timm, and Zebra to torchvision"),
        ("c2 c10", "0 is c2 to timm"),
        ("pets/cat pets/dog trees/oak", "the folders inside pets."),
        ("ant ant\u2060 bee", "invisible characters: ant."),
    ],
)
def test_an_unsure_order_is_refused_until_a_class_map_gives_it(folders, doubt):
    root = tree(*(f"{folder}/a.jpg" for folder in folders.split()))
    assert doubt in refusal(root)
    outermost = tuple(dict.fromkeys(folder.partition("/")[0] for folder in folders.split()))
    assert list_images(root, Labelling(class_map="folders")).class_names == outermost


def test_numbered_folders_that_are_their_labels_need_no_option():
    assert list(labels(list_images(tree(*(f"{n}/a.jpg" for n in range(12))))).values()) == list(range(12))


def test_numbered_folders_keep_their_numbers_by_an_offset_or_a_map():
    root = tree("1/a.jpg", "2/a.jpg")
    assert list(labels(list_images(root, Labelling(label_offset=1))).values()) == [1, 2]
    Path("map.txt").write_text("0\n1\n2\n3\n4\n")
    by_map = list_images(tree("4/a.jpg"), Labelling(class_map=Path("map.txt")))
    assert list(labels(by_map).values()) == [1, 2, 4]


def test_a_lone_folder_is_no_class_unless_it_is_named_as_one(capsys):
    root = tree("images/a.jpg", "annotations/a.txt")
    assert labels(list_images(root)) == {"images/a.jpg": None}
    assert "has no labels" in capsys.readouterr().err
    assert labels(list_images(root, Labelling(class_map="folders"))) == {"images/a.jpg": 0}


def test_links_are_followed_and_none_makes_a_class(tmp_path, capsys):
    root = tree(*PETS)
    (root / "kitten").symlink_to("cat")
    (root / "dog/2.jpg").symlink_to("1.jpg")
    (tmp_path / "link").symlink_to(root)
    assert labels(list_images(tmp_path / "link")) == {**PETS, "dog/2.jpg": 1}
    assert "under its own name: kitten." in capsys.readouterr().err


@pytest.mark.parametrize("target", [".", "..", "../..", "again"])
def test_a_link_loop_is_refused(target):
    root = tree(*PETS)
    (root / "cat/again").symlink_to(target)
    assert "my set/cat/again is a link loop" in refusal(root)


def test_a_dangling_image_link_stays_a_sample():
    root = tree(*PETS)
    (root / "dog/2.jpg").symlink_to("gone.jpg")
    assert list_images(root).records[-1] == ("dog/2.jpg", 1, 0, 0)


def test_a_dangling_class_link_does_not_shift_labels():
    root = tree(*PETS)
    (root / "cow").symlink_to("unmounted")
    assert "without images: cow." in refusal(root)


def test_a_pipe_is_no_sample():
    root = tree(*PETS)
    os.mkfifo(root / "cat/2.jpg")
    dataset = list_images(root)
    assert (labels(dataset), dataset.ignored) == (PETS, {"other file": 1})


def test_a_folder_that_cannot_be_listed_is_an_error(monkeypatch):
    root = tree(*PETS)
    scandir = os.scandir

    def deny_dogs(path):  # permissions alone would not stop root
        if Path(path).name == "dog":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_dogs)
    assert "Cannot list my set/dog: Permission denied" in refusal(root)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("missing", "does not exist"),
        ("val.tar", "is not a folder"),
        ("texts", "holds no images (only 1 other file)"),
        ("batches", "is a batch set"),
    ],
)
def test_a_root_without_images_says_what_it_is(name, fault):
    assert fault in refusal(tree("val.tar", "texts/a.txt", "batches/.binfeed/") / name)
