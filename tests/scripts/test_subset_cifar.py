import errno
import os
import pickle
import pickletools
import shutil
from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.core.locks import locked
from tests.support import cifar

TEN, HUNDRED = cifar.cifar10_files(), cifar.cifar100_files()
OUT = Path("pickle-cifar-10")


@pytest.fixture(autouse=True)
def source(_own_working_folder):
    return cifar.write_pickles(Path("cifar-10-batches-py"), TEN)


def contents(folder=OUT):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_subset(images, labels, classes, size, folder=OUT):
    names = [f"data_batch_{index}.pkl" for index in range(classes)]
    assert set(contents(folder)) == set(names)
    found = []
    for name in names:
        rows = pickle.loads(Path(folder, name).read_bytes())
        assert (rows.shape, rows.dtype) == ((size, 2), object)
        assert {(image.shape, image.dtype.name, type(label)) for image, label in rows} == {
            ((3072,), "uint8", int)
        }
        assert np.ptp(np.bincount(list(rows[:, 1]), minlength=classes)) <= 1
        found += [(label, image.tobytes()) for image, label in rows]
    firsts = [(n, image.tobytes()) for n in range(classes) for image in images[np.equal(labels, n)][:size]]
    assert sorted(found) == sorted(firsts)


def test_the_defaults_give_ten_files_of_a_hundred(run, source):
    shutil.rmtree(source)
    cifar.write_pickles(source, files := cifar.cifar10_files(rows=220))
    assert "1,000 CIFAR-10 train images, 100 of each class" in run("subset-cifar").stdout
    assert_subset(*cifar.split_of(files, "train"), 10, 100)


@pytest.mark.parametrize(("split", "size"), [("train", 1), ("train", 7), ("train", 15), ("test", 3)])
def test_the_first_of_each_class_in_balanced_files(run, split, size):
    run("subset-cifar", "--chunk_size", size, "--split", split)
    assert_subset(*cifar.split_of(TEN, split), 10, size)


def test_only_the_seed_changes_the_bytes(run):
    run("subset-cifar", "--chunk_size", 7)
    archive = cifar.pack(cifar.write_binary(Path("binary"), TEN), Path("binary.tar.gz"))
    run("subset-cifar", "--chunk_size", 7, "--input_dir", archive, "-o", "same", "--seed", 0)
    run("subset-cifar", "--chunk_size", 7, "-o", "other", "--seed", 1)
    assert contents("same") == contents()
    first, other = (np.load(Path(f, "data_batch_0.pkl"), allow_pickle=True) for f in (OUT, "other"))
    assert list(first[:, 1]) != list(other[:, 1])
    assert_subset(*cifar.split_of(TEN, "train"), 10, 7, "other")


def test_python_2_and_numpy_1_know_every_opcode_and_name(run):
    run("subset-cifar", "--chunk_size", 2)
    operations = list(pickletools.genops(contents()["data_batch_0.pkl"]))
    assert max(opcode.proto for opcode, _, _ in operations) == 2
    names = {name for opcode, name, _ in operations if opcode.name == "GLOBAL"}
    assert names == {"numpy ndarray", "numpy dtype", "_codecs encode"}


def test_a_smaller_run_removes_stale_files_and_keeps_others(run):
    hundred = (
        "subset-cifar",
        "--input_dir",
        cifar.write_pickles(Path("hundred"), HUNDRED),
        "--chunk_size",
        2,
    )
    run(*hundred)
    assert_subset(*cifar.split_of(HUNDRED, "train", "fine_labels"), 100, 2)
    (OUT / "data_batch_1.pkl.bak").write_text("mine")
    assert "Removed 80 files" in run(*hundred, "--cifar-labels", "coarse").stdout
    (OUT / "data_batch_1.pkl.bak").unlink()
    assert_subset(*cifar.split_of(HUNDRED, "train", "coarse_labels"), 20, 2)


def test_a_subset_is_a_source_unless_files_are_mixed_or_lost(run):
    run("subset-cifar", "--chunk_size", 3, "--split", "test")
    again = ("subset-cifar", "--input_dir", OUT, "--chunk_size", 3)
    assert "test images" in run(*again, "-o", "again", "--seed", 1).stdout
    assert_subset(*cifar.split_of(TEN, "test"), 10, 3, "again")
    assert "its own source" in run(*again, ok=False).stderr
    shutil.copy("again/data_batch_4.pkl", OUT)
    (OUT / "data_batch_9.pkl").unlink()
    message = run(*again, "-o", "third", ok=False).stderr
    assert "data_batch_4.pkl  it is of another run" in message
    assert "data_batch_9.pkl  it is missing" in message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--chunk_size", 16], "Use --chunk_size 15 or less"),
        (["--chunk_size", 10**30], "0 (airplane)    15 images"),
        (["--chunk_size", 0], "not in the range"),
        (["--chunksize", 5], "No such option"),
        (["--input_dir", "nowhere"], "nowhere does not exist"),
        (["--input_dir", "."], "holds no CIFAR files"),
    ],
)
def test_errors_name_the_cause_and_write_nothing(run, flags, words):
    Path("notes.txt").touch()
    assert words in run("subset-cifar", *flags, ok=False).stderr
    assert not OUT.exists()


def test_what_was_accepted_of_the_source_reaches_the_subsets_sets(run, source):
    (source / "data_batch_5").unlink()
    assert "--accept missing-shards" in run("subset-cifar", "--chunk_size", 2, ok=False).stderr
    advice = run("subset-cifar", "--chunk_size", 2, "--accept", "missing-shards").stdout.split(
        "Next: binfeed"
    )
    run(*advice[1].split())
    assert "only 4 of the usual 5" in open_batches("out/cifar10").caveats[0].text


def test_no_command_is_advised_that_would_read_the_whole_dataset(run, source):
    assert "Next" not in run("subset-cifar", "--chunk_size", 2, "-o", source).stdout


def test_two_runs_do_not_write_to_one_folder(run):
    OUT.mkdir()
    with locked(OUT, OUT, os.O_RDONLY):
        assert "Another run" in run("subset-cifar", "--chunk_size", 2, ok=False).stderr
    assert not contents()


def test_files_of_others_are_never_replaced(run):
    OUT.mkdir()
    (OUT / "data_batch_3.pkl").write_bytes(b"mine")
    assert (
        "data_batch_3.pkl exists, and is not part of a subset"
        in run("subset-cifar", "--chunk_size", 2, ok=False).stderr
    )
    assert contents() == {"data_batch_3.pkl": b"mine"}


def test_a_full_disk_leaves_the_earlier_subset(run, monkeypatch):
    run("subset-cifar", "--chunk_size", 2)
    before, room, write = contents(), iter(range(6)), Path.write_bytes

    def write_until_full(path, data):
        write(path, data)
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert "data_batch_6.pkl: No space" in run("subset-cifar", "--chunk_size", 3, ok=False).stderr
    assert contents() == before
