"""Runs a Make target: prints each command that the target stands for, and runs it.

The Makefile calls `binfeed _make TARGET [--venv=FOLDER] --set=NAME=VALUE ... -- ARGS`.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from binfeed.cli.command import Command
from binfeed.cli.main import main as binfeed
from binfeed.cli.make_targets import Make, run_target
from binfeed.core.errors import BinfeedError
from binfeed.core.extras import installing_extras
from binfeed.core.text import shell_word


@click.command(cls=Command, example="binfeed _make bench --set=BS=8 -- --untrained", help=__doc__)
@click.argument("target")
@click.argument("args", nargs=-1)
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="One of Make's variables.")
@click.option("--venv", help="Make's environment, where extras go. Without it nothing is installed.")
def main(target: str, args: tuple[str, ...], settings: tuple[str, ...], venv: str | None) -> None:
    variables = dict(setting.partition("=")[::2] for setting in settings)
    with installing_extras(partial(_install, venv, Path.cwd()) if venv else None):
        run_target(target, Make(variables, args, partial(_run, venv)))


def _install(venv: str, checkout: Path, extra: str) -> None:
    if subprocess.call([sys.executable, "-m", "tools.install", venv, extra], cwd=checkout):
        raise BinfeedError(f"The [{extra}] extra could not be installed, for the reason above.")


def _run(venv: str | None, command: Sequence[str]) -> None:
    """Print a command, and run it. binfeed's run in this process, where they can install extras."""
    is_binfeed = command[0] == "binfeed"
    program = os.path.join(venv, "bin", "binfeed") if venv and is_binfeed else command[0]
    click.echo(" ".join(map(shell_word, [program, *command[1:]])), err=True)
    if not is_binfeed:
        os.execv(program, list(command))
    try:
        binfeed.main(command[1:], prog_name="binfeed")
    except SystemExit as ending:  # click ends every command this way
        if ending.code:
            raise
