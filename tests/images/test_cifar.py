import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.core.doubts import DoubtError, accepting
from binfeed.core.errors import BinfeedError
from binfeed.data.images.cifar import archive
from binfeed.data.images.cifar.reader import read_cifar
from tests.support import cifar
from tests.support.cifar import pack, python3_pickle, split_of, write_binary, write_pickles

TEN, HUNDRED = cifar.cifar10_files(), cifar.cifar100_files()
FORMS = {
    "python 2": write_pickles,
    "text keys": lambda folder, files: write_pickles(folder, files, python3_pickle(5)),
    "bytes keys": lambda folder, files: write_pickles(folder, files, python3_pickle(2, str.encode)),
    "binary": write_binary,
    "python 2 archive": lambda folder, files: pack(write_pickles(folder, files), Path("a.tar.gz")),
    "binary archive": lambda folder, files: pack(write_binary(folder, files), Path("a.tgz")),
}


def read(path, split="train", labels=None):
    return read_cifar(Path(path), split, labels, prefer="train")


def assert_holds(data, images, labels):
    records, pixels = data.dataset().records, data.images()
    assert [record.label for record in records] == labels
    assert b"".join(pixels.planes(record.source).data for record in records) == images.tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_cifar_10_reads_alike(form):
    path = FORMS[form](Path("ten"), TEN)
    for split in ("train", "test"):
        assert_holds(read(path, split), *split_of(TEN, split))
    dataset = read(path).dataset()
    assert dataset.records[31].source == "data_batch_2#1"
    assert list(dataset.class_names) == cifar.NAMES_10


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_cifar_100_reads_alike(form):
    path = FORMS[form](Path("hundred"), HUNDRED)
    assert archive.is_cifar(path)
    for kind, names in (("fine", cifar.FINE_NAMES), ("coarse", cifar.COARSE_NAMES)):
        data = read(path, "test", kind)
        assert_holds(data, *split_of(HUNDRED, "test", f"{kind}_labels"))
        assert (data.name, list(data.class_names)) == ("CIFAR-100", names)


@pytest.mark.parametrize("convert", [np.array, lambda labels: list(np.array(labels, "u1")), tuple])
def test_labels_as_people_save_them(convert):
    batch = TEN["test_batch"] | {"labels": convert(TEN["test_batch"]["labels"])}
    path = write_pickles(Path("ten"), {"test_batch": batch}, pickle.dumps)
    assert_holds(read(path, None), *split_of(TEN, "test"))


def test_backups_and_hidden_files_are_not_data():
    folder = write_pickles(Path("root/cifar-10-batches-py"), TEN)
    for name in ("data_batch_1.bak", "._data_batch_1", "data_batch_1 (1)", "old_data_batch_1"):
        shutil.copy(folder / "test_batch", folder / name)
    for path in (folder, pack(folder, Path("root/cifar-10-python.tar.gz")), "root"):
        assert_holds(read(path), *split_of(TEN, "train"))
        assert read(path).dataset().ignored == {"other file": 3}


def test_a_folder_of_images_with_a_file_called_test_is_not_cifar():
    Path("pets/cat").mkdir(parents=True)
    Path("pets/test").touch()
    assert not archive.is_cifar(Path("pets"))


def changed(**values):
    return pickle.dumps(TEN["data_batch_3"] | values)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (cifar.python2_pickle(TEN["data_batch_3"])[:5000], "truncated after 5,000 bytes"),
        (b"", "truncated after 0 bytes"),
        (b"<html>", "is no pickle"),
        (changed(labels=[0] * 29), "30 rows and 29 labels"),
        (changed(labels=[0] * 29 + [10]), "row 29 has the label 10, outside 0 to 9"),
        (changed(labels=[1 << 70] * 30), "more than 64 bits"),
        (changed(labels=[0.5] * 30), "not whole numbers"),
        (changed(data=np.zeros((30, 3072), "f4")), r"float32 \(30, 3072\)"),
        (changed(data=np.zeros((30, 32, 32, 3), "u1")), "not rows of 3,072"),
        (pickle.dumps({"data": 1}), "no 'labels'"),
        (pickle.dumps(np.array([(np.zeros(3072, "u1"), 0)] * 999, object)), "claims 999 images"),
        (None, "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(contents, words):
    path = write_pickles(Path("ten"), TEN) / "data_batch_3"
    path.unlink() if contents is None else path.write_bytes(contents)
    with pytest.raises(BinfeedError, match=f"data_batch_3 .*{words}"):
        read("ten")
    assert_holds(read("ten", "test"), *split_of(TEN, "test"))


def test_cut_binary_files_and_absent_last_files_are_doubts(run):
    path = write_binary(Path("ten"), TEN) / "data_batch_2.bin"
    Path("ten/data_batch_5.bin").unlink()
    path.write_bytes(path.read_bytes()[:-3073])
    with pytest.raises(DoubtError, match="only 4 of the usual 5"):
        read("ten").require_whole()
    with accepting(["missing-shards"]):
        assert "29 images in data_batch_2.bin, not 30" in read("ten").require_whole()[1].text
    assert "Checked 1" in run("verify-dataset", "ten", ok=False).stdout
    command = ("preprocess-images", "ten", "--overwrite", "-o", "set")
    run(*command)  # the test split is whole
    assert "--accept missing-shards" in run(*command, "--split", "train", ok=False).stderr
    run(*command, "--split", "train", "--accept", "missing-shards")
    assert [caveat.name for caveat in open_batches("set").caveats] == ["missing-shards"] * 2
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BinfeedError, match=r"data_batch_2\.bin .*truncated"):
        read("ten")


def test_a_damaged_archive_is_refused():
    path = pack(write_pickles(Path("ten"), TEN), Path("a.tar.gz"))
    whole = path.read_bytes()
    flipped = whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:]
    for data in (whole[:50_000], whole[:-4], flipped, b"<html>", b""):
        path.write_bytes(data)
        with pytest.raises(BinfeedError, match=r"a\.tar\.gz cannot be read: (cut short|damaged|not a plain)"):
            read(path)


def test_too_much_data_is_refused_unread(monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 100_000)
    for path in (write_pickles(Path("ten"), TEN), pack(Path("ten"), Path("a.tar.gz"))):
        with pytest.raises(BinfeedError, match=r"up to 100\.0 kB"):
            read(path)


def test_what_is_not_there_cannot_be_chosen():
    write_pickles(Path("ten"), {"test_batch": TEN["test_batch"]})
    with pytest.raises(BinfeedError, match="no train split"):
        read("ten")
    with pytest.raises(BinfeedError, match="one kind of label"):
        read("ten", "test", "coarse")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_class_names_are_read_in_any_encoding_that_lists_may_have(encoding):
    folder, names = write_binary(Path("ten"), TEN), ["aéroplane", *cifar.NAMES_10[1:]]
    (folder / "batches.meta.txt").write_text("\r\n".join(names), encoding)
    assert list(read(folder).class_names) == names
