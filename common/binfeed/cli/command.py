"""The click command class of every script: expected failures become a message and an exit code."""

import io
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from binfeed.core.errors import BinfeedError, UsageError, describe_os_error
from binfeed.core.progress import without_repeats
from binfeed.core.text import printable_lines

_INTERRUPTED, _TERMINATED = 130, 143


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does, so that no draft is left."""


class _PipeThatMayClose(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # a reader such as `head` has left, which changes no result
            return len(data)


class Command(click.Command):
    """A script's command. `example` is a whole command line, which ends its help."""

    def __init__(self, *args: Any, example: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.example = example
        self.context_settings = {
            "help_option_names": ["-h", "--help"],
            "max_content_width": 110,
            "show_default": True,
        }

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _make_streams_forgiving()
        return super().parse_args(ctx, _with_a_flag_for_each_setting(args))

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_epilog(ctx, formatter)
        with formatter.section("Example"):
            formatter.write(f"  {self.example}\n")  # unwrapped, so that it can be pasted

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with without_repeats(), _sigterm_unwinds(), system_errors_explained():
                return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(printable_lines(error), ctx) from error
        except BinfeedError as error:
            raise click.ClickException(printable_lines(error)) from error
        except KeyboardInterrupt as interrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_TERMINATED if isinstance(interrupt, _Terminated) else _INTERRUPTED)


@contextmanager
def system_errors_explained() -> Iterator[None]:
    """Raise a fault of the disk, or a lack of memory, as a BinfeedError with a way out."""
    try:
        yield
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        raise BinfeedError(subject + describe_os_error(error)) from error
    except MemoryError as error:
        raise BinfeedError("Out of memory. Use a smaller batch or fewer workers.") from error


def _make_streams_forgiving() -> None:
    """Keep a closed pipe, or text that the terminal's encoding lacks, from ending the command."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            pipe = io.BufferedWriter(_PipeThatMayClose(stream.fileno(), "w", closefd=False))
            setattr(
                sys, name, io.TextIOWrapper(pipe, stream.encoding, "backslashreplace", line_buffering=True)
            )


@contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    parent = os.getpid()

    def unwind(number: int, frame: object) -> None:
        if os.getpid() != parent:  # a forked worker has nothing of its own to clear away
            os._exit(_TERMINATED)
        raise _Terminated

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, unwind) or signal.SIG_DFL
            )
        yield


def say(result: str, *, err: bool = False) -> None:
    """Print a result on standard output, or on standard error where JSON has that to itself."""
    click.echo(printable_lines(result), err=err)


_SETTINGS_FLAGS = ("--cfg-options", "--model-kwargs")
_SETTING = re.compile(r"[^-=/\s][^=/\s]*=")


def _with_a_flag_for_each_setting(words: Sequence[str]) -> list[str]:
    """Repeat a flag such as --cfg-options before each setting, since click wants a fixed count of words.

    Settings run until a word that is not KEY=VALUE, or is a path that exists, such as `split=val`.
    """
    rewritten: list[str] = []
    flag = None
    for index, word in enumerate(words):
        if word == "--":
            return [*rewritten, *words[index:]]
        if flag and _SETTING.match(word) and not os.path.lexists(word):
            rewritten += [flag, word]
        else:
            flag = next(
                (f for f in _SETTINGS_FLAGS if rewritten[-1:] == [f] or word.startswith(f"{f}=")), None
            )
            rewritten.append(word)
    return rewritten


def require_settings(ctx: click.Context, param: click.Parameter, words: tuple[str, ...]) -> tuple[str, ...]:
    for word in words:
        if not _SETTING.match(word):
            example = "num_classes=10" if param.name == "model_kwargs" else "test_dataloader.batch_size=8"
            raise click.BadParameter(f"{word!r} is not KEY=VALUE, such as {example}.")
    return words


cfg_options = click.option(
    "--cfg-options",
    multiple=True,
    metavar="KEY=VALUE ...",
    callback=require_settings,
    help='Change settings of the config, such as a.b=1 c="[1,2]".',
)
"""Gives `cfg_options`, the KEY=VALUE words as they were typed."""
