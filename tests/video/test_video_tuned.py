"""The tuned video path against mmaction2's own transforms."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import mmaction

if not mmaction.HAS_MMACTION:
    pytest.skip("needs mmaction2", allow_module_level=True)

from binfeed.core.errors import BrokenSampleError
from binfeed.data.video.damage import decode_every_frame
from binfeed.data.video.decoders import Decord
from binfeed.data.video.listing import list_videos
from binfeed.data.video.tuned import tuned_renderer
from binfeed.recipes.openmmlab.config import load_config
from binfeed.recipes.openmmlab.seeking import seeking_hazard, seeks_exactly
from binfeed.recipes.openmmlab.video_config import VideoConfig, video_config
from binfeed.recipes.openmmlab.video_pipeline import ReferenceRenderer
from tests.support.videos import picture, write_frames, write_video

_OVERLAPPING = {"type": "SampleFrames", "clip_len": 6, "frame_interval": 3, "num_clips": 5, "test_mode": True}
_RESIZE = {"type": "Resize", "scale": (-1, 20)}
_THREE = {"type": "ThreeCrop", "crop_size": 20}
_NUMBERS = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
_CLIPS = {
    "plain.mp4": {},
    "portrait.mp4": {"size": (38, 70)},
    "odd.avi": {"size": (51, 37)},
    "short.mp4": {"frames": 3},
    "single.avi": {"frames": 1},
    "rotated.mp4": {"rotation": 90, "size": (70, 38)},
    "edit-list.mp4": {"cut": 5},
    "ten-bit.mp4": {"pixels": "yuv420p10le"},
}


def config_of(source="Decord", sampler=_OVERLAPPING, middle=(_RESIZE, _THREE), layout="NCTHW", **changes):
    """`source` is a video decoder, or the modality of raw frames."""
    generation, numbers = changes.pop("generation", "1.x"), changes.pop("numbers", _NUMBERS)
    is_raw = source in ("RGB", "Flow")
    decoding = [sampler, {"type": "RawFrameDecode" if is_raw else f"{source}Decode"}]
    pipeline = [*([] if is_raw else [{"type": f"{source}Init"}]), *decoding, *middle]
    shaping = {"type": "FormatShape", "input_format": layout}
    if generation == "0.x":
        pipeline += [{"type": "Normalize", **numbers}] * bool(numbers)
        pipeline += [shaping, {"type": "Collect", "keys": ["imgs", "label"], "meta_keys": []}]
        pipeline += [{"type": "ToTensor", "keys": ["imgs"]}]
        preprocessor = None
    else:
        pipeline += [shaping, {"type": "PackActionInputs"}]
        preprocessor = {"type": "ActionDataPreprocessor", "format_shape": layout, **numbers}
    config = VideoConfig(
        name="test",
        generation=generation,
        dataset={"modality": source if is_raw else "RGB"},
        pipeline=pipeline,
        preprocessor=preprocessor,
        average_clips=None,
        num_classes=None,
    )
    return replace(config, **changes)


def video_info(path):
    return {"filename": str(path), "start_index": 0, "modality": "RGB", "label": 0}


def frames_info(folder, total, modality="RGB", **more):
    template = "{}_{:05d}.jpg" if modality == "Flow" else "img_{:05}.jpg"
    place = {"frame_dir": str(folder), "filename_tmpl": template, "total_frames": total}
    return {**place, "start_index": 1, "modality": modality, "label": 0, **more}


def encoded(path, codec, options):
    """60 frames, with the encoder's own `options`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, {"g": "12", "threads": "1", **options}, width=64, height=48)
        for number in range(60):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), format="rgb24")))
        container.mux(stream.encode())
    return path


def assert_same(config, info):
    tuned = tuned_renderer(config)
    assert not isinstance(tuned, str), tuned
    ours, theirs = tuned.render(info), ReferenceRenderer(config).render(info)
    assert ours.frame_indices == theirs.frame_indices
    assert mmaction.answer(ours) == mmaction.answer(theirs)


def assert_same_in_some_run(config, info):
    """For a video in which decord's seeks race, so that mmaction2's own bytes vary on a busy machine."""
    tuned, reference = tuned_renderer(config), ReferenceRenderer(config)
    ours, theirs = [], []
    while len(ours) < 20 and not any(answer in theirs for answer in ours):
        ours.append(mmaction.answer(tuned.render(info)))
        theirs.append(mmaction.answer(reference.render(info)))
    assert any(answer in theirs for answer in ours)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Infos, by decoder or modality."""
    folder = tmp_path_factory.mktemp("sources")
    clips = [video_info(write_video(folder / name, **how)) for name, how in _CLIPS.items()]
    found = dict.fromkeys(("Decord", "PyAV", "OpenCV"), clips)
    for modality in ("RGB", "Flow"):
        found[modality] = []
        for frames, size, offset in ((20, (45, 33), 0), (2, (31, 50), 0), (14, (40, 40), 6)):
            path = write_frames(folder / f"{modality}{frames}", frames, size, modality=modality)
            found[modality].append(frames_info(path, frames - offset, modality, offset=offset))
    return found


@st.composite
def samplers(draw, generation):
    kinds = ["SampleFrames", "DenseSampleFrames"] + ["UniformSample"] * (generation == "1.x")
    step = {"type": draw(st.sampled_from(kinds)), "test_mode": True}
    step |= {"clip_len": draw(st.integers(1, 5)), "num_clips": draw(st.integers(1, 4))}
    if step["type"] != "UniformSample":
        step["frame_interval"] = draw(st.integers(1, 5))
        step["out_of_bound_opt"] = draw(st.sampled_from(["loop", "repeat_last"]))
    if step["type"] == "DenseSampleFrames":
        step |= {"sample_range": draw(st.integers(4, 40)), "num_sample_positions": draw(st.integers(1, 3))}
    if step["type"] == "SampleFrames":
        step["twice_sample"] = step["num_clips"] > 1 and draw(st.booleans())
        if generation == "1.x":
            step["target_fps"] = draw(st.sampled_from([None, None, 10, 30]))
    return step


@st.composite
def geometries(draw):
    short = draw(st.integers(9, 60))
    interpolation = draw(st.sampled_from(["bilinear", "nearest", "bicubic", "area", "lanczos"]))
    first = draw(
        st.sampled_from([[], [], [{"type": "Resize", "scale": 0.7}], [_RESIZE | {"scale": (50, 30)}]])
    )
    resize = {"type": "Resize", "scale": (-1, short), "interpolation": interpolation}
    if draw(st.booleans()):
        resize |= {"scale": (short + draw(st.integers(0, 9)), short), "keep_ratio": False}
    size = draw(st.integers(1, short) | st.tuples(st.integers(1, short), st.integers(1, short)))
    crops = [{"type": kind, "crop_size": size} for kind in ("TenCrop", "CenterCrop")]
    crop = draw(st.sampled_from([*crops, {"type": "ThreeCrop", "crop_size": short}, None]))
    return [*first, resize, *[crop] * bool(crop), *[{"type": "Flip", "flip_ratio": 0}] * draw(st.booleans())]


@pytest.mark.parametrize("generation", ["0.x", "1.x"])
@pytest.mark.parametrize("source", ["Decord", "PyAV", "OpenCV", "RGB", "Flow"])
@settings(max_examples=30)
@given(data=st.data())
def test_any_covered_pipeline_gives_the_bytes_of_mmaction2(sources, source, generation, data):
    is_flow, is_legacy = source == "Flow", generation == "0.x"
    sampler = data.draw(samplers(generation))
    layout = data.draw(st.sampled_from(["NCHW_Flow"] * (is_flow and is_legacy) + ["NCTHW", "NCHW"]))
    channels = 2 * (sampler["clip_len"] if layout == "NCHW" and not is_legacy else 1) if is_flow else 3
    values = st.lists(st.floats(0.1, 255), min_size=channels, max_size=channels)
    numbers = {"mean": data.draw(values), "std": data.draw(values)}
    if not is_flow:
        numbers["to_bgr" if is_legacy else "to_rgb"] = data.draw(st.booleans())
    middle = data.draw(geometries())
    config = config_of(source, sampler, middle, layout, generation=generation, numbers=numbers)
    assert_same(config, data.draw(st.sampled_from(sources[source])))


@pytest.mark.parametrize("source", ["Decord", "PyAV", "OpenCV"])
@pytest.mark.parametrize("clip", range(len(_CLIPS)), ids=_CLIPS)
def test_overlapping_clips_of_each_kind_of_video(sources, source, clip):
    assert_same(config_of(source), sources[source][clip])


@pytest.mark.parametrize(
    "changes",
    [
        {"numbers": {}},
        {"numbers": {"to_float32": False, "to_rgb": True}},
        {"numbers": {"mean": [114.75], "std": [57.375]}},
        {"numbers": _NUMBERS | {"format_shape": "MIX2d3d", "_scope_": "mmaction"}},
        {"numbers": {}, "generation": "0.x"},
        {"middle": []},
        {"middle": [_RESIZE | {"scale": (np.inf, 300)}, {"type": "TenCrop", "crop_size": 297}]},
    ],
)
def test_unusual_but_covered_settings(sources, changes):
    assert_same(config_of(sampler=_OVERLAPPING | {"num_clips": 1}, **changes), sources["Decord"][0])


def test_raw_frames_of_several_sizes_are_resized_as_the_first_sampled(tmp_path):
    write_frames(tmp_path, 30, (40, 30))
    write_frames(tmp_path, 5, (33, 52))
    assert_same(config_of("RGB"), frames_info(tmp_path, 30))
    with pytest.raises(BrokenSampleError, match="differ in size"):
        tuned_renderer(config_of("RGB", middle=[])).render(frames_info(tmp_path, 30))


@pytest.mark.parametrize(
    ("name", "codec", "options", "is_exact"),
    [
        ("closed.mp4", "libx264", {}, True),
        ("closed.mkv", "libx264", {}, True),
        ("simple.avi", "mpeg4", {}, True),
        ("vp9.webm", "libvpx-vp9", {"cpu-used": "8"}, True),
        ("open.mp4", "libx264", {"x264-params": "open-gop=1:b-adapt=0:bframes=4"}, False),
        ("refresh.mp4", "libx264", {"x264-params": "intra-refresh=1:bframes=0"}, False),
        ("h264.avi", "libx264", {"bf": "0"}, False),
        ("b-frames.avi", "mpeg4", {"bf": "2"}, False),
        ("b-frames.mp4", "mpeg4", {"bf": "2"}, False),
    ],
)
def test_frames_are_read_in_one_pass_only_where_decord_seeks_exactly(
    tmp_path, name, codec, options, is_exact
):
    path = encoded(tmp_path / name, codec, options)
    assert seeks_exactly(str(path), 60) == is_exact
    assert [note.kind for note in decode_every_frame(path)] == ["inexact-seeking"] * (not is_exact)
    for interval in (1, 3, 5):
        sampler = _OVERLAPPING | {"clip_len": 8, "frame_interval": interval, "num_clips": 9}
        compare = assert_same_in_some_run if name.startswith("b-frames") else assert_same
        compare(config_of(sampler=sampler), video_info(path))


def test_a_video_with_one_key_frame_has_no_seek_to_miss(tmp_path):
    options = {"bf": "2", "g": "99", "sc_threshold": "1000000000"}
    assert seeking_hazard(str(encoded(tmp_path / "b.avi", "mpeg4", options))) is None


@pytest.mark.parametrize(("b_frames", "last", "readers"), [("2", 59, 2), ("2", 40, 1), ("0", 58, 1)])
def test_only_a_last_frame_that_decord_may_lose_is_read_again(tmp_path, monkeypatch, b_frames, last, readers):
    """decord loses it only when its threads race, so the stand-in loses it every time."""
    import decord

    opened = []

    class Racing(decord.VideoReader):
        def __getitem__(self, index):
            return super().__getitem__(min(index, len(self) - 2))

    monkeypatch.setattr(decord, "VideoReader", lambda *a, **k: opened.append(a) or Racing(*a, **k))
    path = encoded(tmp_path / "b.avi", "mpeg4", {"bf": b_frames, "g": "99", "sc_threshold": "1000000000"})
    with av.open(str(path)) as container:
        real = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    frames = [frame for _, (frame,) in Decord(video_info(path)).frames([3, last])]
    np.testing.assert_array_equal(frames, [real[3], real[last]])
    assert len(opened) == readers


def test_an_avi_with_b_frames_and_one_key_frame_is_decoded_once(tmp_path, monkeypatch):
    import decord

    path = encoded(tmp_path / "b.avi", "mpeg4", {"bf": "2", "g": "99", "sc_threshold": "1000000000"})
    indices = [10, 30, 20, 40, 30, 59]
    expected = decord.VideoReader(str(path)).get_batch(indices[:-1]).asnumpy()
    seeks, seek = [], decord.VideoReader.seek_accurate
    monkeypatch.setattr(decord.VideoReader, "seek_accurate", lambda *a: seeks.append(a[1]) or seek(*a))
    frames = {
        place: frame for places, (frame,) in Decord(video_info(path)).frames(indices) for place in places
    }
    np.testing.assert_array_equal([frames[place] for place in range(5)], expected)
    assert seeks == [0]


@pytest.mark.parametrize("generation", ["0.x", "1.x"])
def test_opencv_ignores_a_count_of_threads(sources, generation):
    config = config_of("OpenCV", generation=generation)
    config.pipeline[0]["num_threads"] = 1
    assert_same(config, sources["OpenCV"][0])


def test_every_shipped_test_pipeline_is_covered_with_the_same_bytes(tmp_path):
    """Pictures are made small here. The samplers, the crops' kinds and the numbers are the config's."""
    clip = write_video(tmp_path / "clip.mp4", 40, (44, 30))
    groups = mmaction.distinct_pipelines()
    assert len(groups) > 30
    for path, *_ in groups:
        loaded = load_config(str(path))
        ann_file, root = mmaction.data_for(video_config(loaded).parts[0], [clip], tmp_path / "data")
        config = video_config(loaded, ann_file=ann_file, data_root=root)
        assert not isinstance(tuned_renderer(config), str), path
        for step in config.pipeline:
            if "scale" in step:
                step["scale"] = tuple(edge if edge < 0 else edge // 8 for edge in step["scale"])
            if "crop_size" in step:
                step["crop_size"] //= 8
        (info,) = list_videos(config).infos.values()
        assert_same(config, info)


@pytest.mark.parametrize("name", ["test.mp4", "test.avi"])
def test_real_videos(videos, name):
    sampler = _OVERLAPPING | {"clip_len": 8, "frame_interval": 8, "num_clips": 6}
    assert_same(config_of(sampler=sampler), video_info(videos / name))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"middle": [_RESIZE | {"lazy": True}]}, "Resize with lazy=True"),
        ({"middle": [_RESIZE | {"scale": [-1, 20]}]}, "Resize with scale=[-1, 20]"),
        ({"middle": [_RESIZE | {"backend": "pillow"}]}, "Resize with backend='pillow'"),
        ({"middle": [_RESIZE, {"type": "Flip"}]}, "Flip with flip_ratio=0.5"),
        ({"middle": [_THREE, _RESIZE]}, "Resize"),
        ({"middle": [{"type": "ColorJitter"}]}, "ColorJitter"),
        ({"sampler": _OVERLAPPING | {"test_mode": False}}, "SampleFrames with test_mode=False"),
        ({"sampler": _OVERLAPPING | {"temporal_jitter": True}}, "SampleFrames with temporal_jitter=True"),
        ({"layout": "NPTCHW"}, "FormatShape with input_format='NPTCHW'"),
        ({"numbers": _NUMBERS | {"format_shape": "NCHW"}}, "ActionDataPreprocessor with format_shape='NCHW'"),
        ({"numbers": _NUMBERS | {"mean": [1, 2]}}, "ActionDataPreprocessor with mean=[1, 2]"),
        ({"preprocessor": {"type": "MultiModalDataPreprocessor"}}, "MultiModalDataPreprocessor"),
        ({"dataset": {"modality": "Flow"}}, "the modality Flow"),
        ({"pipeline": [_OVERLAPPING]}, "a pipeline without RawFrameDecode"),
        (
            {"custom_imports": {"settings": {"imports": ["mine"]}}},
            "custom_imports, which can replace any step",
        ),
    ],
)
def test_what_is_not_covered_is_named(changes, reason):
    assert tuned_renderer(config_of(**changes)) == reason


@pytest.mark.parametrize("generation", ["0.x", "1.x"])
@pytest.mark.parametrize("source", ["Decord", "PyAV", "OpenCV", "RGB"])
def test_no_step_lets_an_unknown_argument_pass(source, generation):
    config = config_of(source, generation=generation)
    for index, step in enumerate(config.pipeline):
        pipeline = [*config.pipeline[:index], step | {"new": 1}, *config.pipeline[index + 1 :]]
        assert tuned_renderer(replace(config, pipeline=pipeline)) == f"{step['type']} with new=1"


@pytest.mark.parametrize("crop", [_THREE | {"crop_size": 18}, {"type": "CenterCrop", "crop_size": 21}])
def test_a_crop_that_does_not_fit_is_refused_before_any_chunk(sources, crop):
    with pytest.raises(BrokenSampleError, match=f"27 x 20 frames do not fit a {crop['type']}"):
        tuned_renderer(config_of(middle=[_RESIZE, crop])).render(sources["Decord"][0])


@pytest.mark.parametrize("source", ["Decord", "PyAV", "OpenCV", "RGB"])
def test_unreadable_input_is_a_broken_sample(tmp_path, source):
    renderer = tuned_renderer(config_of(source))
    info = frames_info(tmp_path, 1) if source == "RGB" else video_info(tmp_path / "img_00001.jpg")
    with pytest.raises(BrokenSampleError) as missing:
        renderer.render(info)
    (tmp_path / "img_00001.jpg").write_text("<html>")
    with pytest.raises(BrokenSampleError) as unreadable:
        renderer.render(info)
    assert (missing.value.kind, unreadable.value.kind) == ("missing", "unreadable")


def test_a_video_that_decord_garbles_is_refused_as_by_mmaction2(tmp_path):
    info = video_info(write_video(tmp_path / "narrow.mp4", size=(64, 48), rotation=90))
    for renderer in (tuned_renderer(config_of()), ReferenceRenderer(config_of())):
        with pytest.raises(BrokenSampleError, match=r"(?i)decord.* fails"):
            renderer.render(info)


def test_memory_holds_the_distinct_frames_and_not_the_tensor(sources):
    middle = [_RESIZE | {"scale": (-1, 128)}, {"type": "TenCrop", "crop_size": 120}]
    renderer = tuned_renderer(config_of(sampler=_OVERLAPPING | {"num_clips": 20}, middle=middle))
    renderer.render(sources["Decord"][0])
    tracemalloc.start()
    try:
        written = sum(map(len, renderer.render(sources["Decord"][0]).chunks))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert written == 10 * 120 * 3 * 120 * 120 * 4
    assert peak < 30 * 3 * 128 * 171 + (1 << 20)


def test_rendering_imports_neither_torch_nor_mmaction(sources):
    program = f"""
import sys
from binfeed.recipes.openmmlab.video_config import VideoConfig
from binfeed.data.video.tuned import tuned_renderer
list(tuned_renderer({config_of()!r}).render({sources["Decord"][0]!r}).chunks)
print(sorted({{"decord", "mmaction", "mmcv", "torch"}} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout == "['decord']\n"
