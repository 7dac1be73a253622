"""The wheel, as built from the source distribution and used outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.images import class_folders
from tools.cuda_packages import constraints

CHECKOUT = Path(__file__).parents[2]
SCRIPTS = sorted(CHECKOUT.glob("scripts/[a-z]*.py"))


def python(*words, env=None):
    result = subprocess.run([sys.executable, *map(str, words)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in ("common", "scripts", "tests", "tools"):
        litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(CHECKOUT / folder, copy / folder, ignore=litter)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / file, copy)
    python("-m", "build", "--no-isolation", copy)
    [built] = copy.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs the wheel's command. Without `site`, the editable install cannot stand in for it."""
    target = tmp_path_factory.mktemp("installed")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", target, wheel)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), sysconfig.get_path("purelib")])}
    return lambda *words: python("-S", "-X", "importtime", target / "bin/binfeed", *words, env=env)


def imported(result):
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines() if "import time:" in line}


def test_the_wheel_has_one_top_level_name_and_every_file(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(CHECKOUT / "common").as_posix() for path in CHECKOUT.glob("common/**/*.py")}
    scripts = {f"binfeed/scripts/{path.name}" for path in CHECKOUT.glob("scripts/*.py")}
    data = {"py.typed", "batches/imagenet_names.txt", "batches/imagenet_wnids.txt", "reports/page.html"}
    data.add("batches/coco_classes.txt")
    assert names == modules | scripts | {f"binfeed/{name}" for name in data}


def test_help_lists_every_script_without_importing_numpy(installed):
    result = installed("--help")
    assert "click" in imported(result)
    assert "numpy" not in imported(result)
    for script in SCRIPTS:
        assert f"\n  {script.stem.replace('_', '-')}  " in result.stdout


def test_preprocess_volo_works_outside_the_checkout_without_torch(installed):
    photos = class_folders(Path("photos"), {"n02102040": 2})
    result = installed("preprocess-volo", "--src", photos, "--des", "set", "--batchsize", 2)
    assert Path("set/test_0.bin").stat().st_size == 2 * 3 * 224 * 224 * 4
    assert Path("volo_val_bs2.txt").read_text().split()[-2:] == ["217", "217"]
    assert "torch" not in imported(result)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_runs_by_itself_and_its_help_needs_nothing_heavy(script):
    result = python("-X", "importtime", script, "--help")
    assert result.stdout.startswith(f"Usage: {script.name}")
    assert not imported(result) & {"torch", "numba", "onnxruntime", "matplotlib"}


@pytest.mark.parametrize("cuda_major", [12, 13])
def test_every_dependency_is_pinned_within_its_range(cuda_major):
    lines = constraints(cuda_major).splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    versions = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            assert versions[canonicalize_name(wanted.name)] in wanted.specifier
