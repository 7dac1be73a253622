"""A release's commands, flags, Make targets, variables and Python names still work. New ones may be added."""

import inspect
import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

import binfeed
from binfeed.cli.main import main
from tests.release import names

CHECKOUT = Path(__file__).parents[2]
EXTENSION = "CK_ENV_DATASET_IMAGENET_PREPROCESSED_NEW_EXTENSION"


def test_every_command_takes_its_arguments(release):
    commands = names.commands()
    for name, old in release.names["commands"].items():
        assert name in commands
        arguments, _ = names.parameters(commands[name])
        assert len(arguments) >= len(old["arguments"]), name
        for argument, was in zip(arguments, old["arguments"], strict=False):
            assert argument.nargs in (was["words"], -1), (name, was)
            assert was["required"] or not argument.required, (name, was)
        assert not any(argument.required for argument in arguments[len(old["arguments"]) :]), name


def test_every_command_takes_its_flags(release):
    commands = names.commands()
    for name, old in release.names["commands"].items():
        _, options = names.parameters(commands[name])
        for was in old["options"]:
            where = name, was
            assert set(options) >= {*was["spellings"], *was["opposites"]}, where
            option = options[was["spellings"][0]]
            assert set(option.opts) >= set(was["spellings"]), where
            assert names.value_taken(commands[name], option) == was["value"], where
            assert option.multiple or not was["repeats"], where
            assert was["choices"] or not names.choices(option), where
            for choice in was["choices"] or []:
                option.type.convert(choice, option, None)
        required = {word for was in old["options"] if was["required"] for word in was["spellings"]}
        assert all(required & set(option.opts) for option in options.values() if option.required), name


@pytest.fixture
def make(tmp_path):
    """What `make -n` prints for a target and variables. It must succeed."""
    names.link_checkout(CHECKOUT, tmp_path)

    def printed(target, variables):
        result = names.dry_run(tmp_path, target, variables)
        assert result.returncode == 0, (target, variables, result.stderr)
        return result.stdout

    return printed


def test_every_target_runs_something_and_passes_its_variables_on(release, make):
    values = release.names["make"]["variables"]
    for target, old in release.names["make"]["targets"].items():
        needs = {name: values[name] for name in old["needs"]}
        assert make(target, needs).strip(), target
        for name in old["takes"]:
            assert values[name] in make(target, needs | {name: values[name]}), (target, name)


def test_the_variables_that_say_where_a_target_runs(release, make):
    values = release.names["make"]["variables"]
    for name in ("PYTHON", "VENV"):
        assert values[name] in make("setup", {name: values[name]}), name
    assert values["VENV"] not in make("bench", {"VENV": values["VENV"], "PREINSTALLED": 1})
    for name in ("DOCKER_IMAGE", "DOCKER_GPUS", "DOCKER_ARGS"):
        assert values[name] in make("bench", {"DOCKER": 1, name: values[name]}), name
    assert "given-folder" in make("speed", {"BINFEED_TEST_DATA": "given-folder"})


def test_bench_ck_reads_every_variable(run, stored):
    """A senseless value shows that: the output names the variable or the value."""
    usual = run(*stored.command("ck-results"), env=stored.record["ck_variables"]).output
    unread = []
    for name in stored.names["environment"]:
        if not name.startswith("BINFEED_") and name != EXTENSION:
            variables = stored.record["ck_variables"] | {name: "senseless.onnx"}
            output = CliRunner().invoke(main, stored.command("ck-results"), env=variables).output
            if name in usual or (name not in output and "senseless" not in output):
                unread.append(name)
    assert not unread


def test_bench_ck_cuts_the_given_extension_from_names(run, stored):
    listed = Path("ck-set/image_list.txt")
    for name in listed.read_text().split():
        Path("ck-set", name).rename(f"ck-set/{name}.raw")
    listed.write_text(listed.read_text().replace("\n", ".raw\n"))
    Path("ck-set/.binfeed").rename("metadata")
    run(
        *stored.command("ck-results")[:-1], "new", env=stored.record["ck_variables"] | {EXTENSION: "rgb8.raw"}
    )
    new, old = (Path(folder, "tmp-ck-timer.json").read_text() for folder in ("new", "ck-results"))
    assert json.loads(new)["accuracy_top1"] == json.loads(old)["accuracy_top1"] > 0


@pytest.mark.usefixtures("one_fake_gpu")
def test_binfeed_cache_names_the_cache(run, stored):
    bench = ["bench", "image-set", "--model", "model.onnx", "--backend", "tensorrt", "--time-budget", 0]
    run(*bench, env={"BINFEED_CACHE": os.path.abspath("given-cache")})
    assert list(Path("given-cache").rglob("*.engine"))


def assert_takes(function, old):
    """The old parameters come first and are unchanged, and any others may be left out."""
    assert names.signature(function)[: len(old)] == old, function
    inspect.signature(function).bind(*(None for each in old if "default" not in each))


def test_the_python_api(release):
    old = release.names["python"]
    assert set(binfeed.__all__) >= set(old["all"])
    assert issubclass(binfeed.BinfeedError, Exception)
    for name, parameters in old["functions"].items():
        assert_takes(getattr(binfeed, name), parameters)
    batches = binfeed.open_batches(release.files / "image-set")
    assert isinstance(batches, binfeed.BatchSet)
    for name, parameters in old["set_methods"].items():
        assert_takes(getattr(batches, name), parameters)
    assert [name for name in old["set_attributes"] if not hasattr(batches, name)] == []
    assert [name for name in old["batch_attributes"] if not hasattr(batches[0], name)] == []
