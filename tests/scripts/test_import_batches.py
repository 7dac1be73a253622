"""import-batches, on files as the old scripts and a firmware's dump have them."""

from pathlib import Path

import numpy as np
import pytest

import binfeed
from binfeed.batches.format import Record
from binfeed.reports.pictures import sample_pictures
from binfeed.verdict.run_folder import read_run
from tests.support.runs import figure_of
from tests.support.sets import snapshot, write, write_arrays

DATA = np.random.default_rng(0).standard_normal((23, 3, 4, 5)).astype(np.float32)
LABELS = [number % 3 for number in range(23)]
NAMES = [f"c{label}/im{number}.jpg" for number, label in enumerate(LABELS)]
SHAPE = ("--shape", "3,4,5")


@pytest.fixture
def imported(run):
    Path("theirs").mkdir()

    def call(*flags, ok=True):
        before = snapshot(Path("theirs"))
        result = run("import-batches", "theirs", "-o", "new", *flags, ok=ok)
        assert snapshot(Path("theirs")) == before
        assert Path("new").exists() == ok
        return binfeed.open_batches("new") if ok else " ".join(result.stderr.split())

    return call


@pytest.fixture
def like():
    records = [Record(name, label, 0, 0) for name, label in zip(NAMES, LABELS, strict=True)]
    write(Path("set"), [*records, Record("bad.jpg", 0, 0, 0)], exclude=["bad.jpg"], class_names=tuple("abc"))
    return ("--like", "set")


def write_batches(data=DATA, size=2, name="test_{}.bin", pad=False):
    for number, first in enumerate(range(0, len(data), size)):
        rows = np.resize(data[first:], (size, *data.shape[1:])) if pad else data[first : first + size]
        path = Path("theirs", name.format(number))
        np.save(path, rows) if path.suffix == ".npy" else rows.tofile(path)


def tensors(batch_set):
    return np.concatenate([batch.data for batch in batch_set.read()])


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(("size", "name"), [(1, "{}.raw"), (2, "test_{}.bin"), (5, "b{}.npy")])
def test_batches_take_a_set_s_samples_and_labels(imported, like, size, name, pad):
    write_batches(size=size, name=name, pad=pad)
    new = imported(*like)
    assert np.array_equal(tensors(new), DATA)
    assert (list(new.sources), new.labels.tolist(), new.class_names) == (NAMES, LABELS, tuple("abc"))
    assert list(new.skipped) == ["bad.jpg"]


@pytest.mark.parametrize("name", ["im{1}.bin", "im{1}.jpg.raw", "c{0}/im{1}.bin", "c{0}_im{1}.bin"])
def test_a_file_a_sample_is_paired_by_its_name(imported, like, name):
    for number, row in enumerate(DATA):
        (path := Path("theirs", name.format(number % 3, number))).parent.mkdir(exist_ok=True)
        row.tofile(path)
    path.rename(stray := path.with_stem("stray"))
    assert "None is for c1/im22.jpg. The set has no sample for" in imported(*like, ok=False)
    stray.rename(path)
    assert np.array_equal(tensors(imported(*like)), DATA)


@pytest.mark.parametrize(
    ("data", "name", "reason"),
    [
        (DATA.astype(np.float64), "{}.bin", "0.bin holds float64"),
        (DATA.astype(np.float64) / 3, "{}.bin", "0.bin holds float64"),
        (DATA.round().astype(np.float64), "{}.bin", "0.bin holds float64"),
        (DATA.astype(np.float64), "{}.npy", "0.npy float64[2,3,4,5]"),
        (DATA.transpose(0, 2, 3, 1), "{}.npy", "0.npy float32[2,4,5,3]"),
        (DATA[..., :4], "{}.bin", "0.bin 384 bytes"),
    ],
)
def test_another_type_or_size_is_refused_by_name(imported, like, data, name, reason):
    write_batches(data, name=name)
    assert reason in imported(*like, ok=False)
    assert reason in imported(*SHAPE, ok=False)


def test_too_few_or_too_many_samples_are_refused(imported, like):
    write_batches(DATA[:22])
    assert "None is for c1/im22.jpg" in imported(*like, ok=False)
    write_batches(np.resize(DATA, (26, 3, 4, 5)))
    assert "no sample for test_11.bin[1], test_12.bin[0]" in imported(*like, ok=False)


def test_volo_s_label_file_marks_the_padding(imported):
    write_batches(pad=True)
    padded = [*LABELS, -1]
    lines = [f"test_{number}.bin {padded[2 * number]} {padded[2 * number + 1]} \n" for number in range(12)]
    Path("labels.txt").write_text("".join([*lines[1:], "test_12.bin 0 0 \n"]))
    said = imported(*SHAPE, "--labels", "labels.txt", ok=False)
    assert "test_0.bin 2 samples, and 0 labels test_12.bin there is no such file" in said
    Path("labels.txt").write_text("".join(lines))
    new = imported(*SHAPE, "--labels", "labels.txt")
    assert (new.labels.tolist(), new.batch_size, new.sources[21]) == (LABELS, 2, "test_10.bin[1]")
    assert np.array_equal(tensors(new), DATA)
    (picture,) = sample_pictures(new, [0])
    assert (picture.min(), picture.max()) == (0, 255)


@pytest.mark.parametrize(
    ("size", "name", "line"),
    [
        (1, "im{}.bin", "im{0}.JPEG {1}"),
        (1, "im{}.npy", "im{0}.npy,{1}"),
        (1, "cat.{}.bin", "cat.{0}.jpg {1}"),
        (1, "cat.{}.JPEG.bin", "cat.{0} {1}"),
        (2, "{}.bin", "{1}"),
        (2, "{}.bin", "a {0}.jpg {1}"),
    ],
)
def test_a_list_labels_files_or_rows(imported, size, name, line):
    write_batches(size=size, name=name)
    lines = [line.format(*each) for each in enumerate(LABELS)]
    Path("list").write_text("\n".join(["name,label", *(reversed(lines) if size == 1 else lines)]))
    assert imported(*SHAPE, "--labels", "list").labels.tolist() == LABELS


def test_old_video_batches_are_labelled_by_their_names_and_scored(run, imported):
    videos = np.resize(DATA, (5, 3, 3, 2, 4, 5))
    for name, rows in {"bin0-1_3_1": videos[:2], "bin2-3_0_2": videos[2:4], "bin4-5_1": videos[4:]}.items():
        rows.tofile(f"theirs/{name}.bin")
    new = imported("--shape", "3,3,2,4,5")
    assert new.labels.tolist() == [3, 1, 0, 2, 1]
    assert np.array_equal(tensors(new), videos)
    np.save("views.npy", np.eye(4, dtype="f4")[new.labels].repeat(3, axis=0))
    run("score", "views.npy", "--batches", "new", "-o", "run")
    assert figure_of(read_run(Path("run")).run.results[0]) == 1
    run("rebatch", "new", "-o", "bs3", "--batch-size", 3)
    run("verify-dataset", "bs3")


def test_a_short_file_before_the_last_is_refused(imported, like):
    write_batches(pad=True)
    DATA[0].tofile("theirs/test_3.bin")
    assert "test_3.bin 1 sample" in imported(*SHAPE, ok=False)
    assert "test_3.bin 1 sample" in imported(*like, ok=False)


@pytest.mark.parametrize("padding", [0 * DATA[:2], DATA[:2], DATA[[22, 22]], DATA[18:20]])
def test_a_list_of_rows_ends_where_the_padding_begins(imported, padding):
    write_batches(np.concatenate([DATA, padding]), size=5)
    for wrong in ([0, *LABELS], LABELS[:-1]):
        Path("list").write_text("\n".join(map(str, wrong)))
        assert "hold 23 samples and then 2 rows" in imported(*SHAPE, "--labels", "list", ok=False)
    Path("list").write_text("\n".join(map(str, LABELS)))
    assert np.array_equal(tensors(imported(*SHAPE, "--labels", "list")), DATA)


def test_like_tells_samples_from_padding(run, imported, like):
    write_batches(np.concatenate([DATA[:1] + 1, DATA]))
    assert "no sample for test_11.bin[1]" in imported(*like, ok=False)
    Path("lone").mkdir()
    np.concatenate([DATA[1:], 0 * DATA[:2]]).tofile("lone/all.bin")
    lone = ["import-batches", "lone", "-o", "new", *like]
    assert "all.bin[22] is zeros" in run(*lone, ok=False).stderr
    assert "Accepted padding: all.bin[22]" in run(*lone, "--accept", "padding").stdout


def test_a_last_sample_that_repeats_in_the_set_too_is_no_padding(imported):
    data = DATA[[0, 1, 2, 0]]
    write_arrays(Path("set"), data, [0, 1, 2, 0])
    write_batches(data)
    assert np.array_equal(tensors(imported("--like", "set")), data)


def test_files_named_after_no_sample_are_a_doubt(imported, like):
    write_batches(size=1, name="x{}.bin")
    assert "No sample of set is named like x0.bin" in imported(*like, ok=False)
    Path("list").write_text("".join(f"{name} {label}\n" for name, label in zip(NAMES, LABELS, strict=True)))
    assert "--accept pairing" in imported(*SHAPE, "--labels", "list", ok=False)
    assert [caveat.name for caveat in imported(*like, "--accept", "pairing").caveats] == ["pairing"]


def test_numbers_that_may_be_names_or_an_order_are_a_doubt(imported):
    write(Path("set"), [Record(name, 0, 0, 0) for name in ("a/1.jpg", "b/0.jpg")])
    write_batches(DATA[:2], size=1, name="{}.bin")
    assert "may be their order" in imported("--like", "set", ok=False)
    assert np.array_equal(tensors(imported("--like", "set", "--accept", "pairing")), DATA[[1, 0]])


def test_files_that_link_into_the_output_are_not_replaced(run):
    write(Path("new"))
    Path("theirs").mkdir()
    Path("theirs/0.bin").symlink_to("../new/test_0.bin")
    before = snapshot(Path("new"))
    assert "is a link" in run("import-batches", "theirs", "-o", "new", *SHAPE, "--overwrite", ok=False).stderr
    assert snapshot(Path("new")) == before


def test_the_originals_and_the_set_are_never_written_to(run, imported, like):
    write_batches()
    for out in ("theirs", "theirs/new", "set"):
        assert "inside" in run("import-batches", "theirs", "-o", out, *like, "--overwrite", ok=False).stderr
    assert "either --like" in imported(ok=False)


def test_padding_that_nothing_tells_from_samples_is_a_doubt(run):
    Path("theirs").mkdir()
    write_batches(size=4, pad=True)
    assert (
        "ends in 1 row of zeros or repeats"
        in run("import-batches", "theirs", "-o", "new", *SHAPE, ok=False).stderr
    )


def test_repeats_in_a_lone_file_are_samples(imported):
    write_batches(DATA[[0, 1, 2, 3, 4, 4]], size=6)
    assert imported(*SHAPE).sample_count == 6
