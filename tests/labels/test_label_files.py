import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat
from timm.data.readers.class_map import load_class_map

from binfeed.batches.class_names import imagenet_wnids
from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError
from binfeed.data.labels.classes import read_class_map
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.tree import walk_images
from tests.support.labels import list_images

TENCH, SNAKE, ALP = (imagenet_wnids()[index] for index in (0, 65, 970))
ROOT = Path("val")
FLAT = ("b.jpg", "a 1.jpg", "é.jpg")
VAL = [f"ILSVRC2012_val_0000000{n}.JPEG" for n in (1, 2, 3)]
SORTED = [f"{wnid}/{name}" for wnid, name in zip((SNAKE, ALP, TENCH), VAL, strict=True)]
UCF = ("Archery/v_1.jpg", "Biking/v_2.jpg", "Diving/v_3.jpg")
CLASS_IND = "1 Archery\r\n2 Biking\r\n3 Diving\r\n"


def listed(files, text, *, name="labels.txt", classes=None, collect_faults=False, **choices):
    for file in files:
        (ROOT / file).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / file).write_bytes(b"abc")
    if text is not None:
        Path(name).write_text(text)
        choices["labels"] = Path(name)
    if classes is not None:
        Path("classes.txt").write_text(classes)
        choices["class_map"] = Path("classes.txt")
    if collect_faults:
        return label_files(walk_images(ROOT), Labelling(**choices))
    return list_images(ROOT, Labelling(**choices))


def labels(*args, **options):
    return [record.label for record in listed(*args, **options).records]


def refusal(*args, **options):
    with pytest.raises(BinfeedError) as caught:
        listed(*args, **options)
    return str(caught.value)


def lines(names, values):
    return "".join(f"{name} {value}\n" for name, value in zip(names, values, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "b.jpg 65\na 1.jpg 970\né.jpg 0",
        'b.jpg\t65 # odd\n\n  "a 1.jpg"   970\n# more\né.jpg 0\n',
        "65 b.jpg\n970 a 1.jpg\n0 é.jpg\n",
        "Labels of 2024\nfile label\nB.JPG 65\n.\\a 1.jpg 970\nval/é.jpg 0\n",
        "sep=;\nMy labels;;\n;;\nBild;Klasse;\nb.jpg;65,0;\na 1.jpg;970,0;\né.jpg;0,0;\n;;\n",
        '"path", "label"\n"b.jpg", "65.0"\npath,label\n"a 1.jpg", "9.7e+02"\n"é.jpg", "0"\n',
        ",0,1\n0,b.jpg,65\n1,a 1.jpg,970\n2,é.jpg,0\n",
        "2\t65.000000\tb.jpg\n3\t970.000000\ta 1.jpg\n9\t0.000000\té.jpg\n",
        'Unnamed: 0,width,class_id,image,note\n0,5,65,b,"two\nlines"\n1,5,970,a 1\n2,5,0,é,"""x"""\n',
        "path,label,class_name\nb.jpg,65,snake\na 1.jpg,970,alp\né.jpg,0,tench\n",
        "path,label_id,label\nb.jpg,65,snake\na 1.jpg,970,alp\né.jpg,0,tench\n",
        f"b.jpg\t{SNAKE}\t0\t1\t8\t9\na 1.jpg\t{ALP}\t0\t1\t8\t9\né.jpg\t{TENCH}\t0\t1\t8\t9\n",
        f"b.jpg {SNAKE}\na 1.jpg {ALP} alp\né.jpg {TENCH.upper()}\n",
    ],
)
def test_each_form_gives_the_same_samples_in_the_lists_order(text):
    records = listed(FLAT, text).records
    assert [record[:3] for record in records] == [("b.jpg", 65, 3), ("a 1.jpg", 970, 3), ("é.jpg", 0, 3)]


@pytest.mark.parametrize("files", [VAL, SORTED])
def test_imagenets_lists_fit_flat_and_sorted_folders(files, capsys):
    assert labels(files, lines(VAL, [65, 970, 0])) == [65, 970, 0]
    rows = [
        f"{name[:-5]},{w} 85 1 499 272 {w} 1 2 3 4 \n"
        for name, w in zip(VAL, (SNAKE, ALP, TENCH), strict=True)
    ]
    assert labels(files, "ImageId,PredictionString\n" + "".join(reversed(rows))) == [0, 970, 65]
    assert labels(files, f"{SNAKE}\n{ALP}\n{TENCH}\n") == [65, 970, 0]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("folder", [".", "ILSVRC2012_devkit_t12/data"])
def test_devkit_ids_need_meta_mat(folder):
    name = "ILSVRC2012_validation_ground_truth.txt"
    assert "meta.mat, which translates them, is not beside it" in refusal(
        SORTED, "490\n361\n449\n", name=name
    )
    fields = [(field, object) for field in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    rows = [(361, ALP, "", "", 0), (449, TENCH, "", "", 0), (490, SNAKE, "", "", 0), (1001, "n1", "", "", 2)]
    Path(folder).mkdir(parents=True, exist_ok=True)
    savemat(f"{folder}/meta.mat", {"synsets": np.array(rows, fields).reshape(-1, 1)})
    assert labels(SORTED, "490\n361\n449\n", name=name) == [65, 970, 0]
    assert "line 2: 1001 is not the devkit's id" in refusal(SORTED, "490\n1001\n449\n", name=name)
    assert "numbers and no file names" in refusal(SORTED, "65\n970\n0\n")
    Path(folder, "meta.mat").write_text("<html>")
    assert "is not the 2012 devkit's" in refusal(SORTED, "490\n361\n449\n", name=name)


def test_ucf101s_lists():
    train = lines(UCF, [1, 2, 3])
    assert "Pass --label-offset -1" in refusal(UCF, train)
    assert listed(UCF, train, label_offset=-1).class_names == ("Archery", "Biking", "Diving")
    for offset in (0, -1):
        assert labels(UCF, train, classes=CLASS_IND, label_offset=offset) == [0, 1, 2]
    assert labels(UCF, lines(UCF, [0, 1, 2]), classes=CLASS_IND) == [0, 1, 2]
    assert labels(UCF, f"{UCF[2]}\r\n{UCF[1]}\r\n") == [2, 1]
    assert labels(UCF, f"{UCF[2]}\n", classes="1 Diving\n2 Biking\n3 Archery\n") == [0]


def test_labels_from_1_are_never_silent():
    for numbers in ([1, 2, 3], [1, 2, 4]):
        assert "or --label-offset 0" in refusal(FLAT, lines(FLAT, numbers))
        assert labels(FLAT, lines(FLAT, numbers), label_offset=0) == numbers
    assert labels(FLAT, lines(FLAT, [1, 40, 7])) == [1, 40, 7]
    assert "label 3 is outside 0 to 2; if the list counts from 1" in refusal(
        FLAT, lines(FLAT, [1, 2, 3]), classes="x\ny\nz\n", label_offset=0
    )
    assert "Pass --label-offset -1" in refusal(SORTED, lines(VAL, [66, 971, 1]))
    confirmed = listed(SORTED, lines(VAL, [66, 971, 1]), label_offset=0)
    assert [confirmed.class_names[record.label] for record in confirmed.records] == [SNAKE, ALP, TENCH]


def test_a_list_may_not_contradict_wordnet_folders_unless_trusted():
    text = lines(VAL, [490, 970, 0])
    assert "line 1: label 490 contradicts its folder, which is class 65" in refusal(SORTED, text)
    assert labels(SORTED, text, class_map="folders") == [490, 970, 0]
    assert f"line 1: {ALP} contradicts its folder" in refusal(SORTED, lines(VAL, [ALP, ALP, TENCH]))


def test_class_names_take_the_order_of_a_map_or_the_folders_or_are_sorted():
    text = lines(FLAT, ["sea snake", "alp", "Tench"])
    assert "Tench to torchvision" in refusal(FLAT, text)
    assert labels(FLAT, text, class_map="folders") == [1, 0, 2]
    words = f"{TENCH} tench, Tinca tinca\n{SNAKE} sea snake\n{ALP} alp\n"
    assert labels(FLAT, text, classes=words) == [1, 2, 0]
    assert labels(UCF, f"{UCF[2]},diving\n") == [2]


def test_a_class_name_in_two_unicode_forms_is_one_class():
    assert labels(FLAT, lines(FLAT, ["caf\u00e9", "bar", "cafe\u0301"])) == [1, 0, 1]


def test_files_named_by_number_are_not_taken_for_row_numbers_or_labels():
    files = ["0.png", "1.png", "2.png"]
    records = listed(files, ",id,label\n0,2,0\n1,0,1\n2,1,2\n").records
    assert [record[:2] for record in records] == [("2.png", 0), ("0.png", 1), ("1.png", 2)]
    for text in ("2 0\n0 1\n1 2\n", "2,0\n0,1\n1,2\n", "id,label\n2,0\n0,1\n1,2\n"):
        assert labels(files, text) == [0, 1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "path,width\ndog/1.jpg,500\ncat/1.jpg,375\n",
        "path,id\ndog/1.jpg,0\ncat/1.jpg,1\n",
        "image,caption\ndog/1.jpg,a dog\ncat/1.jpg,some cat\n",
        "path,split\ndog/1.jpg,val\ncat/1.jpg,val\n",
    ],
)
def test_a_column_that_is_no_label_leaves_the_labels_to_the_folders(text, capsys):
    assert labels(["cat/1.jpg", "dog/1.jpg"], text) == [1, 0]
    assert "is no label" in capsys.readouterr().err


def test_the_row_numbers_in_kaggles_val_txt_are_no_labels(capsys):
    names = [f"ILSVRC2012_val_{number:08d}" for number in range(1, 1003)]
    assert set(labels([f"{name}.JPEG" for name in names], lines(names, range(1, 1003)))) == {None}
    assert "is no label" in capsys.readouterr().err
    assert labels([], lines(names[:1000], range(1000))) == list(range(1000))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ('{"b.jpg": 1}', "is JSON"),
        ("x y\n", "names no file"),
        ("b.jpg 3 5\né.jpg 0 5\n", "could be the label: column 2 (3), column 3 (5) at line 1"),
        ("path,fine,coarse\nb.jpg,3,5\n", "could be the label: fine (3), coarse (5) at line 2"),
        ("path,label,target\nb.jpg,3,5\n", "could be the label"),
        ("path,label\n-,[-]\nb.jpg,3\n", "another row of titles or units"),
        ("gone,3\nb,0\n", "line 1: missing"),
        ("gone,cat\nb,cat\n", "line 1: missing"),
        ("train/b.jpg 0\n", "line 1: missing, though there is b.jpg"),
        ("b.jpg 0\né.jpg\n", "line 2: has no label"),
        ("b.jpg,cat\né.jpg,#N/A\n", "line 2: has no label, only #N/A"),
        ("b.jpg,0\né.jpg,1.5\n", "line 2: 1.5 is not a whole number"),
        ("b.jpg;0\né.jpg;1.000\n", "line 2: 1.000 may be 1 or 1000"),
        ("b.jpg,0\né.jpg,1 2\n", "line 2: 1 2 reads as several labels"),
        ("0,b.jpg\n1,a 1.jpg\n2,é.jpg\n", "row numbers or labels"),
        ("gone.img 3\nb.jpg 0\n", "line 1: missing"),
        ("b.jpg\0 0\na 1.jpg 1\n", "is not text"),
        ("b.jpg,0\na 1.jpg,1\né.jpg,1,2\n", "line 3: has 3 fields"),
        ("b.jpg 0\na 1.jpg 1\né.jpg l2\n", "line 3: l2 is not a number"),
        ("b.jpg cat\né.jpg Cat\n", "cat and Cat"),
        ("b.jpg n00000001\n", "line 1: n00000001 is not a class of ImageNet-1k"),
        ("../labels.txt 0\nb.jpg 0\n", "line 1: lies outside"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(text, words):
    assert words in refusal(FLAT, text)


def test_all_faults_are_found_at_once():
    files = ["a/1.jpg", "b/1.jpg", "b/2.jpg"]
    text = "a/1.jpg 0\ngone.jpg 0\nb/2.jpg -1\nA/1 0\n1.jpg 0\n"
    dataset = listed(files, text, collect_faults=True)
    assert [(fault.source, fault.kind, fault.reason[:6]) for fault in dataset.faults] == [
        ("gone.jpg", "missing", "line 2"),
        ("b/2.jpg", "label-out-of-range", "line 3"),
        ("a/1.jpg", "listed-twice", "line 4"),
        ("1.jpg", "bad-entry", "line 5"),
    ]
    assert [record[:2] for record in dataset.records] == [("a/1.jpg", 0), ("b/2.jpg", None)]
    assert dataset.ignored == {"unlisted image": 1}
    message = refusal(files, text)
    assert all(fault.reason in message for fault in dataset.faults)


def test_a_list_may_name_a_file_of_another_suffix_or_with_a_hash():
    dataset = listed(["#1.jpg", "2.img"], "#1.jpg 0\n#2.img 9\n2.img 1\n")
    assert ([record[:2] for record in dataset.records], dataset.ignored) == (
        [("#1.jpg", 0), ("2.img", 1)],
        {},
    )


@pytest.mark.parametrize(
    "classes",
    [
        "dog\nsea_lion\ncat\n",
        "Class name\ndog\nSea lion\ncat\n\n",
        "1 dog\n3 cat\n2 sea lion\n",
        "dog,sea lion,cat\n",
        "['dog', 'sea lion', 'cat']",
        "My classes\nname;id\ncat;2\ndog;0\nsea lion;1\n",
        "{0: 'dog, Canis',\n 1: 'sea lion',\n 2: 'cat'}",
        "n00000001 dog, Canis\nn00000002 sea lion\nn00000003 cat\n",
        json.dumps({"0": ["n00000001", "dog"], "2": ["n00000003", "cat"], "1": ["n00000002", "sea_lion"]}),
        json.dumps({"cat": 2, "dog": 0, "sea lion": 1}),
        json.dumps({"cat": "2", "dog": 0.0, "sea lion": 1}),
        json.dumps(["dog", "sea lion", "cat"]),
    ],
)
def test_a_class_map_fixes_the_order_of_folders(classes):
    assert labels(["cat/1.jpg", "dog/1.jpg", "sea lion/1.jpg"], None, classes=classes) == [2, 0, 1]


def test_timms_class_maps_give_timms_indices():
    Path("map.txt").write_text("Boeing 747\n10\nBoeing 737\n2\n")
    Path("map.pkl").write_bytes(pickle.dumps({"cat": 281, "kitten": 281, "dog": 1}))
    for name in ("map.txt", "map.pkl"):
        classes, theirs = read_class_map(Path(name)), load_class_map(name)
        assert {key: classes.find(key) for key in theirs} == {key: [n] for key, n in theirs.items()}
    Path("map.pkl").write_bytes(pickle.dumps(Path()))
    with pytest.raises(BinfeedError, match="only plain data"):
        read_class_map(Path("map.pkl"))


@pytest.mark.parametrize(
    ("classes", "words"),
    [
        ("", "names no classes"),
        ("cat\n", "dog  is not in it"),
        ("cat\ndog\ncat\n", "cat  fits the classes 0, 2"),
        ("0,cat\n0,dog\n", "line 2  0 is cat already"),
        ('{"cat": 0, "dog": 1, "cat": 2}', "key cat twice"),
        ('{"cat": 0,', "not valid JSON"),
    ],
)
def test_a_class_map_that_does_not_fit_is_refused(classes, words):
    assert words in refusal(["cat/1.jpg", "dog/1.jpg"], None, classes=classes)


def test_folders_that_share_a_label_draw_a_warning(capsys):
    assert labels(["cat/1.jpg", "dog/1.jpg", "owl/1.jpg"], None, classes="cat,dog\nowl\n") == [0, 0, 1]
    assert "several folders one label: cat and dog" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("classes", "doubt", "accepted"),
    [
        ("My pets\ncat\ndog\n", "begins with My pets", [1, 2]),
        ("1 cat\n5 dog\n", "in quotes", [1, 5]),
        ("cat\n\ndog\n", "Line 2 ", [0, 1]),
        ("\ncat\ndog\n", "Line 1 ", [0, 1]),
        ("cat\n#\ndog\n", "Line 2 ", [0, 1]),
    ],
)
def test_an_unsure_class_map_is_a_doubt(classes, doubt, accepted):
    assert doubt in refusal(["cat/1.jpg", "dog/1.jpg"], None, classes=classes)
    with accepting(["unsure-class-map"]):
        assert labels([], None, classes=classes) == accepted


@pytest.mark.parametrize(
    ("classes", "expected"),
    [("# pets\n\ndog\n# more\ncat\n\n", [1, 0]), ("0,ant\n1,cat\n2,dog\n", [1, 2]), ("1,cat\n5,dog", [1, 5])],
)
def test_comments_and_numbers_leave_no_doubt_of_a_class_map(classes, expected):
    assert labels(["cat/1.jpg", "dog/1.jpg"], None, classes=classes) == expected


def test_an_offset_moves_labels_and_names_once():
    pets = ["cat/1.jpg", "dog/1.jpg"]
    dataset = listed(pets, None, label_offset=1)
    assert [dataset.class_names[record.label] for record in dataset.records] == ["cat", "dog"]
    assert dataset.class_names == ("background", "cat", "dog")
    assert "below 0" in refusal(pets, None, label_offset=-1)
    padded = "background\ncat\ndog\n"
    assert "twice" in refusal(pets, None, classes=padded, label_offset=1)
    by_list = listed(pets, lines(pets, [0, 1]), classes=padded, label_offset=1)
    assert ([record.label for record in by_list.records], by_list.class_names) == (
        [1, 2],
        dataset.class_names,
    )


@pytest.mark.parametrize(
    "names",
    [
        ["1 cent", "2 cents", "5 cents", "10 cents"],
        ["1 star", "2 stars", "3 stars"],
        ["stage 1", "stage 2", "normal"],
        ["normal", "stage 1", "stage 2"],
    ],
)
def test_a_number_may_be_part_of_a_class_name(names):
    dataset = listed([f"{name}/1.jpg" for name in names], None, classes="\n".join(names))
    assert {record.source[:-6]: record.label for record in dataset.records} == {
        n: names.index(n) for n in names
    }
    assert len(dataset.class_names) == len(names)


def test_quotes_make_numbers_part_of_the_names():
    Path("classes.txt").write_text('"1 cent"\n"5 euro"\n')
    assert read_class_map(Path("classes.txt")).names == ("1 cent", "5 euro")
