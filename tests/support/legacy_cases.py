"""Cases for mmaction2 0.x. `make test-legacy` holds each against 0.24.1 itself."""

_CLIPS = {"type": "SampleFrames", "clip_len": 2, "frame_interval": 2, "num_clips": 3, "test_mode": True}
_DENSE = {
    "type": "DenseSampleFrames",
    "clip_len": 1,
    "num_clips": 2,
    "num_sample_positions": 3,
    "test_mode": True,
}

# A step, a video's frames, and the indices with start_index 1.
PINNED_INDICES = [
    (_CLIPS, 300, [50, 52, 149, 151, 248, 250]),
    (_CLIPS, 3, [1, 3, 1, 3, 1, 3]),
    ({**_CLIPS, "twice_sample": True}, 20, [3, 5, 9, 11, 15, 17, 1, 3, 6, 8, 12, 14]),
    ({**_CLIPS, "twice_sample": True}, 3, [1, 3, 1, 3, 1, 3]),
    ({**_CLIPS, "clip_len": 4, "num_clips": 1}, 5, [1, 3, 5, 2]),
    ({**_CLIPS, "clip_len": 4, "num_clips": 1, "out_of_bound_opt": "repeat_last"}, 5, [1, 3, 5, 5]),
    ({"type": "SampleFrames", "clip_len": 1, "num_clips": 4, "test_mode": True}, 30, [4, 12, 19, 27]),
    (_DENSE, 100, [1, 33, 19, 51, 37, 69]),
    (_DENSE, 20, [1, 13, 1, 13, 1, 13]),
    ({"type": "UntrimmedSampleFrames", "clip_len": 3, "frame_interval": 8}, 13, [4, 5, 6, 12, 13, 13]),
]

_RESIZE = {"type": "Resize", "scale": (-1, 40)}
_CROP = {"type": "CenterCrop", "crop_size": 32}
_FLIP = {"type": "Flip", "flip_ratio": 1}
_RGB = {"type": "Normalize", "mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
_FLOW = {"type": "Normalize", "mean": [128, 120], "std": [128, 61.5]}
_VIDEOS, _FRAMES = {"type": "VideoDataset"}, {"type": "RawframeDataset"}
_FLOW_FRAMES = {**_FRAMES, "modality": "Flow", "filename_tmpl": "{}_{:05d}.jpg"}


def _pipeline(decoder, *steps, shape="NCHW", sampler=_CLIPS, **more):
    opening = [] if decoder == "RawFrame" else [{"type": f"{decoder}Init"}]
    return [
        *opening,
        sampler,
        {"type": f"{decoder}Decode"},
        *steps,
        {"type": "FormatShape", "input_format": shape, **more},
        {"type": "Collect", "keys": ["imgs", "label"], "meta_keys": []},
        {"type": "ToTensor", "keys": ["imgs"]},
    ]


_TEN, _THREE = {"type": "TenCrop", "crop_size": 32}, {"type": "ThreeCrop", "crop_size": 40}
_SQUASH = {"type": "Resize", "scale": (50, 30), "keep_ratio": False, "interpolation": "bicubic"}

# A dataset's settings and a pipeline.
VARIANTS = {
    "to-bgr": (_VIDEOS, _pipeline("Decord", _RESIZE, _THREE, {**_RGB, "to_bgr": True}, shape="NCTHW")),
    "pyav": (_VIDEOS, _pipeline("PyAV", _SQUASH, _FLIP, _RGB)),
    "opencv": (_VIDEOS, _pipeline("OpenCV", _RESIZE, _TEN, _RGB)),
    "uint8": (_VIDEOS, _pipeline("Decord", _RESIZE, _CROP)),
    "stacked-rgb": (_VIDEOS, _pipeline("Decord", _CROP, _RGB, shape="NCHW_Flow")),
    "collapse": (
        _VIDEOS,
        _pipeline("Decord", _CROP, _RGB, shape="NCTHW", sampler={**_CLIPS, "num_clips": 1}, collapse=True),
    ),
    "offset": ({**_FRAMES, "with_offset": True, "start_index": 0}, _pipeline("RawFrame", _CROP, _RGB)),
    "flow": (_FLOW_FRAMES, _pipeline("RawFrame", _RESIZE, _TEN, _FLOW, shape="NCHW_Flow")),
    "flow-unstacked": (_FLOW_FRAMES, _pipeline("RawFrame", _RESIZE, _THREE, _FLOW)),
    "flow-flipped": (_FLOW_FRAMES, _pipeline("RawFrame", _RESIZE, _FLIP, _FLOW, shape="NCTHW")),
    "flow-magnitude": (
        _FLOW_FRAMES,
        _pipeline("RawFrame", _SQUASH, {**_FLOW, "adjust_magnitude": True}, shape="NCHW_Flow"),
    ),
}


def write_legacy_config(path, dataset, pipeline):
    test = {"ann_file": "list.txt", "data_prefix": "", **dataset, "pipeline": pipeline}
    path.write_text(f"data = dict(videos_per_gpu=1, test={test!r})\n")
    return path
