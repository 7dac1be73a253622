"""COCO's JSON, YOLO's text and VOC's XML, from a folder or an archive to records."""

import json
import math
import shutil
from pathlib import Path

import pytest

from binfeed.commands.sources import open_source
from binfeed.core.boxes import Box, Objects
from binfeed.core.doubts import DoubtError, accepting
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.data.labels.dataset import refuse_faults
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from tests.support.boxes import ROW, coco_json, voc_object, voc_xml, write_coco, write_files
from tests.support.packed import photo, write_archive, write_parquet

YOLO_BOX = Box(1, 0.375, 0.25, 0.25, 0.5)
NAMES = "names: [cat, dog]\n"


def listed(data, labels=None, split=None, **choices):
    if "\n" in choices.get("class_map", ""):
        Path("map.txt").write_text(choices["class_map"])
        choices["class_map"] = Path("map.txt")
    labelling = Labelling(labels=labels and Path(labels), **choices)
    dataset = open_source(data, SourceOptions(labelling=labelling, split=split)).dataset
    refuse_faults(labelling.labels, dataset.faults)
    return dataset


def classes(dataset):
    return {record.source: [box.label for box in record.label.boxes] for record in dataset.records}


def two_splits(pictures="set/images/{}", labels="set/labels/{}", val="val"):
    """The splits have the same file names, and a class each."""
    for split, row in (("train", "0" + ROW[1:]), (val, ROW)):
        write_files({f"{pictures.format(split)}/{n}.jpg": None for n in (1, 2)})
        write_files({f"{labels.format(split)}/{n}.txt": row for n in (1, 2)})


def test_coco_keeps_ids_areas_crowds_and_empty_pictures():
    write_coco()
    dataset = listed("pics", "boxes.json", model_classes=("yak", "dog", "cat"))
    assert (dataset.class_names, dataset.class_ids) == (("cat", "dog", "yak"), (3, 18, 90))
    assert [record[:2] for record in dataset.records] == [
        ("a.jpg", Objects((Box(1, 8, 4, 16, 20.5, 99.5), Box(0, 40, 30, 10, 0, 0, True)), (48, 64), 0)),
        ("b.jpg", Objects((Box(0, 30, 10, 20, 30),), (48, 64), 7)),
        ("c.jpg", Objects((), (48, 64), 9)),
    ]


def test_coco_as_other_tools_write_it(capsys):
    stored = coco_json()
    stored["images"][0] |= {"id": "7", "width": 0, "file_name": "pics\\b.jpg"}
    stored["annotations"][1] |= {"bbox": ["30", "10", "20", "30"], "category_id": 3.0, "score": math.nan}
    stored["annotations"].append({"image_id": 404, "category_id": 3, "bbox": [0, 0, 1, 1]})
    stored["annotations"][1]["iscrowd"], stored["categories"][0]["name"] = 0.0, " hot\xa0dog\0"
    write_coco()
    Path("boxes.json").write_text(json.dumps(stored, indent=1), "utf-16")
    assert listed("pics", "boxes.json").class_names == ("cat", "hot dog", "yak")
    assert listed("pics", "boxes.json").records[1].label == Objects((Box(0, 30, 10, 20, 30),), None, "7")
    assert "boxes of 1 image id that the labels give no file: 404" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", {"category_id": 4}, r"b.jpg +image 7: annotations\[1\] has the category_id 4"),
        ("annotations", {"bbox": [1, 2, math.nan, 4]}, r"b.jpg .*annotations\[1\] .*not a number"),
        ("annotations", {"bbox": [9, 9, -3, 4]}, "b.jpg .*negative size, -3 x 4"),
        ("annotations", {"bbox": []}, "b.jpg .*no bbox"),
        ("annotations", {"bbox": "wide"}, r"not COCO's JSON.*annotations\[1\].bbox"),
        ("images", {"file_name": "gone.jpg"}, "gone.jpg +image 0: missing"),
        ("images", {"file_name": "b.jpg"}, "listed before, at image 7"),
        ("images", {"id": 7}, "several images with one id: 7"),
        ("categories", {"id": 18}, "several categories with one id: 18"),
    ],
)
def test_a_fault_in_coco_is_named(key, change, message):
    stored = coco_json()
    stored[key][1] |= change
    write_coco(stored)
    with pytest.raises(BinfeedError, match=message):
        listed("pics", "boxes.json")


def test_json_without_boxes():
    write_coco(coco_json() | {"annotations": []})
    with pytest.raises(BinfeedError, match="has no boxes"):
        listed("pics", "boxes.json")
    Path("boxes.json").write_text('{"file": "a.jpg", "label": 0}\n{"file": "b.jpg", "label": 4}\n')
    assert [record.label for record in listed("pics", "boxes.json").records] == [0, 4]


@pytest.mark.parametrize(
    ("choices", "names", "ids", "labels"),
    [
        ({"class_map": "Dog\nemu\ncat\n"}, ("Dog", "emu", "cat"), (18, 91, 3), [0, 2]),
        ({"label_offset": 1}, ("background", "cat", "dog", "yak"), (91, 3, 18, 90), [2, 1]),
    ],
)
def test_ids_follow_their_classes(choices, names, ids, labels):
    write_coco()
    dataset = listed("pics", "boxes.json", **choices)
    assert (dataset.class_names, dataset.class_ids, classes(dataset)["a.jpg"]) == (names, ids, labels)


def test_an_offset_drops_a_first_category_that_has_no_boxes():
    stored = coco_json()
    stored["categories"].append({"id": 0, "name": "cat"})
    write_coco(stored)
    assert listed("pics", "boxes.json", label_offset=-1).class_ids == (3, 18, 90)
    assert listed("pics", "boxes.json", class_map="dog\ncat\n").class_ids == (18, 3)
    with pytest.raises(BinfeedError, match="dog is not a class of map"):
        listed("pics", "boxes.json", class_map="cat\nemu\n")


@pytest.mark.parametrize("choice", [{"where": ["a=b"]}, {"class_map": "folders"}, {"split": "val"}])
def test_an_option_without_effect_is_refused(choice):
    write_coco()
    with pytest.raises(UsageError, match="would have no effect"):
        listed("pics", "boxes.json", **choice)


def test_yolo_rows_polygons_and_background(capsys):
    write_files({f"pics/{name}.jpg": None for name in "abcd"})
    texts = {"a": ROW + "\n0.0\t.25 .5 .75 .25 .5 1\r\n", "b": "", "c": ROW, "gone": ROW, "classes": "cat"}
    write_files({f"pics/{name}.txt": text for name, text in texts.items()})
    dataset = listed("pics", "pics")
    assert dataset.records[0].label == Objects((YOLO_BOX, Box(0, 0.25, 0.25, 0.5, 0.75)), normalized=True)
    assert classes(dataset) == {"a.jpg": [1, 0], "b.jpg": [], "c.jpg": [1], "d.jpg": []}
    said = capsys.readouterr().err
    assert "1 of 4 pictures count as background: d.jpg" in said
    assert "1 text file without a picture: gone.txt" in said
    assert (dataset.class_names, listed("pics", "pics", class_map="x\ny\n").class_names) == ((), ("x", "y"))
    assert classes(listed("pics", "pics", label_offset=1))["a.jpg"] == [2, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 .5 .5 .2 .2 .9", "line 2 has 6 numbers"),
        ("0 .5 .5 .2 .2 .5 .5 2 .4 .4 2", "line 2 has 2, where a share"),
        ("0 32 24 64 48", "line 2 has 32, where a share"),
        ("0 .5 .5 nan .2", "line 2 has nan"),
        ("cat .5 .5 .2 .2", "line 2 is not a class's number"),
        ("0 0,5 0,5 0,2 0,2", "line 2 is not a class's number"),
        ("2 .5 .5 .2 .2", "label 2 is outside 0 to 1"),
    ],
)
def test_a_bad_yolo_row_is_named(row, message):
    write_files({"images/a.jpg": None, "labels/a.txt": ROW + row, "data.yaml": NAMES + "val: images"})
    with pytest.raises(BinfeedError, match=f"a.jpg +a.txt: {message}"):
        listed("images", "data.yaml")


def test_rows_of_one_length_are_polygons_only_by_a_data_yaml():
    row = "1 .2 .2 .6 .2 .6 .6 .2 .6"
    write_files({"images/a.jpg": None, "labels/a.txt": row, "data.yaml": NAMES + "val: images"})
    with pytest.raises(DoubtError, match="may be poses"):
        listed("images", "labels")
    assert classes(listed("images", "data.yaml")) == {"a.jpg": [1]}


@pytest.mark.parametrize("data", ["set", "set/images", "set/images/val", "set.zip"])
@pytest.mark.parametrize(
    "entry",
    [
        "val: images/val",
        "path: ../datasets/elsewhere\nval: [images/val/]",
        "path: images\nvalidation: val",
        "val: C:\\data\\set\\images\\val",
        "val: val.txt",
    ],
)
def test_data_yaml_leads_to_its_split(data, entry):
    two_splits()
    write_files({"set/masks/val/1.png": None, "set/val.txt": "./images/val/1.jpg\n/far/images/val/2.jpg\n"})
    shutil.make_archive("set", "zip", "set")
    Path("set/data.yaml").write_text(f"{entry}\ntest:\nnames:\n  1: no\n  0: 010\n")
    dataset = listed(data, "set/data.yaml")
    assert dataset.class_names == ("010", "no")
    assert {(dataset.root / name).parts[-2:]: found for name, found in classes(dataset).items()} == {
        ("val", "1.jpg"): [1],
        ("val", "2.jpg"): [1],
    }


@pytest.mark.parametrize("data", ["set", "set.zip"])
def test_roboflows_splits(data):
    two_splits("set/{}/images", "set/{}/labels", "valid")
    shutil.make_archive("set", "zip", "set")
    Path("set/data.yaml").write_text(NAMES + "train: ../train/images\nval: ../valid/images\n")
    for split in (None, "val", "valid"):
        assert classes(listed(data, "set/data.yaml", split))["valid/images/1.jpg"] == [1]
    assert classes(listed(data, "set/data.yaml", "train")) == {f"train/images/{n}.jpg": [0] for n in (1, 2)}
    with pytest.raises(BinfeedError, match=r"no split test\. Give --split one of train, val"):
        listed(data, "set/data.yaml", "test")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("val: images/val\nnames: {1: cat, 2: dog}", "do not count from 0"),
        ("val: images/val\nkpt_shape: [17, 3]", "poses are not read"),
        ("val: images/dev", "there is no .*labels/dev"),
        ("val: list.txt", "images/val/3.jpg +the split's list: missing"),
        ("val: [images/val", "not YOLO's data.yaml.*line 1"),
        ("- cat", "not YOLO's data.yaml"),
    ],
)
def test_a_bad_data_yaml_is_refused(text, message):
    two_splits()
    write_files({"set/data.yaml": text, "set/list.txt": "images/val/1.jpg\nimages/val/3.jpg"})
    with pytest.raises(BinfeedError, match=message):
        listed("set", "set/data.yaml")


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        ("set/images/train", "set/labels/val", "--accept other-split"),
        ("set/images/train", "set/data.yaml", "--accept other-split"),
        ("set", "set/labels", "--accept mixed-splits"),
        ("copy", "set/labels", "several folders: train/, val/"),
        ("more", "set/labels/val", "2 of 3 pictures .*--accept unlabelled-pictures"),
        ("nested", "set/labels/val", "1 of 3 pictures .*--accept unlabelled-pictures"),
        ("other", "set/data.yaml", "No picture in other has the name .*--split"),
        ("set", "empty", "neither YOLO's"),
    ],
)
def test_labels_that_may_be_for_other_pictures(data, labels, message):
    two_splits()
    pictures = "copy/1 more/1 more/8 more/9 nested/1 nested/2 nested/more/8 other/7"
    write_files({f"{name}.jpg": None for name in pictures.split()} | {"set/data.yaml": "val: images/val"})
    Path("empty").mkdir()
    with pytest.raises(BinfeedError, match=message):
        listed(data, labels)


@pytest.mark.parametrize("labels", ["labels", "boxes.json"])
@pytest.mark.parametrize("data", ["pics.tar", "shards", "pics.parquet"])
def test_packed_pictures_take_labels_from_the_disk(data, labels):
    write_coco()
    write_files({"labels/a.txt": ROW + "0" + ROW[1:], "labels/b.txt": "0" + ROW[1:]})
    members = [(f"{name}.jpg", photo(0)) for name in "abc"]
    write_archive("pics.tar", members)
    write_archive("shards/0.tar", members[:2])
    write_archive("shards/1.tar", members[2:])
    write_parquet("pics.parquet", [photo(0)] * 3, paths=list(dict(members)))
    assert list(classes(listed(data, labels)).values()) == [[1, 0], [0], []]


@pytest.fixture
def _voc():
    part = voc_object("head", (2, 2, 5, 5)).replace("object", "part")
    person = voc_object("person", (11, 21, 30.5, 40), f"{part}<difficult>1</difficult>")
    write_files({f"voc/{name}": None for name in ("JPEGImages/a.jpg", "JPEGImages/b.jpg", "Masks/a.png")})
    write_files({"voc/Annotations/a.xml": voc_xml(person, voc_object("dog"))})
    write_files({"voc/Annotations/b.xml": voc_xml(voc_object("cat"), width=0, height=0)})


@pytest.mark.usefixtures("_voc")
@pytest.mark.parametrize("data", ["voc", "voc/JPEGImages"])
def test_voc_corners_parts_and_difficult_objects(data):
    dataset = listed(data, "voc/Annotations")
    assert dataset.class_names == ("cat", "dog", "person")
    assert [record.label for record in dataset.records] == [
        Objects((Box(2, 10, 20, 20.5, 20, crowd=True), Box(1, 0, 0, 64, 48)), (48, 64)),
        Objects((Box(0, 0, 0, 64, 48),)),
    ]
    mapped = listed(data, "voc/Annotations", class_map="person\ncat\ndog\n")
    assert list(classes(mapped).values()) == [[0, 2], [1]]


@pytest.mark.usefixtures("_voc")
def test_vocs_splits():
    write_files({"voc/ImageSets/Main/val.txt": "a\n", "voc/ImageSets/Main/train.txt": "b\n"})
    assert classes(listed("voc", "voc/Annotations", "val")) == {"JPEGImages/a.jpg": [2, 1]}
    with pytest.raises(DoubtError, match="--split val"):
        listed("voc", "voc/Annotations")
    with accepting(["mixed-splits"]):
        assert len(listed("voc", "voc/Annotations").records) == 2
    write_files({"voc/labels/a.txt": ROW})
    with pytest.raises(UsageError, match="--split would have no effect"):
        listed("voc", "voc/labels", "val")


@pytest.mark.usefixtures("_voc")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation>", "a.xml: cannot be read"),
        ("<annotations/>", "a.xml: is not VOC's XML"),
        (voc_xml(voc_object("cat", (1, 1, "", 9))), "a.xml: object 1 has no <bndbox>"),
        (voc_xml(voc_object("cat", (9, 9, 1, 1))), "negative size"),
        (voc_xml(voc_object("")), "no <name>"),
        (voc_xml(voc_object("Cat")), "several ways: Cat and cat"),
    ],
)
def test_a_fault_in_voc_is_named(text, message):
    Path("voc/Annotations/a.xml").write_text(text)
    with pytest.raises(BinfeedError, match=message):
        listed("voc", "voc/Annotations")


@pytest.mark.usefixtures("_voc")
def test_a_mask_never_stands_in_for_a_missing_picture():
    Path("voc/JPEGImages/a.jpg").unlink()
    with pytest.raises(BinfeedError, match=r"a\.jpg +a\.xml: missing"):
        listed("voc", "voc/Annotations")


@pytest.mark.parametrize(
    ("data", "files", "labels"),
    [
        ("set", "set/images/a.jpg set/labels/a.txt", "set/labels"),
        ("set/images/val", "set/images/val/a.jpg set/labels/val/a.txt set/data.yaml", "set/data.yaml"),
        ("voc/JPEGImages", "voc/JPEGImages/a.jpg voc/Annotations/a.xml", "voc/Annotations"),
        (
            "val",
            "val/a.jpg annotations/instances_train.json annotations/instances_val.json",
            "annotations/instances_val.json",
        ),
    ],
)
def test_boxes_nearby_are_pointed_to(data, files, labels, capsys):
    write_files(dict.fromkeys(files.split(), ""))
    assert listed(data).records[0].label is None
    assert f"pass --labels {labels}\n" in capsys.readouterr().err


def test_images_and_masks_are_no_classes():
    write_files({"set/images/a.jpg": None, "set/masks/a.png": None})
    with pytest.raises(DoubtError, match="no classes: images, masks"):
        listed("set")
    assert listed("set", class_map="folders").class_names == ("images", "masks")


@pytest.mark.parametrize("data", ["json", "json/train2017"])
def test_real_coco_is_read_as_pycocotools_reads_it(coco, data):
    from pycocotools.coco import COCO

    theirs = COCO(file := coco / "json/instances_train2017.json")
    dataset = listed(coco / data, file)
    assert len(dataset.records) == len(theirs.imgs)
    for source, objects, *_ in dataset.records:
        assert source.endswith(theirs.imgs[objects.image_id]["file_name"])
        assert [(dataset.class_ids[box.label], *box[1:]) for box in objects.boxes] == [
            (each["category_id"], *each["bbox"], each["area"], each["iscrowd"])
            for each in theirs.imgToAnns[objects.image_id]
        ]


@pytest.mark.parametrize("data", ["yolo", "yolo/images/train2017"])
@pytest.mark.parametrize("labels", ["data.yaml", "labels", "labels/train2017"])
def test_real_yolo(coco, data, labels):
    found = classes(listed(coco / data, coco / "yolo" / labels))
    assert (len(found), sum(map(len, found.values()))) == (128, 929)
