"""Real detectors and their real exports: what they say of themselves, and the outputs that they give."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from binfeed import open_batches
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.torch_module import build_module
from tests.support.detectors import runner_of, running
from tests.support.images import save_picture
from tests.support.sets import write_arrays


def outputs_of(model, batch_set, backend, batch_size=1, **choices):
    runner = runner_of(model, batch_set, backend, batch_size, any_length=True, **choices)
    with running(runner, batch_set) as (_, answers):
        return answers


@pytest.mark.parametrize(
    ("config", "arguments", "decoder", "shape"),
    [
        ("yolo11n.yaml", {}, "yolov8", (84, 525)),
        ("yolo11n.yaml", {"quantize": 16}, "yolov8", (84, 525)),
        ("yolo11n.yaml", {"nms": True}, "end2end", (300, 6)),
        ("yolo11n.yaml", {"format": "openvino"}, "yolov8", (84, 525)),
        ("yolo26n.yaml", {"nms": False}, "end2end", (300, 6)),
        ("yolo26n.yaml", {"dynamic": True}, "yolov8", (84, 525)),
        ("rtdetr-l.yaml", {}, "rt-detr", (300, 6)),
        ("yolo11n-pose.yaml", {}, None, None),
    ],
)
def test_ultralytics(ultralytics, config, arguments, decoder, shape):
    original = (ultralytics.RTDETR if decoder == "rt-detr" else ultralytics.YOLO)(config)
    if "format" not in arguments:
        arguments = {"format": "onnx", "simplify": False, **arguments}
    model = find_model(str(original.export(imgsz=160, **arguments)))
    assert (model.task, model.decoder) == ("detection" if decoder else None, decoder)
    if decoder is None:
        return
    assert model.class_names == tuple(original.names.values())
    assert model.recipe.crop_mode == ("squash" if decoder == "rt-detr" else "letterbox")
    batch_set = write_arrays(Path("set"), np.zeros((1, *model.recipe.sample_shape), model.recipe.dtype))
    [answer] = outputs_of(model, batch_set, "auto")
    assert [each.shape for each in answer.values()] == [(1, *shape)]


@pytest.mark.parametrize("architecture", torchvision.models.list_models(torchvision.models.detection))
def test_torchvision_leaves_its_recipes_tensors_at_their_size(architecture):
    model = find_model(f"torchvision:{architecture}", ModelOptions(untrained=True))
    images, _ = build_module(model).transform(torch.zeros(1, *model.recipe.sample_shape))
    assert images.image_sizes == [model.recipe.size]


def test_torchvisions_own_export_gives_the_modules_boxes():
    small = ["min_size=64", "max_size=96", "box_score_thresh=0", "rpn_post_nms_top_n_test=4"]
    options = ModelOptions(untrained=True, model_kwargs=small)
    model = find_model("torchvision:fasterrcnn_mobilenet_v3_large_320_fpn", options)
    data = np.random.default_rng(0).random((2, *model.recipe.sample_shape), np.float32)
    names = ["boxes", "labels", "scores"]
    torch.onnx.export(
        build_module(model), (torch.from_numpy(data[:1]),), "m.onnx", dynamo=False, output_names=names
    )
    batch_set = write_arrays(Path("set"), data)
    for own, exported in zip(
        outputs_of(model, batch_set, "torch"),
        outputs_of(find_model("m.onnx"), batch_set, "auto"),
        strict=True,
    ):
        assert [exported[name].shape for name in names] == [own[name].shape for name in names]
        np.testing.assert_allclose(exported["scores"], own["scores"], rtol=1e-4)
    [*_, half] = outputs_of(find_model("m.onnx"), batch_set, "onnxruntime", precision="fp16")
    np.testing.assert_allclose(half["scores"].max(), own["scores"].max(), rtol=0.05)


def test_detr_in_emulated_float16_and_with_its_mask(run):
    name = "hf:facebook/detr-resnet-50"
    model = find_model(name, ModelOptions(recipe_changes={"size": (160, 160)}))
    assert (model.task, model.decoder, model.class_names[18]) == ("detection", "detr", "dog")
    save_picture(Path("photos/wide.png"), 320, 160)
    run(
        "preprocess-images",
        "photos",
        "-o",
        "set",
        "--recipe",
        name,
        "--size",
        160,
        "--crop-mode",
        "letterbox",
    )
    batch_set = open_batches("set")
    [own], [half] = (
        outputs_of(model, batch_set, "torch"),
        outputs_of(model, batch_set, "onnxruntime", precision="fp16"),
    )
    assert list(own) == list(half) == ["logits", "pred_boxes"]
    assert 0 < np.median(abs(half["pred_boxes"] - own["pred_boxes"])) < 0.005  # on noise, a few boxes jump

    [masked] = outputs_of(model, batch_set, "torch", inputs=["pixel_mask=mask"])
    mask = torch.zeros(1, 160, 160, dtype=torch.int64)
    mask[:, 40:120] = 1
    with torch.no_grad():
        expected = build_module(model).model(torch.tensor(batch_set[0].data), pixel_mask=mask)
    np.testing.assert_allclose(masked["pred_boxes"], expected.pred_boxes, atol=1e-5)
    assert not np.allclose(masked["pred_boxes"], own["pred_boxes"], atol=1e-3)
