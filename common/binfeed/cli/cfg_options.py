"""`--cfg-options a=1 b="[1,2]"`, as OpenMMLab's tools take it. Click gives an option a fixed count of words.

A script needs both parts: `@click.command(cls=ConfigCommand)` and `@cfg_options`.
"""

import os
import re
from collections.abc import Sequence

import click

from binfeed.cli.command import Command

_FLAG = "--cfg-options"
_SETTING = re.compile(r"[^-=/\s][^=/\s]*=")


class ConfigCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _with_a_flag_for_each_setting(args))


def _with_a_flag_for_each_setting(words: Sequence[str]) -> list[str]:
    """Settings run until a word that is not KEY=VALUE, or is a path that exists, such as `split=val`."""
    rewritten: list[str] = []
    in_settings = False
    for index, word in enumerate(words):
        if word == "--":
            return [*rewritten, *words[index:]]
        if in_settings and _SETTING.match(word) and not os.path.lexists(word):
            rewritten += [_FLAG, word]
        else:
            in_settings = rewritten[-1:] == [_FLAG] or word.startswith(f"{_FLAG}=")
            rewritten.append(word)
    return rewritten


def _require_settings(ctx: click.Context, param: click.Parameter, words: tuple[str, ...]) -> tuple[str, ...]:
    for word in words:
        if not _SETTING.match(word):
            raise click.BadParameter(f"{word!r} is not KEY=VALUE, such as test_dataloader.batch_size=8.")
    return words


cfg_options = click.option(
    _FLAG,
    multiple=True,
    metavar="KEY=VALUE ...",
    callback=_require_settings,
    help='Change settings of the config, such as a.b=1 c="[1,2]".',
)
"""Gives `cfg_options`, the KEY=VALUE words as they were typed."""
