"""DOCKER=1 and the image's packages. tests/image/ builds the image itself."""

import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest

from tests.support.docker import CHECKOUT, DockerHost
from tests.support.stub_driver import stub_driver
from tools import in_image
from tools.cuda_packages import CUDA_MAJOR, OLDER_MAJOR, constraints
from tools.image_packages import wanted_packages

AWKWARD = 'it\'s  a "set", $(HOME) $x `id` #1 50% a:b=c *;\\é'


@pytest.fixture
def host(tmp_path):
    return DockerHost(tmp_path)


def folder(path):
    path.mkdir(parents=True)
    return path


def file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def test_a_target_runs_as_the_caller_in_the_checkout_with_the_hosts_caches(host):
    container = host.container("bench")
    assert (container.image, container.command) == ("binfeed", ["make", "bench"])
    assert container.values("--user") == [f"{os.getuid()}:{os.getgid()}"]
    assert container.values("--workdir") == [str(host.checkout)]
    assert "--rm" in container.options
    assert "--tty" not in container.options
    caches = {"BINFEED_CACHE": host.home / ".cache/binfeed", "HF_HOME": host.home / ".cache/huggingface"}
    assert container.environment == {name: str(path) for name, path in caches.items()}
    assert container.mounts == {
        **{path: (path, "rw") for path in (host.checkout, host.checkout / "out", *caches.values())},
        host.checkout / "data": (host.checkout / "data", "ro"),
        Path("/opt/binfeed"): (host.checkout, "ro"),
    }
    assert all(source.is_dir() for source, _ in container.mounts.values())
    assert not (host.checkout / ".venv").exists()


def test_preprocess_video_gets_its_config_videos_and_list(host, tmp_path):
    config, labels = file(tmp_path / "configs/tsn.py"), file(tmp_path / "lists/test.txt")
    clips = folder(tmp_path / "clips")
    container = host.container("preprocess-video", f"CONFIG={config}", f"DATA={clips}", f"LABELS={labels}")
    assert container.command[:2] == ["make", "preprocess-video"]
    assert all(container.mounts[path] == (path, "ro") for path in (config.parent, clips, labels.parent))


def test_under_rootless_docker_root_is_the_caller(host):
    assert host.container("lint", FAKE_SECURITY="[name=seccomp name=rootless]").values("--user") == ["0:0"]


def test_every_variable_arrives_whole_and_the_hosts_own_stay_out(host):
    words = [f"ARGS=--name {shlex.quote(AWKWARD)}", "BS=1,8", f"MODEL={AWKWARD}", "NEW=1"]
    container = host.container(
        "bench-ck",
        *words,
        "VENV=elsewhere",
        RECIPE="ck-resnet",
        CK_BATCH_COUNT="3",
        ML_MODEL_GIVEN_CHANNEL_MEANS="1 2 3",
        HF_TOKEN="hush",
        CUDA_HOME="/cuda",
    )
    assert container.command == ["make", "bench-ck", *words]
    assert container.environment["RECIPE"] == "ck-resnet"
    passed = {"CK_BATCH_COUNT": "3", "ML_MODEL_GIVEN_CHANNEL_MEANS": "1 2 3", "HF_TOKEN": "hush"}
    assert container.environment.items() > passed.items()
    assert "CUDA_HOME" not in container.environment
    assert "hush" not in " ".join(container.options)


def test_inputs_are_read_only_and_outputs_writable_at_their_own_paths(host, tmp_path):
    data, batches = folder(tmp_path / AWKWARD), folder(host.checkout / "out/set")
    labels, config = file(tmp_path / "lists/val.txt"), file(host.checkout / "config.py")
    model, weights = file(host.home / "models/x.onnx"), file(tmp_path / "weights/x.pth")
    container = host.container(
        "bench",
        f"DATA={data}",
        "BATCHES=out/set",
        "LABELS=../lists/val.txt",
        "CONFIG=config.py",
        "MODEL=~/models/x.onnx",
        f"ARGS=--checkpoint={weights}",
        f"OUT={data}/new/out",
    )
    for path in (data, batches, labels.parent, config, model.parent, weights.parent):
        assert container.mounts[path] == (path, "ro")
    for path in (host.checkout, data / "new/out"):
        assert container.mounts[path] == (path, "rw")
    assert f"MODEL={model}" in container.command


def test_a_file_in_the_home_folder_brings_only_its_namesakes(host):
    for name in ("x.onnx", "x.onnx.data", "diary.txt"):
        file(host.home / name)
    mounts = host.container("bench", "MODEL=~/x.onnx").mounts
    assert {path.name for path in mounts if host.home in (path, path.parent)} == {"x.onnx", "x.onnx.data"}


def test_linked_data_is_mounted_where_the_link_leads(host, tmp_path):
    real = folder(tmp_path / "disk/val")
    (tmp_path / "datasets").symlink_to("disk")
    (folder(host.checkout / "data/imagenet") / "val").symlink_to(tmp_path / "datasets/val")
    (host.checkout / "data/loop").symlink_to("loop")
    (host.checkout / "data/results").symlink_to("../out")
    mounts = host.container("preprocess-volo").mounts
    assert mounts[tmp_path / "datasets/val"] == (real, "ro")
    assert host.checkout / "data/imagenet/val" not in mounts
    assert mounts[host.checkout / "out"][1] == "rw"


def test_cks_paths_are_mounted(host, tmp_path):
    images, engine, results = folder(tmp_path / "images"), file(tmp_path / "e/x.trt"), tmp_path / "results"
    mounts = host.container(
        "bench-ck",
        f"CK_ENV_TENSORRT_MODEL_FILENAME={engine}",
        CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR=str(images),
        CK_RESULTS_DIR=str(results),
    ).mounts
    assert [mounts[path][1] for path in (images, engine.parent, results)] == ["ro", "ro", "rw"]


def test_args_may_name_a_module_s_file_or_a_folder_that_the_user_mounts(host, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "net.py").touch()
    words = f"ARGS=--reference {code}/net.py:Net -o /results/run"
    host.make("validate", "DOCKER=1", words, f"DOCKER_ARGS=--volume={tmp_path}/kept:/results")
    assert host.containers()[0].mounts[code][1] == "ro"


def test_each_goal_is_spared_the_variables_of_the_others(host):
    host.make("preprocess-volo", "bench", "DOCKER=1", "BS=2", "MODEL=m")
    assert [each.command for each in host.containers()] == [
        ["make", "preprocess-volo", "BS=2"],
        ["make", "bench", "BS=2", "MODEL=m"],
    ]


def test_missing_inputs_are_not_made(host, tmp_path):
    host.make("bench", "DOCKER=1", f"DATA={tmp_path}/typo")
    assert tmp_path / "typo" not in host.containers()[0].mounts
    assert not (tmp_path / "typo").exists()


def test_gpus_go_only_where_wanted_and_present(host):
    def gpus(*words, **environment):
        host.make("DOCKER=1", *words, **environment)
        return [container.values("--gpus") for container in host.containers()]

    assert gpus("preprocess-volo", "build-engine", "bench", FAKE_GPU="T4") == [[], ["all"], ["all"]]
    assert gpus("bench") == gpus("bench", "DOCKER_GPUS=none", FAKE_GPU="T4") == [[]]
    assert gpus("bench", "DOCKER_GPUS=device=0,1") == [['"device=0,1"']]


def test_podman_is_given_its_own_words_for_the_user_and_the_gpus(host):
    rootless = host.container("bench", FAKE_PODMAN="rootless", FAKE_GPU="T4")
    assert rootless.values("--user") == ["0:0"]
    assert (rootless.values("--device"), rootless.values("--gpus")) == (["nvidia.com/gpu=all"], [])
    assert rootless.values("--security-opt") == ["label=disable"]
    rootful = host.container("bench", "DOCKER_GPUS=device=0,2", FAKE_PODMAN="rootful")
    assert rootful.values("--user") == [f"{os.getuid()}:{os.getgid()}"]
    assert rootful.values("--device") == ["nvidia.com/gpu=0", "nvidia.com/gpu=2"]


@pytest.mark.parametrize(
    ("gpus", "docker_args", "on_jetson", "expected"),
    [
        ("auto", "--runtime=nvidia", False, "--env=NVIDIA_VISIBLE_DEVICES=all"),
        ("device=1,2", "--cpus 2 --runtime nvidia", False, "--env=NVIDIA_VISIBLE_DEVICES=1,2"),
        ("2", "--runtime=nvidia", False, "--env=NVIDIA_VISIBLE_DEVICES=0,1"),
        ("auto", "", True, "--runtime=nvidia --env=NVIDIA_VISIBLE_DEVICES=all"),
        ("none", "", True, ""),
        ("all", "--runtime=runc", False, "--gpus=all"),
    ],
)
def test_nvidias_runtime_takes_the_place_of_gpus(monkeypatch, gpus, docker_args, on_jetson, expected):
    monkeypatch.setattr(in_image, "JETSON_RELEASE", Path("." if on_jetson else "absent"))
    assert in_image._gpu_options(gpus, docker_args.split(), is_podman=False) == expected.split()


def test_the_same_gpus_are_visible_inside(host):
    def visible(*words, **environment):
        return host.container("bench", *words, **environment).environment["CUDA_VISIBLE_DEVICES"]

    assert visible("DOCKER_GPUS=device=2", CUDA_VISIBLE_DEVICES="2") == "0"
    assert visible("DOCKER_GPUS=device=10,3", CUDA_VISIBLE_DEVICES="10") == "1"
    assert visible(CUDA_VISIBLE_DEVICES="2", FAKE_GPU="T4") == "2"
    container = host.container("bench", CUDA_VISIBLE_DEVICES="", NVIDIA_TF32_OVERRIDE="0", HF_HOME="")
    passed = {
        "CUDA_VISIBLE_DEVICES": "",
        "NVIDIA_TF32_OVERRIDE": "0",
        "HF_HOME": f"{host.home}/.cache/huggingface",
    }
    assert container.environment.items() > passed.items()
    command = host.container("bench", "DOCKER_GPUS=device=2", "CUDA_VISIBLE_DEVICES=2").command
    assert command == ["make", "bench", "CUDA_VISIBLE_DEVICES=0"]


CUDA_12 = ["--build-arg", "CUDA=12.8.1", "--build-arg", "REQUIRE_CUDA=cuda>=12.0"]


@pytest.mark.parametrize(
    ("driver", "capability", "arguments"), [(12040, 86, CUDA_12), (13000, 70, CUDA_12), (13000, 75, [])]
)
def test_the_image_is_built_for_the_hosts_driver_and_gpu(host, tmp_path, driver, capability, arguments):
    host.make("docker-build", **stub_driver(tmp_path, driver, capability))
    assert [words[4:] for words, _ in host.calls("build")] == [[*arguments, "."]]


def test_the_shell_has_the_variables_and_more_options(host):
    host.make("docker-shell", "BS=4", "DOCKER_IMAGE=mine:1", "DOCKER_ARGS=--cpus=2 '--label=a b'")
    [container] = host.containers()
    assert (container.image, container.command, container.environment["BS"]) == ("mine:1", ["bash"], "4")
    assert container.options[-2:] == ["--cpus=2", "--label=a b"]
    assert "--interactive" in container.options


def test_only_the_default_image_is_built_unasked(host):
    build = ["--file", "docker/Dockerfile", "--tag", "binfeed"]
    host.make("docker-build", "DOCKER=1", "ARGS=--build-arg GPU=0")
    assert [words for words, _ in host.calls("build")] == [[*build, "--build-arg", "GPU=0", "."]]
    host.container("bench", "ARGS=--untrained", FAKE_FAILS="image")
    assert [words for words, _ in host.calls("build")] == [[*build, "."]]
    host.container("bench")
    assert not host.calls("build")


@pytest.mark.parametrize(
    ("words", "fails", "message"),
    [
        ("DOCKER=1 DOCKER_IMAGE=typo", "image", "make docker-build DOCKER_IMAGE=typo"),
        ("DOCKER=1", "version", "needs Docker"),
        ("DOCKER=yes", "", "Give DOCKER=1"),
        ("DOCKER=1 OUT=out DATA=out", "", "both read-only and written to"),
        ("DOCKER=1 OUT=Makefile/out", "", "Not a directory"),
        ("DOCKER=1 ARGS=--out=/absent/run", "", "nothing written there would be kept"),
        ("DOCKER=1 ARGS='", "", "No closing quotation"),
    ],
)
def test_what_cannot_work_is_told_before_anything_runs(host, words, fails, message):
    said = host.make("bench", *words.split(), ok=False, FAKE_FAILS=fails).stderr
    assert message in said
    assert "Traceback" not in said
    assert not host.calls("run") + host.calls("build")


def test_a_failure_in_the_image_stops_make(host):
    assert "Error 7" in host.make("lint", "test", "DOCKER=1", ok=False, FAKE_FAILS="run").stderr
    assert len(host.containers()) == 1


def test_the_image_swaps_in_the_gpu_builds():
    def names(tensorrt):
        return {re.split("[<>]", package)[0] for package in wanted_packages(["opencv"], tensorrt)}

    assert names(None) - names("10.16.1.11") == {"onnxruntime"}
    gpu = {"onnxruntime-gpu[cuda,cudnn]", "tensorrt-cu13==10.16.1.11", "cuda-bindings"}
    assert names("10.16.1.11") - names(None) == gpu
    assert "tensorrt-cu12==10.16.1.11" in wanted_packages([], "10.16.1.11", 12)


def test_the_dockerfile_and_the_pins_agree():
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)", (CHECKOUT / "docker/Dockerfile").read_text(), re.M))
    pins = dict(re.findall(r"^([\w-]+)==(.*)", (CHECKOUT / "requirements.txt").read_text(), re.M))
    assert defaults["TENSORRT_VERSION"] == pins["tensorrt"]
    assert wanted_packages(defaults["EXTRAS"].strip('"').split(), None)  # or it exits
    assert pins["onnxruntime-gpu"] == pins["onnxruntime"]
    assert defaults["DEVEL"] == defaults["BASE"].replace("-base-", "-devel-")
    assert "nvidia/cuda:${CUDA}-" in defaults["BASE"]
    assert defaults["CUDA"].startswith(f"{CUDA_MAJOR}.")
    assert pins["cuda-bindings"].startswith(f"{CUDA_MAJOR}.")
    cudnn = re.findall(r"nvidia-cudnn-[\w=.]+", " ".join(requires("torch")))
    assert set(cudnn) <= set(constraints(OLDER_MAJOR).split())  # which has both CUDAs' pins


@pytest.mark.parametrize(
    ("cuda", "words", "message"),
    [
        ("11.8.0", "11.4.0.106", "BASE has CUDA 11.8.0"),
        ("13.0.2", "10.13.3.9", "Give 10.14 or later"),
        ("13.0.2", "8.6.1", "a release of 10 or 11"),
        ("13.0.2", "11.4.0.106 tim", "EXTRAS names tim"),
    ],
)
def test_build_arguments_that_cannot_work_stop_the_build(cuda, words, message):
    command = [sys.executable, "-m", "tools.image_packages", "--gpu=1", "--wheels=.", "--tensorrt"]
    environment = {"PYTHONPATH": CHECKOUT, "CUDA_VERSION": cuda, "PIP_NO_INDEX": "1", "PIP_DRY_RUN": "1"}
    result = subprocess.run([*command, *words.split()], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("target", "variable"), [("rebatch", "BATCHES"), ("inspect-batches", "BATCHES"), ("subset-cifar", "DATA")]
)
def test_the_small_set_targets_get_their_input(host, tmp_path, target, variable):
    given = folder(tmp_path / "my sets/one set")
    container = host.container(target, f"{variable}={given}")
    assert container.command == ["make", target, f"{variable}={given}"]
    assert container.mounts[given] == (given, "ro")
