"""Store what a release writes as a new folder in tests/release/data.

Run it in a clean checkout of the release, with that checkout's environment:

    .venv/bin/python PATH/TO/tests/release/store.py FOLDER_NAME

The tests find the folder by themselves. Never change or remake a folder once it is committed: it stands for
files that users have. Every picture, clip and weight is generated, and every path is relative.
"""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import onnx
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import binfeed
from binfeed.cli.main import main

CHECKOUT = Path.cwd()
CLASSES = ("blue", "green", "red")
SOURCE_TIME_S = 1_700_000_000  # a set records its sources' times, which git does not keep

_RECIPE = "--recipe resnet18 --size 8 --crop 0.8 --mean 0.4,0.5,0.6 --std 0.2,0.25,0.3"
_IMAGES = f"preprocess-images pictures {_RECIPE} --batch-size 4 --on-error skip --workers 1"
COMMANDS = {
    "image-set": f"{_IMAGES} -o image-set",
    "unfinished-set": f"{_IMAGES} -o unfinished-set",
    "ck-set": f"preprocess-images pictures {_RECIPE} --format ck --dtype uint8 --on-error skip -o ck-set",
    "video-set": "preprocess-video --config video_config.py --bts 2 --workers 1 --output_path video-set",
    "bench-run": "bench image-set --model model.onnx --backend onnxruntime --device cpu --batch-size 1,4 "
    "--time-budget 0.05 -o bench-run",
    "score-run": "score outputs.npy --batches image-set --model port.om --device NPU -o score-run",
    "comparison": "compare bench-run score-run --max-drop 60 -o comparison",
    "features-run": "bench image-set --model features.onnx --backend onnxruntime "
    "--device cpu --batch-size 4 --time-budget 0 -o features-run",
    "model.engine": "build-engine model.onnx --batch-size 4 --precision fp16 -o model.engine",
    "ck-results": "bench-ck --backend onnxruntime -o ck-results",
}
CK_VARIABLES = {
    "CK_ENV_TENSORRT_MODEL_FILENAME": "model.onnx",
    "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR": "ck-set",
    "CK_ENV_DATASET_IMAGENET_PREPROCESSED_SUBSET_FOF": "image_list.txt",
    "CK_CAFFE_IMAGENET_SYNSET_WORDS_TXT": "ck-set/synset_words.txt",
    "CK_ENV_TENSORFLOW_MODEL_IMAGE_HEIGHT": "8",
    "CK_ENV_TENSORFLOW_MODEL_IMAGE_WIDTH": "8",
    "CK_BATCH_SIZE": "2",
    "CK_BATCH_COUNT": "2",
    "CK_SKIP_IMAGES": "3",
    "ML_MODEL_USE_DLA": "YES",
    "ML_MODEL_NORMALIZE_DATA": "YES",
    "ML_MODEL_NORMALIZE_LOWER": "0",
    "ML_MODEL_NORMALIZE_UPPER": "1",
    "ML_MODEL_GIVEN_CHANNEL_MEANS": "0.4 0.5 0.6",
    "ML_MODEL_GIVEN_CHANNEL_STDS": "0.2 0.25 0.3",
}

_VIDEO_CONFIG = """\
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
"""

# The command dies as its last batch file is about to take its name.
_KILLED = """\
import os, sys
from binfeed.cli.main import main
def die(event, args):
    if event == "os.rename" and str(args[1]).endswith("test_2.bin"):
        os._exit(9)
sys.addaudithook(die)
main()
"""


def write_sources():
    random = np.random.default_rng(0)
    for number in range(10):
        pixels = random.integers(0, 160, (14 + number % 4, 19 - number % 5, 3), np.uint8)
        pixels[..., 2 - number % 3] += 90
        path = Path("pictures", CLASSES[number % 3], f"{number}.{'png' if number % 2 else 'jpg'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    Path("pictures/red/broken.jpg").write_text("<html>")
    Path("clips").mkdir()
    for name in "abc":
        texture = random.integers(0, 256, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        with av.open(f"clips/{name}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", rate=24, width=64, height=48)
            for time in range(10):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, time, 1), "rgb24")))
            container.mux(stream.encode())
    Path("clips/list.txt").write_text("a.mp4 3\nb.mp4 0\nc.mp4 7\n")
    Path("video_config.py").write_text(_VIDEO_CONFIG)
    for path in Path().rglob("*"):
        os.utime(path, (SOURCE_TIME_S, SOURCE_TIME_S))


def write_model(recipe):
    """A classifier that names the strongest colour, with `recipe` stored as export-model stores it."""
    weights = np.eye(3, dtype=np.float32)[::-1].repeat(64, axis=0) / 64
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["input"], ["rows"]),
            helper.make_node("MatMul", ["rows", "weights"], ["logits"]),
        ],
        "colours",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, 8, 8])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    helper.set_model_props(model, {"binfeed.recipe": json.dumps(recipe)})
    onnx.save(model, "model.onnx")
    del model.graph.output[:]  # what is left is no classifier: an embedding and a map
    model.graph.node.append(helper.make_node("Relu", ["input"], ["map"]))
    for name, shape in (("rows", [192]), ("map", [3, 8, 8])):
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]))
    onnx.save(model, "features.onnx")


def run(thing, env=None):
    result = CliRunner().invoke(main, shlex.split(COMMANDS[thing]), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def write_things():
    sys.path.insert(0, str(CHECKOUT))
    from tests.support.fake_gpu.fixtures import installed_double

    for thing in ("image-set", "ck-set", "video-set"):
        run(thing)
    killed = subprocess.run([sys.executable, "-c", _KILLED, *shlex.split(COMMANDS["unfinished-set"])])
    assert killed.returncode == 9
    write_model(dict(binfeed.open_batches("image-set").recipe))
    run("bench-run")
    outputs = np.load("bench-run/outputs/bs4.npy") + np.float32(0.01)
    outputs[[0, 9]] = outputs[[0, 9], ::-1]  # a port that loses two samples
    np.save("outputs.npy", outputs)
    run("score-run")
    run("comparison")
    run("features-run")
    run("ck-results", CK_VARIABLES)
    with installed_double():
        run("model.engine")


def set_info(folder):
    """What the Python API says of a set."""
    batches = binfeed.open_batches(folder)
    plain = ("identity", "sample_count", "batch_size", "sample_shape", "layout", "sources", "class_names")
    facts = {name: getattr(batches, name) for name in (*plain, "recipe", "skipped", "demo")}
    return facts | {"labels": batches.labels.tolist(), "dtype": batches.dtype.name}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def store(folder, scratch):
    os.environ["BINFEED_CACHE"] = str(scratch / "cache")
    platform.platform = platform.system  # a run would record the kernel's build, which can name a host
    (scratch / "files").mkdir()
    os.chdir(scratch / "files")
    write_sources()
    write_things()
    shutil.copytree(".", folder / "files")
    record = {
        "source_time_s": SOURCE_TIME_S,
        "commands": COMMANDS,
        "ck_variables": CK_VARIABLES,
        "sets": {name: set_info(name) for name in ("image-set", "ck-set", "video-set")},
    }
    write_json(folder / "record.json", record)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if not Path(binfeed.__file__).is_relative_to(CHECKOUT):
        sys.exit(f"This Python's binfeed is not that of {CHECKOUT}.")
    new = Path(__file__).resolve().parent / "data" / sys.argv[1]
    if new.exists():
        sys.exit(f"{new} exists. Choose another name.")
    with tempfile.TemporaryDirectory() as temporary:
        store(new, Path(temporary))
        os.chdir(CHECKOUT)
