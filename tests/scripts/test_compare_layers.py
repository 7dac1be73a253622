import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from PIL import Image

from binfeed.batches.reader import open_batches
from binfeed.evaluate.layers import spread_samples
from binfeed.models.kinds import find_model
from binfeed.models.model import ModelOptions
from binfeed.models.onnx import read_onnx_file
from binfeed.tasks.compare_layers import _for_set, compare_layers_command
from tests.support.models import write_classifier, write_graph
from tests.support.planted_faults import plant, write_quantised, write_residual_net

BENCH = ("bench", "set", "--device", "cpu", "--time-budget", 0, "-o", "run")


@pytest.fixture(autouse=True)
def batch(run):
    random = np.random.default_rng(0)
    for number in range(40):
        path = Path("photos", str(number // 4), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(path)
    run("preprocess-images", "photos", "-o", "set", "--size", 8, "--crop", 1, "--batch-size", 16)
    write_residual_net("m.onnx")
    return next(open_batches("set").read(40)).data


def planted(fault, batch):
    quantised = write_quantised(Path("m.onnx"), "q.onnx", [batch]) if "scale" in fault else None
    reference, port = plant(fault, "conv4", Path("m.onnx"), quantised, batch, np.random.default_rng(0))
    return reference.path, port.path


def test_samples_come_from_all_over_the_set(batch):
    taken = spread_samples(open_batches("set"), read_onnx_file(Path("m.onnx")), 4)
    np.testing.assert_array_equal(np.concatenate(list(taken)), batch[[0, 13, 26, 39]])


def test_a_wrong_scale_is_named_in_json_and_in_the_step_to_take(run, batch):
    command = ["compare-layers", *planted("weight scale", batch), "--batches", "set"]
    result = json.loads(run(*command, "--json").stdout)
    assert [result["layers"][0][key] for key in ("node", "op", "precision")] == ["conv4", "Conv", "quantised"]
    assert (result["samples"], result["keep_float"], result["overflow"]) == (32, ["conv4"], None)
    shown = run(*command).stdout
    assert shown.endswith("binfeed quantize m.onnx --calibration SET -o mended.onnx --keep-float conv4\n")
    tenth = next(line for line in shown.splitlines() if "10% |" in line)
    assert tenth.count("#") == 1


def test_altered_weights_are_not_put_down_to_precision(run, batch):
    shown = run("compare-layers", *planted("altered weights", batch), "--batches", "set").stdout
    assert "Next: look at the weights and attributes of conv4" in shown


def test_the_flags_given_for_an_overflow_mend_it(run, batch):
    reference, _ = planted("overflow", batch)
    failed = run(*BENCH, "--model", reference, "--precision", "fp16", ok=False).stderr
    assert "float16 overflows at the node conv4" in failed
    command = ["compare-layers", reference, "--precision", "fp16", "--batches", "set"]
    result = json.loads(run(*command, "--json").stdout)
    assert (result["overflow"]["node"], result["output_error"]) == ("conv4", None)
    shown = run(*command).stdout
    assert f"the node conv4, whose result reaches {result['overflow']['value']:,.0f}" in shown
    flags = shlex.split(shown.splitlines()[-1])
    assert flags == ["--precision", "fp16", "--keep-float", "conv4", "--keep-float", "down1"]
    run(*BENCH, "--model", reference, *flags)
    report = json.loads(Path("run/report.json").read_text())
    assert report["precision"].endswith("float16 (emulated)")
    assert shlex.join(flags) in report["command"]
    assert any("is not float16's" in warning for warning in report["warnings"])


@pytest.mark.parametrize("port", [["m.onnx"], ["--precision", "fp16"]])
def test_a_sound_port_has_no_layer_to_blame(run, port):
    assert (
        "differ by no more than rounding" in run("compare-layers", "m.onnx", *port, "--batches", "set").stdout
    )


def test_a_layer_that_underflows_to_no_effect_is_not_to_be_kept(run):
    nodes = [
        make_node("Mul", ["x", "gamma"], ["small"], name="scale"),
        make_node("Add", ["x", "small"], ["y"]),
    ]
    tensor, weights = ("float32", ["N", 3, 8, 8]), {"gamma": np.array(1e-7, np.float32)}
    write_graph("m.onnx", nodes, inputs={"x": tensor}, outputs={"y": tensor}, weights=weights)
    shown = run("compare-layers", "m.onnx", "--precision", "fp16", "--batches", "set", "--json").stdout
    assert (json.loads(shown)["layers"][0]["node"], json.loads(shown)["keep_float"]) == ("scale", [])


def test_a_port_with_other_names_draws_a_warning(run):
    model = onnx.load("m.onnx")
    for node in model.graph.node:
        node.name = f"other_{node.name}"
        for names in (node.input, node.output):
            names[:] = [name.replace(".out", ".other") for name in names]
    model.graph.output[0].name = model.graph.node[-1].output[0]
    onnx.save(model, "other.onnx")
    shown = run("compare-layers", "m.onnx", "other.onnx", "--batches", "set").stderr
    assert "Only 1 of the reference's 15 layers are found" in shown


def test_refusals(run):
    assert run("compare-layers", "m.onnx", "--batches", "set", ok=False).exit_code == 2
    write_classifier("wide.onnx", sample_shape=(3, 9, 9))
    for models in (["m.onnx", "wide.onnx"], ["wide.onnx", "m.onnx"]):
        assert (
            "set does not fit wide.onnx"
            in run("compare-layers", *models, "--batches", "set", ok=False).stderr
        )


def test_the_command_for_a_failed_verdict(run):
    options = ModelOptions(untrained=True)
    reference, file = find_model("test_resnet", options), find_model(str(write_residual_net("a b.onnx")))

    def command(port, precision):
        weights = ModelOptions(checkpoint=Path("c.pth"))
        return compare_layers_command(reference, port, Path("set"), precision=precision, options=weights)

    start = f"binfeed compare-layers {reference.name}"
    assert command(file, None) == f"{start} 'a b.onnx' --batches set --checkpoint c.pth"
    assert command(reference, "fp16") == f"{start} --batches set --precision fp16 --checkpoint c.pth"
    assert command(reference, None) is None
    # The command has no --size, with which this set was made.
    assert _for_set(reference, open_batches("set")).input.shape == (None, 3, 8, 8)
