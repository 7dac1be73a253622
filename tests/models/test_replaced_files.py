"""A file that changes between its hash and its load leaves nothing under the old hash."""

import os
import shutil
from pathlib import Path

import pytest
import timm
import torch

from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models import timm as timm_kind
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.model_file import unchanged
from tests.support.models import write_classifier


@pytest.fixture(autouse=True)
def _nothing_is_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "cache"))
    yield
    assert not [*tmp_path.glob("cache/models/*.onnx"), *tmp_path.glob("cache/engines/*.engine")]


def assert_refused(model, backend, device="cpu", **options):
    with (
        pytest.raises(BinfeedError, match="changed while binfeed was using it"),
        open_session(model, backend=backend, device=device, options=BackendOptions(**options)),
    ):
        pass


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
@pytest.mark.parametrize("checkpoint", [Path("c.pth"), None])
def test_a_checkpoint_or_a_hub_file(backend, checkpoint, monkeypatch):
    monkeypatch.setattr(timm_kind, "fetch_weights", lambda *_: Path("c.pth"))
    torch.save(timm.create_model("test_resnet").state_dict(), "c.pth")
    model = find_model("test_resnet", ModelOptions(checkpoint=checkpoint))
    torch.save(timm.create_model("test_resnet").state_dict(), "c.pth")
    assert_refused(model, backend)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("backend", "device"), [("onnxruntime", "cpu"), ("tensorrt", "cuda")])
def test_an_onnx_file(backend, device, precision, fake_gpu):
    model = find_model(str(write_classifier("m.onnx")))
    write_classifier("m.onnx", classes=5)
    assert_refused(model, backend, device, precision=precision, batch_sizes=(1,))


def test_a_file_that_is_swapped_and_put_back_during_the_load():
    model = find_model(str(write_classifier("m.onnx")))
    with pytest.raises(BinfeedError, match="changed while"), unchanged([Path("m.onnx")], model.sha256):
        os.replace(shutil.copy("m.onnx", "copy.onnx"), "m.onnx")
