import json
import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from binfeed import open_batches
from binfeed.commands.preprocess import preprocess
from binfeed.commands.sources import open_source
from binfeed.core.locks import locked
from binfeed.recipes.catalog import find_recipe
from binfeed.runtime.models.onnx import CLASSES_KEY, RECIPE_KEY
from binfeed.runtime.vendors.ck.timer import Times, timing_keys
from tests.support.images import class_folders
from tests.support.models import classifier_logits, write_classifier, write_graph

H, W = 4, 6
PIXELS = np.random.default_rng(0).integers(0, 256, (6, H, W, 3), np.uint8)
X = PIXELS.astype(np.float32)
CENTRED = np.stack([image - image.mean(axis=(0, 1), keepdims=True) for image in X])
MEANS, STDS = np.float32([10.5, 200, 30]), np.float32([2, 3, 0.5])
GIVEN = {"ML_MODEL_GIVEN_CHANNEL_MEANS": "10.5 200 30", "ML_MODEL_GIVEN_CHANNEL_STDS": "2 3 0.5"}
DISK_TYPE = "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DATA_TYPE"
RAW = {"ML_MODEL_SUBTRACT_MEAN": "NO"}
ACCURACY_KEYS = {
    "accuracy_top1",
    "accuracy_top5",
    "execution_time",
    "execution_time_sum",
    "frame_predictions",
}


def planes(images):
    return images.transpose(0, 3, 1, 2)


def classes(count):
    Path("aux/synset_words.txt").write_text("".join(f"n{index} thing\n" for index in range(count)))


def echo_model(like, batch="N", recipe=None):
    """Its output is its input, so the result files show what the model was given."""
    write_graph(
        "model.onnx",
        [
            helper.make_node("Cast", ["input"], ["floats"], to=TensorProto.FLOAT),
            helper.make_node("Flatten", ["floats"], ["rows"]),
        ],
        inputs={"input": (like.dtype, [batch, *like.shape[1:]])},
        outputs={"rows": ("float32", [batch, like[0].size])},
        metadata={RECIPE_KEY: json.dumps(recipe.to_json())} if recipe else {},
    )


def results(indices=range(6), folder="predictions"):
    return np.array([np.loadtxt(f"{folder}/{index}.rgb8.txt") for index in indices])


def timer(folder="."):
    return json.loads(Path(folder, "tmp-ck-timer.json").read_text())


@pytest.fixture
def bench(run):
    Path("images").mkdir()
    Path("aux").mkdir()
    for index, image in enumerate(PIXELS):
        image.tofile(f"images/{index}.rgb8")
    Path("images/list.txt").write_text("".join(f"{index}.rgb8\n" for index in range(6)))
    classes(10)
    write_classifier("model.onnx", sample_shape=(3, H, W))
    usual = {
        "CK_ENV_TENSORRT_MODEL_FILENAME": "model.onnx",
        "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR": "images",
        "CK_ENV_DATASET_IMAGENET_PREPROCESSED_SUBSET_FOF": "list.txt",
        "CK_CAFFE_IMAGENET_SYNSET_WORDS_TXT": "aux/synset_words.txt",
        "CK_ENV_ONNX_MODEL_IMAGE_HEIGHT": str(H),
        "CK_ENV_TENSORFLOW_MODEL_IMAGE_WIDTH": str(W),
        "CK_BATCH_SIZE": "2",
        "CK_BATCH_COUNT": "3",
    }
    return lambda *flags, ok=True, **variables: run("bench-ck", *flags, ok=ok, env=usual | variables)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, planes(CENTRED)),
        (RAW | {"ML_MODEL_DATA_LAYOUT": "NHWC"}, X),
        (RAW | {"ML_MODEL_NORMALIZE_DATA": "on"}, planes(X / 127.5 - 1)),
        (RAW | GIVEN, planes((X - MEANS) / STDS)),
        (GIVEN | {"ML_MODEL_COLOUR_CHANNELS_BGR": "1"}, planes(((X - MEANS) / STDS)[..., ::-1])),
        (
            GIVEN
            | {f"ML_MODEL_NORMALIZE_{k}": v for k, v in (("DATA", "YES"), ("LOWER", "1"), ("UPPER", "3"))},
            planes((X / 127.5 + 1 - MEANS) / STDS),
        ),
        (
            GIVEN | {"ML_MODEL_INPUT_DATA_TYPE": "int8", "ML_MODEL_DATA_LAYOUT": "CHW4"},
            np.pad(np.trunc(((X - MEANS) / STDS).clip(-128, 127)), [(0, 0)] * 3 + [(0, 1)]).astype(np.int8),
        ),
        ({"ML_MODEL_INPUT_DATA_TYPE": "float16"}, planes(CENTRED).astype(np.float16)),
    ],
)
def test_the_steps_and_their_order(bench, variables, expected):
    echo_model(expected)
    classes(expected[0].size)
    bench(**variables)
    assert np.array_equal(results(), expected.reshape(6, -1))


def test_float32_files_are_only_reordered(bench):
    for index, image in enumerate(X):
        (image / 7).tofile(f"images/{index}.rgb8")
    echo_model(planes(X))
    classes(X[0].size)
    assert "0.rgb8  288 bytes" in bench(ok=False).stderr
    bench(**GIVEN, ML_MODEL_COLOUR_CHANNELS_BGR="YES", **{DISK_TYPE: "float32"})
    assert np.array_equal(results(), planes(X[..., ::-1] / 7).reshape(6, -1))
    assert Path("predictions/0.rgb8.txt").read_text().startswith(f"{X[0, 0, 0, 2] / 7}\n")


def test_the_timing_formulas():
    times = Times(setup=5, test=30, loading=[1, 2, 3], prediction=[10, 1, 3])
    assert timing_keys(times, 4) == {
        "setup_time_s": 5,
        "test_time_s": 30,
        "images_load_time_total_s": 6,
        "images_load_time_avg_s": 0.5,
        "prediction_time_total_s": 14,
        "prediction_time_avg_s": 0.5,
        "avg_time_ms": 500,
        "avg_fps": 2,
        "batch_time_ms": 2000,
        "batch_size": 4,
    }
    assert timing_keys(Times(loading=[1], prediction=[10]), 4)["prediction_time_avg_s"] == 2.5


def test_accuracy_joins_the_timings_when_val_txt_is_found(bench):
    said = bench().stdout
    assert "[batch 3 of 3]" in said
    assert "no val.txt" in said
    timings = list(timer())
    assert timings == sorted(timing_keys(Times(loading=[1], prediction=[1]), 1))

    ranked = np.argsort(-classifier_logits(planes(CENTRED)), axis=1)
    rows = [f"{index}.JPEG\t{ranked[index, rank]}\r\n" for index, rank in enumerate([0, 0, 0, 4, 5])]
    Path("truth").mkdir()
    Path("truth/val.txt").write_text("".join(reversed(rows)), encoding="utf-16", newline="")
    assert (
        "none, because truth/val.txt lacks 1 image (5.JPEG)"
        in bench(CK_ENV_DATASET_IMAGENET_AUX="truth").stdout
    )
    assert not timer().keys() & ACCURACY_KEYS
    Path("truth/val.txt").write_text("".join([*rows, f"5.JPEG {ranked[5, 9]}\n"]).replace("\t", " "))
    result = bench(CK_ENV_DATASET_IMAGENET_AUX="truth", CK_SILENT_MODE="YES")
    assert "[batch" not in result.stdout
    stored = timer()
    assert stored.keys() - timings == ACCURACY_KEYS
    assert (stored["accuracy_top1"], stored["accuracy_top5"]) == (3 / 6, 4 / 6)
    assert stored["execution_time"] == stored["prediction_time_total_s"]
    assert stored["execution_time_sum"] == stored["setup_time_s"] + stored["test_time_s"]
    assert stored["frame_predictions"]["3.JPEG"] == {
        "accuracy_top1": "no",
        "accuracy_top5": "yes",
        "accuracy_topn": "yes",
        "class_correct": ranked[3, 4],
        "class_topmost": ranked[3, 0],
        "file_name": "3.JPEG",
        "topn": [{"index": k, "prob": results()[3, k], "name": f"({k}) n{k} thing"} for k in ranked[3, :5]],
    }


def test_a_background_class_is_dropped_and_other_widths_are_not_scored(bench):
    Path("aux/val.txt").write_text("".join(f"{index}.JPEG 1\n" for index in range(6)))
    classes(9)
    bench()
    assert np.allclose(results(), classifier_logits(planes(CENTRED))[:, 1:], atol=0.01)
    assert timer().keys() >= ACCURACY_KEYS
    for count in (3, 12):
        classes(count)
        assert "none, because the model has 10 outputs" in bench().stdout
        assert results().shape == (6, 10)
        assert not timer().keys() & ACCURACY_KEYS


@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.INT64])
def test_the_last_output_is_used_and_an_index_is_written_one_hot(bench, kind):
    write_graph(
        "model.onnx",
        [
            helper.make_node("Flatten", ["input"], ["rows"]),
            helper.make_node("ArgMax", ["rows"], ["best"], axis=1, keepdims=0),
            helper.make_node("Cast", ["best"], ["index"], to=kind),
        ],
        inputs={"input": ("float32", ["N", 3, H, W])},
        outputs={"rows": ("float32", ["N", 72]), "index": (helper.tensor_dtype_to_np_dtype(kind), ["N"])},
    )
    assert "no class from 0 to 9" in bench(ok=False).stderr
    classes(72)
    bench()
    best = planes(CENTRED)[0].argmax()
    assert Path("predictions/0.rgb8.txt").read_text() == "0\n" * best + "1\n" + "0\n" * (71 - best)
    bench(CK_ENV_TENSORFLOW_MODEL_OUTPUT_LAYER_NAME="rows")
    assert np.array_equal(results(), planes(CENTRED).reshape(6, -1))


def test_skipping_and_the_single_image(bench):
    bench(CK_SKIP_IMAGES="4", CK_BATCH_COUNT="1")
    assert sorted(os.listdir("predictions")) == ["4.rgb8.txt", "5.rgb8.txt"]
    bench(CK_IMAGE_FILE="/photos/2.JPEG", CK_BATCH_COUNT=None, CK_BATCH_SIZE=None)
    assert os.listdir("predictions") == ["2.rgb8.txt"]


@pytest.mark.parametrize("prefix", ["ML", "CK_ENV_ONNX", "CK_ENV_TENSORFLOW"])
def test_each_spelling_of_the_size_shapes_the_images(bench, prefix):
    turned = planes(X.reshape(6, W, H, 3))
    echo_model(turned)
    classes(turned[0].size)
    usual = {"CK_ENV_ONNX_MODEL_IMAGE_HEIGHT": None, "CK_ENV_TENSORFLOW_MODEL_IMAGE_WIDTH": None}
    bench(**RAW | usual | {f"{prefix}_MODEL_IMAGE_HEIGHT": str(W), f"{prefix}_MODEL_IMAGE_WIDTH": str(H)})
    assert np.array_equal(results(), turned.reshape(6, -1))


def test_the_given_extension_is_cut_from_names_to_find_their_labels(bench):
    best = classifier_logits(planes(CENTRED)).argmax(axis=1)
    Path("aux/val.txt").write_text("".join(f"{index}.JPEG {label}\n" for index, label in enumerate(best)))
    for index in range(6):
        Path(f"images/{index}.rgb8").rename(f"images/{index}.rgb8.raw")
    Path("images/list.txt").write_text("".join(f"{index}.rgb8.raw\n" for index in range(6)))
    bench(CK_ENV_DATASET_IMAGENET_PREPROCESSED_NEW_EXTENSION="rgb8.raw")
    assert timer()["accuracy_top1"] == 1
    assert "names none of the images" in bench().stdout


def test_the_variables_without_effect_change_no_result(bench):
    bench()
    before = results()
    bench(ML_MODEL_DATA_TYPE="int8", CK_LOADGEN_SUPPORT="YES")
    assert np.array_equal(results(), before)


def test_dla_pads_the_batch(bench):
    echo_model(planes(X), batch=4)
    classes(72)
    assert "fixed batch size of 4" in bench(ok=False).stderr
    bench(ML_MODEL_USE_DLA="YES", ML_MODEL_MAX_BATCH_SIZE="4")
    assert np.array_equal(results(), planes(CENTRED).reshape(6, -1))
    assert timer()["batch_size"] == 2


def test_only_results_are_cleared(bench):
    mine = {"notes.txt": "1\n", "losses.v2.txt": "0.5\n", "b.rgb8.txt": "my notes\n", "sub/c.rgb8.txt": "1\n"}
    Path("kept/sub").mkdir(parents=True)
    for name, text in (mine | {"old.rgbf32.txt": "1e-05\n-2.5\n" * 999}).items():
        Path("kept", name).write_text(text)
    bench(CK_RESULTS_DIR="kept")
    assert {name: Path("kept", name).read_text() for name in mine} == mine
    assert not Path("kept/old.rgbf32.txt").exists()
    Path("kept/0.rgb8.txt").write_text("mine\n")
    assert "0.rgb8.txt" in bench(CK_RESULTS_DIR="kept", ok=False).stderr
    assert Path("kept/0.rgb8.txt").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CK_ENV_TENSORRT_MODEL_FILENAME", None),
        ("CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR", "nowhere"),
        ("CK_CAFFE_IMAGENET_SYNSET_WORDS_TXT", "nowhere"),
        ("CK_ENV_DATASET_IMAGENET_AUX", "nowhere"),
        ("ML_MODEL_SUBTRACT_MEAN", "true"),
        ("CK_BATCH_COUNT", "4"),
        ("CK_BATCH_SIZE", "0"),
        ("CK_SKIP_IMAGES", "1"),
        ("CK_IMAGE_FILE", "other.JPEG"),
        ("CK_RESULTS_DIR", "model.onnx"),
        ("CUDA_DEVICE", "first"),
        ("ML_MODEL_IMAGE_HEIGHT", "5"),
        ("ML_MODEL_IMAGE_WIDTH", "wide"),
        ("ML_MODEL_INPUT_DATA_TYPE", "fp32"),
        ("ML_MODEL_INPUT_DATA_TYPE", "int8"),
        ("ML_MODEL_DATA_LAYOUT", "nchw"),
        ("ML_MODEL_GIVEN_CHANNEL_MEANS", "1,2,3"),
        ("ML_MODEL_GIVEN_CHANNEL_STDS", "1 0 1"),
        ("ML_MODEL_TENSORRT_PLUGIN", "nowhere.so"),
        ("CK_ENV_TENSORRT_PLUGIN_PATH", "nowhere.so"),
    ],
)
def test_a_bad_variable_is_named_and_nothing_is_lost(bench, name, value):
    bench()
    before = timer()
    assert name in bench(ok=False, **{name: value}).stderr
    assert (timer(), len(os.listdir("predictions"))) == (before, 6)


def test_bad_lists(bench):
    for text in ("0.JPEG tench\n", "0.JPEG\n", "0.JPEG 1\n0.jpg 2\n"):
        Path("images/val.txt").write_text(text)
        assert "val.txt, line" in bench(ok=False).stderr
    Path("images/list.txt").write_text("../images/0.rgb8\n" * 6)
    assert "without `..`" in bench(ok=False).stderr


@pytest.mark.parametrize("flags", [("--batch-size", 1), ("--model", "other.onnx"), ("--labels", "val.txt")])
def test_a_flag_that_would_go_unused_is_refused(bench, flags):
    result = bench(*flags, ok=False)
    assert (result.exit_code, flags[0] in result.stderr) == (2, True)


def test_steps_that_are_not_the_models_are_a_doubt(bench):
    write_classifier("model.onnx", sample_shape=(3, H, W), recipe=replace(find_recipe("volo"), size=(H, W)))
    said = bench(ok=False).stderr
    assert not Path("predictions").exists()
    advised = dict(word.split("=") for word in shlex.split(said.split("Set ")[1].split(", or pass")[0]))
    bench(**advised)
    assert "caveats" not in timer()
    assert "expects RGB" in bench(**advised, ML_MODEL_COLOUR_CHANNELS_BGR="YES", ok=False).stderr
    assert "Caveat:   Accepted other-preprocessing" in bench("--accept", "other-preprocessing").stdout
    assert [caveat["name"] for caveat in timer()["caveats"]] == ["other-preprocessing"]


def test_a_repeated_image_is_scored_once(bench):
    best = classifier_logits(planes(CENTRED)).argmax(axis=1)
    Path("aux/val.txt").write_text(f"0.JPEG {best[0]}\n1.JPEG {(best[1] + 1) % 10}\n")
    Path("images/list.txt").write_text("0.rgb8\n" * 5 + "1.rgb8\n")
    assert "top-1 50.00%" in bench().stdout


def test_the_models_own_names_give_the_order_of_classes(bench):
    best = classifier_logits(planes(CENTRED)).argmax(axis=1)
    Path("aux/val.txt").write_text("".join(f"{n}.JPEG {(label + 1) % 10}\n" for n, label in enumerate(best)))
    model = onnx.load("model.onnx")
    helper.set_model_props(model, {CLASSES_KEY: json.dumps([f"n{(n + 1) % 10} thing" for n in range(10)])})
    onnx.save(model, "model.onnx")
    assert "top-1 100.00%" in bench().stdout


@pytest.mark.parametrize("folder", [Path(), Path("predictions")])
def test_another_runs_folder_is_left_alone(bench, folder):
    bench()
    before = timer()
    with locked(folder, folder, os.O_RDONLY):
        assert "Another run is writing" in bench(ok=False).stderr
    assert timer() == before


@pytest.mark.parametrize(
    "recipe",
    [
        replace(find_recipe("resnet50"), size=(8, 8)),
        replace(find_recipe("volo"), size=(8, 8), channel_order="bgr", layout="nhwc", dtype="float16"),
        replace(find_recipe("volo"), size=(8, 8), dtype="uint8"),
        *(
            replace(find_recipe(name), size=(8, 8))
            for name in ("mlperf-resnet50", "ck-resnet", "ck-mobilenet")
        ),
    ],
    ids=lambda recipe: f"{recipe.name}-{recipe.dtype}",
)
def test_from_photos_the_model_gets_its_own_recipes_bytes(run, recipe):
    photos = class_folders(Path("photos"), {"a": 2, "b": 2})
    Path("labels.txt").write_text("a_0.jpg 0\na_1.jpg 5\nb_0.jpg 191\nb_1.jpg 7\n")
    preprocess(open_source(photos), Path("set"), recipe=recipe, batch_size=4)
    [batch] = open_batches("set")
    echo_model(batch.data, recipe=recipe)
    said = run("bench-ck", "--data", photos, "--labels", "labels.txt", "--model", "model.onnx", "-o", "out")
    assert "Warning" not in said.stderr
    written = np.array([np.loadtxt(path) for path in sorted(Path("out/predictions").iterdir())])
    assert np.array_equal(written, batch.data.reshape(4, -1))
    assert timer("out")["frame_predictions"]["b_0.JPEG"]["class_correct"] == 191


def test_a_model_without_a_recipe(run):
    photos = class_folders(Path("photos"), {"a": 2, "b": 1})
    write_classifier("model.onnx", sample_shape=(3, 224, 224), classes=2)
    flags = ("--model", "model.onnx", "--batch-size", 2)
    assert "--recipe" in run("bench-ck", "--data", photos, *flags, ok=False).stderr
    assert "2 of 3 images" in run("bench-ck", "--data", photos, *flags, "--recipe", "ck-mobilenet").stderr
    frames = timer()["frame_predictions"]
    run("preprocess-images", photos, "-o", "ck", "--format", "ck", "--recipe", "ck-mobilenet")
    run("bench-ck", "--data", "ck", *flags)
    assert timer()["frame_predictions"] == frames


def test_plain_pixels_get_no_normalisation_that_nobody_chose(run):
    photos = class_folders(Path("photos"), {"a": 1, "b": 1})
    write_classifier("model.onnx", sample_shape=(3, 8, 8), classes=2)
    run("preprocess-images", photos, "-o", "ck", "--format", "ck", "--size", 8, "--dtype", "uint8")
    bench = ("bench-ck", "--data", "ck", "--model", "model.onnx")
    assert "--recipe resnet50" in run(*bench, ok=False).stderr
    run(*bench, "--recipe", "resnet50")
    resnets = timer()["frame_predictions"]
    run(*bench, "--recipe", "ck-mobilenet")
    assert timer()["frame_predictions"] != resnets


def test_labels_that_the_predictions_show_to_be_wrong_get_no_accuracy(bench):
    pixels = np.eye(H * W * 3, dtype=np.uint8)[:40]
    for index, image in enumerate(pixels):
        image.tofile(f"images/{index}.rgb8")
    Path("images/list.txt").write_text("".join(f"{index}.rgb8\n" for index in range(40)))
    Path("aux/val.txt").write_text("".join(f"{index}.JPEG {index + 1}\n" for index in range(40)))
    classes(H * W * 3)
    echo_model(X)
    variables = RAW | {"ML_MODEL_DATA_LAYOUT": "NHWC", "CK_BATCH_COUNT": "20"}
    assert "Top-1 would be 100.00%, and not 0.00%, if every label is 1 too high" in bench(**variables).stdout
    assert not timer().keys() & ACCURACY_KEYS
    bench("--accept", "doubtful-labels", **variables)
    assert (timer()["accuracy_top1"], timer()["caveats"][0]["name"]) == (0, "doubtful-labels")


def test_images_that_are_not_run_are_recorded(bench):
    bench(CK_BATCH_COUNT=None)
    assert "Only 2 of 6 images are run" in timer()["caveats"][0]["text"]
