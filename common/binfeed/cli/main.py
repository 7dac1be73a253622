"""The `binfeed` command: every script as a subcommand, imported only when it runs."""

import ast
import importlib
from fnmatch import fnmatchcase
from pathlib import Path

import click

_SCRIPTS = "binfeed.scripts"
# What the Makefile calls. It is not listed, since it is not for users.
_FOR_MAKE = "_make"

# The help's sections, in the order of the work. A script goes where its name first matches.
_SECTIONS = {
    "Get and check data": ("sample-*", "verify-*", "subset-*"),
    "Make batches": ("preprocess-*", "rebatch", "*-batches"),
    "Prepare a model": ("export-*", "quantize", "build-*"),
    "Measure": ("doctor", "bench*", "score"),
    "Judge a port": ("compare*", "validate", "tune", "report"),
    "Other commands": ("*",),
}
_WHERE_TO_START = """\
  binfeed sample-data -o photos                     # or use a folder of your own, with a folder a class
  binfeed bench photos                              # ResNet-50's accuracy and speed
  binfeed validate photos --model resnet18.a1_in1k  # is a port as accurate as PyTorch?

`binfeed COMMAND --help` shows a command's options and an example.
"""


def _script_files() -> dict[str, Path]:
    folder = Path(importlib.import_module(_SCRIPTS).__path__[0])
    return {path.stem.replace("_", "-"): path for path in sorted(folder.glob("[a-z]*.py"))}


def _summary(script: Path) -> str:
    """The first line of a script's docstring, read without importing the script."""
    return (ast.get_docstring(ast.parse(script.read_bytes())) or "").partition("\n")[0]


class _ScriptGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_script_files())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == _FOR_MAKE:
            module = "binfeed.cli.make"
        elif script := _script_files().get(cmd_name):
            module = f"{_SCRIPTS}.{script.stem}"
        else:
            return None
        command: click.Command = importlib.import_module(module).main
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        unlisted = _script_files()
        width = max(map(len, unlisted))
        for title, patterns in _SECTIONS.items():
            rows = [
                (name.ljust(width), _summary(unlisted.pop(name)))
                for pattern in patterns
                for name in list(unlisted)
                if fnmatchcase(name, pattern)
            ]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
        with formatter.section("Start here"):
            formatter.write(_WHERE_TO_START)  # unwrapped, so that it can be pasted


@click.group(
    cls=_ScriptGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
)
@click.version_option(package_name="binfeed")
def main() -> None:
    """From a dataset to raw batch files to accuracy and speed."""
