import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch

from binfeed.recipes.catalog import BUILT_IN
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.models.hub import WeightsUnavailableError
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.onnx import MODEL_KEY
from tests.support.models import write_classifier

BATCH = np.random.default_rng(1).standard_normal((4, 3, 224, 224), dtype=np.float32)


def logits(model, backend):
    with open_session(model, backend=backend, device="cpu") as opened:
        return opened.main_output(BATCH)


@pytest.mark.slow
def test_volo_exports_quietly_with_a_dynamic_batch_and_no_col2im(tmp_path):
    command = ["-m", "binfeed.scripts.export_model", "volo_d1_224", "--untrained", "-o", "new/volo.onnx"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.stderr == "Note: Exporting volo_d1_224.sail_in1k to ONNX.\n"
    assert "UNTRAINED" in done.stdout
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["volo.onnx"]
    assert sys.prefix.encode() not in Path("new/volo.onnx").read_bytes()
    proto = onnx.load("new/volo.onnx")
    onnx.checker.check_model(proto)
    assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 18)]
    assert "Col2Im" not in {node.op_type for node in proto.graph.node}
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    exported = find_model("new/volo.onnx")
    assert (exported.recipe, exported.untrained) == (BUILT_IN["volo"], True)
    expected = logits(find_model("volo_d1_224", ModelOptions(untrained=True)), "torch")
    np.testing.assert_allclose(logits(exported, "onnxruntime"), expected, atol=1e-4)


@pytest.mark.integration
def test_hub_weights_give_timm_s_own_outputs(run):
    try:
        model = find_model("resnet18.a1_in1k")
    except WeightsUnavailableError:
        pytest.skip("needs the Hugging Face Hub")
    assert "weights from the hub" in run("export-model", "resnet18", "-o", "r.onnx").stdout
    with torch.inference_mode():
        reference = timm.create_model("resnet18.a1_in1k", checkpoint_path=model.weights.files[0]).eval()
        expected = reference(torch.from_numpy(BATCH)).numpy()
    assert not find_model("r.onnx").untrained
    np.testing.assert_allclose(logits(model, "torch"), expected, atol=1e-4)  # channels last rounds otherwise
    np.testing.assert_allclose(logits(find_model("r.onnx"), "onnxruntime"), expected, atol=1e-3)


def test_a_checkpoint_sets_the_class_count_and_an_earlier_export_is_replaced(run):
    torch.save(timm.create_model("test_resnet", num_classes=7).state_dict(), "c.pth")
    earlier = onnx.load(write_classifier("m.onnx", untrained=True))
    earlier.metadata_props.add(key=MODEL_KEY, value="test_resnet")
    onnx.save(earlier, "m.onnx")
    assert (
        "float32[N,7]" in run("export-model", "test_resnet", "--checkpoint", "c.pth", "-o", "m.onnx").stdout
    )
    assert not find_model("m.onnx").untrained


def test_another_tool_s_file_is_not_overwritten(run):
    before = write_classifier(Path("m.onnx")).read_bytes()
    result = run("export-model", "resnet18", "--untrained", "-o", "m.onnx", ok=False)
    assert "is not a model that binfeed exported" in result.stderr
    assert Path("m.onnx").read_bytes() == before


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["best.pth", "-o", "m.onnx"], 2, "pass weights as --checkpoint"),
        (["resnet18", "-o", "out"], 2, "ends in .onnx"),
        (["resnet18", "--untrained", "-o", "file/m.onnx"], 1, "Cannot write file/m.onnx"),
    ],
)
def test_mistakes(run, args, code, message):
    Path("file").touch()
    result = run("export-model", *args, ok=False)
    assert (result.exit_code, message in result.stderr) == (code, True), result.stderr
