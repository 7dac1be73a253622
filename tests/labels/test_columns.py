"""Columns and rows by option, and lists in the forms of well-known datasets."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from binfeed import open_batches
from binfeed.batches.class_names import imagenet_wnids
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.data.labels.classes import read_class_map
from binfeed.data.labels.listing import Labelling
from tests.labels.test_every_reader import LIST, ROOT, by_stem, images, videos, write
from tests.support.labels import list_images
from tests.support.packed import photo

TENCH, SNAKE, ALP = (imagenet_wnids()[index] for index in (0, 65, 970))
ABC = ("a", "b", "c")
TABLE = "file,copy,Fine Label,coarse,is_valid\na.X,c.X,5,0,True\nb.X,a.X,7,1,False\nc.X,b.X,6,0,True\n"
BOTH = ["is_valid=True", "is_valid=False"]
ONE_HOT = "filename, set, date, ant\na.X, 0, 0, 1\nb.X, 1, 0, 0\nc.X, 0, 0, 1\n"


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def refusal(read, *given, **options):
    with pytest.raises(BinfeedError) as caught:
        read(*given, **options)
    return str(caught.value)


@pytest.mark.parametrize("read", [images, videos])
@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        (TABLE, {"label_column": "fine_label", "where": BOTH}, {"a": 5, "b": 7, "c": 6}),
        (TABLE, {"label_column": "4", "file_column": "copy", "where": BOTH}, {"c": 0, "a": 1, "b": 0}),
        (TABLE, {"label_column": "3", "where": ["is_valid=true"]}, {"a": 5, "c": 6}),
        (TABLE, {"label_column": "3", "where": ["5=1", "3=6.0", "3=6"]}, {"c": 6}),
        ("a.X 3 5\nb.X 4 0\n", {"label_column": "3"}, {"a": 5, "b": 0}),
        ("a.X 3 5\nb.X 4 0\n", {"where": ["3=0"]}, {"b": 4}),
        (",0,1\n0,a.X,4\n1,b.X,2\n", {"label_column": "1"}, {"a": 4, "b": 2}),
        ("0 a.X\n1 b.X\n2 c.X\n", {"label_column": "1"}, {"a": 0, "b": 1, "c": 2}),
        ("f,label\na.X,x\nb.X,y\nc.X,z\n", {"where": ["label=z", "label=x"]}, {"a": 0, "c": 2}),
        ("f,label,split\na.X,ant,train\nb.X,bee,val\nc.X,,test\n", {"where": ["split=val"]}, {"b": 1}),
        ("f,W,Y,Z\na.X,0,0,1\nb.X,0,1,0\n", {}, {"a": 2, "b": 1}),
        ("f,easy,label\na.X,1,0\nb.X,0,1\n", {}, {"a": 0, "b": 1}),
        (ONE_HOT, {}, {"a": 2, "b": 0, "c": 2}),
        (ONE_HOT, {"where": ["set=0"]}, {"a": 2, "c": 2}),
        (ONE_HOT, {"where": ["date=0"]}, {"a": 2, "b": 0, "c": 2}),
        *((ONE_HOT.replace("set", name), {}, {"a": 2, "b": 0, "c": 2}) for name in ("no", "id", "index")),
        ("f,easy,u,v\na.X,1,0,1\nb.X,0,1,0\nc.X,1,1,0\n", {"where": ["easy=1"]}, {"a": 1, "c": 0}),
        ("f,fold,u,v\na.X,0,0,1\nb.X,0,1,0\n", {"where": ["fold=0"]}, {"a": 1, "b": 0}),
        ("x,y,z\na.X,4,7\nb.X,2,8\n", {}, {"a": 4, "b": 2}),
        ("f,x1,x2,y\na.X,5,6,4\nb.X,7,8,2\n", {}, {"a": 4, "b": 2}),
        ("f,x,y\na.X,5,bee\nb.X,7,ant\n", {}, {"a": 1, "b": 0}),
        ("f,x,y\na.X,a photo,4\nb.X,a sketch,2\n", {}, {"a": 4, "b": 2}),
        ("f,x,y,label\na.X,5,6,4\nb.X,7,8,2\n", {}, {"a": 4, "b": 2}),
        ("id,f,u,v,is_valid\n0,a.X,0E+00,1.0,1\n1,b.X,1.0,0.0,0\n", {"where": ["is_valid=1"]}, {"a": 1}),
        (
            json_lines({"file_name": "b.X", "label": 3}, {"label": 0.0, "file_name": "a.X"}),
            {},
            {"b": 3, "a": 0},
        ),
        (
            json_lines({"n": "dog", "f": "a.X", "box": {"x": 1}}, {"n": ["cat"], "f": "b.X"}),
            {},
            {"a": 1, "b": 0},
        ),
        (
            json_lines({"file_name": "a.X", "text": "a cat"}, {"file_name": "b.X", "text": "b"}),
            {},
            {"a": None, "b": None},
        ),
    ],
)
def test_options_and_forms_give_the_right_labels(read, text, choices, expected):
    assert list(read(text, ABC, **choices).items()) == list(expected.items())


@pytest.mark.parametrize("read", [images, videos])
@pytest.mark.parametrize(
    ("text", "choices", "words"),
    [
        (TABLE, {}, "name it with --label-column"),
        (
            TABLE,
            {"label_column": "6"},
            "no column 6. Give --label-column a title, or a number from 1 to 5: file",
        ),
        (TABLE, {"label_column": "1"}, "names the files"),
        (TABLE, {"label_column": "3", "where": ["is_valid=yes"]}, "one of its values: True, False"),
        (TABLE, {"label_column": "3", "where": ["is_valid=False", "coarse=0"]}, "No chosen row"),
        ("f,n,set\na.X,0,val\nb.X,2,val\nc.X,1,2,val\n", {"where": ["set=val"]}, "line 4: has 4 fields"),
        ("// made by us\n" + json_lines({"f": "a.X"}), {}, "line 1 is not one whole object"),
        ("f,x,x\na.X,1,2\n", {"label_column": "x"}, "several columns x"),
        (ONE_HOT + "d.X, 1, 1, 0\n", {}, "line 5: .*(several labels|multi_class)"),
        (ONE_HOT + "d.X, 0, 0, 0\n", {}, "line 5: has no label"),
        (ONE_HOT + "d.X, 0, l, 1\n", {}, "line 5: has neither 0 nor 1 for date"),
        ("file,x,y,w,h,species\na.X,1,2,3,4,ant\nb.X,5,6,7,8,bee\n", {}, "--label-column"),
        ("f,bald,young\na.X,1,1\nb.X,0,0\nc.X,0,1\n", {}, "--label-column"),
        (json_lines({"f": "a.X", "label": 1}) + '{"f": "b.X",\n', {}, "line 2 is not one whole object"),
        (json_lines({"f": "a.X", "label": "x"}, {"f": "b.X", "label": ["x", "y"]}), {}, "line 2: is a list"),
        ('{\n "images": []\n}', {}, "is JSON or XML.*COCO"),
        ("filename,class,xmin,ymin\na.X,cat,1,2\na.X,dog,3,4\n", {}, "lists boxes for detection"),
        ("a.X 0 " * 100_000, {}, "over 500,000 characters in line 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_says_what_would_settle_it(read, text, choices, words):
    assert re.search(words, refusal(read, text, (*ABC, "d"), **choices))


def test_a_class_map_orders_the_columns_of_classes():
    Path("map.txt").write_text("ant\nset\ndate\n")
    assert images(ONE_HOT, ABC, class_map=Path("map.txt")) == {"a": 0, "b": 1, "c": 0}
    assert list_images(ROOT, Labelling(labels=LIST)).class_names == ("set", "date", "ant")


@pytest.mark.parametrize("read", [images, videos])
@pytest.mark.parametrize(
    ("text", "where"),
    [
        ("f,label,Is Valid\na.X,0,no\nb.X,1,yes\n", "'Is Valid'=VALUE"),
        ("a.X,0,train\nb.X,1,val\n", "3=VALUE"),
    ],
)
def test_mixed_splits_are_refused_until_one_is_chosen(read, text, where, capsys):
    assert f"--where {where}" in refusal(read, text, "ab")
    assert read(text, "ab", where=[f"3={text.split()[-1][6:]}"]) == {"b": 1}
    said = capsys.readouterr().err
    assert ("Warning" in said, "--where leaves out 1 of 2 rows" in said) == (False, True)


def test_the_options_need_a_table(run):
    write("", ".jpg")
    with pytest.raises(UsageError, match="--where would have no effect"):
        list_images(ROOT, Labelling(where=["a=1"]))
    assert "not COLUMN=VALUE" in run("verify-dataset", ROOT, "--where", "val", ok=False).stderr


def test_imagenette():
    rows = [("train", TENCH, SNAKE), ("val", ALP, TENCH), ("val", SNAKE, SNAKE)]
    stems = [f"{split}/{true}/{n}" for n, (split, true, _) in enumerate(rows)]
    text = "path,noisy_labels_0,noisy_labels_50,is_valid\n" + "".join(
        f"{stem}.X,{true},{noisy},{split == 'val'}\n"
        for stem, (split, true, noisy) in zip(stems, rows, strict=True)
    )
    assert "noisy_labels_0 (n01440764), noisy_labels_50" in refusal(images, text, stems)
    chosen = {"label_column": "noisy_labels_0", "where": ["is_valid=True"]}
    assert list(images(text, stems, **chosen).values()) == [970, 65]
    assert list(images(text, stems, **chosen, class_map="folders").values()) == [2, 1]


def test_cub_200():
    stems = ["001.Albatross/x_1", "002.Auklet/y_1", "002.Auklet/y_2"]
    names = "".join(f"{number} {stem}.X\n" for number, stem in enumerate(stems, 1))
    assert "For row numbers, pass --file-column 2 alone" in refusal(images, names, stems)
    assert list(images(names, stems, file_column="2").values()) == [0, 1, 1]
    LIST.rename("images.txt")
    advice = refusal(images, "1 0\n2 1\n3 0\n", stems)
    LIST.rename("train_test_split.txt")
    subprocess.run(re.search(r"run: (.*)", advice)[1], shell=True, check=True)
    where = re.search(r"--where (\S+),", advice)[1]
    assert by_stem(list_images(ROOT, Labelling(labels=LIST, where=[where]))) == {stems[0]: 0, stems[2]: 1}


def test_gtsrb_with_and_without_its_labels():
    header = "Filename;Width;Height;Roi.x1;Roi.y1;Roi.x2;Roi.y2"
    assert images(f"{header};ClassId\na.X;53;54;6;5;48;49;16\n", "a") == {"a": 16}
    assert images(f"{header}\na.X;53;54;6;5;48;49\n", "a") == {"a": None}


def test_kinetics():
    stems = ["-3B32lodo2M_000059_000069", "_dbcJuKJQNs_000040_000050"]
    text = "label,youtube_id,time_start,time_end,split\nzumba,-3B32lodo2M,59,69,val\n"
    text += '"air drumming",_dbcJuKJQNs,40,50,val\n'
    subprocess.run(re.search(r"names them: (.*)", refusal(videos, text, stems))[1], shell=True, check=True)
    assert videos(Path("list-files.csv").read_text(), stems) == {stems[0]: 1, stems[1]: 0}


def test_names_that_end_in_a_wordnet_id_give_their_labels():
    stems = [f"val_1_{ALP}", f"val_2_{SNAKE}"]
    assert list(images(f"{stems[1]}.X\n", stems).values()) == [65]
    assert list(by_stem(list_images(ROOT)).values()) == [970, 65]
    assert list(by_stem(list_images(ROOT, Labelling(class_map="folders"))).values()) == [1, 0]
    write("", ".jpg", ["val_3_n00000001"])
    assert "n00000001 is not a class of ImageNet-1k" in refusal(list_images, ROOT)


@pytest.mark.parametrize("read", [images, videos])
def test_a_long_list_of_missing_files_is_refused_in_one_line(read):
    text = "a.X 0\n" + "".join(f"{n}.X 0\n" for n in range(10_000))
    said = refusal(read, text, "a", needs_every_file=True)
    assert "10,001 lines, and of 1,019 that were tried, 1,018 name a file that is missing" in said
    assert "--on-error skip" in said


def test_a_long_list_of_missing_files_serves_where_they_may_be_missing(run, monkeypatch):
    monkeypatch.setattr("binfeed.data.labels.read._LONG_LIST", 20)
    monkeypatch.setattr("binfeed.data.labels.read._NAMES_TRIED", 20)
    write("f,label\na.X,7\n" + "".join(f"{n}.X,0\n" for n in range(30)), ".jpg", "a")
    (ROOT / "a.jpg").write_bytes(photo(0))
    command = ("preprocess-images", ROOT, "--labels", LIST, "-o", "set", "--size", 8, "--overwrite")
    assert "that were tried" in run(*command, ok=False).stderr
    run("verify-dataset", ROOT, "--labels", LIST, ok=False)
    for words in (("--on-error", "skip"), ("--exclude", "brokenfiles.log"), ("--where", "label=7")):
        run(*command, *words)
        assert list(open_batches("set").labels) == [7]


def test_a_class_map_in_one_endless_line_is_refused():
    LIST.write_text("a," * 300_000)
    assert "over 500,000 characters" in refusal(read_class_map, LIST)
