import subprocess
import sys
from pathlib import Path

import pytest

from binfeed import open_batches
from tests.support.images import class_folders, save_picture

WNIDS = {"n01440764": 3, "n02102040": 2, "n02979186": 2}


@pytest.fixture
def source(tmp_path):
    return class_folders(tmp_path / "val", WNIDS)


def test_batches_and_labels_equal_timms_loader(run, photos):
    from timm.data import ImageDataset, create_loader

    flags = ["--src", photos, "--batchsize", 16, "--class-map", "folders"]
    run("preprocess-volo", *flags, "--des", "tuned", "--tuned")
    run("preprocess-volo", *flags, "--des", "plain", "--plain")
    loader = create_loader(
        ImageDataset(str(photos)),
        input_size=(3, 224, 224),
        batch_size=16,
        interpolation="bicubic",
        crop_pct=0.96,
        use_prefetcher=False,
        num_workers=0,
        persistent_workers=False,
    )
    full = [(images, labels) for images, labels in loader if len(images) == 16]
    for folder in (Path("tuned"), Path("plain")):
        assert len(list(folder.glob("*.bin"))) == len(full) > 0
        for index, (images, _) in enumerate(full):
            assert (folder / f"test_{index}.bin").read_bytes() == images.numpy().tobytes()
    lines = [
        f"test_{i}.bin " + "".join(f"{n} " for n in labels.tolist()) for i, (_, labels) in enumerate(full)
    ]
    assert Path("volo_val_bs16.txt").read_text().splitlines() == lines


@pytest.mark.parametrize("tail", ["pad", "short"])
def test_a_short_batch_is_dropped_or_else_there_is_no_label_file(run, source, tail):
    volo = ["preprocess-volo", "--src", source, "--batchsize", 4]
    run(*volo, "--des", "dropped")
    assert Path("volo_val_bs4.txt").read_text() == "test_0.bin 0 0 0 217 \n"
    assert list(open_batches("dropped").skipped.values()) == ["in the short last batch"] * 3

    result = run(*volo, "--des", "whole", "--tail", tail)
    assert "volo_val_bs4.txt is removed, since test_1.bin has only 3 samples" in result.stderr
    assert "Labels:" not in result.stdout
    assert not Path("volo_val_bs4.txt").exists()
    assert open_batches("whole").sample_count == 7


def test_a_dataset_smaller_than_a_batch_has_two_ways_out(run, source):
    volo = ["preprocess-volo", "--src", source, "--batchsize", 8]
    assert "--batch-size 7 or less, or --tail pad" in run(*volo, "--des", "set", ok=False).stderr
    run(*volo, "--des", "smaller", "--batch-size", 7)
    run(*volo, "--des", "padded", "--tail", "pad")


def test_the_summary(run, source):
    (source / "n01440764" / "._a.jpg").write_bytes(b"resource fork")
    result = run("preprocess-volo", "--src", source, "-o", "my set", "--batch-size", 4)
    lines = result.stdout.splitlines()
    assert lines[0] == "4 images -> 1 x float32[4,3,224,224] in my set (2.4 MB, 0 padded, 0 skipped)"
    assert lines[1] == "Left out: 3 images of a short last batch, by --tail drop."
    assert lines[2].startswith("Ignored: 1 ")
    assert lines[-1] == "Next: binfeed bench 'my set' --model volo_d1_224.sail_in1k"


def test_the_old_defaults_use_the_current_folder(run, source, monkeypatch):
    monkeypatch.chdir(source)
    run("preprocess-volo")
    assert "already up to date" in run("preprocess-volo").stdout
    assert len(open_batches(source)) == 7
    assert len((source / "volo_val_bs1.txt").read_text().splitlines()) == 7


def test_a_lost_label_file_is_written_again(run, source):
    flags = ["--src", source, "--des", "set", "--label-file", "lists/labels.txt"]
    run("preprocess-volo", *flags)
    first = Path("lists/labels.txt").read_text()
    Path("lists/labels.txt").unlink()
    run("preprocess-volo", *flags)
    assert Path("lists/labels.txt").read_text() == first


def test_a_file_of_the_users_is_not_replaced_by_the_label_file(run, source):
    Path("val.txt").write_text("a.jpg 65\n")
    result = run("preprocess-volo", "--src", source, "--des", "set", "--label-file", "val.txt", ok=False)
    assert "is not a VOLO label file" in result.stderr
    assert Path("val.txt").read_text() == "a.jpg 65\n"
    assert not Path("set").exists()


def test_a_flat_folder_gets_no_label_file(run, tmp_path):
    save_picture(tmp_path / "flat" / "a.jpg")
    assert "has no labels" in run("preprocess-volo", "--src", "flat", "--des", "set").stderr
    assert not Path("volo_val_bs1.txt").exists()


def test_a_missing_source_fails(run):
    result = run("preprocess-volo", "--src", "nowhere", "--des", "set", ok=False)
    assert (result.exit_code, "nowhere" in result.stderr) == (1, True)
    assert not Path("set").exists()


def test_the_script_runs_by_itself_without_torch(source):
    script = Path(__file__).parents[2] / "scripts" / "preprocess_volo.py"
    command = [sys.executable, "-X", "importtime", script, "--src", source, "--des", "set", "--tuned"]
    imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "llvmlite" in modules
    assert not modules & {"torch", "timm"}
    assert not [
        name for name in modules if name.startswith(("binfeed.data.video", "binfeed.data.mmpretrain"))
    ]
