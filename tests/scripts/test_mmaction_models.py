"""mmaction2's models: from videos through preprocess-video and export-model to bench."""

import os
import socket
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config

from binfeed.core.errors import BinfeedError
from binfeed.recipes.openmmlab.config import import_mmaction_models, load_config
from binfeed.runtime.models.checkpoint import read_weights
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.torch_module import build_module
from binfeed.verdict.run_folder import read_run
from tests.support.openmmlab_models import loader_batches, save_as_a_runner_does, seeded_model
from tests.support.runs import figure_of
from tests.support.videos import write_video

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not find_spec("mmaction"), reason="needs mmaction2"),
]

DATASET = "test_dataloader.dataset"
LISTED = [f"{DATASET}.ann_file=list.txt", f"{DATASET}.data_prefix.video=videos"]
TSN = "tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb"
SMALL_TSN = [
    *("model.backbone.depth=18", "model.cls_head.in_channels=512", "model.cls_head.num_classes=6"),
    *(f"{DATASET}.pipeline.1.num_clips=2", f"{DATASET}.pipeline.3.scale=(-1,40)"),
    f"{DATASET}.pipeline.4.crop_size=32",
]
SLOWONLY = "slowonly_r50_8xb16-4x16x1-256e_kinetics400-rgb"
SMALL_SLOWONLY = [
    *("model.backbone.depth=18", "model.backbone.base_channels=4", "model.cls_head.in_channels=32"),
    *("model.cls_head.num_classes=6", "model.test_cfg.max_testing_views=2"),
    *(f"{DATASET}.pipeline.1.num_clips=2", f"{DATASET}.pipeline.3.scale=(-1,32)"),
    f"{DATASET}.pipeline.4.crop_size=32",
]


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("something tried to download")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def trained(name, options):
    """mmaction2's own model, with its weights in epoch_3.pth."""
    import_mmaction_models()
    config = load_config(name, [*LISTED, *options])
    model = seeded_model(config, "mmaction")
    save_as_a_runner_does(model, "epoch_3.pth")
    return config, model


@pytest.mark.parametrize(("name", "options", "clips"), [(TSN, SMALL_TSN, 1), (SLOWONLY, SMALL_SLOWONLY, 6)])
def test_from_videos_to_mmaction2_s_own_predictions(run, name, options, clips):
    from mmaction.evaluation.functional import mean_class_accuracy

    names = [write_video(f"videos/{seed}.mp4", 20 + seed, seed=seed).name for seed in range(3)]
    Path("list.txt").write_text("".join(f"{each} 0\n" for each in names))
    config, model = trained(name, options)
    with torch.inference_mode():
        batches = loader_batches(config.test_dataloader.dataset, "mmaction")
        expected = np.stack([model.test_step(batch)[0].pred_score.numpy() for batch in batches])
    assert np.ptp(expected, axis=0).max() > 1e-3
    labels = [*expected[:2].argmax(1).tolist(), int(expected[2].argmin())]
    Path("list.txt").write_text(
        "".join(f"{each} {label}\n" for each, label in zip(names, labels, strict=True))
    )

    changes = ["--cfg-options", *options]
    run(
        "preprocess-video",
        "--config",
        name,
        *changes,
        *LISTED,
        "--bts",
        2,
        "--output_path",
        "set",
        "--workers",
        1,
    )
    exported = run("export-model", name, *changes, "--checkpoint", "epoch_3.pth", "-o", "m.onnx")
    assert f"float32[N,{clips},6]" in exported.stdout
    assert os.getcwd().encode() not in Path("m.onnx").read_bytes()
    for words in (["m.onnx"], [name, *changes, "--checkpoint", "epoch_3.pth", "--backend", "torch"]):
        run("bench", "set", "--model", *words, "-o", "run", "--time-budget", 0, "--device", "cpu")
        stored = read_run(Path("run"))
        np.testing.assert_allclose(stored.outputs[2], expected, atol=2e-5)
        [row] = stored.run.results
        assert (figure_of(row), figure_of(row, "mean_class_accuracy")) == (
            2 / 3,
            mean_class_accuracy(list(expected), labels),
        )
        assert not [note for note in stored.run.notes if "average_clips" not in note]
    assert "--cfg-options model.backbone.depth=18" in stored.run.command


def test_a_0x_config_builds_the_same_model():
    config, model = trained(SLOWONLY, SMALL_SLOWONLY)
    old = config.to_dict()
    preprocessor = old["model"].pop("data_preprocessor")
    old["model"]["test_cfg"] = {"average_clips": old["model"]["cls_head"].pop("average_clips")}
    old["model"]["backbone"]["pretrained"] = "torchvision://resnet18"
    *steps, formatting, _ = old["test_dataloader"]["dataset"]["pipeline"]
    steps += [
        {"type": "Normalize", "mean": preprocessor["mean"], "std": preprocessor["std"], "to_bgr": False},
        formatting,
        {"type": "Collect", "keys": ["imgs", "label"], "meta_keys": []},
        {"type": "ToTensor", "keys": ["imgs"]},
    ]
    test = {"type": "VideoDataset", "ann_file": "list.txt", "data_prefix": "videos", "pipeline": steps}
    Config({"model": old["model"], "data": {"test": test}}).dump("old.py")
    found = find_model("old.py", ModelOptions(checkpoint=Path("epoch_3.pth")))
    assert (found.sample_shape, found.recipe.average_clips) == ((6, 3, 4, 32, 32), "prob")
    batch = torch.randn(1, *found.sample_shape)
    with torch.inference_mode():
        torch.testing.assert_close(build_module(found)(batch)[0], model.cls_head(model.backbone(batch[0])))
    with pytest.raises(BinfeedError, match=r"no direct equal in 1\.x.*pytorch2onnx"):
        build_module(
            find_model(
                "old.py", ModelOptions(untrained=True, cfg_options=["model.backbone.type=mmcls.ResNeXt"])
            )
        )


def test_the_input_of_a_flow_model():
    flow = "slowonly_r50_8xb16-16x4x1-256e_kinetics400-flow"
    found = find_model(flow, ModelOptions(untrained=True, cfg_options=[f"{DATASET}.pipeline.0.num_clips=1"]))
    assert found.sample_shape == (3, 2, 16, 256, 256)


def test_weights_that_do_not_fit_are_refused(run):
    trained(SLOWONLY, SMALL_SLOWONLY)
    for change, message in [
        ("model.cls_head.num_classes=7", "cls_head.fc_cls.weight is [6, 32], not [7, 32]"),
        ("model.backbone.depth=34", "the file lacks backbone.layer1.2"),
    ]:
        words = ["--cfg-options", *SMALL_SLOWONLY, change, "--checkpoint", "epoch_3.pth", "-o", "m.onnx"]
        assert message in run("export-model", SLOWONLY, *words, ok=False).stderr
        assert not Path("m.onnx").exists()


def test_untrained_weights_are_seeded_and_a_backbone_s_own_are_not_fetched():
    config = load_config(TSN, SMALL_TSN)
    config.model.backbone = {"type": "torchvision.resnet18", "pretrained": True}
    config.dump("mine.py")
    first, second = (
        build_module(find_model("mine.py", ModelOptions(untrained=True))).state_dict() for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([TSN], "Pass --checkpoint FILE, or --untrained"),
        ([TSN.replace("r50", "r5"), "--untrained"], "Close matches"),
        (["resnet18", "--cfg-options", "a=1"], "resnet18 is a timm model"),
        (["mmaction::_base_/default_runtime.py", "--untrained"], "has no model"),
        (["stgcn_8xb16-joint-u100-80e_ntu60-xsub-keypoint-2d", "--untrained"], "is a RecognizerGCN"),
    ],
)
def test_mistakes(run, words, message):
    assert message in run("export-model", *words, "-o", "m.onnx", ok=False).stderr


def test_code_in_a_message_hub_is_not_run():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": {"w": torch.ones(1)}, "message_hub": {"runtime_info": Payload()}}, "c.pth")
    with pytest.raises(BinfeedError, match="holds code"):
        read_weights(ModelOptions(checkpoint=Path("c.pth")), torch.nn.Identity())
    assert not Path("ran").exists()
