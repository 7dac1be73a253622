"""validate, with a tiny timm model. test_port_a_model.py has ResNet-18 on real photos."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
import timm
import torch
from onnx import numpy_helper
from PIL import Image

from binfeed.runtime.backends import devices
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.torch import TorchSession
from binfeed.verdict.run_folder import read_run
from tests.support.images import class_folders
from tests.support.models import write_classifier
from tests.support.packed import photo, write_parquet
from tests.support.runs import figure_of

NAME = "test_resnet.r160_in1k"
OUT = Path("out/validate")
LENIENT = ("--max-drop", 60)  # what six samples can rule out


@pytest.fixture(scope="module")
def made(run, tmp_path_factory):
    """Weights that always answer class 0, others, and the first ones' export."""
    folder = tmp_path_factory.mktemp("validate")
    for seed, name in enumerate(("right", "other")):
        torch.manual_seed(seed)
        model = timm.create_model(NAME)
        model.fc.bias.data[0] = 5
        torch.save(model.state_dict(), folder / f"{name}.pth")
    run("export-model", NAME, "--checkpoint", folder / "right.pth", "-o", folder / "net.onnx")
    return folder


@pytest.fixture
def validate(run, made):
    shutil.copytree(made, ".", dirs_exist_ok=True)
    class_folders(Path("photos"), {"n01440764": 6})

    def call(*words, source="photos", model="net.onnx", weights="right.pth", code=0):
        command = ["validate", source, "--model", model, "--checkpoint", weights, "--time-budget", 0]
        result = run(*command, *words, ok=code == 0)
        assert result.exit_code == code, result.output
        return result

    return call


def runs():
    return [read_run(OUT / name).run for name in ("reference", "deployed")]


def test_each_verdict_has_its_exit_code_and_a_rerun_reuses_the_set(validate, run):
    first = validate(*LENIENT, "--batch-size", "2,4", "--precision", "fp16")
    assert "\nPASS" in first.stdout
    assert sorted(path.name for path in OUT.iterdir()) == [
        "batches",
        "comparison",
        "deployed",
        "reference",
        "report.html",
    ]
    reference, deployed = runs()
    assert (reference.backend, reference.precision, reference.model.name) == ("torch", "float32", NAME)
    assert (deployed.backend, "float16" in deployed.precision) == ("onnxruntime", True)
    assert [[row.batch_size for row in each.results] for each in runs()] == [[2], [2, 4]]
    written = (OUT / "batches/test_0.bin").stat().st_mtime_ns

    assert "\nINCONCLUSIVE" in validate(code=3).stdout

    port = onnx.load("net.onnx")
    [bias] = [each for each in port.graph.initializer if list(each.dims) == [1000]]
    bias.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(bias), bias.name))
    onnx.save(port, "broken.onnx")
    failed = validate(model="broken.onnx", code=1)
    assert "Reusing the 6 images" in failed.stderr
    command = failed.stdout.partition("To find the layers behind it: binfeed ")[2].split()
    assert "Gemm" in run(*command).stdout
    assert json.loads((OUT / "comparison/comparison.json").read_text())["verdict"] == "FAIL"
    assert (OUT / "batches/test_0.bin").stat().st_mtime_ns == written


def test_the_reference_has_no_tf32_whatever_the_deployed_side_has(validate, monkeypatch):
    seen, original = [], TorchSession._forward

    def watched(self, batch):
        seen.append(torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        return original(self, batch)

    monkeypatch.setattr(TorchSession, "_forward", watched)
    validate(*LENIENT, "--backend", "torch", model=NAME)
    assert (seen[0], seen[-1]) == (True, False)
    assert "says nothing of an export" in " ".join(runs()[1].notes)


def test_auto_never_deploys_on_torch(validate, monkeypatch):
    """A GPU that neither TensorRT nor ONNX Runtime can use: bench would turn to PyTorch."""
    monkeypatch.setattr(devices, "gpu_names", lambda: ["GPU"])
    monkeypatch.setattr(Device, "hardware_name", lambda self: "GPU")
    said = validate("--device", "cuda", model=NAME, code=1).stderr
    assert "ONNX Runtime" in said
    assert "PyTorch" not in said
    assert not OUT.exists()


def test_broken_files_stop_it_unless_they_are_skipped(validate):
    Path("photos/n01440764/page.jpg").write_text("<html>")
    stopped = validate(code=1)
    assert "page.jpg" in stopped.stderr
    assert "--on-error skip" in stopped.stderr
    assert sorted(path.name for path in OUT.iterdir()) == ["batches", "brokenfiles.log"]  # to resume
    validate(*LENIENT, "--on-error", "skip")
    assert [(run.batch_set.samples, run.batch_set.skipped) for run in runs()] == [(6, 1)] * 2


def test_packed_images_are_a_source(validate):
    write_parquet("a.parquet", [*map(photo, range(6)), b"<html>"], label=[0] * 7)
    validate(*LENIENT, "--on-error", "skip", source="a.parquet")
    assert [(run.batch_set.samples, run.batch_set.skipped) for run in runs()] == [(6, 1)] * 2


def test_labels_and_subsets_pass_through_and_a_set_can_be_the_source(validate):
    Path("val.txt").write_text("".join(f"n01440764/n01440764_{row}.jpg 7\n" for row in range(6)))
    validate(*LENIENT, "--labels", "val.txt", "--class-map", "folders", "--limit", 4, code=3)  # at chance
    assert read_run(OUT / "reference").labels.tolist() == [7] * 4
    assert "on a subset" in (OUT / "deployed/report.md").read_text()

    shutil.move(OUT / "batches", "set")
    validate(*LENIENT, source="set", code=3)
    assert [run.batch_set.path for run in runs()] == ["set"] * 2
    assert "--limit is for a folder" in validate("--limit", 2, source="set", code=2).stderr
    assert "lies in the batch set" in validate("-o", "set/v", source="set", code=1).stderr
    with Path("set/test_0.bin").open("r+b") as file:
        file.write(b"damage")
    assert "test_0.bin" in validate(source="set", code=1).stderr


def test_a_note_on_the_dataset_is_said_once(validate):
    Path("photos/n01440764").rename("photos/n01496331")
    said = validate(code=3).stderr
    assert said.count("The folders are WordNet ids") == 1
    assert "\n\n" not in said


def test_other_weights_need_to_be_asked_for(validate):
    assert "--checkpoint" in validate(weights="other.pth", code=1).stderr
    assert not OUT.exists()
    validate(*LENIENT, "--reference", NAME, weights="other.pth")
    assert "net.onnx was not made from other.pth" in " ".join(runs()[1].notes)


def test_an_engine_is_traced_to_its_weights(one_fake_gpu, run, validate):
    run("build-engine", "net.onnx", "-o", "net.engine", "--batch-size", 4)
    assert "SHA-256" in validate(model="net.engine", weights="other.pth", code=1).stderr
    validate(*LENIENT, "--device", "cuda", model="net.engine")
    assert [(run.backend, run.results[0].batch_size) for run in runs()] == [("torch", 4), ("tensorrt", 4)]
    assert "cannot run at batch size 9" in validate("--batch-size", 9, model="net.engine", code=1).stderr
    Path("net.onnx").unlink()
    assert "--reference" in validate(model="net.engine", code=1).stderr


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--model foreign.onnx", 1, "does not say which model"),
        (f"--model foreign.onnx --reference {NAME}", 1, "does not fit foreign.onnx"),
        ("--model untrained.onnx", 1, "no accuracy to keep"),
        ("--reference foreign.onnx", 2, "--checkpoint goes with"),
        (f"--model {NAME} --reference {NAME}", 2, "--checkpoint could mean"),
        ("--model resnet18.a1_in1k", 1, "right.pth"),
        ("--backend torch", 2, "is an ONNX file"),
        ("--backend tensorrt --device cpu", 2, "needs an NVIDIA GPU"),
        ("--backend onnxruntime --dla-core 0", 2, "--dla-core does not apply"),
        ("--output-name none", 1, "has no output"),
        ("-o photos/out", 1, "lies inside photos"),
        ("-o mine", 1, "report.md exists"),
    ],
)
def test_refusals_come_before_any_photo_is_read(validate, words, code, message):
    write_classifier("foreign.onnx")
    write_classifier("untrained.onnx", untrained=True)
    Path("mine/comparison").mkdir(parents=True)
    Path("mine/comparison/report.md").touch()
    result = validate(*words.split(), code=code)
    assert message in result.stderr
    assert result.stdout == ""
    assert not OUT.exists()


def test_int8_is_judged_on_other_samples_and_a_fail_gives_the_command_that_mends_it(validate, run):
    run("preprocess-images", "photos", "--recipe", f"timm:{NAME}", "-o", "typical")
    int8 = ("--precision", "int8", "--calibration", "typical")
    assert "calibrated on 6 of these samples" in validate(*int8, "--max-error", 9, code=3).stdout
    assert (runs()[1].precision, figure_of(runs()[1].results[0])) == ("int8", None)

    for path in Path("photos").rglob("*.jpg"):
        Image.open(path).rotate(180).save(path)
    result = validate(*int8, "--max-error", 1e-6, code=1)
    mend = (
        "binfeed quantize net.onnx --calibration typical --target cpu --batches out/validate/batches "
        "--max-error"
    )
    assert mend in result.stdout


def test_json_is_all_that_goes_to_standard_output(validate):
    result = validate("--json", code=3)
    assert (json.loads(result.stdout)["task"], "Checked 6 images" in result.stderr) == (
        "classification",
        True,
    )


def test_the_reference_takes_the_cpu_where_the_device_is_another_runtime_s(validate, monkeypatch):
    import openvino

    compile_model = openvino.Core.compile_model
    monkeypatch.setattr(openvino.Core, "available_devices", ["CPU", "NPU"], raising=False)
    monkeypatch.setattr(openvino.Core, "get_property", lambda *_: "An NPU")
    monkeypatch.setattr(
        openvino.Core, "compile_model", lambda core, model, _, *rest: compile_model(core, model, "CPU", *rest)
    )
    validate(*LENIENT, "--backend", "openvino", "--device", "npu")
    assert [run.device for run in runs()] == ["cpu", "npu"]
