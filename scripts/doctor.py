"""Show the driver, the GPUs, and whether each backend runs a tiny model correctly."""

import sys

import click

from binfeed.cli.command import Command, say

_EXIT_CODES = "It installs nothing. Exits with 1 if a backend fails, or if none can use NVIDIA's driver here."


@click.command(cls=Command, example="binfeed doctor", help=__doc__, epilog=_EXIT_CODES)
def main() -> None:
    from binfeed.cli.summary import doctor_summary
    from binfeed.commands.doctor import doctor

    diagnosis = doctor()
    say(doctor_summary(diagnosis))
    sys.exit(0 if diagnosis.ok else 1)


if __name__ == "__main__":
    main()
