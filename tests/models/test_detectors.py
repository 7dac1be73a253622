"""Detectors that say what they are: their task, decoder, classes and recipe."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
import yaml

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.recipes.catalog import BY_NAME
from binfeed.runtime.backends import openvino
from binfeed.runtime.models import onnx as keys
from binfeed.runtime.models.int8.quantiser import quantised_model
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.reference import find_port, pair_with_reference
from binfeed.runtime.models.torch_module import build_module
from tests.support.detectors import runner_of, running
from tests.support.engines import assert_logits, batches, fake_engine, opened
from tests.support.models import write_classifier
from tests.support.sets import write_arrays

YOLO = {"task": "detect", "head": "Detect", "names": {1: "dog", 0: "cat"}, "imgsz": [8, 12], "end2end": False}
UNTRAINED = ModelOptions(untrained=True)


def with_metadata(metadata, path="m.onnx", **options):
    model = onnx.load(write_classifier(path, **options))
    onnx.helper.set_model_props(
        model, {key: str(value) for key, value in metadata.items() if value is not None}
    )
    onnx.save(model, path)
    return path


def with_header(engine, metadata, length=0):
    header = json.dumps(metadata).ljust(length).encode()
    engine.write_bytes(len(header).to_bytes(4, "little") + header + engine.read_bytes())
    return str(engine)


def write_ir(source, path, *, by_ultralytics=False):
    library = openvino._import_openvino()
    model = library.Core().read_model(source)
    if by_ultralytics:
        model.set_rt_info("YOLO", ["model_info", "model_type"])
    library.save_model(model, path)
    return path


def assert_yolo(model, **changes):
    assert (model.task, model.decoder, model.class_names) == ("detection", "yolov8", ("cat", "dog"))
    assert model.recipe == replace(BY_NAME["yolo"], size=(8, 12), **changes)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_ultralytics_onnx_file_and_its_ir(dtype):
    assert_yolo(find_model(with_metadata(YOLO, dtype=dtype)), dtype=dtype)
    assert_yolo(find_model(write_ir("m.onnx", "m.xml")), dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "decoder", "crop_mode"),
    [
        ({"args": {"nms": False}}, "yolov8", "letterbox"),
        ({"args": {"nms": True}}, "end2end", "letterbox"),
        ({"end2end": True}, "end2end", "letterbox"),
        (
            {"head": None, "end2end": None, "description": "Ultralytics YOLOv10n model"},
            "end2end",
            "letterbox",
        ),
        ({"head": "RTDETRDecoder"}, "rt-detr", "squash"),
        ({"head": None, "description": "Ultralytics rtdetr-l model"}, None, "squash"),
    ],
)
def test_ultralytics_heads(changes, decoder, crop_mode):
    model = find_model(with_metadata(YOLO | changes))
    assert (model.task, model.decoder, model.recipe.crop_mode) == ("detection", decoder, crop_mode)


def test_ultralytics_other_tasks_and_pictures():
    for task in ("segment", "pose", "obb"):
        model = find_model(with_metadata(YOLO | {"task": task}))
        assert (model.task, model.decoder, model.recipe, model.class_names) == (None, None, None, ())
    assert_yolo(find_model(with_metadata(YOLO | {"channels": 1})), channel_order="grey")
    assert find_model(with_metadata(YOLO | {"channels": 10})).recipe is None


@pytest.mark.parametrize("damage", [{"names": {1: "dog"}}, {"imgsz": [0, 8]}, {"imgsz": "["}, {"args": 3}])
def test_damaged_ultralytics_metadata(damage):
    with pytest.raises(BinfeedError, match=r"in m.onnx are damaged. Export the model again"):
        find_model(with_metadata(YOLO | damage))


def test_ultralytics_openvino_folder():
    write_ir(write_classifier("m.onnx"), "exported/m.xml", by_ultralytics=True)
    Path("exported/metadata.yaml").write_text(yaml.safe_dump(YOLO))
    assert_yolo(find_model("exported"))
    assert_yolo(find_model("exported/m.xml"))
    assert find_model(write_ir("m.onnx", "exported/neighbour.xml")).task is None
    Path("exported/metadata.yaml").write_text("[")
    assert find_model("exported/m.xml").task is None


@pytest.mark.parametrize("length", [0, 0x108], ids=["plain", "begins as ONNX does"])
def test_ultralytics_engine(one_fake_gpu, length):
    engine = fake_engine(one_fake_gpu)
    plain = find_model(str(engine)).sha256
    assert_yolo(model := find_model(with_header(engine, YOLO, length)))
    assert model.sha256 != plain
    with opened(one_fake_gpu, engine) as session:
        assert_logits([session.main_output(*batches(2))], batches(2))
        assert session.measure_speed([{"input": batches(2)[0]}], 0).gpu.trtexec is None
    engine.write_bytes(engine.read_bytes()[:40])
    with pytest.raises(BinfeedError, match=r"header of m.engine is truncated"):
        find_model(str(engine))


NET = """import torch
def make():
    torch.manual_seed(1)
    return torch.nn.Conv2d(3, 2, 3)
"""


def test_a_decoder_travels_with_its_model(one_fake_gpu, run):
    Path("net.py").write_text(NET)
    export = ["export-model", "net.py:make", "--recipe", "resnet50", "--size", 8, "-o", "m.onnx", "--decoder"]
    assert "only a built-in decoder" in run(*export, "net.py:decode", ok=False).stderr
    assert "Leave --task out" in run(*export, "yolox", "--task", "tensor", ok=False).stderr
    run(*export, "yolov8:normalized")
    run("build-engine", "m.onnx", "-o", "m.engine")
    calibration = write_arrays(Path("set"), batches(4)[0])
    int8 = quantised_model(find_model("m.onnx"), calibration, "cpu", ())
    for model in (*map(find_model, ["m.onnx", "m.engine", write_ir("m.onnx", "m.xml")]), int8):
        assert (model.task, model.decoder) == ("detection", "yolov8:normalized")
    assert decoders("m.onnx", "net.py:make") == ["yolov8:normalized"] * 2

    sidecar = Path("m.engine.json")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"decoder": "net.py:decode"}))
    assert find_model("m.engine").decoder is None


@pytest.mark.parametrize("stored", ["net.py:decode", "boxes:net.py:decode", "package:decode", "other"])
def test_a_file_never_names_code(stored):
    assert find_model(with_metadata({keys.DECODER_KEY: stored})).decoder is None


def decoders(port, reference):
    sides = pair_with_reference(
        find_port(port, reference, ModelOptions()), reference, ModelOptions(), Remarks()
    )
    return [side.model.decoder for side in sides]


def test_only_the_references_own_export_takes_its_decoder():
    origin = {keys.MODEL_KEY: "net", keys.WEIGHTS_KEY: "0"}
    reference = with_metadata(origin | {keys.DECODER_KEY: "detr"}, "reference.onnx")
    assert decoders(with_metadata(origin), reference) == ["detr", "detr"]
    assert decoders(with_metadata({}), reference) == [None, "detr"]
    assert decoders(with_metadata(origin | {keys.DECODER_KEY: "boxes"}), reference) == ["boxes", "detr"]


@pytest.mark.parametrize(
    ("family", "settings", "decoder"),
    [
        ("TableTransformer", {}, "detr"),
        ("RTDetrV2", {}, "rt-detr"),
        ("RTDetr", {"use_focal_loss": False}, None),
        ("DabDetr", {}, None),
    ],
)
def test_transformers_families(family, settings, decoder):
    kind = getattr(transformers, f"{family}Config")
    kind(architectures=[f"{family}ForObjectDetection"], **settings).save_pretrained("tiny")
    model = find_model("tiny", UNTRAINED)
    assert (model.task, model.decoder) == ("detection" if decoder else None, decoder)


def test_a_transformers_detector_gives_only_logits_and_boxes():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.YolosConfig(image_size=[16, 16], id2label={0: "cat", 1: "dog"}, **sizes)
    transformers.YolosForObjectDetection(config).save_pretrained("tiny")
    model = find_model("tiny")
    assert (model.task, model.decoder, model.class_names) == ("detection", "detr", ("cat", "dog"))
    assert list(build_module(model)(torch.zeros(1, 3, 16, 16))) == ["logits", "pred_boxes"]


def test_a_torchvision_detector_gives_its_own_boxes(run):
    name = "torchvision:fasterrcnn_mobilenet_v3_large_320_fpn"
    small = ["min_size=32", "max_size=64", "box_score_thresh=0", "rpn_post_nms_top_n_test=4"]
    model = find_model(name, replace(UNTRAINED, model_kwargs=small))
    assert (model.task, model.decoder, model.class_names[18]) == ("detection", "boxes", "dog")
    assert (model.recipe.size, model.recipe.pad_position) == ((32, 64), "top-left")
    data = np.random.default_rng(0).random((2, 3, 32, 64), np.float32)
    batch_set = write_arrays(Path("set"), data)
    with running(runner_of(model, batch_set, "auto", 2, any_length=True), batch_set) as (_, [outputs]):
        assert outputs["count"].all()
    with torch.no_grad():
        for row, own in enumerate(build_module(model)(torch.from_numpy(data))):
            for key in ("boxes", "scores", "labels"):
                np.testing.assert_allclose(
                    outputs[key][row, : outputs["count"][row]], own[key], rtol=1e-5, atol=1e-4
                )
    assert "--backend torch" in run("export-model", name, "--untrained", "-o", "m.onnx", ok=False).stderr
    bench = ["bench", "set", "--model", name, "--untrained", "--model-kwargs", *small]
    assert "Pass --backend torch" in run(*bench, "--backend", "onnxruntime", ok=False).stderr


def test_ssd_gets_stretched_pictures():
    recipe = find_model("torchvision:ssd300_vgg16", UNTRAINED).recipe
    assert (recipe.size, recipe.crop_mode, recipe.normalisation) == (
        (300, 300),
        "squash",
        ((0,) * 3, (255,) * 3),
    )
