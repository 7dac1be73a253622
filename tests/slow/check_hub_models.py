"""Published models, from real photos to a verdict, held to their own libraries. This downloads 700 MB."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from binfeed import open_batches
from binfeed.runtime.models.kinds import recipe_named
from binfeed.verdict.run_folder import read_run
from tests.support.images import save_picture
from tests.support.reference import assert_both_paths_give

OUT = Path("out/validate")


@pytest.fixture
def validate(run, photos):
    """Validate a model on a few photos, and give them, their tensors and the deployed main output."""

    def call(model, *flags, count=3):
        for path in sorted(path for path in photos.glob("*/*") if path.is_file())[::37][:count]:
            Path("few").mkdir(exist_ok=True)
            shutil.copy(path, "few")
        quick = ("--batch-size", 1, "--time-budget", 0, "--max-error", 0.001)
        result = run("validate", "few", "--model", model, *flags, *quick)
        print(result.output)
        assert "PASS" in result.stdout
        [batch] = open_batches(OUT / "batches")
        pictures = [Image.open(Path("few", source)).convert("RGB") for source in batch.sources]
        return pictures, torch.tensor(batch.data[:count]), read_run(OUT / "deployed")

    return call


def assert_same(module, expected, tensors, deployed, main=lambda outputs: outputs, place=0):
    assert tensors.numpy().tobytes() == expected.numpy().tobytes()
    with torch.inference_mode():
        output = main(module.eval()(expected[:1])).numpy()
    np.testing.assert_allclose(deployed.every_output[1][place][:1], output, atol=1e-3 * np.abs(output).max())


@pytest.mark.parametrize(
    ("repository", "kind", "outputs"),
    [
        ("microsoft/resnet-50", "AutoModelForImageClassification", ["logits"]),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", ["logits"]),
        ("facebook/dinov2-small", "AutoModel", ["pooler_output", "last_hidden_state"]),
        ("facebook/detr-resnet-50", "AutoModelForObjectDetection", ["detections", "logits", "pred_boxes"]),
    ],
)
def test_transformers(validate, repository, kind, outputs):
    import transformers

    is_detr = "detr" in repository
    pictures, tensors, deployed = validate(f"hf:{repository}", count=2 if is_detr else 3)
    assert [output.name for output in deployed.run.outputs] == outputs
    size = {"size": {"height": 800, "width": 800}} if is_detr else {}
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    expected = processor(pictures, return_tensors="pt", **size)["pixel_values"]
    module = getattr(transformers, kind).from_pretrained(repository)
    assert_same(
        module, expected, tensors, deployed, lambda given: given[outputs[is_detr]], place=int(is_detr)
    )


def test_timm_by_repository(validate):
    import timm

    pictures, tensors, deployed = validate(name := "hf-hub:timm/resnet18.a1_in1k")
    module = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    assert_same(module, torch.stack([*map(transform, pictures)]), tensors, deployed)


def test_mobilenet_v3_with_a_checkpoint(validate):
    from torchvision import models

    torch.manual_seed(0)
    module = models.mobilenet_v3_small(num_classes=7)
    for layer in module.modules():
        layer.momentum = 1.0
    module(torch.randn(4, 3, 224, 224))  # gives the batch norms statistics, without which all outputs are 0
    torch.save({"model": module.state_dict(), "epoch": 1}, "best.pth")
    pictures, tensors, deployed = validate("torchvision:mobilenet_v3_small", "--checkpoint", "best.pth")
    transform = models.MobileNet_V3_Small_Weights.DEFAULT.transforms()
    assert_same(module, torch.stack([*map(transform, pictures)]), tensors, deployed)


def test_every_distinct_recipe_of_torchvision_s_classifiers():
    from torchvision import models

    distinct = {}
    for name in models.list_models(models):
        for weights in models.get_model_weights(name):
            distinct[repr(weights.transforms())] = f"torchvision:{name}.{weights.name}", weights.transforms()
    path = save_picture(Path("a.jpg"), 131, 97)
    for name, transforms in distinct.values():
        assert_both_paths_give(transforms(Image.open(path)).numpy(), path, recipe_named(name))
