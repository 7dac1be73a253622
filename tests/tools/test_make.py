"""The Makefile, in a folder of its own so that the checkout's data and output play no part."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import click
import pytest

from binfeed import open_batches
from binfeed.cli import make as make_command
from binfeed.cli.main import main
from binfeed.cli.make_targets import Make, run_target
from binfeed.core.errors import BinfeedError
from binfeed.core.extras import installing_extras
from tests.support import cifar, sets
from tests.support.docker import DockerHost
from tests.support.images import class_folders

CHECKOUT = Path(__file__).parents[2]
SAMPLE_DATA = "binfeed sample-data -o out/sample-data"
CK_IMAGES = "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR=images"
AWKWARD = 'it\'s  a "set", $(HOME) $x `id` #1 50% *;\\é'


@pytest.fixture(autouse=True)
def _makefile(tmp_path):
    shutil.copy(CHECKOUT / "Makefile", tmp_path)
    shutil.copytree(CHECKOUT / "make", tmp_path / "make")


def make(*words, ok=True):
    # Nothing of the `make test` that may be running reaches this one.
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": "/my home",
        "BINFEED_CACHE": os.environ["BINFEED_CACHE"],
    }
    result = subprocess.run(["make", *words], env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == ok, result.stderr
    return result


def planned(*words):
    """The commands that make would run, as lists of words, and the extras that it would request first."""
    found, extras = [], []

    def record(command):
        found.append(list(command))
        if command[1] == "sample-data" and not Path(command[3]).exists():  # later steps look at it
            class_folders(Path(command[3]), {"n01440764": 1})

    exported = dict(word.split("=", 1) for word in words if word.startswith("CK_"))
    for line in make("-n", "PREINSTALLED=1", *words).stdout.splitlines():
        if line.startswith("binfeed"):
            show = "binfeed() { printf '%s\\0' \"$@\"; }; "
            _, *call, _ = subprocess.check_output(["sh", "-c", show + line], text=True).split("\0")
            given = make_command.main.make_context("_make", call).params
            variables = dict(setting.split("=", 1) for setting in given["settings"])
            with installing_extras(extras.append), patch.dict(os.environ, exported):
                run_target(given["target"], Make(variables, given["args"], record))
    return found, extras


def commands(*words):
    """The commands that make would run. Each must be one that binfeed understands."""
    found, _ = planned(*words)
    for command in found:
        parsed(command)
    return list(map(shlex.join, found))


def parsed(command):
    _, name, *words = command
    return main.get_command(click.Context(main), name).make_context(name, words).params


def volo_set(batch_size, age_s, finished=True):
    metadata = Path(f"out/volo-bs{batch_size}/.binfeed")
    metadata.mkdir(parents=True)
    file = metadata / ("manifest.json" if finished else "plan.json")
    file.write_text("{}")
    os.utime(file, (1e9 - age_s, 1e9 - age_s))


def test_help_is_the_default_and_names_a_target_for_every_command():
    listed = {line.split()[0] for line in make().stdout.splitlines()}
    scripts = {path.stem.replace("_", "-") for path in CHECKOUT.glob("scripts/[a-z]*.py")}
    assert listed >= scripts | {"setup", "test", "lint", "speed", "clean", "DATA", "BS", "MODEL"}


def test_a_file_named_like_a_target_does_not_silence_it():
    Path("help").touch()
    assert "Targets:" in make("help").stdout


@pytest.mark.parametrize(
    ("words", "extras"),
    [
        ("bench MODEL=resnet18", "core"),
        ("lint", "lint"),
        ("help", ""),
        ("bench DOCKER=1", ""),
        ("setup bench PREINSTALLED=1", ""),
    ],
)
def test_make_itself_installs_only_what_a_target_always_needs(words, extras):
    lines = make("-n", *words.split()).stdout.splitlines()
    assert [line.split()[-1] for line in lines if "tools.install" in line] == extras.split()
    assert ("--venv" in " ".join(lines)) == (extras == "core")


def test_setup_installs_every_extra_and_tensorrt_only_for_a_gpu():
    lines = make("-n", "setup").stdout.splitlines()
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {line.split()[-1] for line in lines if "tools.install" in line} == {*extras, "gpu"} - {"tensorrt"}


@pytest.mark.parametrize(
    ("words", "extras"),
    [
        ("bench", ""),
        ("bench BATCHES=b MODEL=x.onnx CONFIG=c", ""),
        ("bench BATCHES=b MODEL=x.engine", "tensorrt"),
        ("bench BATCHES=b MODEL=engine-by-content", "tensorrt"),
        ("bench BATCHES=b CONFIG=c BACKEND=tensorrt", "tensorrt openmmlab"),
        ("validate BATCHES=b MODEL=x.plan CONFIG=c", "tensorrt openmmlab"),
        ("build-engine", "tensorrt"),
        (f"bench-ck CK_ENV_TENSORRT_MODEL_FILENAME=x.trt MODEL=x.onnx {CK_IMAGES}", "tensorrt"),
        ("verify-dataset CONFIG=c", "openmmlab"),
        ("export-model CONFIG=c", "openmmlab"),
    ],
)
def test_extras_that_no_command_would_install_are_requested(words, extras):
    Path("engine-by-content").write_bytes(b"ftrt....")
    assert planned(*words.split())[1] == extras.split()


@pytest.mark.usefixtures("one_fake_gpu")
@pytest.mark.parametrize(
    ("words", "extras"),
    [
        ("bench", "gpu-once"),
        ("validate", "gpu-once"),
        ("bench-ck BACKEND=onnxruntime", "onnxruntime-gpu"),
        ("bench ARGS=--backend=tensorrt", "tensorrt"),
        ("bench ARGS=--device=cpu", ""),
        ("validate BACKEND=torch", ""),
        ("preprocess-volo", ""),
    ],
)
def test_a_gpus_packages_are_requested_where_they_would_be_used(words, extras):
    assert planned(*words.split())[1] == extras.split()


def test_a_command_gets_the_extra_that_it_comes_to_need():
    """The installer here is a stand-in. test_install.py has the real one."""
    Path("tools").mkdir()
    Path("tools/__init__.py").touch()
    Path("tools/install.py").write_text(
        "import sys; print(*sys.argv[1:], file=open('asked', 'a')); sys.exit(sys.argv[2] == 'ray')"
    )
    Path("my env").symlink_to(sys.prefix)
    result = make("preprocess-volo", "VENV=my env", "ARGS=--ray local", ok=False)
    assert Path("asked").read_text().splitlines() == ["my env core", "my env ray"]
    assert "'my env/bin/binfeed' sample-data -o out/sample-data\n" in result.stderr
    assert "Error: The [ray] extra could not be installed" in result.stderr


VALUES = {"BS": "4321", "MODEL": "given-model.onnx", "CONFIG": "given-config.py", "BACKEND": "torch"}


@pytest.mark.parametrize(
    ("target", "needs", "takes"),
    [
        ("bench", "", "DATA LABELS OUT BS MODEL BACKEND BATCHES CONFIG ARGS"),
        ("preprocess-volo", "", "DATA LABELS OUT BS ARGS"),
        ("preprocess-images", "", "DATA LABELS OUT BS RECIPE CONFIG ARGS"),
        ("preprocess-video", "CONFIG", "DATA LABELS OUT BS CONFIG ARGS"),
        ("subset-cifar", "", "DATA OUT ARGS"),
        ("rebatch", "BATCHES", "OUT BS BATCHES ARGS"),
        ("inspect-batches", "BATCHES", "OUT BATCHES ARGS"),
        ("score", "OUTPUTS BATCHES", "OUT BATCHES OUTPUTS ARGS"),
        ("compare", "A B", "OUT A B ARGS"),
        ("validate", "DATA", "DATA LABELS OUT BS MODEL BACKEND BATCHES CONFIG ARGS"),
        ("verify-dataset", "", "DATA LABELS OUT BATCHES CONFIG ARGS"),
        ("export-model", "", "OUT MODEL CONFIG ARGS"),
        ("build-engine", "", "OUT BS MODEL ARGS"),
        ("bench-ck", "", "DATA LABELS OUT BS RECIPE MODEL BACKEND ARGS"),
        ("sample-data", "", "OUT"),
        ("sample-videos", "", "OUT"),
        ("speed", "", "DATA OUT ARGS"),
    ],
)
def test_every_variable_reaches_the_command_that_is_run(target, needs, takes):
    values = {name: VALUES.get(name, f"given-{name.lower()}") for name in f"{needs} {takes}".split()}
    class_folders(Path("given-data"), {"n01440764": 1})
    sets.write(Path("given-batches"))
    for name in takes.split():
        found, _ = planned(target, *(f"{each}={values[each]}" for each in {*needs.split(), name}))
        assert values[name] in " ".join(found[-1]), name


def test_a_variable_that_no_goal_takes_is_refused():
    def refused(*words):
        return re.findall(r"`make (\S+)` does not take (.*?)\.", make("-n", *words, ok=False).stderr)

    assert refused("bench", "RECIPE=volo", "MODLE=m", "BS=2") == [("bench", "MODLE RECIPE")]
    assert refused("preprocess-volo", "bench", "RECIPE=volo", "MODEL=m") == [("preprocess-volo", "RECIPE")]
    make("-n", "preprocess-volo", "test", "BS=2")
    make("-n", "compare", "A=a", "B=b", "VENV=v", "CUDA_VISIBLE_DEVICES=1", "HF_HOME=h")


@pytest.mark.parametrize(
    ("target", "chosen_by_make"),
    [
        ("bench", "source"),
        ("bench-ck", "data out"),
        ("preprocess-images", "target out batch_size"),
        ("preprocess-volo", "source out batch_size label_file"),
        ("subset-cifar", "source out"),
    ],
)
def test_make_leaves_every_other_default_to_the_command(target, chosen_by_make):
    given = parsed(planned(target)[0][-1])
    bare = (
        main.get_command(click.Context(main), target).make_context(target, [], resilient_parsing=True).params
    )
    assert {name for name in given if given[name] != bare[name]} == set(chosen_by_make.split())


def test_cifar_gets_its_own_recipe_and_the_folder_is_named_after_it():
    cifar.write_pickles(Path("cifar-10-batches-py"), cifar.cifar10_files())
    result = make("PREINSTALLED=1", "preprocess-images", "DATA=cifar-10-batches-py")
    assert result.stderr.startswith("binfeed preprocess-images cifar-10-batches-py -o out/cifar10-bs16 ")
    assert open_batches("out/cifar10-bs16").sample_shape == (3, 32, 32)
    for args, name in {
        "": "resnet50",
        "--dtype uint8": "resnet50",
        "--size 8": "custom",
        "--recipe volo": "volo",
    }.items():
        assert f" -o out/{name}-bs16 " in commands("preprocess-images", f"ARGS={args}")[-1]


def test_a_new_target_takes_two_lines():
    with Path("make/tasks.mk").open("a") as tasks:
        tasks.write("bench-ck: needs-core\n\t$(call run,DATA BS OUT ARGS)\n")
        tasks.write("compare: needs-core\n\t$(call run,B A)\n")
    with patch.dict("binfeed.cli.make_targets._TARGETS", clear=True):
        assert commands("bench-ck", "compare", "DATA=d", "BS=2", "A=a", "B=b", "ARGS=--device cpu") == [
            "binfeed bench-ck --data d --batch-size 2 -o out/bench-ck --device cpu",
            "binfeed compare b a -o out/compare",
        ]


def test_speed_prefers_real_data_to_the_test_photos_to_the_sample():
    def data(*words):
        return planned("speed", *words)[0][-1][1:5]

    assert data() == ["-m", "benchmarks", "--data", "out/sample-data"]
    assert data("BINFEED_TEST_DATA=t")[-1] == "t/photos"
    assert data("BINFEED_TEST_DATA=t", "DATA=d")[-1] == "d"


def test_an_old_python_is_told_so_before_anything_is_made():
    Path("sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 12)")
    old = Path("old python").resolve()
    old.write_text(f'#!/bin/sh\nPYTHONPATH=. exec {shlex.quote(sys.executable)} "$@"')
    old.chmod(0o755)
    assert "needs Python 3.11 or newer" in make("bench", f"PYTHON={old}", ok=False).stderr
    assert not Path(".venv").exists()


def test_data_is_the_sample_until_imagenet_is_there_even_as_a_broken_link():
    assert commands("bench") == [SAMPLE_DATA, "binfeed bench out/sample-data --work-dir out"]
    Path("data/imagenet").mkdir(parents=True)
    Path("data/imagenet/val").symlink_to("/not mounted")
    assert commands("preprocess-volo", "BS=8") == [
        "binfeed preprocess-volo --src data/imagenet/val -o out/volo-bs8 --batch-size 8 "
        "--label-file out/volo_val_bs8.txt"
    ]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "out/volo-bs8 --work-dir out"),
        ("BS=1,4 BACKEND=torch", "out/volo-bs8 --work-dir out --backend torch --batch-size 1,4"),
        ("BATCHES=b DATA=d ARGS=--untrained", "b --work-dir out --untrained"),
        ("DATA=d", "d --work-dir out"),
        ("ARGS=--stream", "out/sample-data --work-dir out --stream"),
        ("LABELS=l.txt", "out/sample-data --labels l.txt --work-dir out"),
        ("BATCHES=b LABELS=l.txt", "b --work-dir out"),
        ("MODEL=resnet18", "out/sample-data --work-dir out --model resnet18"),
        ("OUT=other", "other/sample-data --work-dir other"),
    ],
)
def test_bench_takes_the_newest_finished_volo_set_unless_told_otherwise(words, expected):
    volo_set(16, age_s=30)
    volo_set(8, age_s=20)
    volo_set("8-copy", age_s=10)
    volo_set(4, age_s=0, finished=False)
    assert commands("bench", *words.split())[-1] == f"binfeed bench {expected}"


@pytest.mark.parametrize(("given", "meant"), [(AWKWARD, AWKWARD), ("~/a  b/~/c", "/my home/a  b/~/c")])
def test_paths_arrive_whole(given, meant):
    [command] = commands("bench", f"DATA={given}", f"OUT={given}", f"MODEL={given}.onnx")
    assert shlex.split(command)[2:] == [meant, "--work-dir", meant, "--model", f"{meant}.onnx"]


def test_every_value_is_one_word_to_the_shell_and_no_syntax_to_make():
    value = f"$(shell touch made) ; touch made {AWKWARD}"
    [command], _ = planned("bench-ck", "DATA=d", *(f"{name}={value}" for name in ("BS", "RECIPE", "BACKEND")))
    assert command.count(value) == 3
    assert (
        "Invalid value for '--batch"
        in make("PREINSTALLED=1", "preprocess-volo", "DATA=d", f"BS={value}", ok=False).stderr
    )
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("words", "target"),
    [
        ("", "out/sample-data"),
        ("DATA=d LABELS=l.txt", "d --labels l.txt"),
        ("DATA=d LABELS=l.txt BATCHES=b", "b"),
        (
            "DATA=d LABELS=l.txt BATCHES=b CONFIG=mmaction::c.py",
            "mmaction::c.py --data-root d --ann-file l.txt",
        ),
        ("BATCHES=b CONFIG=mmpretrain::c.py", "mmpretrain::c.py"),
    ],
)
def test_verify_dataset_takes_the_config_else_the_batches_else_the_data(words, target):
    expected = f"binfeed verify-dataset {target} --out-path out/brokenfiles.log --json"
    assert commands("verify-dataset", "ARGS=--json", *words.split())[-1] == expected


def test_labels_and_configs_arrive_whole():
    class_folders(Path("d"), {"n01440764": 1})
    for command in commands("preprocess-volo", "preprocess-images", "DATA=d", f"LABELS={AWKWARD}"):
        assert shlex.split(command)[-2:] == ["--labels", AWKWARD]
    assert shlex.split(*commands("verify-dataset", f"CONFIG={AWKWARD}"))[2] == AWKWARD


def test_preprocess_video_takes_a_config_or_else_the_sample_clips():
    clips = "out/sample-videos"
    assert commands("preprocess-video") == [
        f"binfeed sample-videos -o {clips}",
        f"binfeed preprocess-video --config {clips}/tsn.py --data-root {clips} --ann-file {clips}/list.txt "
        f"-o {clips}-bs16 --batch-size 16",
    ]
    assert commands("preprocess-video", "CONFIG=mmaction::tsn.py", "BS=2", "DATA=d", "LABELS=l.txt") == [
        "binfeed preprocess-video --config mmaction::tsn.py --data-root d --ann-file l.txt "
        "-o out/tsn-bs2 --batch-size 2"
    ]
    words = shlex.split(*commands("preprocess-video", f"CONFIG=a/{AWKWARD}.py"))
    assert words[3:6] == [f"a/{AWKWARD}.py", "-o", f"out/{AWKWARD}-bs16"]


def test_a_config_names_the_model_and_the_set_of_the_other_targets():
    volo_set(16, age_s=0)
    Path("out/c-bs4/.binfeed").mkdir(parents=True)
    Path("out/c-bs4/.binfeed/manifest.json").touch()
    assert commands("preprocess-images", "export-model", "bench", "CONFIG=a/c.py") == [
        "binfeed preprocess-images --config a/c.py -o out/c-bs16 --batch-size 16",
        "binfeed export-model a/c.py -o out/c.onnx",
        "binfeed bench out/c-bs4 --work-dir out --model a/c.py",
    ]
    assert commands("bench", "CONFIG=c", "MODEL=x.onnx") == [
        "binfeed bench out/c-bs4 --work-dir out --model x.onnx"
    ]


def test_output_names_come_from_the_recipe_and_the_model():
    assert commands("preprocess-images", "export-model", "DATA=d", "RECIPE=timm:vit.a", "MODEL=vit.a") == [
        "binfeed preprocess-images d -o out/timm-vit.a-bs16 --batch-size 16 --recipe timm:vit.a",
        "binfeed export-model vit.a -o out/vit.a.onnx",
    ]


def test_an_engine_is_built_from_a_file_or_from_a_timm_name_exported_first():
    assert commands("build-engine", "MODEL=vit.a", "BS=1,8", "ARGS=--precision fp16") == [
        "binfeed export-model vit.a -o out/vit.a.onnx",
        "binfeed build-engine out/vit.a.onnx -o out/vit.a.engine --batch-size 1,8 --precision fp16",
    ]
    [command] = commands("build-engine", f"MODEL=my models/{AWKWARD}.v2.onnx")
    assert shlex.split(command)[2:] == [f"my models/{AWKWARD}.v2.onnx", "-o", f"out/{AWKWARD}.v2.engine"]


def test_an_engine_is_built_from_a_config_and_each_option_goes_to_its_command():
    args = "ARGS=--precision fp16 --checkpoint w.pth --cfg-options a=1 b=2 --no-tf32 --input=uint8"
    assert commands("build-engine", "CONFIG=a/my.py", args) == [
        "binfeed export-model a/my.py -o out/my.onnx --checkpoint w.pth --cfg-options a=1 b=2 --input=uint8",
        "binfeed build-engine out/my.onnx -o out/my.engine --precision fp16 --no-tf32",
    ]


def test_bench_ck_starts_from_photos_unless_ck_names_its_images():
    assert commands("bench-ck", "DATA=d", "MODEL=x.onnx", "RECIPE=ck-resnet", "BS=4") == [
        "binfeed bench-ck --data d -o out/ck --model x.onnx --recipe ck-resnet --batch-size 4"
    ]
    assert commands("bench-ck", CK_IMAGES) == ["binfeed bench-ck"]


def test_a_sample_set_gives_way_to_real_data():
    out = f"OUT={AWKWARD}"
    bench = shlex.join(["binfeed", "bench", f"{AWKWARD}/volo-bs16", "--work-dir", AWKWARD])
    labels = Path(AWKWARD, "volo_val_bs16.txt")
    first = make("-j4", "PREINSTALLED=1", "preprocess-volo", "BS=16", out)
    assert "only a demonstration" in first.stderr
    assert len(labels.read_text().splitlines()) == 3
    assert commands("bench", out) == [bench]

    class_folders(Path("data/imagenet/val"), {"n01440764": 16})
    assert commands("bench", out) == [*commands("preprocess-volo", out), bench]
    make("PREINSTALLED=1", "preprocess-volo", out)
    assert len(labels.read_text().splitlines()) == 1
    assert commands("bench", out) == [bench]


def test_clean_keeps_results_data_and_the_environment():
    kept = ["out/volo-bs16", "data/imagenet", ".venv/__pycache__", "benchmarks", "scripts", "tests", "tools"]
    removed = ["build", ".mypy_cache", "common/binfeed/__pycache__"]
    for folder in kept + removed:
        Path(folder).mkdir(parents=True)
    make("clean")
    assert [folder for folder in kept + removed if Path(folder).exists()] == kept


def test_subset_cifar_takes_data_or_the_usual_folder():
    expected = "binfeed subset-cifar --input_dir data/cifar-10-batches-py --output_dir out/pickle-cifar-10"
    assert commands("subset-cifar") == [expected]
    assert shlex.split(*commands("subset-cifar", f"DATA={AWKWARD}"))[3] == AWKWARD


def test_rebatch_names_its_set_after_the_old_one():
    sets.write(Path("a", f"{AWKWARD}-bs16"))
    [command] = commands("rebatch", f"BATCHES=a/{AWKWARD}-bs16/", "BS=4")
    assert shlex.split(command)[2:] == [f"a/{AWKWARD}-bs16/", "-o", f"out/{AWKWARD}-bs4", "--batch-size", "4"]


def test_a_volo_set_is_rebatched_and_then_inspected_as_the_newest():
    words = ["PREINSTALLED=1", f"OUT={AWKWARD}"]
    assert "no finished batch set" in make("inspect-batches", *words, ok=False).stderr
    make("preprocess-volo", f"DATA={class_folders(Path('d'), {'n01440764': 4})}", "BS=4", *words)
    make("rebatch", f"BATCHES={AWKWARD}/volo-bs4", "BS=2", *words)
    assert len(Path(AWKWARD, "volo_val_bs2.txt").read_text().splitlines()) == 2
    make("inspect-batches", *words)
    assert Path(AWKWARD, "volo-bs2.png").exists()


def test_compare_and_score_get_their_paths_whole():
    [command] = commands("compare", f"A={AWKWARD}", "B=~/b b", "ARGS=--max-drop 2")
    assert shlex.split(command)[2:] == [AWKWARD, "/my home/b b", "-o", "out/comparison", "--max-drop", "2"]
    [command] = commands("score", f"OUTPUTS=x/{AWKWARD}/", "BATCHES=my sets/a b")
    name = AWKWARD.replace(":", "-")
    assert shlex.split(command)[2:] == [
        f"x/{AWKWARD}/",
        "--batches",
        "my sets/a b",
        "-o",
        f"out/runs/a b-{name}",
    ]


@pytest.mark.parametrize(
    "words",
    [
        "compare A=a",
        "compare B=b",
        "score OUTPUTS=o",
        "validate CONFIG=c.py",
        "rebatch",
        "preprocess-video DATA=d",
    ],
)
def test_a_missing_variable_is_asked_for(words):
    with pytest.raises(BinfeedError, match=r"[Gg]ive "):
        planned(*words.split())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "out/sample-data --model resnet50.a1_in1k -o out/validate"),
        ("DATA=d LABELS=l MODEL=x.engine", "d --labels l --model x.engine -o out/validate"),
        ("DATA=d CONFIG=c.py OUT=o", "d --model c.py -o o/validate"),
        (
            "BATCHES=b MODEL=x.onnx CONFIG=c.py BACKEND=tensorrt BS=1,8",
            "b --model x.onnx --reference c.py -o out/validate --backend tensorrt --batch-size 1,8",
        ),
    ],
)
def test_validate_takes_the_batches_else_the_data(words, expected):
    assert commands("validate", *words.split())[-1] == f"binfeed validate {expected}"


def test_the_image_gets_runs_and_outputs_read_only_and_a_gpu_only_to_validate(tmp_path):
    (tmp_path / "host").mkdir()
    host = DockerHost(tmp_path / "host")
    first, second = tmp_path / "run a", tmp_path / "run b"
    first.mkdir()
    second.mkdir()
    for target, variables, gpus in [
        ("compare", ("A", "B"), []),
        ("score", ("OUTPUTS", "BATCHES"), []),
        ("validate", ("DATA", "BATCHES"), ["all"]),
    ]:
        words = [f"{name}={path}" for name, path in zip(variables, (first, second), strict=True)]
        container = host.container(target, *words, FAKE_GPU="T4")
        assert set(container.command) == {"make", target, *words}
        assert [container.mounts[path] for path in (first, second)] == [(first, "ro"), (second, "ro")]
        assert container.values("--gpus") == gpus
