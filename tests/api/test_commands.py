"""binfeed.bench, compare and validate, as a Python caller uses them."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args, get_origin

import click
import numpy as np
import pytest
import torch

import binfeed
from binfeed import BinfeedError
from binfeed.api import in_keywords
from binfeed.cli.main import main
from binfeed.commands.bench import BenchOptions
from binfeed.commands.keywords import BenchKeywords, ValidateKeywords
from binfeed.core.options import declared, read_options
from binfeed.core.progress import warn
from tests.support.images import class_folders
from tests.support.manual import CHECKOUT
from tests.support.models import classifier_logits, write_classifier
from tests.support.sets import write_arrays

DATA = np.random.default_rng(0).standard_normal((10, 3, 8, 8), np.float32)
LOGITS = classifier_logits(DATA)
QUICK = {"time_budget": 0}
ON_TORCH = {"backend": "torch", "device": "cpu", **QUICK}


@pytest.fixture
def batches():
    write_classifier("m.onnx")
    labels = LOGITS.argmax(1)
    labels[0] = LOGITS[0].argmin()
    return write_arrays(Path("set"), DATA, labels, batch_size=4)


def network():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 10),
    )


def stored_outputs(result):
    from binfeed.verdict.run_folder import read_run

    return read_run(result.folder).outputs[result.batch_size]


def test_importing_binfeed_loads_no_library():
    code = (
        "import binfeed, sys; print({'numpy', 'click', 'torch'} & set(sys.modules), 'bench' in dir(binfeed))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() True\n"
    assert all(getattr(binfeed, name).__name__ == name for name in binfeed.__all__)


def test_a_call_loads_no_click(batches):
    call = "binfeed.validate('set', 'm.onnx', reference='m.onnx', time_budget=0, device='cpu')"
    code = f"import binfeed, sys; print({call}.verdict, 'click' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "INCONCLUSIVE False\n"


@pytest.mark.parametrize(
    ("said", "in_python"),
    [
        (
            "Fix them, or pass --on-error skip to leave them out.",
            'Fix them, or pass on_error="skip" to leave them out.',
        ),
        ("Pass --allow-mismatch or --no-tf32.", "Pass allow_mismatch=True or tf32=False."),
        ("Give -o a folder, or --accept missing-shards.", 'Give `out` a folder, or accept="missing-shards".'),
        ("Try --label-offset -1, --batch-size 1,8.", "Try label_offset=-1, batch_size=[1,8]."),
        ("a/--limit and my--seed lack --tail.", "a/--limit and my--seed lack --tail."),
        (
            "Give --size. Or run preprocess-images --size 8.",
            "Give `size`. Or run preprocess-images --size 8.",
        ),
        ("Make the set again with --label-offset -1.", "Make the set again with --label-offset -1."),
        ("Bad:\n  my --seed 1.jpg  empty\nGive --seed 1.", "Bad:\n  my --seed 1.jpg  empty\nGive seed=1."),
        ("Try: binfeed bench set --limit 3", "Try: binfeed bench set --limit 3"),
    ],
)
def test_an_error_names_the_calls_own_flags_as_keywords(said, in_python):
    assert in_keywords(said, declared(ValidateKeywords)) == in_python


@pytest.mark.parametrize("name", ["bench", "compare", "validate"])
def test_the_keywords_are_the_flags_with_their_choices(name):
    keywords = dict(inspect.signature(getattr(binfeed, name)).parameters)
    for each in main.get_command(click.Context(main), name).params:
        if each.name == "as_json":  # a function prints nothing
            continue
        keyword = keywords.pop(each.opts[-1].lstrip("-").replace("-", "_"))
        if isinstance(each.type, click.Choice) and each.name not in ("task", "backend"):  # those have tables
            assert get_origin(keyword.annotation) is Literal
            assert set(get_args(keyword.annotation)) == set(each.type.choices)
    assert list(keywords) == ["verbose"]


def test_keywords_become_what_the_flags_would():
    keywords = {
        "batch_size": np.array([1, 8]),
        "size": (32, 48),
        "mean": [-0.5, 0, 1e-3],
        "tf32": False,
        "untrained": False,
        "allow_mismatch": True,
        "model_kwargs": {"depths": (1, 2), "act": "relu"},
        "where": "split=a b",
        "plugin": [Path("a,b.so"), "c.so"],
        "label_offset": -1,
        "limit": None,
    }
    asked = BenchOptions.of(read_options(BenchKeywords, keywords))
    assert (asked.batch_sizes, asked.subset) == ((1, 8), None)
    model, backend = asked.model_options, asked.backend_options
    assert model.recipe_changes == {"size": (32, 48), "mean": (-0.5, 0, 1e-3)}
    assert (model.arguments, model.untrained) == ({"depths": (1, 2), "act": "relu"}, False)
    assert (backend.tf32, backend.plugins) == (False, (Path("a,b.so"), Path("c.so")))
    assert asked.source_options.flags() == ["--label-offset", "-1", "--where", "split=a b"]
    assert (asked.allow_mismatch, asked.time_budget_s) == (True, 5)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"batch_size": 0}, "from 1 to 65536"),
        ({"batch_size": []}, "from 1 to 65536"),
        ({"batch_size": 2.5}, "whole numbers"),
        ({"time_budget": float("nan")}, "0 to 3600 seconds"),
        ({"backend": "tpu"}, "'tpu' is not one of"),
        ({"seed": 1}, "`seed` chooses the samples of `limit` or `per_class`"),
        ({"precision": "int8"}, "precision=.int8. needs `calibration`"),
        ({"untrained": "no"}, "True or False"),
        ({"tf32": 0}, "for tf32: 0. Give True or False"),
        ({"model": "my --seed 1.onnx"}, "my --seed 1.onnx"),
        ({"model": lambda batch: int("sdk --device 0 -o x")}, "'sdk --device 0 -o x'"),
        ({"out": True}, "for out: True. Give a value"),
        ({"out": "a\0"}, "null character"),
        ({"batchsize": 1}, "Did you mean batch_size"),
        ({"help": True}, "no option help"),
        ({"model": 3}, "an instance of torch.nn.Module"),
        ({"model": torch.nn.Identity}, "the class Identity"),
        ({"model": np.negative, "backend": "torch"}, "Leave `backend` out"),
        ({"model": np.negative, "precision": "fp16"}, "does not apply to the function backend"),
        ({"model": torch.nn.Identity(), "checkpoint": "m.onnx"}, "built already"),
        ({"source": DATA}, "Give a path"),
        ({"source": "absent", "model": np.negative}, "absent"),
    ],
)
def test_bad_options_are_raised_in_silence(batches, capfd, options, said):
    with pytest.raises(BinfeedError, match=said):
        binfeed.bench(**{"source": batches, "model": "m.onnx"} | options)
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_fault_of_the_disk_is_raised_as_ours(batches, monkeypatch):
    def full(*_, **_options):
        raise OSError(28, "No space left on device", "run")

    monkeypatch.setattr("binfeed.commands.recorder.publish_run", full)
    with pytest.raises(BinfeedError, match="No space left on device"):
        binfeed.bench(batches, "m.onnx", **QUICK)


def test_bench_gives_the_reports_figures_and_prints_only_when_asked(batches, capfd):
    result = binfeed.bench(batches, Path("m.onnx"), batch_size=[4, 1], out="run", **QUICK)
    assert tuple(capfd.readouterr()) == ("", "")
    assert (result.batch_size, result.top1, result.samples) == (4, 0.9, 10)
    assert (result.folder, list(result.by_batch_size)) == (Path("run").absolute(), [4, 1])
    for stored in json.loads(Path("run/report.json").read_text())["results"]:
        got = result.by_batch_size[stored["batch_size"]]
        for name in ("batch_size", "top1", "top5", "throughput"):
            assert getattr(got, name) == stored[name]
        assert got.latency_ms == stored["latency_ms"]["p50"]
        assert got.figures == {name: stored[name] for name in ("top1", "top5", "mean_class_accuracy")}

    shown = binfeed.bench("set", "m.onnx", out="run", verbose=True, **QUICK)
    out, err = capfd.readouterr()
    assert (out, "Note: " in err) == (f"{shown}\n", True)
    with pytest.raises(BinfeedError, match="A later run has replaced"):
        binfeed.compare(result, shown)


@pytest.mark.parametrize("verbose", [False, True])
def test_warnings_are_kept_whether_or_not_they_are_shown(batches, capfd, verbose):
    def device(batch):
        warn("The board is hot.")
        return classifier_logits(batch)

    result = binfeed.validate(batches, device, reference="m.onnx", verbose=verbose, **QUICK)
    assert result.warnings.count("The board is hot.") == 1
    assert capfd.readouterr().err.count("The board is hot.") == verbose


def test_a_withheld_top1_says_why_and_can_be_accepted():
    write_classifier("m.onnx")
    batches = write_arrays(Path("set"), DATA, np.arange(10) % 2, class_names=("cat", "dog"))
    withheld = binfeed.bench(batches, "m.onnx", **QUICK)
    assert (withheld.top1, "The set has 2 classes" in withheld.warnings[0]) == (None, True)
    accepted = binfeed.bench(batches, "m.onnx", accept="doubtful-labels", **QUICK)
    assert accepted.top1 == np.mean(LOGITS.argmax(1) == batches.labels)
    assert accepted.warnings[0].startswith("Accepted doubtful-labels")


def test_reports_hold_paths_as_they_were_given(batches, tmp_path):
    runs = [binfeed.bench("set", "m.onnx", out=name, **QUICK) for name in "ab"]
    binfeed.compare(*runs, out="verdict")
    binfeed.validate("set", network(), out="validated", **QUICK)
    reports = [path for suffix in ("json", "md", "html") for path in Path().rglob(f"*.{suffix}")]
    assert len(reports) > 12
    assert [
        path for path in reports if re.search(f"{tmp_path.parent}|{Path.home()}/", path.read_text())
    ] == []


def test_compare_tells_two_functions_of_one_name_apart(batches):
    right, wrong = (
        binfeed.bench(batches, lambda batch, sign=sign: sign * classifier_logits(batch), **QUICK)
        for sign in (1, -1)
    )
    result = binfeed.compare(right, wrong.folder, max_error=0.1, out="verdict")
    assert (result.verdict, bool(result), result.folder) == ("FAIL", False, Path("verdict").absolute())
    figures = result.drop, result.agreement, result.error, result.cosine, result.slowdown
    assert figures == pytest.approx((80, 0, 2, -1, right.throughput / wrong.throughput))
    assert (result.reference.top1, result.run.top1) == (0.9, 0.1)
    unsettled = binfeed.compare(right, right)
    assert (unsettled.verdict, bool(unsettled), unsettled.folder) == ("INCONCLUSIVE", False, None)


@pytest.mark.parametrize(
    "packed", [lambda y: y, lambda y: [y], lambda y: (y.argmax(1), y), lambda y: {"scores": y, "fps": 9.0}]
)
def test_a_device_with_one_batch_size_and_one_buffer(batches, packed):
    buffer = np.empty((4, 10), np.float32)

    def device(batch):
        assert batch.shape == (4, 3, 8, 8)
        buffer[:] = classifier_logits(batch)
        batch[:] = 0
        return packed(buffer)

    result = binfeed.bench(batches, device, device="Board X", **QUICK)
    np.testing.assert_allclose(stored_outputs(result), LOGITS, atol=1e-5)
    assert (result.top1, "function on Board X" in str(result)) == (0.9, True)
    record = json.loads((result.folder / "report.json").read_text())
    assert (record["model"]["sha256"], record["command"][:13]) == (None, "# From Python")


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda batch: sys.exit(3), "failed on .*SystemExit"),
        (lambda batch: {}["scores"], "lambda failed on float32.*KeyError: scores"),
        (lambda batch: classifier_logits(batch).tolist(), "returned no array, but a list"),
        (lambda batch: classifier_logits(batch)[:3], "not a row for each sample"),
        (lambda batch: np.array(["cat"] * 4), "neither floats nor integers"),
        (lambda batch: {str(batch[-1].any()): batch}, "True for one batch and not for another"),
    ],
)
def test_a_faulty_function_is_named(batches, function, said):
    with pytest.raises(BinfeedError, match=said):
        binfeed.bench(batches, function, out="run", **QUICK)
    assert not Path("run").exists()


@pytest.mark.parametrize("options", [{}, {"backend": "torch", "precision": "bf16"}])
def test_a_module_is_judged_in_evaluation_mode_and_left_as_it_was(batches, capfd, options):
    def state():
        tensors = [(each.dtype, each.stride(), each.tolist()) for each in net.state_dict().values()]
        modules = [(each.training, len(each._forward_pre_hooks)) for each in net.modules()]
        return tensors, modules, torch.get_rng_state().tolist(), torch.get_num_threads()

    net = network().to(memory_format=torch.channels_last)
    before = state()
    result = binfeed.validate(batches, net, max_error=0.05, device="cpu", **options, **QUICK)
    assert tuple(capfd.readouterr()) == ("", "")
    assert (result.verdict, bool(result), state()) == ("PASS", True, before)
    assert (result.error > 1e-4) == bool(options)
    expected = net.eval()(torch.from_numpy(DATA)).detach()
    np.testing.assert_allclose(stored_outputs(result.reference), expected, atol=1e-5)


def test_a_module_that_a_copy_would_not_stand_for_is_refused(batches):
    net = network()
    net[5].register_forward_pre_hook(lambda _, inputs: net[2](inputs[0]))
    uncopyable = network()
    uncopyable.kept = uncopyable[5].weight * 2
    for module, said in [
        (net, "still run the original's layers"),
        (uncopyable, "deepcopy fails"),
        (network().half(), "float16 weights"),
        (torch.nn.LazyLinear(2), "no values yet"),
    ]:
        with pytest.raises(BinfeedError, match=said):
            binfeed.bench(batches, module, **ON_TORCH)


def test_any_kind_on_either_side(batches):
    def verdict(model, reference, **options):
        return binfeed.validate(
            batches, model, reference=reference, max_error=1e-3, **QUICK | options
        ).verdict

    assert verdict(classifier_logits, "m.onnx", device="Board X") == "PASS"
    assert verdict("m.onnx", classifier_logits) == "PASS"
    pruned = network()
    pruned[5].weight.data[:, :8] = 0
    assert verdict(pruned, network(), **ON_TORCH) == "FAIL"
    with pytest.raises(BinfeedError, match="as `reference`"):
        verdict(classifier_logits, None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_folder_of_photos_with_a_broken_one(capfd, stream):
    photos = class_folders(Path("photos"), {"a": 3, "b": 3})
    (photos / "a/empty.jpg").touch()
    net = network().eval()
    options = {
        "reference": net,
        "recipe": "resnet50",
        "size": 8,
        "max_error": 1e-3,
        "stream": stream,
        **QUICK,
    }

    def port(batch):
        return net(torch.from_numpy(batch)).detach().numpy()

    with pytest.raises(BinfeedError, match=r"a/empty\.jpg"):
        binfeed.validate(photos, port, **options)
    result = binfeed.validate(photos, port, on_error="skip", **options)
    assert (result.verdict, result.run.samples, "a/empty.jpg" in result.warnings[0]) == ("PASS", 6, True)
    assert tuple(capfd.readouterr()) == ("", "")


def python_blocks():
    return re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/your-own-model.md").read_text(), re.DOTALL)


def test_the_manuals_gate_passes_a_good_port_and_fails_a_bad_one():
    from onnx import helper
    from PIL import Image

    from tests.support.models import write_graph

    def write(path, weights):
        nodes = [
            helper.make_node("GlobalAveragePool", ["x"], ["means"]),
            helper.make_node("Flatten", ["means"], ["rows"]),
            helper.make_node("MatMul", ["rows", "w"], ["y"]),
        ]
        tensors = {"inputs": {"x": ("float32", ["N", 3, 224, 224])}, "outputs": {"y": ("float32", ["N", 2])}}
        write_graph(path, nodes, **tensors, weights={"w": np.float32(weights)})

    for label, name in enumerate(["red", "tan"]):  # ruling out one point takes some 400 distinct samples
        Path("photos", name).mkdir(parents=True)
        for shade in range(200):
            Image.new("RGB", (4, 4), (255 - 255 * label, 255 * label, shade)).save(
                f"photos/{name}/{shade}.png"
            )
    gate, names = python_blocks()[0], {}
    assert len([line for line in gate.splitlines() if line]) <= 5
    exec(gate, names)
    write("float.onnx", [[1, 0], [0, 1], [0, 0]])
    write("port.onnx", [[1.01, 0], [0, 1], [0, 0]])
    with pytest.MonkeyPatch.context() as patch:
        validate = binfeed.validate
        patch.setattr(binfeed, "validate", lambda *args, **options: validate(*args, **options, **QUICK))
        names["test_the_port_is_as_accurate"]()
        write("port.onnx", [[0, 1], [1, 0], [0, 0]])
        with pytest.raises(AssertionError, match="FAIL: a top-1 drop"):
            names["test_the_port_is_as_accurate"]()


def test_the_manuals_device():
    class_folders(Path("photos"), {"a": 3, "b": 2})
    net = network().eval()
    names = {
        "binfeed": SimpleNamespace(
            bench=lambda *args, **options: binfeed.bench(*args, **options, **QUICK), compare=binfeed.compare
        ),
        "net": net,
        "sdk": SimpleNamespace(infer=lambda batch: net(torch.from_numpy(batch)).detach().numpy()),
    }
    exec(python_blocks()[1], names)
    assert (names["result"].verdict, names["board"].samples) == ("PASS", 5)
