"""The click command class of every script: expected failures become a message and an exit code."""

import atexit
import functools
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from binfeed.core.errors import BinfeedError, UsageError, system_errors_explained
from binfeed.core.options import SETTING
from binfeed.core.progress import without_repeats
from binfeed.core.text import printable_lines

Script = Callable[..., None]
Decorator = Callable[[Script], Script]

_INTERRUPTED, _TERMINATED = 130, 143
_MOST_IN_ONE_LIST = 16


class _Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwinds as Ctrl-C does, so that no draft is left."""


class _PipeThatMayClose(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # a reader such as `head` has left, which changes no result
            return len(data)


class GroupedOption(click.Option):
    """An option that a long help lists under a `heading`. Those without one come first."""

    def __init__(self, *args: Any, heading: str | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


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

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                heading = getattr(option, "heading", None) if len(self.params) > _MOST_IN_ONE_LIST else None
                sections.setdefault(heading or "Options", []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_epilog(ctx, formatter)
        with formatter.section("Example"):
            formatter.write(f"  {self.example}\n")  # unwrapped, so that it can be pasted

    def invoke(self, ctx: click.Context) -> Any:
        atexit.register(gc.freeze)  # or the last collection takes up to a second, for torch's objects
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
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # and not under nohup
                stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, unwind))
        yield


def option_group(*options: Decorator, gather: Callable[[dict[str, Any]], None] | None = None) -> Decorator:
    """One decorator for `options`. `gather` may rework the parsed values in place before the script runs."""

    def decorate(script: Script) -> Script:
        @functools.wraps(script)
        def gathered(**values: Any) -> None:
            if gather:
                gather(values)
            script(**values)

        decorated: Script = gathered
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def say(result: str, *, err: bool = False) -> None:
    """Print a result on standard output, or on standard error where JSON has that to itself."""
    click.echo(printable_lines(result), err=err)


_SETTINGS_FLAGS = ("--cfg-options", "--model-kwargs")


def _with_a_flag_for_each_setting(words: Sequence[str]) -> list[str]:
    """Repeat a flag such as --cfg-options before each setting, since click wants a fixed count of words.

    Settings run until a word that is not KEY=VALUE, or is a path that exists, such as `split=val`.
    """
    rewritten: list[str] = []
    flag = None
    for index, word in enumerate(words):
        if word == "--":
            return [*rewritten, *words[index:]]
        if flag and SETTING.match(word) and not os.path.lexists(word):
            rewritten += [flag, word]
        else:
            flag = next(
                (f for f in _SETTINGS_FLAGS if rewritten[-1:] == [f] or word.startswith(f"{f}=")), None
            )
            rewritten.append(word)
    return rewritten
