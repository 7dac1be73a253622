model = {
    "type": "Recognizer3D",
    "data_preprocessor": {"mean": [100.0, 110.0, 120.0], "std": [50.0, 60.0, 70.0], "format_shape": "NCTHW"},
}
pipeline = [
    {"type": "DecordInit"},
    {"type": "SampleFrames", "clip_len": 2, "frame_interval": 2, "num_clips": 2, "test_mode": True},
    {"type": "DecordDecode"},
    {"type": "Resize", "scale": (-1, 10)},
    {"type": "CenterCrop", "crop_size": 8},
    {"type": "FormatShape", "input_format": "NCTHW"},
    {"type": "PackActionInputs"},
]
test_dataloader = {
    "dataset": {
        "type": "VideoDataset",
        "ann_file": "clips/list.txt",
        "data_prefix": {"video": "clips"},
        "test_mode": True,
        "pipeline": pipeline,
    }
}
