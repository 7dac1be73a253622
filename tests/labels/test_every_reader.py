"""One table of good and bad lists, through the readers of images, videos, CK and mmpretrain."""

import re
import sys
from pathlib import Path

import pytest

from binfeed.commands.ck_settings import read_truth
from binfeed.core.errors import BinfeedError
from binfeed.data.labels.dataset import refuse_faults
from binfeed.data.labels.listing import Labelling
from binfeed.data.mmpretrain.dataset import list_mmpretrain
from binfeed.data.video.listing import list_video_folder
from binfeed.recipes.openmmlab.config import load_config
from tests.support.labels import list_images

ROOT, LIST = Path("root"), Path("list.txt")
STEMS = ("b", "a 1", "é")
LABELS = {"b": 65, "a 1": 970, "é": 0}


def write(text, suffix, stems=STEMS, encoding="utf-8"):
    """`.X` in the text is the suffix of the reader's files."""
    for stem in stems:
        (ROOT / stem).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / f"{stem}{suffix}").write_text("abc")
    LIST.write_bytes(text.replace(".X", suffix).encode(encoding))


def by_stem(dataset):
    refuse_faults(LIST, dataset.faults)
    return {record.source.rpartition(".")[0]: record.label for record in dataset.records}


def images(text, stems=STEMS, encoding="utf-8", **choices):
    write(text, ".jpg", stems, encoding)
    return by_stem(list_images(ROOT, Labelling(labels=LIST, **choices)))


def videos(text, stems=STEMS, encoding="utf-8", **choices):
    write(text, ".mp4", stems, encoding)
    return by_stem(list_video_folder(ROOT, Labelling(labels=LIST, **choices)).dataset)


def ck(text, encoding="utf-8"):
    write(text, ".JPEG", encoding=encoding)
    return {stem: label for stem, (_, label) in read_truth(LIST, STEMS).items()}


def mmpretrain(text, encoding="utf-8"):
    write(text, ".jpg", encoding=encoding)
    dataset = {"type": "CustomDataset", "data_prefix": str(ROOT), "ann_file": str(LIST)}
    Path("config.py").write_text(f"val_dataloader = dict(dataset={dataset!r})")
    return by_stem(list_mmpretrain(load_config("config.py", []), "val"))


@pytest.fixture(autouse=True)
def _quick_mmengine(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("gc.collect", lambda: 0)  # mmengine collects for every dataset


PLAIN = "b.X 65\na 1.X 970\né.X 0\n"
FOR_ALL = [(PLAIN, "utf-8"), (PLAIN.replace("\n", "\r\n").strip(), "utf-8")]
NOT_FOR_MMPRETRAIN = [
    *((PLAIN, encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32", "cp1252")),
    ('b.X\t65 # odd\n\n  "a 1.X"   970\n# more\né.X 0\n', "utf-8"),
    ("65 b.X\n970 a 1.X\n0 é.X\n", "utf-8"),
    ("sep=;\nMy labels;;\n;;\nDatei;Klasse;\nb.X;65,0;\na 1.X;970,0;\né.X;0,0;\n;;\n", "utf-8"),
    ('"path", "label"\n"b.X", "65.0"\npath,label\n"a 1.X", "9.7e+02"\n"é.X", "0"\n', "utf-8"),
    ("label|width|file\n65|5|b.X\n970|5|a 1.X\n0|5|é.X\n", "utf-8"),
    ("path,label,class_name\nb.X,65,snake\na 1.X,970,alp\né.X,0,tench\n", "utf-8"),
]


@pytest.mark.parametrize("read", [images, videos, ck, mmpretrain])
@pytest.mark.parametrize(("text", "encoding"), FOR_ALL + NOT_FOR_MMPRETRAIN)
def test_a_good_list_gives_the_same_labels(read, text, encoding):
    if read is mmpretrain and (text, encoding) in NOT_FOR_MMPRETRAIN:
        with pytest.raises(BinfeedError, match="mmpretrain"):
            read(text, encoding=encoding)
    else:
        assert read(text, encoding=encoding) == LABELS


@pytest.mark.parametrize("read", [images, videos, ck, mmpretrain])
@pytest.mark.parametrize(
    ("last_line", "cause"),
    [
        ("é.X 1.000", "1.000"),
        ("é.X 1,000", "1,000|a comma before the label"),
        ("é.X 1.5", "1.5"),
        ("é.X l2", "l2"),
        ("é.X N/A", "N/A"),
        ("é.X", "label"),
        ("é.X -2", "label -2 is outside 0 to 999,999"),
        ("é.X 1000000", "label 1000000 is outside 0 to 999,999"),
        ("b.X 66", "listed before, at line 1|another class above"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(read, last_line, cause):
    with pytest.raises(BinfeedError, match=f"line 3.*({cause})"):
        read(f"b.X 65\na 1.X 970\n{last_line}\n")


@pytest.mark.parametrize("read", [images, videos, mmpretrain])  # CK's val.txt names more than is run
def test_a_missing_file_is_refused_with_its_line(read):
    with pytest.raises(BinfeedError, match=r"line 4.*(missing|no such file)"):
        read(PLAIN + "gone.X 1\n")


@pytest.mark.parametrize("read", [images, videos, ck, mmpretrain])
def test_another_encoding_is_refused(read):
    with pytest.raises(BinfeedError, match="not a number" if read is ck else "as UTF-8"):
        read("b.X,кошка\nc.X,собака\nd.X,птица\n", encoding="cp1251")


@pytest.mark.parametrize("read", [images, videos, ck])
@pytest.mark.parametrize(("encoding", "said"), [("cp1252", True), ("utf-8", False), ("utf-16", False)])
def test_an_encoding_that_is_not_unicode_is_named(read, encoding, said, capsys):
    read(PLAIN, encoding=encoding)
    assert ("read as windows-1252" in capsys.readouterr().err) == said


SPORTS = ("Archery/1", "Biking/2", "Diving/3")
FROM_1 = "Archery/1.X 1\nBiking/2.X 2\nDiving/3.X 3\n"


@pytest.mark.parametrize("read", [images, videos])
@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        ("Diving/3.X\nBiking/2.X\n", {}, [2, 1]),
        ("Diving/3.X\nBiking/2.X\n", {"label_offset": 1}, [3, 2]),
        ("Diving/3.X,diving\n", {}, [2]),
        ("Diving/3.X\n", {"class_map": "1 Diving\n2 Biking\n3 Archery\n"}, [0]),
        ("Diving/3.X,wet\nBiking/2.X,dry\n", {"class_map": "wet\ndry\n"}, [0, 1]),
        (FROM_1, {"label_offset": -1}, [0, 1, 2]),
        (FROM_1, {"class_map": "1 Archery\n2 Biking\n3 Diving\n"}, [0, 1, 2]),
        (FROM_1, {"label_offset": 0}, [1, 2, 3]),
        (FROM_1, {"class_map": "folders"}, "Pass --label-offset -1"),
        (FROM_1, {}, "Pass --label-offset -1"),
        ("Archery/1.X 0\nBiking/2.X 5\n", {"label_offset": -1}, "label -1 (0 with --label-offset -1)"),
        ("Archery/1.X 0\nBiking/2.X 0\n", {"class_map": "Archery\nBiking\n"}, "contradicts its folder"),
    ],
)
def test_folders_class_maps_and_offsets(read, text, choices, expected):
    if "\n" in choices.get("class_map", ""):
        Path("classes.txt").write_text(choices["class_map"])
        choices = {**choices, "class_map": Path("classes.txt")}
    if isinstance(expected, str):
        with pytest.raises(BinfeedError, match=re.escape(expected)):
            read(text, SPORTS, **choices)
    else:
        assert list(read(text, SPORTS, **choices).values()) == expected
