"""Labels that could be wrong: the right answer where it is known, and else a doubt that can be settled."""

import os
from pathlib import Path

import pytest

from binfeed.batches.class_names import imagenet_wnids
from binfeed.core.doubts import DoubtError, accepting, gathering_caveats
from binfeed.core.errors import BinfeedError
from binfeed.data.labels.listing import Labelling
from tests.labels.test_every_reader import images, videos
from tests.labels.test_folders import PETS, labels, tree
from tests.support.labels import list_images

ABC = ("a", "b", "c")
MODEL = ("Zebra", "tabby, tabby cat", "sea_lion", "crane, bird", "crane, hoist")
READERS = pytest.mark.parametrize("read", [images, videos])


@READERS
@pytest.mark.parametrize(
    ("text", "stems", "expected"),
    [
        ("a.X,tabby cat\nb.X,zebra\nc.X,Sea lion\n", ABC, [1, 0, 2]),
        ("tabby/1.X\nZebra/2.X\n", ("tabby/1", "Zebra/2"), [1, 0]),
        ("sea lion/1.X\n", ("sea lion/1",), [2]),
        ("tabby/1.X,1\nsea_lion/2.X,2\n", ("tabby/1", "sea_lion/2"), [1, 2]),
        ("f,sea lion,zebra\na.X,1,0\nb.X,0,1\n", "ab", [2, 0]),
    ],
)
def test_a_model_s_own_names_give_the_order(read, text, stems, expected, capsys):
    assert list(read(text, stems, model_classes=MODEL).values()) == expected
    assert "the model's own order" in capsys.readouterr().err


@READERS
@pytest.mark.parametrize("other", ["ant", "crane", "tabby cat"])
def test_they_give_none_where_a_class_is_unknown_ambiguous_or_named_twice(read, other, capsys):
    read(f"a.X,tabby\nb.X,{other}\n", "ab", model_classes=MODEL)
    assert "sorted order" in capsys.readouterr().err


def test_numbers_that_count_the_folders_keep_their_names_whatever_the_model_s_order():
    labelled = images("Zebra/1.X,1\nsea_lion/2.X,0\n", ("Zebra/1", "sea_lion/2"), model_classes=MODEL)
    assert list(labelled.values()) == [1, 0]


def test_a_model_s_class_called_train_does_not_make_a_split_a_class():
    root = tree("train/apple/1.jpg", "train/train/2.jpg")
    with pytest.raises(BinfeedError, match="holds splits"):
        list_images(root, Labelling(model_classes=("apple", "train")))


@pytest.mark.parametrize("listed", [False, True])
def test_splits_are_found_at_any_depth(listed):
    sources = ["cat/train/1.jpg", "cat/test/2.jpg", "dog/train/3.jpg"]
    Path("list.txt").write_text("".join(f"{source} {source[:3]}\n" for source in sources))
    labelling = Labelling(labels=Path("list.txt") if listed else None, model_classes=("dog", "cat"))
    with pytest.raises(DoubtError, match="several splits: test, train"):
        list_images(tree(*sources), labelling)


def test_pictures_in_a_format_that_is_not_read_are_recorded():
    with gathering_caveats() as caveats:
        list_images(tree("a/1.jpg", "b/2.jpg", "b/3.HEIC", "b/4.xml"), Labelling())
    assert [each.text for each in caveats] == ["Left out 1 picture in a format that is not read: b/3.HEIC."]


def test_a_class_map_outranks_the_model_and_the_model_outranks_imagenet():
    wnids = imagenet_wnids()[7:9]
    root = tree(*(f"{wnid}/1.jpg" for wnid in wnids))
    for class_map, model, expected in [
        ("auto", wnids[::-1], [1, 0]),
        ("folders", wnids[::-1], [0, 1]),
        ("auto", MODEL, [7, 8]),
    ]:
        dataset = list_images(root, Labelling(class_map=class_map, model_classes=model))
        assert list(labels(dataset).values()) == expected


@READERS
@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "big5"])
def test_names_that_may_be_garbled_are_never_sorted(read, encoding):
    text = "a.X,牛\nb.X,羊\n"
    for class_map in ("auto", "folders"):
        with pytest.raises(BinfeedError, match="as UTF-8"):
            read(text, "ab", encoding, class_map=class_map)
    assert read(text, "ab") == {"a": 0, "b": 1}


@READERS
def test_folders_or_a_class_map_prove_names_in_windows_1252(read):
    stems = ("pâté/1", "thé/2")
    assert list(read("thé/2.X;thé\npâté/1.X;pâté\n", stems, "cp1252").values()) == [1, 0]
    Path("map.txt").write_text("thé\npâté\n", "utf-8")
    assert read("a.X;pâté\nb.X;thé\n", "ab", "cp1252", class_map=Path("map.txt")) == {"a": 1, "b": 0}


@READERS
@pytest.mark.parametrize("mark", ["\u200b", "\u200e", "\xad", "\ufe0f", "\U000e0001", "\x1a"])
def test_an_invisible_character_changes_no_label(read, mark):
    assert read(f"a.X,{mark}bee\nb.X,ant\nc.X,be{mark}e\n{mark}", ABC) == {"a": 1, "b": 0, "c": 1}
    assert read(f"a.X,7{mark}\nb.X,0\n", "ab") == {"a": 7, "b": 0}
    Path("map.txt").write_text(f"bee{mark}\n{mark}ant\n{mark}", "utf-8")
    assert read("a.X,ant\nb.X,bee\n", "ab", class_map=Path("map.txt")) == {"a": 1, "b": 0}


@READERS
def test_a_no_break_space_is_a_space(read):
    assert read("a.X,sea\xa0lion\nb.X,ant\nc.X,sea lion\n", ABC) == {"a": 1, "b": 0, "c": 1}


@READERS
@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("ant.", "several ways: ant and ant."),
        ("**ant**", "several ways"),
        ('"ant\nsee above"', "line 3: has a line break or a tab"),
        ("ant\tnew", "line 3: has a line break or a tab"),
    ],
)
def test_a_slip_in_a_name_makes_no_class(read, label, words):
    with pytest.raises(BinfeedError, match=words):
        read(f"a.X,ant\nb.X,bee\nc.X,{label}\n", ABC)


@READERS
def test_marks_that_mean_something_tell_classes_apart(read):
    assert read("a.X,b-\nb.X,b\nc.X,b+\n", ABC) == {"a": 2, "b": 0, "c": 1}


@READERS
def test_columns_of_classes_need_one_row_of_titles(read):
    rows = "a.X,0,1\nb.X,1,0\nc.X,0,1\n"
    assert read(f"My pets,,\nfile,cat,dog\n{rows}", ABC) == {"a": 1, "b": 0, "c": 1}
    with pytest.raises(BinfeedError, match="two rows of titles, from line 1"):
        read(f"file,cat,dog\n-,-,-\n{rows}", ABC)


@READERS
def test_a_file_in_no_row_is_recorded_whichever_rows_are_chosen(read):
    with gathering_caveats() as caveats:
        read("f,label,split\na.X,0,val\nb.X,1,val\n", ABC, where=["split=val"])
    [caveat] = caveats
    assert "that the chosen rows do not name: c." in caveat.text


@READERS
def test_rows_that_are_not_chosen_show_where_a_list_begins_to_count(read):
    text = "f,label,split\na.X,{},train\nb.X,1,val\nc.X,2,val\n"
    assert read(text.format(0), ABC, where=["split=val"]) == {"b": 1, "c": 2}
    with pytest.raises(DoubtError, match="from 1 to 3"):
        read(text.format(3), ABC, where=["split=train"])


@READERS
def test_a_class_map_from_1_lowers_a_list_only_where_that_is_sure(read):
    Path("map.txt").write_text("1 ant\n2 bee\n3 cow\n4 doe\n")
    by_map = {"class_map": Path("map.txt")}
    assert read("a.X 4\nb.X 2\n", "ab", **by_map) == {"a": 3, "b": 1}
    with pytest.raises(DoubtError, match="has no label 0"):
        read("a.X 3\nb.X 2\n", "ab", **by_map)
    for offset in (0, -1):
        assert read("a.X 3\nb.X 2\n", "ab", label_offset=offset, **by_map)["a"] == 3 + offset


def accepted_labels(name, read):
    """Give what `read` gives once its doubt is accepted, having seen it stop before."""
    with pytest.raises(DoubtError, match=f"--accept {name} "):
        read()
    with accepting([name]), gathering_caveats() as caveats:
        found = read()
    assert [caveat.name for caveat in caveats] == [name]
    return list(found.values())


@READERS
@pytest.mark.parametrize(
    ("name", "text", "stems"),
    [
        ("contradicted-folders", "ant/1.X,bee\nbee/2.X,ant\n", ("ant/1", "bee/2")),
        ("mixed-splits", "train/1.X,1\nval/2.X,0\n", ("train/1", "val/2")),
    ],
)
def test_a_list_at_odds_with_its_folders_is_a_doubt(read, name, text, stems):
    assert accepted_labels(name, lambda: read(text, stems)) == [1, 0]


@READERS
def test_classes_that_are_called_like_splits_are_none(read):
    stems = [f"{name}/1" for name in ("ant", "bee", "cow", "test_tube", "train")]
    text = "".join(f"{stem}.X {4 - place}\n" for place, stem in enumerate(stems))
    assert list(read(text, stems).values()) == [4, 3, 2, 1, 0]


@READERS
def test_ucf101_has_an_order_of_its_own(read):
    classes = ["ApplyEyeMakeup", "Hammering", "HammerThrow", *(f"M{n}" for n in range(100, 197)), "YoYo"]
    stems = [f"{name}/v_1" for name in classes]
    assert list(read("".join(f"{stem}.X\r\n" for stem in stems), stems).values()) == list(range(101))
    with pytest.raises(DoubtError, match="1 is Hammering to timm, and HammerThrow to torchvision"):
        read("YoYo/v_1.X\n", ["Zither/v_1"])


def test_two_links_to_one_folder_elsewhere_are_a_doubt(tmp_path):
    target, root = tree(*PETS).absolute() / "cat", tmp_path / "links"
    root.mkdir()
    (root / "a").symlink_to(target)
    (root / "b").symlink_to(target)
    assert accepted_labels("repeated-folder", lambda: labels(list_images(root))) == [0, 1]


def test_an_archive_is_a_doubt_unless_the_pictures_could_be_its_own():
    root = tree(*PETS, "pets.tar")
    os.truncate(root / "pets.tar", 4096)
    with gathering_caveats() as caveats:
        assert labels(list_images(root)) == PETS
    assert list(map(str, caveats)) == ["Left out 1 archive beside the loose images: pets.tar."]
    os.truncate(root / "pets.tar", 100_000)
    assert accepted_labels("unread-archives", lambda: labels(list_images(root))) == [0, 1]


@pytest.mark.parametrize(("read", "noun", "suffix"), [(images, "images", "jpg"), (videos, "videos", "mp4")])
def test_what_a_list_leaves_out_is_kept_without_a_path(read, noun, suffix):
    with gathering_caveats() as caveats:
        read("a.X 0\n", ABC)
    [caveat] = caveats
    assert str(caveat) == f"Left out 2 {noun} that the list does not name: b.{suffix}, c.{suffix}."
