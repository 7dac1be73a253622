"""Write one HTML page on several runs, with each one's verdict against the first."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import gate_options

if TYPE_CHECKING:
    from binfeed.verdict.comparison.gates import Gates

_PATH = click.Path(path_type=Path)


@click.command(
    cls=Command,
    example="binfeed report out/runs/torch out/runs/fp16 out/runs/int8 -o report.html",
    help=__doc__,
    epilog="With a gate named, exits as compare does, by the worst verdict. Otherwise exits with 0.",
)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=_PATH)
@click.option("-o", "--out", type=_PATH, metavar="FILE.html", required=True, help="The page to write.")
@gate_options
def main(runs: tuple[Path, ...], out: Path, gates: "Gates") -> None:
    from binfeed.commands.report import report
    from binfeed.reports.comparison import conclusion
    from binfeed.verdict.comparison.result import worst_exit_code

    comparisons = report(runs, out, gates)
    for comparison in comparisons:
        say(f"{comparison.run.path}: {conclusion(comparison)[0]}")
    say(f"Report: {out}")
    if gates.are_named:
        click.get_current_context().exit(worst_exit_code(comparisons))


if __name__ == "__main__":
    main()
