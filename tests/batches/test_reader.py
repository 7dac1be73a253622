import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from binfeed import BinfeedError, open_batches
from tests.support.sets import write_arrays

OUT = Path("set")
MANIFEST = OUT / ".binfeed/manifest.json"
DATA = np.arange(1, 61, dtype=np.float32).reshape(10, 2, 3)
LABELS = list(range(10, 20))


@pytest.fixture
def batches():
    write_arrays(OUT, DATA, LABELS)
    return open_batches("set")


def test_a_set_is_a_sequence_of_its_real_rows(batches):
    assert (len(batches), batches.sample_count, batches.sample_shape) == (3, 10, (2, 3))
    np.testing.assert_array_equal(np.concatenate([batch.data for batch in batches]), DATA)
    assert (batches[-1].labels.tolist(), batches[-1].sources) == ([18, 19], ("8", "9"))
    assert not batches[0].data.flags.writeable
    with pytest.raises(IndexError):
        batches[3]


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("tail", ["pad", "short"])
def test_read_regroups_to_any_batch_size(dtype, tail):
    batches = write_arrays(OUT, DATA.astype(dtype), LABELS, tail=tail)
    for size in (1, 3, 4, 5, 8, 10, 64):
        read = list(batches.read(size))
        assert [batch.labels.tolist() for batch in read] == [
            LABELS[at : at + size] for at in range(0, 10, size)
        ]
        data = np.concatenate([batch.data for batch in read])
        np.testing.assert_array_equal(data, DATA.astype(dtype), strict=True)


def test_changing_a_batch_does_not_change_the_set(batches):
    next(batches.read()).labels[:] = 0
    assert batches.labels.tolist() == LABELS


def test_a_set_without_labels():
    batches = write_arrays(OUT, DATA)
    assert batches.labels is batches[0].labels is None


def test_a_moved_set_is_the_same_set(batches):
    OUT.rename("elsewhere")
    assert open_batches("elsewhere").identity == batches.identity


@pytest.mark.parametrize("offset", [0, 95], ids=["sample", "padding"])
def test_read_notices_a_changed_byte(batches, offset):
    with (OUT / "test_2.bin").open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff")
    with pytest.raises(BinfeedError, match=r"test_2\.bin is damaged: its checksum"):
        list(batches.read(3))


def test_every_bad_file_is_named(batches):
    (OUT / "test_0.bin").unlink()
    os.truncate(OUT / "test_1.bin", 5)
    (OUT / "test_2.bin").rename("outside.bin")
    (OUT / "test_2.bin").symlink_to("../outside.bin")
    with pytest.raises(BinfeedError) as error:
        open_batches(OUT)
    assert str(error.value).splitlines()[:4] == [
        "set has 3 bad files:",
        "  test_0.bin  missing",
        "  test_1.bin  truncated: 5 bytes, not 96",
        "  test_2.bin  damaged: a link or a folder, not a plain file",
    ]
    for index in range(3):
        with pytest.raises(BinfeedError, match=f"test_{index}.bin is "):
            batches[index]


@pytest.mark.usefixtures("batches")
def test_what_is_not_a_finished_set_is_explained():
    for remove, message in [
        (MANIFEST.unlink, "is unfinished"),
        (lambda: shutil.rmtree(MANIFEST.parent), "is not a batch set"),
        (lambda: shutil.rmtree(OUT), "does not exist"),
    ]:
        remove()
        with pytest.raises(BinfeedError, match=message):
            open_batches(OUT)


@pytest.mark.usefixtures("batches")
@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"{}", b"null", b"\xff\x00", b"[" * 100_000], ids=len)
def test_an_unparsable_manifest_is_damaged(text):
    MANIFEST.write_bytes(text)
    with pytest.raises(BinfeedError, match=r"manifest\.json is damaged"):
        open_batches(OUT)


@pytest.mark.usefixtures("batches")
def test_a_missing_or_mistyped_field_is_damage():
    stored = json.loads(MANIFEST.read_text())
    for name in stored.keys() - {"written_by"}:
        without = {key: value for key, value in stored.items() if key != name}
        for damaged in (without, *(stored | {name: value} for value in (None, -1, 1.5))):
            MANIFEST.write_text(json.dumps(damaged))
            with pytest.raises(BinfeedError, match="is damaged"):
                open_batches(OUT)


@pytest.mark.usefixtures("batches")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2, and this binfeed reads up to format 1"),
        ('"rows": 2', '"rows": 3', "do not add up to its identity"),
        ("NCHW", "NHWC", "do not add up to its identity"),
        ("test_1.bin", "test_0.bin", "listed twice"),
        *(
            ("test_1.bin", name, "is not the name of a .bin file in the set")
            for name in ("../x.bin", "/x.bin", r"a\\x.bin", "..", "", r"\u0000.bin", r"\ud800.bin", "x.txt")
        ),
    ],
)
def test_an_edited_manifest_is_refused(old, new, message):
    MANIFEST.write_text(MANIFEST.read_text().replace(old, new))
    with pytest.raises(BinfeedError, match=message):
        open_batches(OUT)


def test_an_edited_label_is_noticed(batches):
    samples = OUT / ".binfeed/samples.jsonl"
    samples.write_text(samples.read_text().replace("12", "13"))
    with pytest.raises(BinfeedError, match=r"samples\.jsonl is damaged"):
        batches[0]
