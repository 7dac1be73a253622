"""Each kind of model, from photos to a verdict, with tiny models. tests/slow/ has the published ones."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image

from binfeed import open_batches
from binfeed.core.errors import BinfeedError
from binfeed.recipes.catalog import crop_for
from binfeed.runtime.models import timm as timm_kind
from binfeed.runtime.models.hub import WeightsUnavailableError
from binfeed.runtime.models.kinds import find_model, is_published, recipe_named
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.torch_module import build_module
from binfeed.runtime.models.torchvision import _fetch
from binfeed.verdict.run_folder import read_run
from tests.support.images import class_folders, save_picture
from tests.support.reference import assert_both_paths_give

OUT = Path("out/validate")
QUICK = ("--time-budget", 0, "--device", "cpu")
SMALL = ("--recipe", "resnet18", "--size", 8)
NET = """
import torch
from widths import WIDTH

class Net(torch.nn.Module):
    def __init__(self, classes=2, channels=3):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Conv2d(channels, WIDTH, 3), torch.nn.BatchNorm2d(WIDTH))
        self.head = torch.nn.Linear(WIDTH, classes)

    def forward(self, batch):
        features = self.body(batch.mul_(2)).mean((2, 3))
        return {"scores": self.head(features), "features": features}

def trained():
    torch.manual_seed(0)
    return Net()

def half():
    return trained().half()

instance = Net()
"""


@pytest.fixture(autouse=True)
def net(monkeypatch):
    """Write the photos and code/net.py, and give that file's class."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    class_folders(Path("photos"), {"a": 2, "b": 2})
    Path("code").mkdir()
    Path("code/net.py").write_text(NET)
    Path("code/widths.py").write_text("WIDTH = 4")
    yield type(find_model("code/net.py:trained").make())
    del sys.modules["widths"]


@pytest.fixture
def passes(run):
    def validate(model, *flags):
        result = run("validate", "photos", "--model", model, *flags, *QUICK, "--max-error", 1e-3)
        assert "PASS" in result.stdout
        return result

    return validate


def set_tensors():
    [batch] = open_batches(OUT / "batches")
    return torch.tensor(batch.data[:4]), [Image.open(Path("photos", source)) for source in batch.sources]


def assert_reference_gives(expected):
    [actual] = read_run(OUT / "reference").outputs.values()
    np.testing.assert_allclose(actual, expected.detach().numpy(), atol=1e-5)


def test_a_class_with_a_checkpoint_arguments_and_one_channel(net, passes, run):
    module = net(classes=3, channels=1).eval()
    torch.save({"state_dict": {f"model.{k}": v for k, v in module.state_dict().items()}}, "c.ckpt")
    weights = ("--checkpoint", "c.ckpt", "--model-kwargs", "classes=3", "channels=1")
    grey = (*SMALL, "--channel-order", "grey", "--mean", 0.5, "--std", 0.2)
    exported = run(
        "export-model", "code/net.py:Net", *weights, *grey, "--input", "uint8", "-o", "m.onnx"
    ).stdout
    assert "uint8[N,1,8,8] -> scores float32[N,3], features float32[N,4]" in exported
    assert (
        "not a published model" in run("validate", "photos", "--model", "m.onnx", *weights, ok=False).stderr
    )
    assert (
        "the weights that m.onnx was made from"
        in passes("m.onnx", "--reference", "code/net.py:Net", *weights).stderr
    )
    assert_reference_gives(module((set_tensors()[0] / 255 - 0.5) / 0.2)["scores"])
    assert "custom: --size 8,8" in (OUT / "deployed/report.md").read_text()
    run(*shlex.split(read_run(OUT / "reference").run.command)[1:], "-o", "again")

    # An ONNX file as the reference, here of its own float16 form.
    run(
        "validate",
        "photos",
        "--model",
        "m.onnx",
        "--reference",
        "m.onnx",
        "--precision",
        "fp16",
        *QUICK,
        "--max-error",
        0.05,
    )
    reference = read_run(OUT / "reference").run
    assert (reference.backend, reference.device, reference.precision) == ("onnxruntime", "cpu", "float32")


def test_a_function_s_hash_is_its_weights_and_a_set_gives_its_shape(run):
    first = find_model("code/net.py:trained").sha256
    assert find_model("net:trained").sha256 == first
    del sys.modules["net"]
    Path("code/net.py").write_text(NET.replace("manual_seed(0)", "manual_seed(1)"))
    assert find_model("code/net.py:trained").sha256 != first
    run("preprocess-images", "photos", "-o", "set", *SMALL)
    narrow = ("--backend", "torch", "--precision", "bf16", "--max-error", 0.1)
    run("validate", "set", "--model", "code/net.py:trained", *narrow, *QUICK)
    batch = torch.tensor(np.concatenate([each.data for each in open_batches("set")]))
    assert_reference_gives(find_model("code/net.py:trained").make().eval()(batch)["scores"])


def test_a_function_that_gives_other_weights_the_second_time_is_refused(net):
    model = find_model("code/net.py:trained")
    with pytest.raises(BinfeedError, match="changed while binfeed was using it"):
        build_module(replace(model, make=lambda: net(classes=3)))


def test_an_edit_that_keeps_the_weights_gives_another_export():
    def operators():
        model = find_model("code/net.py:trained", ModelOptions(recipe="cifar10"))
        return {node.op_type for node in onnx.load(model.onnx_file().path).graph.node}

    assert "Tanh" not in operators()
    Path("code/net.py").write_text(NET.replace("mul_(2)", "tanh()"))
    assert "Tanh" in operators()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["pt2", "trace"])
def test_a_saved_program(net, passes, form):
    def save(module):
        example, path = torch.zeros(2, 3, 8, 8), "net.pt2" if "pt2" in form else "net.pt"
        if "pt2" in form:
            shapes = ({0: torch.export.Dim("batch")},) if "dynamic" in form else None
            torch.export.save(torch.export.export(module, (example,), dynamic_shapes=shapes), path)
        else:
            saved = (
                torch.jit.trace(module, example, strict=False, check_trace=False)
                if form == "trace"
                else torch.jit.script(module)
            )
            saved.save(path)
        return path

    module = net()
    if form in ("pt2", "trace"):
        with pytest.raises(BinfeedError, match="saved in training mode"):
            build_module(
                find_model(save(module), ModelOptions(recipe="volo", recipe_changes={"size": (8, 8)}))
            )
    passes(save(module.eval()), *SMALL)
    assert_reference_gives(module(set_tensors()[0])["scores"])
    assert read_run(OUT / "deployed").run.results[0].batch_size == (2 if form == "pt2" else 16)


def test_torchvision_with_a_checkpoint_and_with_its_own_weights(run, monkeypatch, tmp_path):
    module = torchvision.models.squeezenet1_1(num_classes=2).eval()
    torch.save(module.state_dict(), "c.pth")
    model = ("--model", "torchvision:squeezenet1_1", "--checkpoint", "c.pth")
    run("validate", "photos", *model, "--backend", "torch", "--batch-size", 4, *QUICK, "--max-error", 0.001)
    assert_reference_gives(module(set_tensors()[0]))

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.squeezenet1_1().state_dict()
    torch.save(weights, served := tmp_path / Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name)
    with pytest.raises(WeightsUnavailableError, match="invalid hash"):
        _fetch("squeezenet", served.as_uri())
    served.rename(tmp_path / "hub/checkpoints" / served.name)
    torch.testing.assert_close(build_module(find_model(model[1])).state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(BinfeedError, match="cannot set weights"):
        find_model(model[1], ModelOptions(model_kwargs=["weights=None"]))


@pytest.mark.parametrize("name", ["resnet50.IMAGENET1K_V2", "efficientnet_b0.IMAGENET1K_V1"])
def test_torchvision_s_own_bytes(name):
    path, (architecture, tag) = save_picture(Path("a.jpg"), 131, 97), name.split(".")
    expected = torchvision.models.get_model_weights(architecture)[tag].transforms()(Image.open(path))
    assert_both_paths_give(expected.numpy(), path, recipe_named(f"torchvision:{name}"))


@pytest.mark.parametrize(
    ("name", "arguments", "task"),
    [
        ("resnet18", [], "classification"),
        ("resnet18", ["num_classes=0"], "embedding"),
        ("vit_small_patch14_dinov2.lvd142m", [], "embedding"),
        ("resnet18", ["features_only=True"], None),
        ("torchvision:resnet18", [], "classification"),
        ("torchvision:lraspp_mobilenet_v3_large", [], "segmentation"),
        ("code/net.py:trained", [], None),
    ],
)
def test_a_model_states_its_task(name, arguments, task):
    assert find_model(name, ModelOptions(untrained=True, model_kwargs=arguments)).task == task


def test_an_export_records_the_task_that_it_is_given(run):
    run("export-model", "code/net.py:trained", *SMALL, "--task", "embedding", "-o", "m.onnx")
    assert find_model("m.onnx").task == "embedding"


def test_torchvision_s_vit_is_built_for_its_weights_size():
    model = find_model("torchvision:vit_b_16.IMAGENET1K_SWAG_E2E_V1", ModelOptions(untrained=True))
    with torch.device("meta"):
        assert model.build().image_size == model.recipe.size[0] == 384


def test_a_crop_gives_back_its_resized_side():
    assert (crop_for(224, 256), crop_for(224, 224), crop_for(224, 232)) == (0.875, 1, 0.963)
    assert all(int(side / crop_for(side, to)) == to for side in (7, 224, 518) for to in range(side, 2 * side))


def save_pretrained(processor, folder="tiny", names=("LABEL_0", "LABEL_1")):
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label=dict(enumerate(names))
    )
    module = transformers.ResNetForImageClassification(config).eval()
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return module


@pytest.mark.parametrize(
    ("kind", "settings", "call"),
    [
        ("ConvNext", {"size": {"shortest_edge": 28}, "crop_pct": 0.9}, {}),
        ("ViT", {"size": {"height": 20, "width": 24}}, {}),
        ("Bit", {"size": {"shortest_edge": 35}, "crop_size": 28}, {}),
        ("DeiT", {"size": {"height": 33, "width": 33}, "crop_size": 28}, {}),
        ("Detr", {"size": {"shortest_edge": 30, "longest_edge": 50}}, {"size": {"height": 30, "width": 30}}),
    ],
)
def test_a_processor_s_own_bytes(run, kind, settings, call):
    save_pretrained(processor := getattr(transformers, f"{kind}ImageProcessor")(**settings))
    for index, size in enumerate([(51, 77), (90, 41), (13, 17)]):
        save_picture(Path(f"photos/a/more{index}.png"), *size)
    run("preprocess-images", "photos", "-o", "set", "--recipe", "hf:tiny")
    for batch in open_batches("set"):
        expected = processor(Image.open(Path("photos", batch.sources[0])), return_tensors="pt", **call)
        assert batch.data.tobytes() == expected["pixel_values"].numpy().tobytes()


def test_a_save_pretrained_folder(passes, run):
    module = save_pretrained(transformers.ViTImageProcessor(size=16), names=("B", "A"))
    passes("tiny")
    assert_reference_gives(module(set_tensors()[0]).logits)
    assert read_run(OUT / "deployed").labels.tolist() == [1, 1, 0, 0]
    exported = find_model(str(find_model("tiny").onnx_file().path))
    assert (exported.class_names, exported.task) == (("B", "A"), "classification")
    run("preprocess-images", "photos", "-o", "set", *SMALL, "--class-map", "tiny/config.json")
    assert open_batches("set").labels.tolist() == [1, 1, 0, 0]

    tuned = type(module)(module.config).eval()
    torch.save({"state_dict": {f"net.{key}": value for key, value in tuned.state_dict().items()}}, "c.ckpt")
    built = build_module(find_model("tiny", ModelOptions(checkpoint=Path("c.ckpt"))))
    torch.testing.assert_close(built.model.state_dict(), tuned.state_dict(), rtol=0, atol=0)
    for words, message in (
        (["num_labels=5"], r"is \[2\], not \[5\]"),
        (["nom_labels=5"], "has no nom_labels"),
    ):
        with pytest.raises(BinfeedError, match=message):
            build_module(find_model("tiny", ModelOptions(model_kwargs=words)))
    safetensors.torch.save_file(module.resnet.state_dict(), "tiny/model.safetensors")
    with pytest.raises(BinfeedError, match="the file lacks classifier"):
        build_module(find_model("tiny"))


def test_a_folder_s_own_code_is_not_run_and_an_odd_processor_gets_no_recipe(capsys):
    save_pretrained(transformers.EfficientNetImageProcessor(size=16, include_top=True))
    assert find_model("tiny").recipe is None
    assert "No recipe gives the tensors" in capsys.readouterr().err
    Path("tiny/theirs.py").write_text("open('ran', 'w')")
    Path("tiny/config.json").write_text(
        json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "theirs.C"}})
    )
    with pytest.raises(BinfeedError, match="needs code of its own"):
        find_model("tiny")
    assert not Path("ran").exists()


def test_a_timm_repository(monkeypatch):
    module = timm.create_model("test_vit", num_classes=3, img_size=32)
    timm.models._hub.save_for_hf(
        module, "repo", {"label_names": [*"cab"]}, {"img_size": 32}, safe_serialization=True
    )
    for fetch in ("fetch_settings", "fetch_weights"):
        monkeypatch.setattr(timm_kind, fetch, lambda model, hub_id, names: Path("repo", names[0]))
    model = find_model("hf-hub:someone/tuned")
    assert (model.recipe.size, model.origin_name) == ((32, 32), "hf-hub:someone/tuned")
    assert model.class_names == ("c", "a", "b")
    torch.testing.assert_close(build_module(model).state_dict(), module.state_dict(), rtol=0, atol=0)
    with pytest.raises(BinfeedError, match=r"random weights in head\.weight"):
        build_module(find_model(model.name, ModelOptions(model_kwargs=["num_classes=5"])))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mobilenet_v3_small", "name it torchvision:mobilenet_v3_small"),
        ("microsoft/resnet-50", "name it hf:microsoft/resnet-50"),
        ("timm/resnet18.a1_in1k", "name it hf-hub:timm/resnet18.a1_in1k"),
        ("code/net.py", "as in code/net.py:Net"),
        ("torchvision:resnet5O", "Did you mean resnet50"),
        ("torchvision:resnet50.V9", "Use IMAGENET1K_V1, IMAGENET1K_V2"),
        ("torchvision:raft_small", "Wrap it in a module"),
        ("huggingface:resnet", "Published models go by"),
        ("code/net.py:Other", "has no Other"),
        ("code/net.py:instance", "is an instance of Net"),
        ("code/net.py:Net", "random weights in body.0.weight"),
        ("code/net.py:half", "has torch.float16 weights"),
        ("code/net.py:trained", "Name a recipe"),
        ("code/net.py:trained --model-kwargs depth=2", "unexpected keyword argument 'depth'"),
        ("code/net.py:trained --size 8", "its normalisation is unknown"),
        ("code/net.py:trained --size 8 --mean 0.5", "its normalisation is unknown"),
        ("code/net.py:trained --size 8 --dtype uint8", "its normalisation is unknown"),
        ("code/net.py:trained --size 2 --mean 0 --std 1", "on float32["),
        ("code/net.py:trained --recipe resnet50 --dtype float16", "takes float32 or uint8"),
        ("torchvision:googlenet --checkpoint code/net.py", "transform_input=True"),
        ("resnet18 --checkpoint-key model", "Give that as --checkpoint"),
    ],
)
def test_mistakes(run, words, message):
    for command in (["bench", "photos", "--model"], ["export-model", "-o", "m.onnx"]):
        assert message in run(*command, *words.split(), ok=False).stderr


@pytest.mark.filterwarnings("ignore")
def test_a_pickled_module_runs_only_through_a_function_and_may_be_a_port(run):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)).eval()
    torch.save(module, "whole.pt")
    for command in (["bench", "photos", "--model"], ["export-model", "-o", "m.onnx"]):
        assert "write a function that loads it" in run(*command, "whole.pt", ok=False).stderr
    Path("load.py").write_text("import torch\nwhole = lambda: torch.load('whole.pt', weights_only=False)")
    sides = ("--model", "load.py:whole", "--reference", "code/net.py:trained")
    result = run(
        "validate", "photos", *sides, *SMALL, *QUICK, "--backend", "torch", "--max-error", 0.1, ok=False
    )
    assert "\nFAIL" in result.stdout
    assert "compare-layers code/net.py:trained load.py:whole" in result.stdout
    [outputs] = read_run(OUT / "deployed").outputs.values()
    np.testing.assert_allclose(outputs, module(set_tensors()[0]).detach(), atol=1e-5)

    torch.jit.script(module.half()).save("half.pt")
    with pytest.raises(BinfeedError, match="float16 weights"):
        find_model("half.pt")


def test_no_stored_name_gets_code_run(run):
    Path("evil.py").write_text("open('ran', 'w')")
    assert not any(map(is_published, ["evil.py:f", "evil:f", "evil.py", "net.pt2", "hf:code", "./tiny"]))
    run("preprocess-images", "photos", "-o", "set", "--recipe", "resnet18")
    for file in Path("set/.binfeed").glob("*.json"):
        file.write_text(file.read_text().replace("resnet18.a1_in1k", "evil:f"))
    assert "not a published model" in run("bench", "set", ok=False).stderr
    assert not Path("ran").exists()
