"""Archives, WebDataset and parquet, against the folder that holds the same pictures."""

import gzip
import json
import os
import pickle
import random
import shlex
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from binfeed import open_batches
from binfeed.batches.class_names import imagenet_wnids
from binfeed.batches.format import Record
from binfeed.commands.sources import open_source
from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.data.images.packed import parquet
from binfeed.data.images.packed.members import Tar
from binfeed.data.labels.dataset import refuse_faults
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from binfeed.recipes.recipe import ImageRecipe
from binfeed.verdict.run_folder import read_run
from tests.support.models import write_classifier
from tests.support.packed import photo, write_archive, write_parquet

CLASSES = ("cat", "dog", "émeu")
PETS = {
    f"{name}/{number}.jpg": photo(10 * label + number)
    for label, name in enumerate(CLASSES)
    for number in (2, 9, 10)
}
PICTURES, LABELS = list(PETS.values()), [0, 0, 0, 1, 1, 1, 2, 2, 2]
TENCH, SNAKE, ALP = (imagenet_wnids()[index] for index in (0, 65, 970))
JPEG = photo(0)


def shards(suffix, label, name="val-{}.tar"):
    for shard, rows in enumerate((range(5), range(5, 9))):
        pairs = [((f"{n % 5}.jpg", PICTURES[n]), (f"{n % 5}.{suffix}", label(LABELS[n]))) for n in rows]
        write_archive(Path("data", name.format(shard)), [member for pair in pairs for member in pair])
    return "data"


def hub_parquet():
    for shard, rows in enumerate((slice(5), slice(5, 9))):
        path = f"data/validation-0000{shard}-of-00002.parquet"
        write_parquet(path, PICTURES[rows], label=LABELS[rows], names={"label": CLASSES})
    return "data"


def two_parts():
    write_archive("data/part1.zip", list(PETS.items())[::2])
    write_archive("data/part2.tar", list(PETS.items())[1::2])
    return "data"


WRAPPED = [(f"./pets/all/{name}", data) for name, data in reversed(PETS.items())]
LITTER = [("__MACOSX/pets/._1.jpg", "x"), ("pets/all/cat/.1.jpg", "x"), ("pets/README", "x")]
FORMS = {
    "tar": lambda: write_archive("pets.tar", WRAPPED + LITTER),
    "tgz": lambda: write_archive("pets.tgz", WRAPPED),
    "zip": lambda: write_archive("pets.zip", WRAPPED + LITTER),
    "parts": two_parts,
    "cls": lambda: shards("cls", "{}\n".format),
    "json": lambda: shards("json", lambda n: json.dumps({"width": 7, "label": n}), "val-{}.tar.gz"),
    "parquet": hub_parquet,
}


def dataset(target, split=None, **labelling):
    source = open_source(target, SourceOptions(split=split, labelling=Labelling(**labelling)))
    refuse_faults(source.label_file, source.dataset.faults)
    return source.dataset


def labels(*given, **options):
    return {record.source: record.label for record in dataset(*given, **options).records}


def refusal(*given, **options):
    with pytest.raises(BinfeedError) as caught:
        dataset(*given, **options)
    return str(caught.value)


def contents(target):
    source = open_source(target)
    return {record.source: source.store.read(record) for record in source.files.files}


def batches(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.bin")}


@pytest.fixture
def preprocess(run):
    def call(target, *words, out="set", ok=True):
        return run("preprocess-images", target, "-o", out, "--size", 8, "--batch-size", 2, *words, ok=ok)

    return call


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_folders_set_and_can_be_resumed_shared_and_cut_down(form, preprocess, run):
    for name, data in PETS.items():
        Path("folder", name).parent.mkdir(parents=True, exist_ok=True)
        Path("folder", name).write_bytes(data)
    preprocess("folder", out="expected")
    target = FORMS[form]()
    before = set(Path().rglob("*"))
    assert "Checked 9 images" in run("verify-dataset", target).stdout
    assert set(Path().rglob("*")) == before
    assert "Warning" not in preprocess(target).stderr
    assert (batches("set"), list(open_batches("set").labels)) == (batches("expected"), LABELS)
    if form not in ("cls", "json", "parquet"):
        assert list(open_batches("set").sources) == list(PETS)
    Path("set/test_3.bin").unlink()
    assert "4 of 5 files already written" in preprocess(target).stderr
    for shard in ("1/2", "0/2"):
        preprocess(target, "--shard", shard, out="shared")
    assert batches("set") == batches("shared") == batches("expected")
    preprocess(target, "--per-class", 1, out="few")
    assert list(open_batches("few").labels) == [0, 1, 2]
    source = open_source(target)
    copy = pickle.loads(pickle.dumps(source.store))
    assert [copy.read(record) for record in source.dataset.records] == PICTURES


@pytest.mark.parametrize("form", ["tar", "cls", "parquet"])
def test_bench_reads_them_and_a_changed_file_is_noticed(form, run):
    target = FORMS[form]()
    write_classifier("m.onnx", classes=3, recipe=ImageRecipe(name="tiny", size=(8, 8)))
    run("bench", target, "--model", "m.onnx", "--time-budget", 0, "-o", "run")
    assert read_run(Path("run")).labels.tolist() == LABELS
    source = open_source(target)
    record = source.dataset.records[0]
    for path in (Path(target), *Path(target).glob("*")):
        os.utime(path, (1, 1))
    with pytest.raises(BrokenSampleError, match="changed while"):
        source.store.read(record)


def test_imagenets_own_archives():
    names = [f"ILSVRC2012_val_0000000{n}.JPEG" for n in (2, 1)]
    write_archive("ILSVRC2012_img_val.tar", dict.fromkeys(names, JPEG))
    assert set(labels("ILSVRC2012_img_val.tar").values()) == {None}
    Path("val.txt").write_text(f"{names[1]} 65\n{names[0]} 970\n")
    assert labels("ILSVRC2012_img_val.tar", labels=Path("val.txt")) == {names[1]: 65, names[0]: 970}
    inner = [write_archive(f"train/{wnid}.tar", {"1.JPEG": JPEG}) for wnid in (ALP, SNAKE)]
    write_archive("train.tar", {path.name: path.read_bytes() for path in inner})
    assert labels("train.tar") == labels("train") == {f"{SNAKE}/1.JPEG": 65, f"{ALP}/1.JPEG": 970}
    assert contents("train.tar") == contents("train")
    write_archive("val_images.tar.gz", {f"val_1_{ALP}.JPEG": JPEG, f"val_2_{TENCH}.JPEG": JPEG})
    assert list(labels("val_images.tar.gz").values()) == [970, 0]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_long_names_links_and_each_kind_of_tar(format):
    def link(kind, target):
        info = tarfile.TarInfo()
        info.type, info.linkname = kind, target
        return info

    long = f"a/{'ü' * 40}/{'x' * 60}.jpg"
    members = {"b/soft.jpg": link(tarfile.SYMTYPE, "../a/1.jpg"), long: photo(1), "a/1.jpg": JPEG}
    members |= {"b/hard.jpg": link(tarfile.LNKTYPE, "a/1.jpg"), "b": link(tarfile.DIRTYPE, "")}
    write_archive("a.tar", members, format=format)
    assert contents("a.tar") == {long: photo(1), "a/1.jpg": JPEG, "b/hard.jpg": JPEG, "b/soft.jpg": JPEG}
    Path("outside.jpg").write_bytes(JPEG)
    out = {"1.jpg": link(tarfile.SYMTYPE, "outside.jpg"), "c": link(tarfile.SYMTYPE, "/"), "2.jpg": JPEG}
    with pytest.raises(BrokenSampleError, match="a link to nothing in its archive"):
        contents(write_archive("out.tar", out, format=format))
    assert "1 link to no file in it: c. " in refusal("out.tar")
    write_archive("notes.tar", {"README.md": link(tarfile.SYMTYPE, "../README.md"), "2.jpg": JPEG})
    assert labels("notes.tar") == {"2.jpg": None}


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_a_members_name_is_never_a_path(name, preprocess):
    write_archive(f"deep/{name}", {"../up.jpg": JPEG, "/x/../../abs.jpg": JPEG})
    preprocess(f"deep/{name}", "--format", "ck", "--recipe", "ck-resnet", "--batch-size", 1)
    assert list(open_source(f"deep/{name}").store.places) == ["up.jpg", "abs.jpg"]
    assert sorted(path.name for path in Path().iterdir()) == ["deep", "set"]


def test_gzip_is_read_at_any_offset_by_several_threads():
    rng = random.Random(0)
    data = rng.randbytes(200_000) + bytes(3_000_000) + rng.randbytes(200_000)
    Path("a.tgz").write_bytes(gzip.compress(data[:100_000], 1) + gzip.compress(data[100_000:], 1))
    status = os.stat("a.tgz")
    archive = Tar(Path(), Record("a.tgz", None, status.st_size, status.st_mtime_ns), 20_000)
    starts = [rng.choice([0, 3_100_000]) + rng.randrange(250_000) for _ in range(60)]
    with ThreadPoolExecutor(3) as pool:
        read = pool.map(archive.read, starts, [50_000] * 60)
    assert list(read) == [data[start : start + 50_000] for start in starts]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data, last: data[: last + 600], "cut short, at 3.cls"),
        (lambda data, last: data[:last], "cut short, at 3.jpg"),
        (lambda data, last: data[:last] + b"?" + data[last + 1 :], "damaged at byte"),
        (lambda data, last: data[:last] + bytes(512) + data[last + 512 :], "zeros stand where"),
        (lambda data, last: data[:last] + bytes(5_000_000), "zeros stand where"),
        (lambda data, last: data + data, "joined archives"),
        (lambda data, last: gzip.compress(data)[:-9], "cut short after"),
        (lambda data, last: gzip.compress(data)[:-8] + bytes(8), "damaged before byte"),
        (lambda data, last: b"version https://git-lfs", 'tar archive (begins "version https://git-lfs")'),
        (lambda data, last: b"", "cut short"),
    ],
)
def test_a_broken_shard_is_named_and_never_skipped(damage, cause, run, preprocess):
    shard = Path(shards("cls", str), "val-1.tar")
    with tarfile.open(shard) as archive:
        last = archive.getmembers()[-1].offset_data - 512
    data = shard.read_bytes()
    shard.write_bytes(damage(data, last - 1024 if "3.jpg" in cause else last))
    said = preprocess("data", "--on-error", "skip", ok=False).stderr
    assert "val-1.tar  " in said
    assert cause in said
    report = json.loads(run("verify-dataset", "data", "--json", ok=False).stdout)
    assert cause in next(each["reason"] for each in report["broken"] if each["path"] == "data/val-1.tar")
    assert report["checked"]["image"] >= 5


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_is_refused_wherever_it_is_cut_before_its_end(format):
    data = write_archive("a.tar", {f"{'a' * 120}.jpg": JPEG, "b.jpg": JPEG}, format=format).read_bytes()
    with tarfile.open("a.tar") as archive:
        archive.getmembers()
        end = archive.offset + tarfile.BLOCKSIZE
    for size in range(tarfile.BLOCKSIZE, end, 128):
        Path("a.tar").write_bytes(data[:size])
        assert "cut short" in refusal("a.tar"), size
    Path("a.tar").write_bytes(data[:end])
    assert len(contents("a.tar")) == 2


def test_a_sparse_member_and_a_cut_inner_tar_are_refused():
    sparse = tarfile.TarInfo()
    sparse.type = tarfile.GNUTYPE_SPARSE
    assert "without --sparse" in refusal(write_archive("a.tar", {"0.jpg": sparse}, format=tarfile.GNU_FORMAT))
    inner = write_archive("inner.tar", {"1.JPEG": JPEG}).read_bytes().rstrip(b"\0")
    assert f"holds {ALP}.tar, which is cut short" in refusal(
        write_archive("train.tar", {f"{ALP}.tar": inner})
    )


@pytest.mark.parametrize("form", ["zip", "parquet"])
def test_a_cut_file_without_its_index_is_named(form):
    path = Path(FORMS[form]())
    cut = max(path.glob("*"), default=path)
    os.truncate(cut, cut.stat().st_size - 30)
    assert f"{cut.name}  cut short" in refusal(path)


def test_a_damaged_member_is_named_and_can_be_left_out(run, preprocess):
    write_archive("data/val-0.tar", {"0.jpg": JPEG, "0.cls": "1"})
    write_archive("data/val-1.tar", {"0.jpg": JPEG[:-80], "0.cls": "0"})
    write_parquet("a.parquet", [JPEG, b"<html>", None], label=[1, 0, 0])
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("all/b/1.jpg", JPEG)
        archive.writestr("all/a/1.jpg", photo(1))
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(photo(1)[-9:-2], bytes(7)))
    for target, named in {
        "data": ["data/val-1.tar/0.jpg"],
        "a.parquet": ["a.parquet/1", "a.parquet/2"],
        "a.zip": ["a.zip/all/a/1.jpg"],
    }.items():
        run("verify-dataset", target, "-o", log := f"{target}.log", ok=False)
        assert Path(log).read_text().split() == named
        assert "cannot be read" in preprocess(target, "--overwrite", ok=False).stderr
        for way_out in (("--exclude", log), ("--on-error", "skip")):
            preprocess(target, "--overwrite", *way_out)
            assert list(open_batches("set").labels) == [1]


def test_a_damaged_parquet_page_breaks_its_row_group_alone(run):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = write_parquet("a.parquet", PICTURES, label=LABELS, options=options)
    path.write_bytes(path.read_bytes().replace(PICTURES[4][-20:], bytes(20)))
    report = json.loads(run("verify-dataset", path, "--json", ok=False).stdout)
    assert [(each["source"], each["kind"]) for each in report["broken"]] == [
        (row, "damaged") for row in "345"
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001-ab12.parquet", "data/validation-00000-of-00001-9f3c.parquet"],
        ["default/test/0000.parquet", "default/val/0000.parquet"],
        ["imagenet1k-train-0000.tar", "imagenet1k-validation-00.tar"],
        ["ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"],
        ["20240115_train.tar", "20240115_val.tar"],
        ["00000-train.parquet", "00000-test.parquet"],
        ["val_extra-00000-of-00001.parquet", "val-00000-of-00001.parquet"],
        ["fr/test-00000-of-00001.parquet", "en/test-00000-of-00001.parquet"],
    ],
)
def test_a_folder_that_mixes_splits_is_refused_with_a_way_that_works(names):
    for label, name in enumerate(names):
        if name.endswith(".tar"):
            write_archive(f"repo/{name}", {"0.jpg": JPEG, "0.cls": str(label)})
        else:
            write_parquet(f"repo/{name}", [JPEG], label=[label])
    said = refusal("repo")
    assert "mixes splits" in said
    assert list(labels("repo", said.rpartition("--split ")[2]).values()) == [1]
    assert "has no split nope" in refusal("repo", "nope")
    if "val" in names[1]:
        assert list(labels("repo", "val").values()) == [1]


def test_two_shards_of_one_stem_are_refused():
    shards("cls", str, "0000{}-val.tar")
    assert len(labels("data")) == 9
    shards("cls", str, "0000{}-val.tar.gz")
    assert "both 00000-val.tar and 00000-val.tar.gz" in refusal("data")


@pytest.mark.parametrize(("rows", "is_warned"), [("012345678", False), ("036147258", True)])
def test_a_list_that_jumps_between_row_groups_draws_a_warning(rows, is_warned, capsys):
    write_parquet("a.parquet", PICTURES, paths=[f"{row}.jpg" for row in range(9)])
    Path("list.txt").write_text("".join(f"{row}.jpg 0\n" for row in rows))
    assert len(dataset("a.parquet", labels=Path("list.txt")).records) == 9
    assert ("Sort the list" in capsys.readouterr().err) == is_warned


def test_a_coordinate_in_parquet_is_no_label():
    assert "--label-column" in refusal(write_parquet("a.parquet", PICTURES[:2], x=[3, 4], y=[5, 6]))


def test_splits_inside_an_archive():
    members = {f"pets/{split}/{name}": data for split in ("train", "val") for name, data in PETS.items()}
    write_archive("a.tgz", {**members, "pets/val/train/1.jpg": JPEG})
    [split] = shlex.split(refusal("a.tgz").rpartition("--split ")[2])
    assert (
        labels("a.tgz", split)
        == labels("a.tgz", "val")
        == {**labels("a.tgz", "train"), "train/1.jpg": 2, **dict.fromkeys(list(PETS)[6:], 3)}
    )
    assert "--split one of train, val" in refusal("a.tgz", "test")
    write_archive(
        "b.tar",
        {
            f"{s}/0.{kind}": JPEG if kind == "jpg" else "1"
            for s in ("train", "val")
            for kind in ("jpg", "cls")
        },
    )
    assert "--split val" in refusal("b.tar")
    assert labels("b.tar", "val") == {"0.jpg": 1}


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["val-00001-of-00002.parquet"], "1 shard of val, whose names count 2"),
        (["val-000.tar", "val-001.tar", "val-003.tar"], "lacks 1 shard: val-002."),
        (["val-002.tar", "val-003.tar"], "lacks 1 shard: val-001."),
        (["part1.zip", "part4.zip"], "lacks 2 shards: part2, part3."),
        (["00000-val.tar", "00002-val.tar"], "lacks 1 shard: 00001-val."),
        (["val-10.tar", "val-11.tar", "val-13.tar"], "lacks 1 shard: val-12."),
        (["val-001.tar", "val-002.tar"], None),
        (["voc07.zip"], None),
        (["data_v2.zip"], None),
        (["photos-2019.tar", "photos-2024.tar"], None),
    ],
)
def test_absent_shards_are_a_doubt_that_the_set_records(names, words, run, preprocess):
    for number, name in enumerate(names):
        if name.endswith(".parquet"):
            write_parquet(f"data/{name}", [photo(number)], label=[0])
        else:
            write_archive(f"data/{name}", {"0.jpg": photo(number), "0.cls": "0"})
    report = json.loads(run("verify-dataset", "data", "--json", ok=not words).stdout)
    assert report["checked"] == {"image": len(names)}
    if words:
        assert words in report["layout_fault"]
        assert "--accept missing-shards" in preprocess("data", "--on-error", "skip", ok=False).stderr
        preprocess("data", "--accept", "missing-shards")
        assert words in open_batches("set").caveats[0].text
        assert len(labels(f"data/{names[-1]}")) == 1  # to name a file is to choose it


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_shards_of_several_names_are_joined_with_a_note_and_split_takes_one(suffix, capsys):
    for label, name in enumerate(["data/devset.", "data/holdout."]):
        if suffix == "tar":
            write_archive(name + suffix, {"0.jpg": JPEG, "0.cls": str(label)})
        else:
            write_parquet(name + suffix, [JPEG], label=[label])
    assert list(labels("data").values()) == [0, 1]
    assert "as one dataset: devset, holdout" in capsys.readouterr().err
    assert [list(labels("data", split).values()) for split in ("devset", "holdout")] == [[0], [1]]
    for number, path in enumerate(sorted(Path("data").iterdir())):
        path.rename(f"data/fold{number}.{suffix}")
    assert "Leave --split out" in refusal("data", "fold0")


@pytest.mark.parametrize(
    ("image", "label", "content"),
    [
        ("0.JPG", "0.CLS", "7"),
        ("0.input.jpg", "0.output.cls", "7"),
        ("0.jpg", "0.cls", "7\r\n".encode("utf-16")),
        ("0.jpg", "0.cls", '"7"'),
    ],
)
def test_a_cls_member_as_other_tools_write_it(image, label, content):
    assert labels(write_archive("a.tar", {image: JPEG, label: content})) == {image: 7}


def test_json_whose_keys_are_no_labels(capsys):
    members = {"b/1.jpg": JPEG, "b/1.json": '{"set": "val"}', "a/1.jpg": JPEG, "a/1.json": '{"set": "val"}'}
    assert labels(write_archive("a.tar", members)) == {"a/1.jpg": 0, "b/1.jpg": 1}
    assert labels(write_archive("b.tar", {"1.jpg": JPEG, "1.json": '{"species": 3}'})) == {"1.jpg": None}
    assert "species. --label-column names it" in capsys.readouterr().err


def test_a_cut_tar_inside_a_tar_is_refused():
    inner = write_archive("inner.tar", {"1.JPEG": JPEG, "2.JPEG": JPEG}).read_bytes()
    second = inner.index(b"2.JPEG")
    for cut in (inner[: second + 600], inner[: second - 1024]):
        assert "1 file cannot be read" in refusal(write_archive("train.tar", {f"{ALP}.tar": cut}))


def test_a_loose_image_that_hides_shards_is_a_doubt():
    Path(shards("cls", str), "1.jpg").write_bytes(JPEG)
    assert "and not val-0.tar, val-1.tar" in refusal("data")
    with accepting(["unread-archives"]):
        assert labels("data") == {"1.jpg": None}


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("a/1.jpg", JPEG), ("b/1.jpg", JPEG), ("./a/1.jpg", JPEG)], "several images of one name: a/1.jpg"),
        ([("a/1.jpg", JPEG), ("b/notes.txt", "x"), ("c/1.jpg", JPEG)], "1 folder without images: b"),
        ([("notes.txt", "x")], "holds no images (only 1 other file)"),
        ([("0.jpg", JPEG), ("0.cls", "1"), ("1.jpg", JPEG)], "1.jpg  sample 2: has no label"),
        (
            [("0.jpg", JPEG), ("0.cls", "1"), ("1.jpg", JPEG), ("1.json", "{")],
            "1.jpg  sample 2: its .json member cannot be read: Expecting",
        ),
        ([("0.jpg", JPEG), ("0.cls", "1" * 10_001)], "0.jpg  sample 1: its .cls member cannot be read"),
        ([("0.jpg", JPEG), ("0.fine.cls", "1"), ("0.coarse.cls", "2")], "name it with --label-column"),
        ([("0.jpg", JPEG), ("0.seg.png", JPEG), ("0.cls", "1")], "--file-column one of jpg, seg.png"),
        ([("0.jpg", JPEG), ("0.json", '{"label": 1, "target": 2}')], "--label-column"),
    ],
)
def test_what_is_doubtful_in_an_archive_is_refused(members, words):
    assert words in refusal(write_archive("a.tar", members))


def test_an_archive_of_empty_files_is_refused_before_its_end():
    headers = b"".join(tarfile.TarInfo(f"{n}.jpg").tobuf() for n in range(10_001))
    Path("a.tar").write_bytes(headers + b"this is never read")
    assert "over 10,000 empty files" in refusal("a.tar")


def test_webdatasets_columns_can_be_chosen():
    members = {"about.json": '{"split": "val"}', "v2.json": '{"version": 2}'}
    for n in range(3):
        fields = {"fine": n + 4, "split": ("val", "train", "val")[n]}
        members |= {f"{n}.jpg": JPEG, f"{n}.seg.png": JPEG, f"{n}.json": json.dumps(fields)}
    write_archive("a.tar", members)
    chosen = {"file_column": "jpg", "label_column": "fine"}
    assert labels("a.tar", **chosen, where=["split=val"]) == {"0.jpg": 4, "2.jpg": 6}
    assert "--where split=VALUE" in refusal("a.tar", **chosen)
    assert "fine, split" in refusal("a.tar", file_column="jpg", label_column="coarse")


@pytest.mark.parametrize("lost", [{"1.cls": "1"}, {"1.json": '{"label": 1}'}, {"1.seg.png": JPEG}])
def test_a_sample_without_its_image_is_a_doubt(lost):
    write_archive(
        "a.tar", {"val/0.jpg": JPEG, "val/0.cls": "0"} | {f"val/{name}": lost[name] for name in lost}
    )
    assert "without an image: val/1. " in refusal("a.tar", file_column="jpg")
    with accepting(["missing-samples"]):
        assert labels("a.tar", file_column="jpg") == {"0.jpg": 0}
    write_archive(
        "b.tar", {"val/0.jpg": JPEG, "val/0.cls": "0"} | {f"train/{name}": lost[name] for name in lost}
    )
    assert labels("b.tar", "val") == {"0.jpg": 0}


def test_samples_without_labels_may_have_several_images_too():
    write_archive("a.tar", {f"{n}.{kind}": JPEG for n in range(3) for kind in ("input.png", "depth.png")})
    assert "--file-column one of input.png, depth.png" in refusal("a.tar")
    assert list(labels("a.tar", file_column="depth.png")) == [f"{n}.depth.png" for n in range(3)]


@pytest.mark.parametrize(
    "names",
    [
        ["cat.0.jpg", "cat.1.jpg", "dog.0.jpg", "dog.1.jpg", "owl.0.jpg", "owl.1.jpg"],
        ["a_jpg.rf.f1.jpg", "a_jpg.rf.e2.jpg", "b_jpg.rf.d3.jpg", "b_jpg.rf.c4.jpg"],
        ["1.jpg", "1.png", "2.jpg", "2.png", "3.jpg", "4.png", "5.jpg"],
    ],
)
def test_pictures_whose_names_only_begin_alike_are_each_a_sample(names):
    assert set(labels(write_archive("a.tar", dict.fromkeys(names, JPEG)))) == set(names)


@pytest.mark.parametrize("suffix", ["txt", "class.txt"])
def test_any_suffix_can_be_named_as_a_column(suffix):
    members = {}
    for n, (name, part) in enumerate([("狗", "val"), ("owl", "val"), ("owl", "train")]):
        members |= {f"{n}.jpg": JPEG, f"{n}.{suffix}": f"{name}\n", f"{n}.part": part}
    found = dataset(write_archive("a.tar", members), label_column=suffix, where=["part=val"])
    assert [found.class_names[record.label] for record in found.records] == ["狗", "owl"]


@pytest.mark.parametrize("suffix", ["cls", "json"])
def test_members_are_decoded_as_lists_are(suffix):
    def write(encoding, names):
        texts = names if suffix == "cls" else [f'{{"label": "{name}"}}' for name in names]
        members = {f"{n}.{suffix}": text.encode(encoding) for n, text in enumerate(texts)}
        return write_archive("a.tar", members | {"0.jpg": JPEG, "1.jpg": JPEG})

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert dataset(write(encoding, ["猫", "狗"])).class_names == ("狗", "猫")
    assert "is not Unicode" in refusal(write("gbk", ["猫", "狗"]))
    Path("map.txt").write_text("owl\nmöwe\n")
    assert labels(write("cp1252", ["möwe", "owl"]), class_map=Path("map.txt")) == {"0.jpg": 1, "1.jpg": 0}


def test_json_without_labels_leaves_them_to_the_folders_and_a_list_comes_first():
    members = {"b/1.jpg": JPEG, "b/1.json": '{"shapes": []}', "a/1.jpg": JPEG, "a/1.json": "{}"}
    assert labels(write_archive("a.zip", members)) == {"a/1.jpg": 0, "b/1.jpg": 1}
    Path("list.txt").write_text("val-1.tar/3.jpg 7\n4.jpg 8\n")
    assert labels(shards("cls", str), labels=Path("list.txt")) == {"val-1.tar/3.jpg": 7, "val-0.tar/4.jpg": 8}


def test_parquets_class_names_meet_class_maps_and_wordnet():
    def of(names, **options):
        write_parquet("a.parquet", [JPEG] * 3, label=[0, 1, 2], names={"label": names})
        if "\n" in options.get("class_map", ""):
            Path("map.txt").write_text(options["class_map"])
            options["class_map"] = Path("map.txt")
        found = dataset("a.parquet", **options)
        return [(record.label, found.class_names[record.label]) for record in found.records]

    assert of("zyx") == [(0, "z"), (1, "y"), (2, "x")]
    assert of("zyx", label_offset=1) == [(1, "z"), (2, "y"), (3, "x")]
    assert of("zyx", class_map="x\ny\nz\n") == [(2, "z"), (1, "y"), (0, "x")]
    assert of(["1", "10", "2"], class_map="1\n2\n10\n") == [(0, "1"), (2, "10"), (1, "2")]
    assert of(["crane", "owl", "crane2"], class_map="crane\nowl\ncrane\n")[2] == (2, "crane")
    assert of([ALP, TENCH, SNAKE]) == [(970, ALP), (0, TENCH), (65, SNAKE)]
    assert of([ALP, TENCH, SNAKE], class_map="folders") == [(0, ALP), (1, TENCH), (2, SNAKE)]
    with pytest.raises(BinfeedError, match="z is not a class of map"):
        of("zyx", class_map="a\nb\nc\n")
    with pytest.raises(BinfeedError, match="label 2 is outside 0 to 1"):
        of("zy")


def test_parquets_columns(capsys):
    names = {"fine_label": "abc", "coarse_label": "xy"}
    columns = {"fine_label": [2, 1], "coarse_label": [0, 1], "mask": [JPEG, b"x"], "fold": [3, 4]}
    write_parquet("a.parquet", [photo(1), photo(2)], paths=["/x/b.jpg", "a.jpg"], names=names, **columns)
    assert "--file-column one of image, mask" in refusal("a.parquet")
    assert "name it with --label-column" in refusal("a.parquet", file_column="image")
    by_number = {"file_column": "1", "label_column": "2"}
    assert "--where fold=VALUE" in refusal("a.parquet", **by_number)
    assert labels("a.parquet", **by_number, where=["fold=3", "fold=4"]) == {"b.jpg": 2, "a.jpg": 1}
    assert labels("a.parquet", file_column="mask", label_column="coarse_label", where=["fold=4"]) == {"1": 1}
    write_parquet(
        "test.parquet", [JPEG, photo(1)], paths=["a.jpg"] * 2, label=[-1, -1], names={"label": "ab"}
    )
    assert labels("test.parquet") == {"0": None, "1": None}
    assert "withheld" in capsys.readouterr().err
    write_parquet("words.parquet", [JPEG] * 2, label=["dog", "cat"])
    assert labels("words.parquet") == {"0": 1, "1": 0}
    Path(hub_parquet(), "validation-00001-of-00002.parquet").write_bytes(Path("test.parquet").read_bytes())
    assert "has other columns or classes" in refusal("data")


def test_a_parquet_column_cls_is_the_label_unless_another_is_called_so():
    assert labels(write_parquet("a.parquet", PICTURES[:2], cls=[5, 3], width=[7, 8])) == {"0": 5, "1": 3}
    assert labels(write_parquet("b.parquet", PICTURES[:2], cls=[5, 3], label=[1, 0])) == {"0": 1, "1": 0}


@pytest.mark.parametrize("wrap", [bytes, lambda data: {"bytes": data, "path": None}])
def test_parquet_with_lists_of_pictures(wrap):
    import pyarrow.parquet

    def write(counts):
        pictures = [[wrap(PICTURES[row])] * count for row, count in enumerate(counts)]
        pyarrow.parquet.write_table(
            pyarrow.table({"pictures": pictures, "tags": [["a"], ["b"]]}), "a.parquet"
        )
        return "a.parquet"

    assert contents(write([1, 1])) == {"0": PICTURES[0], "1": PICTURES[1]}
    assert "rows with several pictures" in refusal(write([1, 2]))
    with pytest.raises(BrokenSampleError, match="holds no bytes"):
        contents(write([1, 0]))
    write_parquet("b.parquet", PICTURES[:1], masks=[[wrap(JPEG)] * 2])
    assert contents("b.parquet") == {"0": PICTURES[0]}


@pytest.mark.parametrize("room", [1, 1 << 20])
def test_a_row_group_gives_its_rows_in_any_order(room, monkeypatch):
    monkeypatch.setattr(parquet, "_WAITING_BYTES", room)
    pictures = [b"%d" % row for row in range(90)]
    source = open_source(write_parquet("a.parquet", pictures, rows_in_group=50))
    rows = random.Random(0).choices(range(90), k=200)
    with ThreadPoolExecutor(3) as pool:
        read = pool.map(source.store.read, [source.files.files[row] for row in rows])
    assert list(read) == [pictures[row] for row in rows]
