"""`make test-legacy`: binfeed against the real mmaction2 0.24.1, in a process of its own. Takes minutes."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from binfeed.core.errors import BinfeedError
from binfeed.data.video.listing import list_videos
from binfeed.recipes.openmmlab.config import load_config
from binfeed.recipes.openmmlab.samplers import build_sampler
from binfeed.recipes.openmmlab.video_config import video_config
from tests.support.legacy_cases import PINNED_INDICES, VARIANTS, write_legacy_config
from tests.support.mmaction import binfeed_answers, data_for, distinct_pipelines
from tests.support.videos import write_frames, write_video
from tools.legacy_environment import FOLDER

assert FOLDER.is_dir(), "run make test-legacy, which installs mmaction2 0.24.1"

# Shipped configs that mmaction2 0.24.1 itself cannot run here, and that binfeed must refuse too.
NOT_RUNNING = {
    "i3d_r50_lazy_32x2x1_100e_kinetics400_rgb",  # needs PyTurboJPEG
    "tsn_r50_1x1x6_100e_mit_rgb",  # has no DecordInit, and no input_format
}


@pytest.fixture(scope="module")
def legacy():
    command = [sys.executable, Path(__file__).with_name("legacy_answers.py")]
    environment = os.environ | {"PYTHONPATH": str(FOLDER)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as process:

        def ask(*question):
            print(json.dumps(question, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert ask("versions") == ["0.24.1", "1.7.0", "1.23.5", "4.8.1"]
        yield ask


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def both_answers(legacy, path, videos, folder):
    """0.24.1's, and a function for binfeed's."""
    loaded = load_config(str(path))
    ann_file, root = data_for(video_config(loaded).parts[0], videos, folder)
    config = video_config(loaded, ann_file=ann_file, data_root=root)
    return legacy("tensors", path, ann_file, root), lambda: json.loads(json.dumps(binfeed_answers(config)))


@pytest.mark.parametrize("paths", distinct_pipelines(FOLDER / "mmaction"), ids=lambda paths: paths[0].stem)
def test_shipped_pipeline(paths, legacy, videos, folder):
    """A pipeline that does not resize runs only on videos of its size."""
    errors = []
    for video in sorted(videos.iterdir()):
        expected, ours = both_answers(legacy, paths[0], [video], folder)
        if "error" in expected:
            errors.append(expected["error"])
            with pytest.raises(BinfeedError):
                ours()
        else:
            found = ours()
            assert found == dict.fromkeys(found, expected)
    assert (len(errors) == len(list(videos.iterdir()))) == (paths[0].stem in NOT_RUNNING), errors


@pytest.mark.parametrize("name", VARIANTS)
def test_steps_that_no_shipped_config_has(name, legacy, tmp_path):
    path = write_legacy_config(tmp_path / "config.py", *VARIANTS[name])
    videos = [write_video(tmp_path / f"{frames}.mp4", frames) for frames in (5, 31)]
    if VARIANTS[name][0].get("with_offset"):
        videos = videos[1:]
    expected, ours = both_answers(legacy, path, videos, tmp_path / "data")
    found = ours()
    assert found == dict.fromkeys(found, expected)


def test_frame_indices(legacy):
    counts = [*range(1, 140), 250, 299, 300, 1001]
    names = ("type", "clip_len", "frame_interval", "num_clips", "twice_sample", "out_of_bound_opt")
    kinds = ("SampleFrames", "DenseSampleFrames")
    for values in product(kinds, (1, 8, 32), (1, 3), (1, 3, 10), (False, True), ("loop", "repeat_last")):
        step = dict(zip(names, values, strict=True), test_mode=True)
        sample = build_sampler(step, "0.x")
        ours = [sample({"total_frames": count, "start_index": 1})["frame_inds"].tolist() for count in counts]
        assert ours == legacy("indices", step, counts), step


def test_the_pins_of_the_quick_tests(legacy):
    for step, frames, indices in PINNED_INDICES:
        assert legacy("indices", step, [frames]) == [indices]


@pytest.mark.parametrize(
    ("settings", "name", "text"),
    [
        ({"type": "VideoDataset"}, "list.txt", "b.mp4  2\r\na.mp4\t0\n"),
        ({"type": "VideoDataset", "multi_class": True, "num_classes": 9}, "list.txt", "b.mp4 2 5\na.mp4 1"),
        ({"type": "VideoDataset"}, "list.json", '[{"filename": "b.mp4", "label": [4]}]'),
        ({"type": "RawframeDataset", "modality": "Flow", "start_index": 0}, "list.txt", "f 3 1\n"),
        ({"type": "RawframeDataset", "with_offset": True}, "list.txt", "f 1 2 1\nf 0 2 0\n"),
        ({"type": "RawframeDataset"}, "list.json", '[{"frame_dir": "f", "total_frames": 3, "label": [4]}]'),
    ],
)
def test_lists(settings, name, text, legacy, tmp_path):
    for video in ("a.mp4", "b.mp4"):
        (tmp_path / video).touch()
    write_frames(tmp_path / "f", 3)
    (tmp_path / name).write_text(text)
    settings = {**settings, "ann_file": str(tmp_path / name), "data_prefix": str(tmp_path)}
    config = load_config(str(write_legacy_config(tmp_path / "config.py", settings, [{"type": "Collect"}])))
    assert list(list_videos(video_config(config)).infos.values()) == legacy("infos", settings)
