import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from binfeed import BinfeedError, open_batches
from binfeed.batches import batch_file
from binfeed.batches.format import Record, Skipped
from binfeed.batches.options import WriteOptions
from binfeed.batches.writer import write_set
from binfeed.core.execution import resources as memory
from tests.support.sets import Samples, records, sample, settings, snapshot, write

OUT = Path("set")
BROKEN = ("c1/1.jpg", "c2/8.jpg")


@hypothesis_settings(max_examples=40)
@given(
    count=st.integers(7, 20),
    batch_size=st.integers(1, 7),
    tail=st.sampled_from(["pad", "short", "drop"]),
    dtype=st.sampled_from(["float32", "float16", "uint8"]),
    buffer_bytes=st.integers(1, 1000),
    workers=st.integers(1, 4),
)
def test_files_hold_the_samples_in_order(
    tmp_path_factory, count, batch_size, tail, dtype, buffer_bytes, workers
):
    folder = tmp_path_factory.mktemp("set")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_file, "_BUFFER_BYTES", buffer_bytes)
        write(folder, count, batch_size=batch_size, tail=tail, dtype=dtype, workers=workers)

    rows = [sample(record, dtype=dtype) for record in records(count)]
    if tail == "pad":
        rows += [np.zeros_like(rows[0])] * (-count % batch_size)
    if tail == "drop":
        rows = rows[: count - count % batch_size]
    expected = {
        f"test_{first // batch_size}.bin": np.stack(rows[first : first + batch_size]).tobytes()
        for first in range(0, len(rows), batch_size)
    }
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == expected


def test_metadata_is_format_1():
    write(OUT, 5, class_names=("a", "b", "c"), versions={"pillow": "1"})

    manifest = json.loads((OUT / ".binfeed/manifest.json").read_text())
    samples = (OUT / ".binfeed/samples.jsonl").read_bytes()
    checksums = [xxhash.xxh3_128_hexdigest((OUT / f"test_{index}.bin").read_bytes()) for index in (0, 1)]
    assert manifest.pop("written_by").startswith("binfeed ")
    assert manifest.pop("identity") == open_batches(OUT).identity
    assert manifest == {
        "format": 1,
        "sample_shape": [3, 4, 5],
        "dtype": "float32",
        "layout": "NCHW",
        "batch_size": 4,
        "tail": "pad",
        "recipe": {"kind": "test"},
        "class_names": ["a", "b", "c"],
        "versions": {"pillow": "1"},
        "demo": False,
        "skipped": [],
        "batches": [
            {"file": "test_0.bin", "rows": 4, "checksum": checksums[0]},
            {"file": "test_1.bin", "rows": 1, "checksum": checksums[1]},
        ],
        "samples_checksum": xxhash.xxh3_128_hexdigest(samples),
    }
    assert samples.splitlines()[4] == b'{"source": "c1/4.jpg", "label": 1}'


def test_the_whole_folder_is_the_same_for_any_workers_and_place():
    write(Path("one"), 50, Samples(BROKEN), workers=1, on_error="skip")
    write(Path("far/away"), 50, Samples(BROKEN), workers=5, on_error="skip")
    assert snapshot(Path("one")) == snapshot(Path("far/away"))


def test_identity_follows_tensors_and_labels_but_not_times():
    def identity(**changes):
        changed = [record._replace(**changes) for record in records(5)]
        return write(OUT, changed, existing="overwrite").batch_set.identity

    assert identity() == identity(mtime_ns=9)
    assert len({identity(), identity(label=0), identity(size=1)}) == 3


def test_the_current_folder_can_be_the_output():
    assert write(Path()).files_written == 3
    assert open_batches(".").sample_count == 10


def test_odd_sources_are_stored_as_they_are():
    sources = ("a\nb.jpg", "caf\udce9.jpg", 'é "\u2028.jpg')
    write(OUT, [Record(source, None, 1, 1) for source in sources])
    assert open_batches(OUT).sources == sources


def test_files_can_be_named_after_their_records():
    def by_labels(index, rows):
        return f"bin{index}_{'_'.join(str(row.label) for row in rows)}.bin"

    write_set(OUT, settings(), records(6), Samples(), WriteOptions(), file_name=by_labels)
    assert sorted(path.name for path in OUT.glob("*.bin")) == ["bin0_0_1_2_0.bin", "bin1_1_2.bin"]
    with pytest.raises(BinfeedError, match=r"were like bin0_0_1_2_0\.bin, now test_0\.bin"):
        write(OUT, 6)


def test_a_name_may_have_255_bytes_and_no_more():
    def write_named(name):
        return write_set(OUT, settings(), records(1), Samples(), WriteOptions(), file_name=lambda *_: name)

    with pytest.raises(BinfeedError, match="256 bytes long"):
        write_named("é" * 126 + ".bin")
    assert not OUT.exists()
    assert write_named("a" * 251 + ".bin").files_written == 1


@pytest.mark.parametrize(
    ("given_records", "choices", "message"),
    [
        (0, {}, "there are no images"),
        (3, {"tail": "drop"}, "a batch of 4 is more than the 3 images"),
        (1, {"exclude": ["c0/0.jpg"]}, "every image is left out"),
        (records(2) * 2, {}, "listed only once. Repeated: c0/0.jpg, c1/1.jpg"),
    ],
)
def test_impossible_plans_are_refused_before_any_work(given_records, choices, message):
    with pytest.raises(BinfeedError, match=message):
        write(OUT, given_records, **choices)
    assert not OUT.exists()


def test_what_is_left_out_is_recorded():
    written = write(OUT, 12, Samples(BROKEN), on_error="skip", exclude=["c0/3.jpg", "typo.jpg"], tail="drop")

    assert written.contents.skipped == (
        Skipped("c1/1.jpg", "truncated", "truncated after 101 bytes"),
        Skipped("c0/3.jpg", "excluded", "excluded on request"),
        Skipped("c2/8.jpg", "truncated", "truncated after 108 bytes"),
        Skipped("c2/11.jpg", "dropped", "in the short last batch"),
    )
    assert written.batch_set.sources == tuple(records(12)[kept].source for kept in (0, 2, 4, 5, 6, 7, 9, 10))


def test_stop_lists_every_broken_sample():
    with pytest.raises(BinfeedError) as error:
        write(OUT, 10, Samples(BROKEN))
    assert str(error.value) == (
        "2 of 10 images cannot be read:\n"
        "  c1/1.jpg  truncated after 101 bytes\n"
        "  c2/8.jpg  truncated after 108 bytes\n"
        "Fix them, or pass --on-error skip to leave them out."
    )
    with pytest.raises(BinfeedError, match="unfinished"):
        open_batches(OUT)
    assert not list(OUT.rglob("*.part"))


def test_a_long_list_of_broken_samples_is_not_cut_off():
    with pytest.raises(BinfeedError) as error:
        write(OUT, 60, Samples({record.source for record in records(60)}))
    assert str(error.value).count("truncated") == 60


@pytest.mark.parametrize(
    ("given_records", "broken", "choices", "count"),
    [
        (10, (), {}, 10),
        ([record._replace(mtime_ns=8) for record in records(10)], (), {}, 10),
        (10, BROKEN, {"on_error": "skip"}, 8),
        (10, BROKEN, {"exclude": BROKEN}, 8),
    ],
    ids=["made readable", "replaced", "skipped", "excluded"],
)
def test_each_way_out_of_a_failure_works_without_overwrite(given_records, broken, choices, count):
    with pytest.raises(BinfeedError, match="cannot be read"):
        write(OUT, 10, Samples(BROKEN))
    assert write(OUT, given_records, Samples(broken), **choices).batch_set.sample_count == count
    write(Path("fresh"), given_records, Samples(broken), **choices)
    assert snapshot(OUT) == snapshot(Path("fresh"))


def test_a_failure_after_screening_is_fatal_and_the_next_run_screens_again():
    class Unsuspecting(Samples):
        def check(self, record):
            pass

    with pytest.raises(BinfeedError, match=r"c1/1\.jpg passed the check, and now cannot be read"):
        write(OUT, 10, Unsuspecting(BROKEN[:1]), on_error="skip")
    assert list(write(OUT, 10, Samples(BROKEN[:1]), on_error="skip").batch_set.skipped) == ["c1/1.jpg"]


def test_skipping_everything_is_an_error_with_the_reasons():
    with pytest.raises(BinfeedError, match=r"every image is left out:\n  c0/0\.jpg  truncated"):
        write(OUT, 1, Samples(["c0/0.jpg"]), on_error="skip")


def test_a_failure_to_read_is_not_blamed_on_the_output():
    class Missing(Samples):
        def fill(self, record, row):
            Path(record.source).read_bytes()

    with pytest.raises(BinfeedError, match=r"Cannot read c0/0\.jpg: No such file"):
        write(OUT, 1, Missing())


class Ones(Samples):
    def fill(self, record, row):
        row.fill(1)


def test_memory_does_not_grow_with_the_batch():
    tracemalloc.start()
    try:
        write(OUT, 40, Ones(), sample_shape=(250_000,), batch_size=64, workers=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (OUT / "test_0.bin").stat().st_size == 64_000_000
    assert peak < 4_000_000


def test_workers_are_held_to_the_memory_whatever_the_batch_size(monkeypatch):
    def afforded(memory_bytes, **choices):
        monkeypatch.setattr(memory, "usable_memory", lambda: memory_bytes)
        return memory.workers_that_fit(64, batch_file.worker_bytes(settings(**choices), Samples()))

    photos = {"sample_shape": (3, 224, 224)}
    assert afforded(8 << 30, batch_size=256, **photos) == afforded(8 << 30, batch_size=4096, **photos) == 64
    assert afforded(1 << 30, batch_size=256, **photos) == 11
    assert afforded(4 << 30, sample_shape=(100_000_000,)) == 2
    assert afforded(4 << 30, sample_shape=(10**9,)) == 1
