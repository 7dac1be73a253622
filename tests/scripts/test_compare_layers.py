import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node, make_tensor_value_info
from PIL import Image

from binfeed.batches.reader import open_batches
from binfeed.commands.compare_layers import compare_layers_command
from binfeed.core.doubts import accepting
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.layers import spread_samples
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.onnx import RECIPE_KEY, import_onnxruntime, read_onnx_file
from tests.support.models import write_classifier, write_graph
from tests.support.planted_faults import plant, weighted_layers, write_quantised, write_residual_net
from tests.support.sets import write_arrays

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


def advised(shown):
    """The words of the command that ends some output, after `binfeed`."""
    return shlex.split(shown.splitlines()[-1])[1:]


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
    assert advised(shown)[-2:] == ["--keep-float", "conv4"]
    assert "This calibrates on --batches" in shown
    assert "Kept in float (1):\n  conv4\n" in run(*advised(shown)).stdout
    tenth = next(line for line in shown.splitlines() if "10% |" in line)
    assert tenth.count("#") == 1


def test_the_advice_makes_the_port_again_as_it_was_made(run, batch):
    write_arrays(Path("own set"), batch[:9])
    made = ("--calibration", "own set", "--target", "cpu", "--keep-float", "conv0")
    run("quantize", "m.onnx", *made, "-o", "q.onnx")
    compare = ("compare-layers", "m.onnx", "q.onnx", "--batches", "set")
    run(*advised(run(*compare).stdout))
    before, after = (read_onnx_file(Path(name)).metadata for name in ("q.onnx", "q-mended.onnx"))
    first, *more = json.loads(after.pop("binfeed.keep_float"))
    assert ([first], bool(more)) == (json.loads(before.pop("binfeed.keep_float")), True)
    assert after == before

    shutil.rmtree("own set")
    write_arrays(Path("own set"), batch[9:18])
    assert "--calibration set " in run(*compare).stdout


@pytest.mark.parametrize(("activations", "target"), [("QUInt8", "cpu"), ("QInt8", "tensorrt")])
def test_the_target_of_another_tools_file_follows_from_its_zero_points(run, batch, activations, target):
    import_onnxruntime()
    from onnxruntime.quantization import QuantType

    symmetric = {"ActivationSymmetric": target == "tensorrt"}
    options = {"activation_type": QuantType[activations], "extra_options": symmetric}
    write_quantised(Path("m.onnx"), "q.onnx", [batch], **options)
    assert f"--target {target}" in run("compare-layers", "m.onnx", "q.onnx", "--batches", "set").stdout


def test_the_last_layer_in_int8_is_not_advised_to_be_kept(run):
    kept = [word for name in weighted_layers(Path("m.onnx"))[1:] for word in ("--keep-float", name)]
    run("quantize", "m.onnx", "--calibration", "set", *kept, "-o", "q.onnx")
    shown = run("compare-layers", "m.onnx", "q.onnx", "--batches", "set").stdout
    assert "conv0 is its only layer in INT8" in shown


def with_last_step(path, op, dtype=onnx.TensorProto.FLOAT, **attributes):
    model = onnx.load("m.onnx")
    model.graph.node.append(make_node(op, [model.graph.output.pop().name], ["result"], **attributes))
    model.graph.output.append(make_tensor_value_info("result", dtype, None))
    onnx.save(model, path)
    return path


def test_steps_after_the_last_layer_count(run):
    def compare(*models, ok=True):
        return run("compare-layers", *models, "--batches", "set", ok=ok).output

    assert "the port's nodes that give result" in compare("m.onnx", with_last_step("p.onnx", "Softmax"))
    assert "no more than rounding" in compare("m.onnx", with_last_step("p.onnx", "Identity"))
    best, worst = (
        with_last_step(f"{op}.onnx", op, onnx.TensorProto.INT64, axis=1) for op in ("ArgMax", "ArgMin")
    )
    assert "after its last float layer" in compare(best, worst)
    assert "gives result in another shape" in compare("m.onnx", best, ok=False)


def test_bad_values_that_are_not_the_ports_doing_are_refused(run, batch):
    def refusal(reference, batches):
        return run("compare-layers", reference, "--precision", "fp16", "--batches", batches, ok=False).stderr

    assert "itself gives NaN in result" in refusal(with_last_step("root.onnx", "Sqrt"), "set")
    batch[2, 1, 1, 1] = np.inf
    write_arrays(Path("infinite"), batch[:4])
    assert "infinite holds NaN or infinite values, in 2." in refusal("m.onnx", "infinite")
    with Path("set/test_2.bin").open("r+b") as file:
        file.write(b"\1\2\3")
    assert "test_2.bin is damaged" in refusal("m.onnx", "set")


def test_a_set_that_does_not_fit_needs_an_option(run):
    recipe = ImageRecipe(name="small", size=(8, 8), channel_order="bgr")
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {RECIPE_KEY: json.dumps(recipe.to_json())})
    onnx.save(model, "m.onnx")
    command = ("compare-layers", "m.onnx", "--precision", "fp16", "--batches", "set")
    assert "pass --allow-mismatch" in run(*command, ok=False).stderr
    assert "The set does not fit in channel order" in run(*command, "--allow-mismatch").stdout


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
    partly = run(*command, "--keep-float", "conv0").stdout
    assert partly.endswith("--keep-float conv0 --keep-float conv4 --keep-float down1\n")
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


def test_a_port_with_other_names_is_a_doubt(run):
    model = onnx.load("m.onnx")
    for node in model.graph.node:
        node.name = f"other_{node.name}"
        for names in (node.input, node.output):
            names[:] = [name.replace(".out", ".other") for name in names]
    model.graph.output[0].name = model.graph.node[-1].output[0]
    onnx.save(model, "other.onnx")
    command = ("compare-layers", "m.onnx", "other.onnx", "--batches", "set")
    assert "Only 1 of the reference's 15 layers are found" in run(*command, ok=False).stderr
    [caveat] = json.loads(run(*command, "--accept", "unmatched-layers", "--json").stdout)["caveats"]
    assert caveat["name"] == "unmatched-layers"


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
        return compare_layers_command(
            reference, port, open_batches("set"), precision=precision, options=weights
        )

    start = f"binfeed compare-layers {reference.name}"
    assert command(file, None) == f"{start} 'a b.onnx' --batches set --checkpoint c.pth"
    assert command(reference, "fp16") == f"{start} --batches set --precision fp16 --checkpoint c.pth"
    assert command(reference, None) is None


def test_that_command_and_the_advice_after_it_keep_the_models_options(run):
    options = ModelOptions(untrained=True, recipe="resnet50", recipe_changes={"size": (8, 8)})
    reference = find_model("test_resnet", options)
    run("quantize", "test_resnet", *options.flags(), "--calibration", "set", "-o", "q.onnx")
    with accepting(["unmatched-layers"]):
        command = compare_layers_command(
            reference, find_model("q.onnx"), open_batches("set"), precision=None, options=options
        )
    assert command.endswith("--accept unmatched-layers")
    run(*advised(run(*advised(command)).stdout))
    assert find_model("q-mended.onnx").recipe == reference.recipe

    more = {"keep_float": ["a"], "allow_mismatch": True}
    command = compare_layers_command(
        reference, reference, open_batches("set"), precision="fp16", options=options, **more
    )
    assert "--precision fp16 --keep-float a --allow-mismatch --untrained" in command


def test_a_pytorch_model_takes_the_recipe_of_a_set_of_another_shape(run, batch):
    said = run("compare-layers", "test_resnet", "--untrained", "--precision", "fp16", "--batches", "set")
    assert "is given the recipe of set" in said.stderr
    assert re.search(r"layer\d\.0\.\w+ \(node_\w+\)", said.stdout)


def test_an_error_that_is_spread_is_not_put_down_to_a_few_layers(run, batch):
    turns = {
        f"w{n}": np.linalg.qr(np.random.default_rng(n).normal(size=(8, 8)))[0].astype("f4") for n in range(16)
    }
    nodes = [
        make_node("MatMul", [f"x{n - 1}" if n else "input", f"w{n}"], [f"x{n}"], name=f"turn{n}")
        for n in range(16)
    ]
    shapes = {
        "inputs": {"input": ("float32", ["n", 3, 8, 8])},
        "outputs": {"x15": ("float32", ["n", 3, 8, 8])},
    }
    write_graph("turns.onnx", nodes, weights=turns, **shapes)
    run("quantize", "turns.onnx", "--calibration", "set", "--method", "percentile", "-o", "q.onnx")
    said = run("compare-layers", "turns.onnx", "q.onnx", "--batches", "set").stdout
    assert "The error is spread over all 16 quantised nodes" in said
    assert (said.count("MatMul"), "--keep-float" in said) == (3, False)
