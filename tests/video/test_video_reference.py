from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest

from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.data.video.listing import list_videos
from binfeed.recipes.openmmlab.config import load_config
from binfeed.recipes.openmmlab.samplers import build_sampler
from binfeed.recipes.openmmlab.seeking import steady_last_frames
from binfeed.recipes.openmmlab.video_config import video_config
from binfeed.recipes.openmmlab.video_pipeline import ReferenceRenderer
from binfeed.recipes.openmmlab.video_steps import library_step
from tests.support.legacy_cases import PINNED_INDICES, VARIANTS, write_legacy_config
from tests.support.mmaction import HAS_MMACTION, answer, binfeed_answers, data_for, mmaction_answers
from tests.support.videos import picture, write_video

pytestmark = pytest.mark.skipif(not HAS_MMACTION, reason="mmaction2 needs x86-64")

TSN = "tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb"
I3D = "i3d_imagenet-pretrained-r50_8xb8-dense-32x2x1-100e_kinetics400-rgb"
PIPELINE, PREPROCESSOR = "test_dataloader.dataset.pipeline", "model.data_preprocessor"
SMALL = [f"{PIPELINE}.1.num_clips=2", f"{PIPELINE}.3.scale=(-1,32)", f"{PIPELINE}.4.crop_size=32"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return [write_video(folder / f"{frames}.mp4", frames) for frames in (9, 40)]


def prepared(name, videos, options=()):
    """The loaded config, and binfeed's reading of it for those videos."""
    loaded = load_config(str(name), options)
    ann_file, root = data_for(video_config(loaded).parts[0], videos, Path("data").resolve())
    return loaded, video_config(loaded, ann_file=ann_file, data_root=root)


def assert_same_as_mmaction2(loaded, config):
    found = binfeed_answers(config)
    assert found == dict.fromkeys(
        found, mmaction_answers(loaded, config.dataset["ann_file"], config.dataset["prefix"])
    )


def test_a_shipped_pipeline_on_real_videos(videos):
    name = "tsm_imagenet-pretrained-r50_8xb16-1x1x8-50e_kinetics400-rgb"
    assert_same_as_mmaction2(*prepared(name, sorted(videos.iterdir())))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (TSN, [*SMALL, f"{PREPROCESSOR}.to_rgb=True"]),
        (TSN, [*SMALL, f"{PREPROCESSOR}.mean=None"]),
        (TSN, [*SMALL, f"{PREPROCESSOR}.mean=None", f"{PREPROCESSOR}.to_float32=False"]),
        (I3D, [*SMALL, f"{PREPROCESSOR}.to_rgb=True"]),
        (I3D, [*SMALL, f"{PREPROCESSOR}.format_shape=MIX2d3d"]),
        ("uniformer-small_imagenet1k-pre_16x4x1_kinetics400-rgb", SMALL),
        ("uniformerv2-base-p16-res224_clip_8xb32-u8_kinetics400-rgb", SMALL),
        (
            "slowonly_r50_8xb16-16x4x1-256e_kinetics400-flow",
            [f"{PIPELINE}.2.scale=(-1,32)", f"{PIPELINE}.3.crop_size=32"],
        ),
    ],
)
def test_same_bytes_as_the_model_receives(name, options, clips):
    assert_same_as_mmaction2(*prepared(name, clips, options))


@pytest.mark.parametrize(("step", "frames", "indices"), PINNED_INDICES)
def test_frame_indices_of_0x(step, frames, indices):
    assert (
        build_sampler(step, "0.x")({"total_frames": frames, "start_index": 1})["frame_inds"].tolist()
        == indices
    )


def test_the_generations_sample_differently():
    step = {"type": "SampleFrames", "clip_len": 32, "frame_interval": 2, "num_clips": 10, "test_mode": True}
    video = {"total_frames": 300, "start_index": 0}
    old, new = (
        build_sampler(step, generation)(dict(video))["frame_inds"][::32] for generation in ("0.x", "1.x")
    )
    assert (old[0], old[-1], new[0], new[-1]) == (11, 225, 0, 237)


def test_samplers_agree_with_mmaction2():
    extras = [{}, {"twice_sample": True}, {"out_of_bound_opt": "repeat_last"}, {"target_fps": 30}]
    kinds = [
        *({"type": "SampleFrames", "frame_interval": 3, **extra} for extra in extras),
        {"type": "DenseSampleFrames", "frame_interval": 2, "sample_range": 40, "num_sample_positions": 3},
        {"type": "UniformSample"},
    ]
    for kind, clip_len, clips in product(kinds, (1, 5, 16), (1, 3, 10)):
        step = {**kind, "clip_len": clip_len, "num_clips": clips, "test_mode": True}
        if step.get("twice_sample") and clips == 1 < clip_len:
            with pytest.raises(BinfeedError, match="twice_sample"):
                build_sampler(step, "1.x")
            continue
        ours, theirs = build_sampler(step, "1.x"), library_step(step)
        for frames, fps in product([*range(1, 70, 3), 250, 301], (None, 23.976, 60.0)):
            video = {"total_frames": frames, "start_index": 1, "avg_fps": fps}
            np.testing.assert_equal(ours(dict(video)), theirs(dict(video)), err_msg=str((step, video)))


@pytest.mark.parametrize("name", VARIANTS)
def test_0x_paths_agree(name, clips):
    _, config = prepared(write_legacy_config(Path("old.py"), *VARIANTS[name]), clips)
    found = binfeed_answers(config)
    views = {"to-bgr": 9, "opencv": 60, "stacked-rgb": 3, "collapse": 3, "flow": 30, "flow-unstacked": 18}
    views |= {"flow-flipped": 3, "flow-magnitude": 3}
    for shape, dtype, _ in found["reference"]:
        assert (shape[0], dtype) == (views.get(name, 6), "uint8" if name == "uint8" else "float32")
    assert found == dict.fromkeys(found, found["reference"])


def test_random_steps_depend_on_the_video_alone(clips):
    options = [*SMALL, f"{PIPELINE}.1.test_mode=False"]
    loaded = load_config(TSN, options)
    loaded.test_dataloader.dataset.pipeline[4] = {"type": "RandomCrop", "size": 16}
    ann_file, root = data_for(video_config(loaded).parts[0], clips, Path("data").resolve())
    config = video_config(loaded, ann_file=ann_file, data_root=root)
    infos = list(list_videos(config).infos.values())
    np.random.seed(1)
    forwards = [answer(ReferenceRenderer(config).render(info)) for info in infos]
    assert np.random.rand() == np.random.RandomState(1).rand()
    renderer = ReferenceRenderer(config)
    assert [answer(renderer.render(info)) for info in infos[::-1]] == forwards[::-1]
    drawn = build_sampler(config.pipeline[1], "1.x")({**infos[1], "total_frames": 40})
    assert renderer.render(infos[1]).frame_indices == drawn["frame_inds"].tolist()


def test_the_last_frame_of_an_avi_with_b_frames_is_the_real_one(clips):
    """decord loses it only when its threads race, so the stand-in loses it every time."""
    import decord

    class Racing(decord.VideoReader):
        def get_batch(self, indices):
            return super().get_batch(np.minimum(indices, len(self) - 2))

    with av.open("b.avi", "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=64, height=48, options={"bf": "2", "g": "99"})
        for number in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), format="rgb24")))
        container.mux(stream.encode())
    with av.open("b.avi") as container:
        real = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    video = {"filename": "b.avi", "video_reader": Racing("b.avi"), "frame_inds": np.array([3, 29, 28, 29])}
    frames = library_step({"type": "DecordDecode"})(video)["imgs"]
    np.testing.assert_array_equal(frames, [real[3], real[29], real[28], real[29]])
    assert steady_last_frames(str(clips[1]), decord.VideoReader(str(clips[1])), [39]) == {}


def render_first(config):
    return ReferenceRenderer(config).render(next(iter(list_videos(config).infos.values())))


def test_a_fault_of_the_video_is_the_samples(clips):
    Path("page.mp4").write_text("<html>")
    with pytest.raises(BrokenSampleError, match="DecordInit fails"):
        render_first(prepared(TSN, [Path("page.mp4").resolve()])[1])
    with pytest.raises(BrokenSampleError, match="ThreeCrop fails on frames of 43x32"):
        render_first(prepared(I3D, clips, [*SMALL, f"{PIPELINE}.4.crop_size=20"])[1])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (f"{PIPELINE}.3.type=Resise", "Resise, which mmaction2 1.x does not know"),
        (f"{PIPELINE}.3.scale=big", "Cannot build the step Resize"),
        (f"{PIPELINE}.2.type=RawFrameDecode", "RawFrameDecode needs 'frame_dir'"),
        (f"{PIPELINE}.6.collect_keys=['imgs']", "one tensor of frames"),
        (f"{PREPROCESSOR}.format_shape=NCTHW", "do not fit"),
        (f"{PREPROCESSOR}.type=Mine", "Cannot build the data_preprocessor Mine"),
    ],
)
def test_a_fault_of_the_config_blames_no_video(option, message, clips):
    with pytest.raises(BinfeedError, match=message) as caught:
        render_first(prepared(TSN, clips, [*SMALL, option])[1])
    assert not isinstance(caught.value, BrokenSampleError)


def test_a_0x_step_of_unknown_bytes_is_refused(clips):
    dataset, pipeline = VARIANTS["uint8"]
    path = write_legacy_config(Path("old.py"), dataset, [*pipeline[:3], {"type": "RandomErasing"}])
    with pytest.raises(BinfeedError, match=r"0\.x for the step RandomErasing"):
        render_first(prepared(path, clips)[1])
