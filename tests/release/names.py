"""Reads the names that users rely on: from the command, the Python API and Make."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import click

from binfeed.cli.main import main

_NOT_LINKED = ("out", "data", "build", "dist")


def commands():
    """Each click command by its name. `binfeed` itself is one of them."""
    context = click.Context(main)
    return {"binfeed": main} | {name: main.get_command(context, name) for name in main.list_commands(context)}


def parameters(command):
    """A command's arguments in order, and its options by each of their spellings."""
    every = command.get_params(click.Context(command, **command.context_settings))
    arguments = [each for each in every if isinstance(each, click.Argument)]
    options = [each for each in every if isinstance(each, click.Option)]
    return arguments, {word: each for each in options for word in (*each.opts, *each.secondary_opts)}


def value_taken(command, option):
    """Whether an option takes a value: "no", "optional" or "yes"."""
    if option.is_flag or option.count:
        return "no"
    try:
        command.make_parser(click.Context(command)).parse_args([option.opts[0]])
    except click.BadOptionUsage:
        return "yes"
    return "optional"


def choices(parameter):
    return list(map(str, parameter.type.choices)) if isinstance(parameter.type, click.Choice) else None


def signature(function):
    """Each parameter's name and kind, and its default if it has one."""
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def link_checkout(checkout, folder):
    """Fill `folder` with links to a checkout's files, without its data, output and environment."""
    for path in checkout.iterdir():
        if not path.name.startswith(".") and path.name not in _NOT_LINKED:
            (folder / path.name).symlink_to(path)


def dry_run(folder, target, variables):
    """The result of `make -n`. Nothing of a `make test` that is running reaches it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    words = ["make", "-n", "-s", target, *(f"{name}={value}" for name, value in variables.items())]
    environment = {"PATH": path, "HOME": str(folder)}
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
