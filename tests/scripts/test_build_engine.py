import json
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from binfeed.core.files import cache_folder
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.models.engine import read_sidecar
from binfeed.runtime.models.fp16 import cached_fp16
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.onnx import read_onnx_file
from tests.support.fake_gpu import builder
from tests.support.fake_gpu.engine_format import VERSIONS, parse_engine
from tests.support.models import classifier_logits, write_classifier, write_graph
from tests.support.quantised import write_quantised

ENGINE = Path("m.engine")
SMALL = ImageRecipe(name="small", size=(8, 8))


@pytest.fixture(autouse=True)
def _a_model_and_an_empty_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    write_classifier("m.onnx")


@pytest.fixture
def workshop():
    """Ask for it after the GPU, which brings a new one."""
    return builder.workshop


@pytest.fixture
def build(run):
    return lambda *flags, ok=True: run("build-engine", "m.onnx", "-o", ENGINE, *flags, ok=ok)


def description():
    return parse_engine(ENGINE.read_bytes())[0]


def profiles():
    return [next(iter(profile.values())) for profile in description()["profiles"]]


def files():
    return sorted(path.name for path in Path().iterdir())


def write_pooling(shape, metadata=None):
    nodes = [make_node("GlobalAveragePool", ["x"], ["pooled"]), make_node("Flatten", ["pooled"], ["y"])]
    outputs = {"y": ("float32", [shape[0], 3])}
    write_graph("m.onnx", nodes, inputs={"x": ("float32", shape)}, outputs=outputs, metadata=metadata)


def outputs(batch, **options):
    with open_session(find_model(options.pop("model")), device=None, **options) as backend:
        return backend.main_output(batch)


def noise(rows):
    return np.random.default_rng(rows).standard_normal((rows, 3, 8, 8), dtype=np.float32)


@pytest.mark.parametrize(("flags", "tolerance"), [(["--no-tf32"], 1e-4), (["--precision", "fp16"], 0.1)])
def test_an_engine_runs_each_batch_size_and_a_short_last_batch(gpu, build, flags, tolerance):
    build("--batch-size", "8,1,4", *flags, *gpu.flags)
    with open_session(
        find_model("m.engine"), backend="tensorrt", device=None, options=gpu.options()
    ) as backend:
        for batch in map(noise, (8, 3, 1, 4)):
            np.testing.assert_allclose(backend.main_output(batch), classifier_logits(batch), atol=tolerance)
        assert backend.info.precision == ("float16" if "fp16" in flags else "float32")


def test_q_dq_nodes_build_as_int8(gpu, build):
    write_quantised("m.onnx")
    assert "int8 (Q/DQ)" in build("--no-tf32", *gpu.flags).stdout
    actual = outputs(noise(4), model="m.engine", backend="tensorrt", options=gpu.options())
    np.testing.assert_allclose(actual, outputs(noise(4), model="m.onnx", backend="onnxruntime"), atol=0.2)


def test_a_parser_error_names_its_node(gpu, build):
    nodes = [make_node("Relu", ["x"], ["a"]), make_node("Odd", ["a"], ["y"], name="block.3/odd")]
    write_graph("m.onnx", nodes, inputs={"x": ("float32", [1, 4])}, outputs={"y": ("float32", [1, 4])})
    message = build(*gpu.flags, ok=False).stderr
    assert "cannot parse m.onnx" in message
    assert "node block.3/odd (Odd): " in message
    assert files() == ["m.onnx"]


def test_the_summary_and_the_facts(one_fake_gpu, build, workshop):
    write_classifier("m.onnx", recipe=SMALL, untrained=True)
    workshop.build_warning = "Some weights are subnormal."
    workshop.each_step = lambda: devices.add(one_fake_gpu.device.current)
    devices = set()
    result = build("--batch-size", "64,1,8,8", "--device", "cuda:1")
    assert result.stdout.splitlines()[1:] == [
        "float32 (TF32 allowed); samples of [3,8,8] in batches of 1 to 64, tuned for 1, 8, 64",
        "Next: binfeed bench IMAGES --model m.engine --batch-size 1,8,64 --device cuda:1",
    ]
    assert "Note: TensorRT: Some weights are subnormal." in result.stderr
    assert [[shape[0] for shape in each] for each in profiles()] == [[1, 1, 1], [1, 8, 8], [1, 64, 64]]
    facts = read_sidecar(ENGINE)
    assert (facts.recipe, facts.untrained, facts.model_sha256) == (SMALL, True, find_model("m.onnx").sha256)
    assert (facts.gpu_name, facts.tensorrt_version, devices) == ("Second Fake GPU", VERSIONS[11], {1})


def test_tf32_is_stated_only_where_it_can_be_used(one_fake_gpu, build, monkeypatch):
    assert "TF32" not in build("--no-tf32").stdout
    assert description()["flags"] == []
    assert "TF32 allowed" in build().stdout
    assert description()["flags"] == ["TF32"]
    one_fake_gpu.device.compute_capability = (7, 5)
    assert "TF32" not in build().stdout
    one_fake_gpu.device.compute_capability = (8, 0)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert "TF32" not in build().stdout


def test_fp16_is_a_flag_on_10_and_in_the_graph_on_11(fake_gpu, build):
    build("--precision", "fp16", *fake_gpu.flags)
    built, model = parse_engine(ENGINE.read_bytes())
    types = {tensor.data_type for tensor in onnx.load_from_string(model).graph.initializer}
    assert ("FP16" in built["flags"], onnx.TensorProto.FLOAT16 in types) == (
        fake_gpu.major == 10,
        fake_gpu.major == 11,
    )
    write_quantised("m.onnx")
    result = build("--precision", "fp16", *fake_gpu.flags, ok=fake_gpu.major == 10)
    assert ("int8 (Q/DQ, the rest float16)" if fake_gpu.major == 10 else "has Q/DQ nodes") in result.output


def test_a_float16_file_keeps_its_types_and_cannot_be_float32(fake_gpu, build):
    cached_fp16(read_onnx_file(Path("m.onnx"))).path.replace("m.onnx")
    assert "float16;" in build(*fake_gpu.flags).stdout
    assert description()["strongly_typed"]
    assert "is stored in float16" in build("--precision", "fp32", ok=False).stderr


def test_a_fixed_batch_is_kept(one_fake_gpu, build):
    write_classifier("m.onnx", batch=4)
    assert "in batches of 4\n" in build().stdout
    assert profiles() == []
    assert "is fixed to batches of 4" in build("--batch-size", "4,8", ok=False).stderr


@pytest.mark.parametrize("batch", ["N", -1, None, 2])
def test_other_open_sizes_come_from_the_flag_or_the_recipe(one_fake_gpu, build, batch):
    shape, rows = [batch, 3, "H", "W"], 2 if batch == 2 else 16
    write_pooling(shape)
    assert "--sample-shape 3,SIZE,SIZE" in build(ok=False).stderr
    assert "samples of [1,3,5,6] do not fit" in build("--sample-shape", "1,3,5,6", ok=False).stderr
    build("--sample-shape", "3x5x6")
    assert profiles()[0][2] == [rows, 3, 5, 6]
    write_pooling(shape, {"binfeed.recipe": json.dumps(SMALL.to_json())})
    build()
    assert profiles()[0][2] == [rows, 3, 8, 8]


def test_weights_outside_the_file_are_found(fake_gpu, run):
    Path("far").mkdir()
    onnx.save(onnx.load("m.onnx"), "far/m.onnx", save_as_external_data=True, location="m.data")
    run("build-engine", "far/m.onnx", "-o", ENGINE, "--precision", "fp16", *fake_gpu.flags)
    actual = outputs(noise(2), model="m.engine", backend="tensorrt", options=fake_gpu.options())
    np.testing.assert_allclose(actual, classifier_logits(noise(2)), atol=0.1)


def test_dla(fake_gpu, build, workshop):
    flags = ["--dla-core", "1", "--precision", "fp16", *fake_gpu.flags]
    assert "sees 0 DLA cores" in build(*flags, ok=False).stderr
    workshop.dla_cores = 2
    assert "Add --precision fp16" in build("--dla-core", "1", ok=False).stderr
    assert "Give one --batch-size" in build(*flags, "--batch-size", "1,8", ok=False).stderr
    assert "float16 (DLA with GPU fallback)" in build(*flags, "--batch-size", "8").stdout
    built = description()
    assert (built["dla"], built["dla_core"], "GPU_FALLBACK" in built["flags"]) == (True, 1, True)
    assert profiles() == [[[8, 3, 8, 8]] * 3]


def test_kernel_timings_outlast_a_build_and_bad_ones_are_replaced(one_fake_gpu, build, workshop):
    build()
    build("--precision", "fp16")
    (timings,) = cache_folder("engines").glob("*.timings")
    for content in (b"\xff cut", b'["9.0", 5]'):
        timings.write_bytes(content)
        build()
    build()
    build("--device", "cuda:1")
    assert [each["timed_before"] for each in workshop.builds] == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"build_error": "Error Code 2: OutOfMemory (no further information)"}, "ran out of GPU memory"),
        ({"build_error": "Could not find any implementation for node conv1"}, "for node conv1"),
        ({"starts": False}, "cannot start its builder"),
        ({"each_step": lambda: signal.raise_signal(signal.SIGINT)}, "Interrupted."),
    ],
)
def test_a_failed_build_leaves_the_earlier_engine(one_fake_gpu, build, workshop, trouble, words):
    build()
    before = read_sidecar(ENGINE)
    vars(workshop).update(trouble)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    try:
        assert words in build("--precision", "fp16", ok=False).stderr
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (read_sidecar(ENGINE), len(workshop.builds)) == (before, 1)
    assert files() == ["m.engine", "m.engine.json", "m.onnx"]


@pytest.mark.parametrize("name", ["m.engine", "m.engine.json"])
@pytest.mark.parametrize("when", ["first", "after a build", "during the build"])
def test_a_file_of_the_users_is_never_replaced(one_fake_gpu, build, workshop, name, when):
    def write():
        Path(name).write_text('{"mine": 1}')

    if when == "after a build":
        build()
    if when == "during the build":
        workshop.each_step = write
    else:
        write()
    assert "Move it, or choose another -o." in build(ok=False).stderr
    assert Path(name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("resnet50 -o m.engine", 2, "binfeed export-model resnet50"),
        ("m.plan -o m.engine", 2, "is an engine already"),
        ("m.onnx -o m.onnx", 2, "ends in .engine"),
        ("m.onnx -o m.engine --device cpu", 2, "Pass --device cuda"),
        ("m.onnx -o m.engine --sample-shape 3,0", 2, "without the batch: 3,224,224"),
        ("gone.onnx -o m.engine", 1, "gone.onnx does not exist"),
        ("m.onnx -o m.onnx/m.engine", 1, "Cannot write m.onnx/m.engine"),
        ("m.onnx -o m.engine --plugin gone.so", 1, "gone.so does not exist"),
        ("m.onnx -o m.engine --device cuda:2", 1, "cuda:2"),
    ],
)
def test_wrong_arguments_are_refused_before_any_build(one_fake_gpu, run, workshop, arguments, code, words):
    result = run("build-engine", *arguments.split(), ok=False)
    assert (result.exit_code, workshop.builds, files()) == (code, [], ["m.onnx"])
    assert words in result.stderr


def test_without_a_driver_tensorrt_is_never_touched(one_fake_gpu, build):
    one_fake_gpu.device.has_driver = False
    del one_fake_gpu.trt.Builder
    assert "driver" in build(ok=False).stderr


def test_nodes_kept_in_float_bind_every_version(fake_gpu, build):
    build("--precision", "fp16", "--keep-float", "MatMul:logits", *fake_gpu.flags)
    assert description()["strongly_typed"]
    kept = ["--precision", "fp16", "--keep-float", "absent", *fake_gpu.flags]
    assert "has no node 'absent'" in build(*kept, ok=False).stderr
    assert "Leave --keep-float out" in build(*kept, "--dla-core", 0, ok=False).stderr
