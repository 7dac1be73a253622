import argparse
import os
import subprocess
import sys
import tarfile
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.recipes.catalog import BUILT_IN
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.models.hub import WeightsUnavailableError
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.torch_module import build_module

TINY = "test_resnet.r160_in1k"


def new_weights(name=TINY, **options):
    return timm.create_model(name, **options).state_dict()


def prefixed(weights, prefix):
    return {prefix + key: value for key, value in weights.items()}


def loaded(path, name=TINY, **options):
    return build_module(find_model(name, ModelOptions(checkpoint=Path(path), **options))).state_dict()


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def training_run(weights):
    return {
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), began=datetime.now(UTC)),
        "history": defaultdict(list, loss=[np.ones(2)]),
        "metric": np.float64(84.2),
        "state_dict": new_weights(),
        "state_dict_ema": prefixed(weights, "module."),
    }


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
        lambda weights, path: torch.save({"state_dict": prefixed(weights, "module.")}, path),
        lambda weights, path: torch.save({"model": prefixed(weights, "_orig_mod.module.")}, path),
        lambda weights, path: torch.save({"state_dict": prefixed(weights, "model.net."), "epoch": 1}, path),
        lambda weights, path: torch.save({"net": weights, "acc": 0.9}, path),
        lambda weights, path: torch.save(training_run(weights), path),
    ],
)
@pytest.mark.parametrize("classes", [1000, 7])
def test_checkpoints_as_people_save_them(save, classes):
    weights = new_weights(num_classes=classes)
    save(weights, "best.pth.tar")
    assert_same(loaded("best.pth.tar"), weights)


def test_volo_s_two_heads_take_another_class_count(capsys):
    weights = new_weights("volo_d1_224", num_classes=5)
    torch.save({"state_dict": weights, "state_dict_ema": weights}, "d1.pth.tar")
    assert_same(loaded("d1.pth.tar", "volo_d1_224"), weights)
    assert "Using state_dict_ema" in capsys.readouterr().err


def test_the_key_chooses_an_entry_or_a_prefix():
    plain, averaged = new_weights(), new_weights()
    torch.save({"state_dict": plain, "state_dict_ema": averaged}, "both.pth")
    assert_same(loaded("both.pth", checkpoint_key="state_dict"), plain)
    keys = (None, "state_dict")
    assert (
        len(
            {
                find_model(TINY, ModelOptions(checkpoint=Path("both.pth"), checkpoint_key=k)).sha256
                for k in keys
            }
        )
        == 2
    )
    with pytest.raises(
        BinfeedError, match=r"has no 'ema'\. Give --checkpoint-key one of state_dict, state_dict_ema"
    ):
        loaded("both.pth", checkpoint_key="ema")
    torch.save({"state_dict": prefixed(plain, "net.") | prefixed(averaged, "ema.module.")}, "parts.ckpt")
    with pytest.raises(BinfeedError, match=r"pass --checkpoint-key net or ema\.module"):
        loaded("parts.ckpt")
    assert_same(loaded("parts.ckpt", checkpoint_key="ema.module"), averaged)
    torch.save({"student": plain, "teacher": averaged}, "two.pth")
    with pytest.raises(BinfeedError, match="Choose one with --checkpoint-key"):
        loaded("two.pth")


@pytest.mark.parametrize(
    ("name", "key", "value", "shape"),
    [
        (TINY, "in_chans", 1, (1, 160, 160)),
        (TINY, "num_classes", 0, (3, 160, 160)),
        ("test_vit", "img_size", 64, (3, 64, 64)),
    ],
)
def test_a_misfit_names_the_argument_that_mends_it(name, key, value, shape):
    torch.save(weights := new_weights(name, **{key: value}), "c.pth")
    with pytest.raises(BinfeedError, match=rf"Pass --model-kwargs {key}={value}\.$"):
        loaded("c.pth", name)
    model = find_model(name, ModelOptions(checkpoint=Path("c.pth"), model_kwargs=[f"{key}={value}"]))
    assert_same(build_module(model).state_dict(), weights)
    assert model.recipe.sample_shape == model.input.shape[1:] == shape


def test_whole_files_that_the_safe_loader_refuses_are_not_called_truncated():
    for zipped in (True, False):
        torch.save(new_weights(), "c.pth", pickle_protocol=4, _use_new_zipfile_serialization=zipped)
        with pytest.raises(BinfeedError, match=r"is in pickle protocol 4.*save it again: torch\.save"):
            loaded("c.pth")
    with tarfile.open("old.pth", "w") as archive:
        for member in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(member))
    with pytest.raises(BinfeedError, match="oldest format"):
        loaded("old.pth")


def test_an_older_layout_is_converted_by_timm(capsys):
    weights = new_weights("test_convnext")
    older = {key.replace("conv_dw", "dwconv"): value for key, value in weights.items()}
    older = {
        key.replace("head.norm", "norm").replace("head.fc", "head"): value for key, value in older.items()
    }
    torch.save(older, "old.pth")
    assert_same(loaded("old.pth", "test_convnext"), weights)
    assert "timm converted it" in capsys.readouterr().err


def test_timm_s_conversion_may_leave_no_layer_random():
    """timm loads this one's weights without insisting on any."""
    torch.save({"other.weight": torch.zeros(3)}, "other.pth")
    with pytest.raises(BinfeedError, match="does not fit"):
        loaded("other.pth", "convnextv2_atto.fcmae")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_never_run(zipped, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content = {"state_dict": new_weights(), "extra": MakesAFolder()}
    torch.save(content, "c.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(BinfeedError, match=r"holds code \(.*mkdir\)"):
        loaded("c.pth")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {k: v for k, v in weights.items() if k != "fc.bias"}, "the file lacks fc.bias"),
        (lambda weights: {**weights, "more": torch.ones(1)}, "no place for more"),
        (lambda weights: {**weights, "bn1.bias": torch.ones(1)}, r"bn1.bias is \[1\], not"),
        (lambda weights: {"epoch": 3}, "holds no state dict"),
        (lambda weights: list(weights.values()), "holds no state dict"),
    ],
)
def test_a_checkpoint_must_fit_in_full(change, message):
    torch.save(change(new_weights()), "c.pth")
    with pytest.raises(BinfeedError, match=message):
        loaded("c.pth")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize("length", [0, 5, 2000, -1000])
def test_a_truncated_checkpoint(save, length):
    save(new_weights(), "c.pth")
    Path("c.pth").write_bytes(Path("c.pth").read_bytes()[:length])
    with pytest.raises(BinfeedError, match="is truncated"):
        loaded("c.pth")


def test_wrong_names_and_options():
    with pytest.raises(BinfeedError, match="Did you mean resnet50"):
        find_model("resnet5O")
    with pytest.raises(BinfeedError, match=r"checkpoint c\.pth does not exist"):
        find_model(TINY, ModelOptions(checkpoint=Path("c.pth")))
    with pytest.raises(UsageError, match="only one"):
        find_model(TINY, ModelOptions(checkpoint=Path("c.pth"), untrained=True))
    unpublished = min(set(timm.list_models()) - {name.partition(".")[0] for name in timm.list_pretrained()})
    with pytest.raises(WeightsUnavailableError, match="timm has none"):
        find_model(unpublished)


def test_a_folder_does_not_hide_a_timm_name():
    Path("resnet18").mkdir()
    assert find_model("resnet18", ModelOptions(untrained=True)).name == "resnet18.a1_in1k"


def test_built_in_models_are_where_they_are_looked_for():
    for recipe in BUILT_IN.values():
        config = timm.models.get_pretrained_cfg(recipe.model)
        assert (config.hf_hub_id, config.hf_hub_filename) == (f"timm/{recipe.model}", None)


def test_untrained_weights_are_seeded_and_leave_the_caller_s_generator_alone():
    model = find_model(TINY, ModelOptions(untrained=True))
    first = build_module(model)
    torch.manual_seed(99)
    state = torch.get_rng_state()
    assert_same(build_module(model).state_dict(), first.state_dict())
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.any() for parameter in first.parameters())


@pytest.mark.integration
def test_an_export_is_cached_by_its_weights_and_then_needs_no_torch(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "cache"))
    batch = np.random.default_rng(0).standard_normal((2, 3, 160, 160), dtype=np.float32)
    batch.flags.writeable = False

    def exported_and_true():
        model = find_model("test_resnet", ModelOptions(checkpoint=Path("c.pth")))
        with open_session(model, backend="torch", device="cpu") as backend:
            expected = backend.main_output(batch)
        with open_session(model, backend="onnxruntime", device="cpu") as backend:
            np.testing.assert_allclose(backend.main_output(batch), expected, atol=1e-4)
        return "Exporting" in capsys.readouterr().err

    torch.save(new_weights(), "c.pth")
    assert [exported_and_true(), exported_and_true()] == [True, False]
    [cached] = tmp_path.glob("cache/models/*.onnx")
    cached.write_bytes(cached.read_bytes()[:1000])
    assert exported_and_true()
    torch.save(new_weights(), "c.pth")
    assert exported_and_true()

    program = """
import pathlib, sys
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
options = ModelOptions(checkpoint=pathlib.Path("c.pth"))
with open_session(find_model("test_resnet", options), backend="auto", device="cpu"):
    assert not {"torch", "timm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
