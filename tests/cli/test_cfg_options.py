import json
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from binfeed.cli.command import Command
from binfeed.cli.keyword_options import keyword_options
from binfeed.commands.keywords import WeightsKeywords


@click.command(cls=Command, example="")
@click.argument("target")
@click.option("--phase")
@keyword_options(WeightsKeywords, "cfg_options")
def echo(target, phase, cfg_options):
    click.echo(json.dumps([target, phase, cfg_options]))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ('c.py --cfg-options a=1 b="[1,2]"', ["c.py", None, ["a=1", "b=[1,2]"]]),
        ("--cfg-options a=1 b.0.c=x/y c.py", ["c.py", None, ["a=1", "b.0.c=x/y"]]),
        ("c.py --cfg-options a=1 b= --phase val", ["c.py", "val", ["a=1", "b="]]),
        (
            "c.py --cfg-options=a=1 b=-2 --phase=val --cfg-options c=3",
            ["c.py", "val", ["a=1", "b=-2", "c=3"]],
        ),
        ("--cfg-options a=1 runs/lr=0.1/c.py", ["runs/lr=0.1/c.py", None, ["a=1"]]),
        ("--cfg-options a=1 split=val", ["split=val", None, ["a=1"]]),
        ("--cfg-options a=1 -- b=2", ["b=2", None, ["a=1"]]),
        ("c.py --cfg-options a=1 --phase b=2", ["c.py", "b=2", ["a=1"]]),
    ],
)
def test_settings_take_no_other_word(typed, expected):
    Path("split=val").mkdir()
    assert json.loads(CliRunner().invoke(echo, shlex.split(typed)).output) == expected


@pytest.mark.parametrize("typed", ["c.py --cfg-options", "c.py --cfg-options a", "c.py --cfg-options a=1 b"])
def test_a_word_that_is_no_setting_is_wrong_usage(typed):
    assert CliRunner().invoke(echo, typed.split()).exit_code == 2
