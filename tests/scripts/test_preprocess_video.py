"""preprocess-video, and verify-dataset on the same videos."""

import json
import os
import signal
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import binfeed
from binfeed.commands import preprocess as tasks
from binfeed.commands.sources import open_source
from binfeed.core.execution import processes
from binfeed.core.execution import resources as memory
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from binfeed.data.video import producer
from tests.support.sets import snapshot
from tests.support.videos import keep_first_half, write_frames, write_sound, write_video

pytestmark = pytest.mark.skipif(not find_spec("mmaction"), reason="mmaction2 has no wheels for this machine")

NORMALISE = {"mean": [100.0, 110.0, 120.0], "std": [50.0, 60.0, 70.0]}
LABELS = {"a.mp4": 3, "b b.avi": 7, "c.webm": 0, "d.mp4": 11, "e.mp4": 2}
SAMPLE = {"type": "SampleFrames", "clip_len": 2, "frame_interval": 1, "num_clips": 3, "test_mode": True}
CROP = [{"type": "Resize", "scale": (-1, 32)}, {"type": "CenterCrop", "crop_size": 32}]


def write_config(generation="1.x", *, frames=False, steps=CROP):
    decode = (
        [SAMPLE, {"type": "RawFrameDecode"}]
        if frames
        else [{"type": "DecordInit"}, SAMPLE, {"type": "DecordDecode"}]
    )
    shape = {"type": "FormatShape", "input_format": "NCTHW"}
    dataset = {
        "type": "RawframeDataset" if frames else "VideoDataset",
        "ann_file": "list.txt",
        "test_mode": True,
    }
    if generation == "1.x":
        dataset["data_prefix"] = {"img" if frames else "video": "clips"}
        dataset["pipeline"] = [*decode, *steps, shape, {"type": "PackActionInputs"}]
        model = {"type": "Recognizer3D", "data_preprocessor": {**NORMALISE, "format_shape": "NCTHW"}}
        text = f"model = {model}\ntest_dataloader = { ({'batch_size': 1, 'dataset': dataset}) }"
    else:
        packing = [
            {"type": "Collect", "keys": ["imgs", "label"], "meta_keys": []},
            {"type": "ToTensor", "keys": ["imgs"]},
        ]
        dataset["data_prefix"] = "clips"
        dataset["pipeline"] = [*decode, *steps, {"type": "Normalize", **NORMALISE}, shape, *packing]
        text = f"data = { ({'test_dataloader': {'videos_per_gpu': 1}, 'test': dataset}) }"
    Path("config.py").write_text(text)


def write_list(labels):
    Path("list.txt").write_text("".join(f"{name} {label}\n" for name, label in labels.items()))


@pytest.fixture
def _clips():
    for seed, name in enumerate(LABELS):
        write_video(f"clips/{name}", 20, seed=seed)
    write_list(LABELS)
    write_config()


@pytest.fixture
def preprocess(run):
    def call(*words, out="set", ok=True):
        return run(
            "preprocess-video", "--config", "config.py", "--bts", 2, "--output_path", out, *words, ok=ok
        )

    return call


@pytest.fixture
def broken(run):
    def call(*words):
        report = json.loads(run("verify-dataset", *words, "--json", "--exit-zero").stdout)
        return {finding["source"]: finding["kind"] for finding in report["broken"]}

    return call


def names(folder="set"):
    return sorted(path.name for path in Path(folder).glob("*.bin"))


def manifest():
    return json.loads(Path("set/.binfeed/manifest.json").read_text())


def skipped():
    return {sample["source"]: sample["kind"] for sample in manifest()["skipped"]}


@pytest.mark.usefixtures("_clips")
@pytest.mark.parametrize("generation", ["0.x", "1.x"])
def test_both_paths_write_one_set_under_the_old_names(preprocess, generation):
    write_config(generation)
    assert "3 views a video, by the tuned path" in preprocess().stdout
    assert names() == ["bin0-1_3_7.bin", "bin2-3_0_11.bin", "bin4-5_2.bin"]
    assert Path("set/bin4-5_2.bin").stat().st_size == 3 * 3 * 2 * 32 * 32 * 4
    batches = binfeed.open_batches("set")
    assert (batches.sample_shape, batches.layout, batches.recipe["views"]) == ((3, 3, 2, 32, 32), "NVCTHW", 3)
    assert dict(zip(batches.sources, batches.labels, strict=True)) == LABELS
    assert {"decord", "opencv", "av"} <= manifest()["versions"].keys()
    assert "own transforms, because --plain" in preprocess("--plain", "--workers", 1, out="plain").stdout
    assert snapshot(Path("plain")) == snapshot(Path("set"))
    assert "already up to date" in preprocess().stdout


@pytest.mark.usefixtures("_clips")
def test_the_recorded_indices_are_the_frames_in_the_file(preprocess):
    import decord

    write_config(steps=[])
    preprocess()
    line = json.loads(Path("set/.binfeed/samples.jsonl").read_text().splitlines()[3])
    frames = decord.VideoReader(f"clips/{line['source']}").get_batch(line["frame_indices"]).asnumpy()
    expected = (
        ((frames - NORMALISE["mean"]) / NORMALISE["std"]).reshape(3, 2, 48, 64, 3).transpose(0, 4, 1, 2, 3)
    )
    np.testing.assert_allclose(binfeed.open_batches("set")[1].data[1], expected, atol=1e-5)


@pytest.mark.usefixtures("_clips")
def test_flags_take_the_place_of_the_config(run):
    os.rename("clips", "my clips")
    os.rename("list.txt", "other.txt")
    places = ["--ann-file", "other.txt", "--data-root", "my clips"]
    option = "test_dataloader.dataset.pipeline.1.num_clips=1"
    flags = ["--batch-size", 4, "--naming", "index", "--tail", "pad"]
    run("preprocess-video", "--config", "config.py", "--cfg-options", option, *places, *flags)
    assert names("pre_base_clip1_bs16") == ["test_0.bin", "test_1.bin"]
    padded = np.fromfile("pre_base_clip1_bs16/test_1.bin", np.float32).reshape(4, 1 * 3 * 2 * 32 * 32)
    assert padded.any(axis=1).tolist() == [True, False, False, False]


@pytest.mark.usefixtures("_clips")
def test_another_pipeline_says_why_it_is_not_tuned(preprocess):
    write_config(steps=[*CROP, {"type": "Flip", "flip_ratio": 1, "direction": "vertical"}])
    assert "because the tuned path does not cover" in preprocess().stdout
    refusal = preprocess("--tuned", ok=False)
    assert (refusal.exit_code, "Flip" in refusal.stderr) == (2, True)


def test_a_long_name_is_refused_before_any_work(preprocess):
    Path("clips").mkdir()
    for number in range(70):
        Path(f"clips/{number}.mp4").touch()
    write_list({f"{number}.mp4": 100 for number in range(70)})
    write_config()
    assert "--naming index" in preprocess("--bts", 70, ok=False).stderr
    assert "No video can be read" in preprocess("--bts", 70, "--naming", "index", ok=False).stderr
    assert not Path("set").exists()


@pytest.mark.usefixtures("_clips")
def test_preprocess_and_verify_agree_on_what_is_broken(preprocess, broken):
    keep_first_half(Path("clips/b b.avi"))
    keep_first_half(Path("clips/c.webm"))
    write_sound(Path("clips/a.mp4"))
    write_video("clips/d.mp4", cut=10)
    write_video("clips/e.mp4", size=(128, 64), rotation=90)
    found = {"a.mp4": "no-video", "b b.avi": "truncated", "c.webm": "truncated"}
    error = preprocess(ok=False).stderr
    assert "3 of 5 videos cannot be read" in error
    assert all(name in error for name in found)
    assert broken("clips") == found

    write_list(LABELS | {"gone.mp4": 1})
    found["gone.mp4"] = "missing"
    assert "gone.mp4" in preprocess(ok=False).stderr
    preprocess("--on-error", "skip")
    assert (skipped(), names()) == (found, ["bin0-1_11_2.bin"])
    assert broken("clips", "--labels", "list.txt") == found
    for generation in ("0.x", "1.x"):
        write_config(generation)
        assert broken("config.py", "--phase", "test") == found
    preprocess("--exclude", "brokenfiles.log", out="excluded")
    assert snapshot(Path("excluded"))["bin0-1_11_2.bin"] == snapshot(Path("set"))["bin0-1_11_2.bin"]


def test_folders_of_frames(preprocess, broken):
    for seed, name in enumerate("abcde"):
        write_frames(f"clips/{name}", 6, seed=seed)
    write_list({"a": "6 0", "b": "5 1", "c": "6 2", "d": "6 3", "e": "6 4"})
    Path("clips/c/img_00002.jpg").unlink()
    keep_first_half(Path("clips/d/img_00003.jpg"))
    write_config(frames=True)
    preprocess("--on-error", "skip")
    assert skipped() == {"b": "wrong-frame-count", "c": "missing-frames", "d": "truncated"}
    assert broken("config.py", "--phase", "test") == skipped()
    preprocess("--exclude", "brokenfiles.log", out="excluded")
    assert names("excluded") == names() == ["bin0-1_0_4.bin"]


@pytest.mark.usefixtures("_clips")
def test_a_video_of_another_shape_is_broken(preprocess):
    write_config(steps=[])
    write_video("clips/d.mp4", size=(96, 32))  # as many bytes
    error = preprocess(ok=False).stderr
    assert "d.mp4  gives float32[3,3,2,32,96], and a.mp4 gave float32[3,3,2,48,64]" in error


@pytest.mark.usefixtures("_clips")
def test_a_hang_or_a_crash_names_its_video(preprocess, broken, monkeypatch):
    def treacherous(path):
        if path.name == "a.mp4":
            signal.raise_signal(signal.SIGSEGV)
        time.sleep(60 * (path.name == "d.mp4"))

    monkeypatch.setattr(producer, "require_intact_video", treacherous)
    error = preprocess("--time-limit", 2, ok=False).stderr
    assert "a.mp4  its worker crashed (Segmentation fault)\n  d.mp4  not decoded after 2 s" in error
    assert not list(Path("set").rglob("*.part"))
    preprocess("--time-limit", 2, "--on-error", "skip")
    assert skipped() == {"a.mp4": "crashed", "d.mp4": "timed-out"}
    assert binfeed.open_batches("set").sources == ("b b.avi", "c.webm", "e.mp4")
    assert broken("clips", "--time-limit", 2) == skipped()


@pytest.mark.usefixtures("_clips")
def test_units_can_be_pickled_and_run_in_a_fresh_interpreter(preprocess, monkeypatch):
    preprocess()
    monkeypatch.setattr(processes, "START_METHOD", "spawn")
    preprocess("--workers", 1, out="spawned")
    assert snapshot(Path("spawned")) == snapshot(Path("set"))


@pytest.mark.usefixtures("_clips")
def test_verify_tells_videos_from_images(run, broken):
    write_frames("clips/thumbnails", 1)
    assert (
        "Checked 5 videos in clips: nothing is broken.\nIgnored: 1 image"
        in run("verify-dataset", "clips").stdout
    )
    assert "no effect" in run("verify-dataset", "clips", "--label-offset", 1, ok=False).stderr
    assert "no effect" in run("verify-dataset", "clips", "--split", "test", ok=False).stderr
    assert "no effect" in run("verify-dataset", "clips/thumbnails", "--time-limit", 1, ok=False).stderr
    Path("clips/e.mp4").write_bytes(Path("clips/a.mp4").read_bytes())
    assert broken("clips", "--labels", "list.txt") == dict.fromkeys(["a.mp4", "e.mp4"], "conflicting-labels")


def test_verify_advises_only_flags_that_it_has(run, broken):
    write_config("1.x")
    Path("list.txt").write_text("other.mp4 1\n")
    error = run("verify-dataset", "clips", "--labels", "list.txt", ok=False).stderr
    assert "--labels" in error
    assert "--data-root" not in error
    Path("list.txt").unlink()
    error = run("verify-dataset", "config.py", "--phase", "test", ok=False).stderr
    assert "test set's list and folder as --ann-file and --data-root" in error


@pytest.mark.usefixtures("_clips")
def test_verify_takes_a_config_s_list_and_folder(run):
    Path("clips").rename("moved")
    Path("two.txt").write_text("a.mp4 0\nd.mp4 2\n")
    words = ["--ann-file", "two.txt", "--data-root", "moved"]
    assert "Checked 2 videos" in run("verify-dataset", "config.py", "--phase", "test", *words).stdout
    assert "no effect" in run("verify-dataset", "moved", *words, ok=False).stderr
    error = run("verify-dataset", "resnet18_8xb32_in1k", *words, ok=False).stderr
    assert "--ann-file and --data-root would have no effect. Change its dataset with --cfg-options" in error


@pytest.mark.usefixtures("_clips")
def test_random_steps_and_missing_labels_are_doubts_that_the_set_records(run):
    write_config(steps=[{"type": "RandomCrop", "size": 16}])
    write_list({"a.mp4": 3, "d.mp4": -1})
    command = ["preprocess-video", "--config", "config.py", "--bts", 1, "-o", "set"]
    for name in ("random-pipeline", "missing-labels"):
        assert f"--accept {name} " in run(*command, ok=False).stderr
        command += ["--accept", name]
    run(*command)
    assert [each.name for each in binfeed.open_batches("set").caveats] == [
        "random-pipeline",
        "missing-labels",
    ]


@pytest.mark.usefixtures("_clips")
def test_a_list_may_count_from_one_or_name_its_classes(run, preprocess, broken):
    preprocess()
    expected = binfeed.open_batches("set")
    write_list({name: label + 1 for name, label in LABELS.items()})
    preprocess("--label-offset", -1, out="shifted")
    assert binfeed.open_batches("shifted").identity == expected.identity
    assert broken("clips", "--labels", "list.txt", "--label-offset", -2) == {"c.webm": "label-out-of-range"}

    Path("classes.txt").write_text("".join(f"act{chr(97 + index)}\n" for index in range(12)))
    write_list({name: f"act{chr(97 + label)}" for name, label in LABELS.items()})
    preprocess("--class-map", "classes.txt", out="named")
    assert list(binfeed.open_batches("named").labels) == list(LABELS.values())
    assert not broken("config.py", "--phase", "test", "--class-map", "classes.txt")


@pytest.mark.usefixtures("_clips")
def test_a_config_takes_a_target_as_its_folder_and_labels_as_its_list(run, preprocess):
    preprocess("--naming", "index")
    Path("clips").rename("moved")
    listed = Labelling(labels=Path("list.txt").rename("other.txt"))
    source = open_source("moved", SourceOptions(config="config.py", labelling=listed))
    assert (source.noun, source.default_batch_size) == ("video", 1)
    batch_set = tasks.preprocess(source, Path("again"), batch_size=2).written.batch_set
    assert batch_set.identity == binfeed.open_batches("set").identity
    both = ["--labels", "other.txt", "--ann-file", "other.txt"]
    assert "Give one of them" in run("verify-dataset", "config.py", *both, ok=False).stderr
    error = run("preprocess-images", "--config", "config.py", "-o", "images", ok=False).stderr
    assert "config.py is an mmaction2 config. Give it to preprocess-video." in error


@pytest.mark.usefixtures("_clips")
def test_the_plain_path_gets_only_the_workers_that_fit(preprocess, monkeypatch):
    monkeypatch.setattr(producer, "_DECODER_BYTES", 0)
    monkeypatch.setattr(memory, "usable_memory", lambda: 500_000)  # a tensor has 74 kB
    assert "There is memory" not in preprocess("--workers", 3).stderr
    assert "There is memory for 1 worker, not 3" in preprocess("--workers", 3, "--plain", out="plain").stderr


def test_the_sample_clips_are_a_demonstration(run):
    words = [
        "--config",
        "demo/tsn.py",
        "--ann-file",
        "demo/list.txt",
        "--data-root",
        "demo",
        "--bts",
        16,
        "-o",
        "set",
    ]
    run("sample-videos", "-o", "demo")
    assert "only a demonstration" in run("preprocess-video", *words).stderr
    assert (manifest()["demo"], names()) == (True, ["bin0-15_0_0_1_1_2_2_3_3.bin"])
    run("sample-videos", "-o", "demo")
    assert "already up to date" in run("preprocess-video", *words).stdout
