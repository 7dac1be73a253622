import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from binfeed import open_batches
from binfeed.data.images import checker as image_checker
from tests.support import sets
from tests.support.images import class_folders, encoded, picture

PHOTO = encoded(picture(320, 240), quality=90)
LOG = Path("brokenfiles.log")
UNDECODABLE = {
    "cat/cut.jpg": (PHOTO[:4096], "truncated"),
    "cat/empty.jpg": (b"", "truncated"),
    "dog/empty.jpg": (b"", "truncated"),
    "dog/page.jpg": (b"<html>", "unreadable"),
    "dog/zeroed.jpg": (PHOTO[:9000] + bytes(4096) + PHOTO[9000 + 4096 :], "damaged"),
}


@pytest.fixture
def pets():
    return class_folders(Path("pets"), {"cat": 3, "dog": 3})


@pytest.fixture
def broken_pets(pets):
    for source, (data, _) in UNDECODABLE.items():
        (pets / source).write_bytes(data)
    return pets


@pytest.fixture
def report(run):
    return lambda *words: json.loads(run("verify-dataset", *words, "--json", "--exit-zero").stdout)


def kinds(findings):
    return {finding["source"]: finding["kind"] for finding in findings}


def test_a_sound_folder_passes_and_the_earlier_list_goes(run, pets):
    LOG.write_text("another/dataset/a.JPEG\n")
    assert run("verify-dataset", pets).stdout == "Checked 6 images in pets: nothing is broken.\n"
    assert not LOG.exists()


def test_each_doubt_is_a_fault_and_the_files_are_still_checked(run, report, pets):
    (pets / "cat/cut.jpg").write_bytes(PHOTO[:4096])
    (pets / "all.zip").write_bytes(bytes(1_000_000))
    Path("list.csv").write_text(f"file,label,split\ncat/cut.jpg,0,val\n{min(pets.glob('dog/*'))},1,test\n")
    found = report(pets, "--labels", "list.csv")
    assert "--accept unread-archives" in found["layout_fault"]
    assert "--where split=VALUE" in found["layout_fault"]
    assert (found["ok"], kinds(found["broken"])) == (False, {"cat/cut.jpg": "truncated"})
    assert [caveat["name"] for caveat in found["caveats"]] == ["left-out"]
    settled = ("--labels", "list.csv", "--where", "split=test")
    run("verify-dataset", pets, *settled, ok=False)
    found = report(pets, *settled, "--accept", "unread-archives")
    assert found["ok"]
    assert {caveat["name"] for caveat in found["caveats"]} == {"left-out", "unread-archives"}


def test_batches_copied_without_their_hidden_folder_are_explained(run):
    Path("copy").mkdir()
    Path("copy/test_0.bin").write_bytes(bytes(8))
    assert "copy the whole folder" in run("verify-dataset", "copy", ok=False).stderr


def test_one_pass_names_each_broken_file_and_changes_nothing(run, broken_pets):
    before = sets.snapshot(broken_pets)
    result = run("verify-dataset", "pets/", "--num-process", 3, ok=False)
    assert result.exit_code == 1
    assert "Checked 11 images in pets/: 5 broken." in result.stdout
    assert "truncated after 4,096 bytes" in result.stdout
    assert LOG.read_text() == "".join(f"pets/{source}\n" for source in UNDECODABLE)
    assert sets.snapshot(broken_pets) == before
    assert run("verify-dataset", "pets/", "--workers", 1, "--exit-zero").stdout == result.stdout


def test_broken_is_what_preprocess_refuses_and_exclude_reads_the_list(run, report, broken_pets):
    (broken_pets / "dog/gone.jpg").symlink_to("nowhere")
    found = report(broken_pets)["broken"]
    assert kinds(found) == {name: kind for name, (_, kind) in UNDECODABLE.items()} | {
        "dog/gone.jpg": "missing"
    }
    run("preprocess-images", broken_pets, "-o", "skipped", "--on-error", "skip")
    assert open_batches("skipped").skipped == {each["source"]: each["reason"] for each in found}
    run("preprocess-images", broken_pets, "-o", "excluded", "--exclude", LOG)
    assert open_batches("excluded").identity == open_batches("skipped").identity


def test_copies_are_broken_under_two_labels_and_noted_under_one(report, pets, monkeypatch):
    shutil.copy(pets / "cat/cat_0.jpg", pets / "dog/odd.jpg")
    shutil.copy(pets / "cat/cat_1.jpg", pets / "cat/twin.jpg")
    read, read_source = [], image_checker.read_source
    monkeypatch.setattr(
        image_checker, "read_source", lambda *given: read.append(given) or read_source(*given)
    )
    found = report(pets)
    assert kinds(found["broken"]) == dict.fromkeys(["cat/cat_0.jpg", "dog/odd.jpg"], "conflicting-labels")
    assert found["broken"][0]["reason"] == "label 0, but the same bytes as dog/odd.jpg with label 1"
    assert kinds(found["notes"]) == {"cat/twin.jpg": "duplicate"}
    assert len(read) == 8


def test_a_label_files_faults_are_found_with_the_files_own(report, broken_pets):
    entries = ["cat/cat_0.jpg 0", "cat/gone.jpg 0", "cat/cat_1.jpg 7", "dog/dog_0.jpg 1", "dog/dog_0.jpg 1"]
    Path("val.txt").write_text("\n".join([*entries, "cat/cut.jpg 0"]))
    Path("classes.txt").write_text("cat\ndog\n")
    found = report(broken_pets, "--labels", "val.txt", "--class-map", "classes.txt")
    assert kinds(found["broken"]) == {
        "cat/cat_1.jpg": "label-out-of-range",
        "cat/cut.jpg": "truncated",
        "cat/gone.jpg": "missing",
        "dog/dog_0.jpg": "listed-twice",
    }
    assert LOG.read_text().splitlines() == [each["path"] for each in found["broken"]]


def test_the_list_never_names_a_folder_or_replaces_the_label_file(run, report, pets):
    Path("val.log").write_text("cat/cat_0.jpg 0\ncat/cat_1.jpg 0\ndog 1\ndog/dog_0.jpg 1\n")
    assert kinds(report(pets, "--labels", "val.log")["broken"]) == {"dog": "bad-entry"}
    assert not LOG.exists()
    assert "inputs" in run("verify-dataset", pets, "--labels", "val.log", "-o", "val.log", ok=False).stderr


def test_a_wrong_layout_is_reported_with_the_broken_files(run, report, broken_pets):
    (broken_pets / "stray.jpg").write_bytes(PHOTO)
    found = report(broken_pets)
    assert "stray.jpg" in found["layout_fault"]
    assert set(kinds(found["broken"])) == set(UNDECODABLE)
    for source in UNDECODABLE:
        (broken_pets / source).unlink()
    assert "outside its class folders: stray.jpg" in run("verify-dataset", broken_pets, ok=False).stdout


def test_odd_names_stay_text(run, report, pets):
    names = ["\x1b[2J.jpg", 'a "b" é.jpg', "line\nbreak.jpg", os.fsdecode(b"\xff.jpg")]
    for name in names:
        (pets / "cat" / name).touch()
    assert {each["path"] for each in report(pets)["broken"]} == {f"pets/cat/{name}" for name in names}
    result = run("verify-dataset", pets, ok=False)
    assert "\x1b" not in result.output
    assert "1 name with a line break" in result.stderr
    assert set(LOG.read_bytes().splitlines()) == {
        os.fsencode(f"pets/cat/{n}") for n in names if "\n" not in n
    }


def test_a_flood_of_one_kind_hides_no_other(run, pets):
    for number in range(30):
        (pets / f"cat/{number}.jpg").touch()
    (pets / "dog/page.jpg").write_text("<html>")
    summary = run("verify-dataset", pets, ok=False).stdout
    assert "(30 truncated, 1 unreadable)" in summary
    assert "dog/page.jpg" in summary
    assert "and 20 more" in summary


def test_a_copied_batch_set_is_checked_by_size_and_checksum(run, report):
    sets.write(Path("set"), 16)
    assert "Checked 4 batch files in set: nothing is broken" in run("verify-dataset", "set").stdout
    first, second, third, _ = sorted(Path("set").glob("*.bin"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    third.write_bytes(third.read_bytes()[::-1])
    Path("set/old.bin").touch()
    Path("set/.binfeed/samples.jsonl").write_text("{}")
    found = report("set")
    expected = {first.name: "missing", second.name: "truncated", third.name: "damaged"}
    assert kinds(found["broken"]) == expected | {".binfeed/samples.jsonl": "damaged"}
    assert kinds(found["notes"]) == {"old.bin": "extra"}
    Path("set/.binfeed/manifest.json").unlink()
    assert "unfinished" in run("verify-dataset", "set", "--exit-zero", ok=False).stderr


def test_a_set_among_its_images_hides_neither(run, report, pets):
    run("preprocess-volo", "--src", pets, "--des", pets, "--batchsize", 3)
    (pets / "test_0.bin").unlink()
    (pets / "cat/cat_0.jpg").write_bytes(b"")
    found = report(pets)
    assert found["checked"] == {"batch file": 2, "image": 6}
    assert kinds(found["broken"]) == {"cat/cat_0.jpg": "truncated", "test_0.bin": "missing"}


@pytest.mark.parametrize(
    "typed",
    [
        "pets --phase train",
        "pets --cfg-options a=1",
        "set --labels val.txt",
        "set --phase val",
        "config.py --class-map folders",
        "config.py --label-offset 1",
        "config.py --ann-file val.txt",
    ],
)
def test_a_flag_that_does_not_apply_is_refused(run, pets, typed):
    sets.write(Path("set"))
    if typed.startswith("config.py"):
        pytest.importorskip("mmpretrain")
        Path("config.py").write_text("default_scope = 'mmpretrain'\n")
    result = run("verify-dataset", *typed.split(), ok=False)
    assert (result.exit_code, f"{typed.split()[1]} would have no effect" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("target", "words"), [("nowhere", "does not exist"), ("pets/cat/cat_0.jpg", "--labels")]
)
def test_a_wrong_target_is_an_error_and_the_earlier_list_stays(run, pets, target, words):
    LOG.write_text("pets/a.jpg\n")
    assert words in run("verify-dataset", target, "--exit-zero", ok=False).stderr
    assert LOG.exists()


@pytest.mark.parametrize(
    ("out", "content", "words"),
    [
        ("no/folder.log", None, "does not exist"),
        ("pets", None, "a folder"),
        ("pets/cat/list.log", None, "inside the dataset"),
        ("train.log", "epoch 1 loss 0.3\n", "known to have written"),
        ("val.log", "pets/cat/cat_0.jpg 0\n", "known to have written"),
        ("mine.txt", "pets/cat/cat_0.jpg\n", "known to have written"),
    ],
)
def test_an_out_path_that_would_do_harm_is_refused_before_the_work(
    run, pets, monkeypatch, out, content, words
):
    monkeypatch.delattr(image_checker.ImageChecker, "check")
    if content:
        Path(out).write_text(content)
    before = sets.snapshot(Path())
    assert words in run("verify-dataset", pets, "--out-path", out, ok=False).stderr
    assert sets.snapshot(Path()) == before


def test_a_list_of_any_name_is_replaced_by_the_next_run(run, broken_pets):
    for source in UNDECODABLE:
        run("verify-dataset", broken_pets, "--out-path", "bad.txt", ok=False)
        assert Path("bad.txt").read_text().startswith(f"pets/{source}\n")
        (broken_pets / source).unlink()
    run("verify-dataset", broken_pets, "--out-path", "bad.txt")
    assert not Path("bad.txt").exists()


def test_the_default_list_is_not_written_into_the_dataset(run, broken_pets, monkeypatch):
    monkeypatch.chdir(broken_pets)
    result = run("verify-dataset", ".", ok=False)
    assert ("5 broken" in result.stdout, "was not written" in result.stderr) == (True, True)
    assert not LOG.exists()
    assert not run("verify-dataset", ".", "--out-path", os.devnull, ok=False).stderr


def test_a_config_is_checked_with_the_old_flags(report, broken_pets):
    pytest.importorskip("mmpretrain")
    Path("val.txt").write_text("cat/cat_0.jpg 0\ncat/cut.jpg 0\ncat/gone.jpg 0\ndog/zeroed.jpg 1\n")
    Path("config.py").write_text(
        "print('loading')\nval_dataloader = dict(dataset=dict(type='CustomDataset', data_prefix='elsewhere', "
        "ann_file='val.txt', pipeline=[dict(type='LoadImageFromFile')]))"
    )
    settings = ["val_dataloader.dataset.data_prefix=pets", "val_dataloader.dataset.classes=[cat,dog]"]
    found = report("--cfg-options", *settings, "config.py", "--phase", "val", "--out-path", "old.txt")
    assert [each["kind"] for each in found["broken"]] == ["truncated", "missing", "damaged"]
    assert Path("old.txt").read_text() == "pets/cat/cut.jpg\npets/cat/gone.jpg\npets/dog/zeroed.jpg\n"


def test_a_folder_needs_nothing_heavy(pets):
    command = [sys.executable, "-X", "importtime", "-m", "binfeed.scripts.verify_dataset", pets]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "simplejpeg" in imported
    assert not imported & {"torch", "numba", "mmengine", "cv2"}


def test_ctrl_c_stops_the_work_and_keeps_the_earlier_list(run, monkeypatch):
    folder = class_folders(Path("many"), {"cat": 200})
    LOG.write_text("many/a.jpg\n")
    read, read_source = [], image_checker.read_source

    def interrupting(root, record):
        read.append(record)
        if len(read) == 20:
            os.kill(os.getpid(), signal.SIGINT)
        if len(read) >= 20:
            time.sleep(0.05)
        return read_source(root, record)

    monkeypatch.setattr(image_checker, "read_source", interrupting)
    assert run("verify-dataset", folder, "--workers", 1, ok=False).exit_code == 130
    assert len(read) < 200
    assert LOG.read_text() == "many/a.jpg\n"
