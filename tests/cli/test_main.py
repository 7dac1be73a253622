"""`binfeed --help`, and the examples in every command's help."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import binfeed.scripts
import click
import pytest

from binfeed.cli.main import main

NAMES = main.list_commands(click.Context(main))


def assert_parses(line):
    program, name, *words = shlex.split(line, comments=True)
    assert program == "binfeed"
    main.get_command(click.Context(main), name).make_context(name, words)
    return name


def listed(help_text):
    return re.findall(r"^  ([a-z][a-z-]*)  ", help_text, re.MULTILINE)


@pytest.mark.parametrize("name", NAMES)
def test_a_commands_help_ends_with_an_example_that_parses(run, name):
    assert assert_parses(run(name, "--help").stdout.splitlines()[-1]) == name


def test_help_lists_each_command_once_in_the_order_of_the_work(run):
    names = listed(run("--help").stdout)
    assert sorted(names) == sorted(NAMES)
    work = ["sample-data", "verify-dataset", "preprocess-images", "export-model", "bench", "compare"]
    assert [name for name in names if name in work] == work


def test_help_says_where_to_start(run):
    lines = run("--help").stdout.partition("Start here:\n")[2].partition("\n\n")[0].splitlines()
    assert list(map(assert_parses, lines)) == ["sample-data", "bench", "validate"]


def test_a_new_script_is_listed_with_no_other_edit_and_is_not_imported(run, monkeypatch, tmp_path):
    for name in ("my_task", "preprocess_audio"):
        Path(f"{name}.py").write_text('"""Do it."""\nraise SystemExit(1)')
    monkeypatch.setattr(binfeed.scripts, "__path__", [str(tmp_path)])
    assert re.search(
        r"Make batches:\n  preprocess-audio +Do it.\n\nOther commands:\n  my-task +Do it.",
        run("--help").stdout,
    )


def test_python_runs_the_package():
    output = subprocess.check_output([sys.executable, "-m", "binfeed", "--help"], text=True)
    assert sorted(listed(output)) == sorted(NAMES)


def test_a_shared_option_takes_the_next_word_whatever_it_is(run):
    bench = main.get_command(click.Context(main), "bench")
    assert bench.make_context("bench", ["set", "--label-offset", "-1"]).params["label_offset"] == -1
    assert "requires an argument" in run("bench", "set", "--labels", ok=False).stderr


def test_a_long_help_has_headings_after_its_common_options(run):
    common, heading, rest = run("validate", "--help").stdout.partition("\nThe verdict:\n")
    assert heading
    assert [flag in common for flag in ("--max-drop", "--backend", "--dla-core")] == [True, True, False]
    assert rest.index("What runs the model:") < rest.index("--dla-core") < rest.index("How it is measured:")
