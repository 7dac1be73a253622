"""The trtexec command that measures what bench did, and the plugin libraries in it."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.engines import batches, fake_engine, named, opened, profile
from tests.support.models import write_classifier
from tests.support.sets import write_arrays


def command(gpu, engine, device=None, **options):
    with opened(gpu, engine, device, **options) as session:
        return shlex.split(session.measure_speed(named(session, batches(4)), 0).gpu.trtexec)


def test_bench_prints_a_command_for_each_batch_size(fake_gpu, run):
    write_arrays(Path("set"), *batches(5))
    engine = fake_engine(fake_gpu, write_classifier("my m.onnx"), [profile(1, 1), profile(1, 8)])
    flags = ["--batch-size", "1,8", "--time-budget", 0, "-o", "run", *fake_gpu.flags]
    shown = run("bench", "set", "--model", engine, *flags).stdout
    timing = {
        (10, "cuda-bindings"): "--useSpinWait --useCudaGraph",
        (10, "pycuda"): "--useSpinWait",
        (11, "cuda-bindings"): "--includeDataTransfers",
        (11, "pycuda"): "--includeDataTransfers --noCudaGraph",
    }[fake_gpu.major, fake_gpu.adapter]
    for index, size in enumerate((1, 8)):
        shapes = f"--shapes=input:{size}x3x8x8 --useProfile={index}"
        expected = f"trtexec --loadEngine='my m.engine' {shapes} {timing} --device=0\n"
        assert expected in shown
        assert expected in Path("run/report.md").read_text()


@pytest.mark.parametrize("variable", ["BINFEED_CACHE", "XDG_CACHE_HOME", "HOME", "TMPDIR"])
def test_a_cached_engine_is_found_without_the_user_s_name(one_fake_gpu, tmp_path, monkeypatch, variable):
    monkeypatch.delenv("BINFEED_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", os.devnull)  # which can hold no cache
    monkeypatch.setattr("tempfile.tempdir", None)
    (tmp_path / "my folder").mkdir()
    monkeypatch.setenv(variable, str(tmp_path / "my folder"))
    with opened(one_fake_gpu, write_classifier("m.onnx")) as session:
        shown = session.measure_speed(named(session, batches(4)), 0).gpu.trtexec
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {shown}"], text=True).splitlines()
    assert "my folder" not in shown
    assert Path(words[1].removeprefix("--loadEngine=")).is_file()


def test_a_fixed_engine_needs_no_shapes(one_fake_gpu):
    one_fake_gpu.device.dla_cores = 2
    engine = fake_engine(one_fake_gpu, write_classifier("m.onnx", batch=4))
    assert command(one_fake_gpu, engine, "cuda:1", dla_core=1)[2:] == [
        "--includeDataTransfers",
        "--useDLACore=1",
        "--device=1",
    ]


@pytest.mark.parametrize(("function", "kind"), [("getCreators", "dynamic"), ("other", "static")])
def test_a_plugin_library_is_registered_once_and_in_its_own_way(one_fake_gpu, function, kind):
    source = f"void *{function}(void) {{ return 0; }}"
    subprocess.run(["cc", "-shared", "-x", "c", "-", "-o", "libmine.so"], input=source, text=True, check=True)
    engine, plugins = fake_engine(one_fake_gpu, plugins=["libmine.so"]), [Path("libmine.so")]
    for _ in range(2):
        assert f"--{kind}Plugins=libmine.so" in command(one_fake_gpu, engine, plugins=plugins)
    assert one_fake_gpu.device.plugin_libraries == [str(plugins[0].resolve())] * (kind == "dynamic")
