"""The same folder again: resume, repair, refuse or replace."""

import json
import os
import shutil
from pathlib import Path

import pytest

from binfeed import BinfeedError, open_batches
from binfeed.core.doubts import Caveat
from tests.support.sets import Samples, records, snapshot, write

OUT = Path("set")
METADATA = OUT / ".binfeed"
TEN = records(10)
BENCH = {"existing": "refresh", "made_by": "bench"}
STRAY = Caveat("left-out", "One file is no picture.")


class Interrupted(Samples):
    """Stops at the last of ten samples, once the two files before it have their receipts."""

    def fill(self, record, row):
        while record == TEN[9]:
            if sum(path.read_text().count("\n") for path in METADATA.glob("receipts-*")) == 2:
                raise KeyboardInterrupt
        super().fill(record, row)


def unfinished(broken=(), **choices):
    with pytest.raises(KeyboardInterrupt):
        write(OUT, 10, Interrupted(broken), workers=1, **choices)


def assert_as_if_fresh(*args, **choices):
    write(Path("fresh"), *args, **choices)
    assert snapshot(OUT) == snapshot(Path("fresh"))


def changed(**changes):
    return [*TEN[:4], TEN[4]._replace(**changes), *TEN[5:]]


@pytest.mark.parametrize("choices", [{}, {"existing": "refresh"}, {"on_error": "skip"}, {"demo": True}])
def test_a_finished_set_is_left_alone(choices):
    first = write(OUT, recipe={"mean": (1, 2)}, demo="demo" in choices)
    times = {path: path.stat().st_mtime_ns for path in OUT.rglob("*")}
    again = write(OUT, 10, producer := Samples(), recipe={"mean": (1, 2)}, **choices)

    assert (again.files_written, again.contents) == (0, first.contents)
    assert producer.prepared == producer.checked == producer.filled == []
    assert {path: path.stat().st_mtime_ns for path in OUT.rglob("*")} == times


def test_a_resume_writes_only_what_is_left(capsys):
    unfinished()
    assert write(OUT, 10, producer := Samples()).files_written == 1
    assert (producer.prepared, producer.filled) == ([2], ["c2/8.jpg", "c0/9.jpg"])
    assert "Resuming set: 2 of 3 files already written" in capsys.readouterr().err
    assert_as_if_fresh()


def test_a_resume_rewrites_a_file_that_a_power_cut_left_blank():
    unfinished()
    (OUT / "test_0.bin").write_bytes(bytes(960))
    assert write(OUT).files_written == 2
    assert_as_if_fresh()


def test_a_torn_receipt_costs_only_its_file():
    unfinished()
    (journal,) = METADATA.glob("receipts-*")
    journal.write_bytes(journal.read_bytes()[:-9])
    assert write(OUT).files_written == 2
    assert_as_if_fresh()


def test_a_rerun_keeps_the_frozen_exclusions_without_screening():
    unfinished(["c0/0.jpg"], on_error="skip")
    for files_written in (1, 0):
        written = write(OUT, 10, producer := Samples(), on_error="skip")
        assert (written.files_written, list(written.batch_set.skipped)) == (files_written, ["c0/0.jpg"])
        assert producer.checked == []


def test_skip_screens_an_unfinished_plan_that_was_never_screened():
    unfinished()
    write(OUT, 10, Samples(["c0/9.jpg"]), on_error="skip")
    assert_as_if_fresh(10, Samples(["c0/9.jpg"]), on_error="skip")


def test_missing_and_wrong_size_files_are_restored():
    write(OUT)
    (OUT / "test_0.bin").unlink()
    os.truncate(OUT / "test_2.bin", 5)
    assert write(OUT).files_written == 2
    assert_as_if_fresh()


def test_a_repair_never_mixes_in_other_bytes():
    class Drifted(Samples):
        def fill(self, record, row):
            row.fill(1)

    write(OUT)
    (OUT / "test_1.bin").unlink()
    with pytest.raises(BinfeedError, match=r"test_1\.bin cannot be restored.*--overwrite"):
        write(OUT, 10, Drifted())
    assert not (OUT / "test_1.bin").exists()


def test_a_failed_repair_leaves_the_set_protected():
    write(OUT)
    (OUT / "test_1.bin").unlink()
    with pytest.raises(BinfeedError, match="cannot be read"):
        write(OUT, 10, Samples(["c1/4.jpg"]))
    with pytest.raises(BinfeedError, match="--overwrite"):
        write(OUT, 9)


CHANGES = [
    (changed(size=5), {}, "c1/4.jpg  size was 104, now 5"),
    (changed(mtime_ns=5), {}, "c1/4.jpg  has another modification time"),
    (changed(label=2), {}, "c1/4.jpg  label was 1, now 2"),
    (changed(source="c1/x.jpg"), {}, "c1/x.jpg  is new\n  c1/4.jpg  is gone"),
    (TEN[::-1], {}, "the images  are in another order"),
    (TEN, {"batch_size": 5}, "batch size  was 4, now 5"),
    (TEN, {"tail": "drop"}, 'tail  was "pad", now "drop"'),
    (TEN, {"recipe": {"kind": "other"}}, 'recipe kind  was "test", now "other"'),
    (TEN, {"versions": {"pillow": "12"}}, 'versions pillow  was null, now "12"'),
    (TEN, {"class_names": tuple(map(str, range(99)))}, "class names  changed"),
    (TEN, {"exclude": ["c1/4.jpg"]}, "c1/4.jpg  was included, now excluded"),
]


@pytest.mark.parametrize("start", [lambda: write(OUT), unfinished], ids=["finished", "unfinished"])
@pytest.mark.parametrize(("given", "choices", "named"), CHANGES)
def test_a_change_is_refused_by_name(start, given, choices, named):
    start()
    before = snapshot(OUT)
    with pytest.raises(BinfeedError) as error:
        write(OUT, given, **choices)
    assert f":\n  {named}\nPass --overwrite" in str(error.value)
    assert snapshot(OUT) == before


def test_a_change_is_refused_before_screening():
    write(OUT, on_error="skip")
    with pytest.raises(BinfeedError, match="is new"):
        write(OUT, 11, producer := Samples(), on_error="skip")
    assert producer.checked == []


def test_a_set_with_skipped_samples_does_not_pass_for_a_whole_one():
    write(OUT, 10, Samples(["c1/4.jpg"]), on_error="skip")
    with pytest.raises(BinfeedError, match="was left out by --on-error skip, now included"):
        write(OUT)


def test_a_change_is_refused_even_without_the_list_of_sources():
    write(OUT)
    (METADATA / "sources.jsonl").write_text("[")
    with pytest.raises(BinfeedError, match="the images  changed"):
        write(OUT, 9)


@pytest.mark.parametrize(
    ("old", "new"), [({}, {"existing": "overwrite"}), (BENCH, BENCH), ({"demo": True}, {})]
)
def test_replacing_leaves_nothing_of_the_old_set(old, new):
    write(OUT, 30, **old)
    write(OUT, 5, **new)
    assert_as_if_fresh(5, **new)


@pytest.mark.parametrize("made_by", [None, "validate"])
@pytest.mark.parametrize("state", ["other", "a demonstration", "damaged", "unfinished", "lacking a file"])
def test_a_refresh_leaves_another_commands_set_alone(state, made_by):
    if state == "unfinished":
        unfinished(made_by=made_by)
    else:
        count = 9 if state in ("other", "a demonstration") else 10
        write(OUT, count, made_by=made_by, demo=state == "a demonstration")
    if state == "damaged":
        os.truncate(METADATA / "plan.json", 30)
    if state == "lacking a file":
        (OUT / "test_1.bin").unlink()
    before = snapshot(OUT)
    for choices in (BENCH, {"existing": "refresh"}):
        with pytest.raises(BinfeedError, match=r"no record that this command made it.*-o.*--work-dir"):
            write(OUT, **choices)
    assert snapshot(OUT) == before


def test_a_refresh_borrows_the_same_set_and_does_not_come_to_own_it():
    write(OUT, 10, Samples([TEN[3].source]), on_error="skip")
    before = snapshot(OUT)
    borrowed = write(OUT, on_error="skip", caveats=(STRAY,), **BENCH)
    assert (borrowed.files_written, borrowed.batch_set.caveats) == (0, (STRAY,))
    assert snapshot(OUT) == before


def test_a_set_that_the_user_asks_for_by_name_is_no_longer_a_commands_own():
    identity = write(OUT, **BENCH).batch_set.identity
    again = write(OUT)
    assert (again.files_written, again.batch_set.identity) == (0, identity)
    with pytest.raises(BinfeedError, match="left alone"):
        write(OUT, 5, **BENCH)


def test_only_its_own_kind_of_command_replaces_a_demonstration_unasked():
    write(OUT, demo=True, made_by="import-batches")
    with pytest.raises(BinfeedError, match="--overwrite"):
        write(OUT, 5)


@pytest.mark.parametrize(("old", "new"), [((), (STRAY,)), ((STRAY,), ())])
@pytest.mark.parametrize("state", ["finished", "unfinished", "lacking a file"])
def test_caveats_make_no_other_set_and_the_last_commands_are_kept(state, old, new):
    if state == "unfinished":
        unfinished(caveats=old)
    else:
        write(OUT, caveats=old)
    if state == "lacking a file":
        (OUT / "test_1.bin").unlink()
    assert write(OUT, caveats=new).files_written == (0 if state == "finished" else 1)
    assert open_batches(OUT).caveats == new


def test_overwrite_starts_afresh_even_when_nothing_changed():
    write(OUT)
    assert write(OUT, existing="overwrite").files_written == 3


def test_the_old_set_outlasts_a_producer_that_cannot_start():
    class Unready(Samples):
        def prepare(self, sample_count):
            raise BinfeedError("no decoder")

    write(OUT)
    with pytest.raises(BinfeedError, match="no decoder"):
        write(OUT, 5, Unready(), existing="overwrite")
    assert_as_if_fresh()


def test_a_refresh_replaces_its_own_damaged_set():
    write(OUT, **BENCH)
    os.truncate(METADATA / "manifest.json", 30)
    write(OUT, 5, **BENCH)
    assert_as_if_fresh(5, **BENCH)


@pytest.mark.parametrize("names", ["manifest.json", "plan.json", "samples.jsonl", "plan.json manifest.json"])
def test_damaged_metadata_is_refused_and_can_be_replaced(names):
    write(OUT)
    for name in names.split():
        os.truncate(METADATA / name, 30)
    with pytest.raises(BinfeedError, match=r"is damaged.*--overwrite"):
        write(OUT)
    write(OUT, 5, existing="overwrite")
    assert_as_if_fresh(5)


def edit(name, **changes):
    (METADATA / name).write_text(json.dumps(json.loads((METADATA / name).read_text()) | changes))


def test_a_manifest_that_disagrees_with_the_plan_is_damaged():
    write(OUT)
    edit("manifest.json", recipe={"kind": "other"})
    with pytest.raises(BinfeedError, match=r"does not agree with plan\.json"):
        write(OUT)


@pytest.mark.parametrize("name", ["manifest.json", "plan.json"])
def test_a_newer_format_is_never_overwritten(name):
    write(OUT)
    edit(name, format=2)
    before = snapshot(OUT)
    with pytest.raises(BinfeedError, match=r"has format 2.*Upgrade binfeed"):
        write(OUT, existing="overwrite")
    assert snapshot(OUT) == before


@pytest.mark.parametrize("name", ["../mine.bin", "notes.txt"])
def test_metadata_cannot_get_another_file_deleted(name):
    write(OUT)
    (OUT / name).write_text("mine")
    for stored in ("plan.json", "manifest.json"):
        edit(stored, batches=[{"file": name, "rows": 1}])
    (METADATA / "receipts-1.jsonl").write_text(json.dumps({"file": name, "checksum": "0"}))
    write(OUT, existing="overwrite")
    assert (OUT / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["test_1.bin", ".binfeed", ".binfeed/plan.json", ".binfeed/partial"])
def test_links_in_a_set_are_not_followed(name):
    write(OUT)
    (METADATA / "partial").mkdir()
    (METADATA / "partial/mine.part").touch()
    Path("outside").mkdir()
    (OUT / name).symlink_to(Path(shutil.move(OUT / name, "outside")).resolve())
    before = snapshot(Path("outside"))
    with pytest.raises(BinfeedError, match="Move"):
        write(OUT, 5, existing="overwrite")
    assert snapshot(Path("outside")) == before


@pytest.mark.parametrize("name", ["test_0.bin", "weights.BIN"])
def test_a_folder_with_other_bin_files_is_refused_untouched(name):
    OUT.mkdir()
    (OUT / name).write_text("mine")
    with pytest.raises(BinfeedError, match=f"no record of writing: {name}.*Move or delete"):
        write(OUT, existing="overwrite")
    assert os.listdir(OUT) == [name]


def test_a_bin_file_added_to_a_set_is_refused_before_anything_is_deleted():
    write(OUT)
    (OUT / "test_3.bin").write_text("mine")
    before = snapshot(OUT)
    with pytest.raises(BinfeedError, match=r"no record of writing: test_3\.bin"):
        write(OUT, 20, existing="overwrite")
    assert snapshot(OUT) == before


def test_other_files_get_a_warning_and_are_kept(capsys):
    write(OUT)
    assert capsys.readouterr().err == ""
    mine = [OUT / "notes.txt", OUT / "._test_0.bin", METADATA / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    write(OUT, existing="overwrite")
    assert "Warning: set also holds notes.txt. " in capsys.readouterr().err
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert open_batches(OUT).sample_count == 10


@pytest.mark.parametrize("folder", [OUT, OUT / "inner"])
def test_a_file_in_place_of_the_folder_is_refused(folder):
    OUT.write_text("mine")
    with pytest.raises(BinfeedError, match=r"is not a folder|Not a directory"):
        write(folder)
    assert OUT.read_text() == "mine"
