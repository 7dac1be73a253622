"""The click command class of every script: expected failures become a message and an exit code."""

from typing import Any

import click

from binfeed.errors import BinfeedError, UsageError, describe_os_error
from binfeed.text import printable_lines

_INTERRUPTED = 130


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings = {
            "help_option_names": ["-h", "--help"],
            "max_content_width": 110,
            "show_default": True,
        }

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(printable_lines(error), ctx) from error
        except BinfeedError as error:
            raise click.ClickException(printable_lines(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has left
        except OSError as error:
            subject = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(printable_lines(subject + describe_os_error(error))) from error
        except MemoryError as error:
            raise click.ClickException("Out of memory. Use a smaller batch or fewer workers.") from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)


def say(result: str) -> None:
    """Print a result on standard output."""
    click.echo(printable_lines(result))
