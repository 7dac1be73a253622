"""The `binfeed` command: every script as a subcommand, imported only when it runs."""

import ast
import importlib
from pathlib import Path

import click

_SCRIPTS = "binfeed.scripts"


def _script_files() -> dict[str, Path]:
    folder = Path(importlib.import_module(_SCRIPTS).__path__[0])
    return {path.stem.replace("_", "-"): path for path in sorted(folder.glob("[a-z]*.py"))}


class _ScriptGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_script_files())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        path = _script_files().get(cmd_name)
        if path is None:
            return None
        command: click.Command = importlib.import_module(f"{_SCRIPTS}.{path.stem}").main
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # Click's own listing would import every script.
        rows = [
            (name, (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0])
            for name, path in _script_files().items()
        ]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


@click.group(cls=_ScriptGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="binfeed")
def main() -> None:
    """From a dataset to raw batch files to accuracy and speed."""
