"""Judge a run against a reference, sample by sample: PASS, FAIL or INCONCLUSIVE."""

from pathlib import Path

import click

from binfeed.cli.command import Command, say
from binfeed.cli.model_options import max_drop_option
from binfeed.cli.options import PATH

_EXIT_CODES = (
    "Exits with 0 for PASS or no verdict, 1 for FAIL or runs that cannot be compared, 3 for INCONCLUSIVE."
)


@click.command(
    cls=Command,
    example="binfeed compare out/runs/torch out/runs/port -o out/comparison",
    help=__doc__,
    epilog=_EXIT_CODES,
)
@click.argument("reference", metavar="REFERENCE_RUN", type=PATH)
@click.argument("run", type=PATH)
@max_drop_option
@click.option("-o", "--out", type=PATH, metavar="DIR", help="Write the report and the changed samples here.")
def main(reference: Path, run: Path, max_drop: float, out: Path | None) -> None:
    from binfeed.reports.comparison import comparison_summary
    from binfeed.tasks.compare import compare

    comparison = compare(reference, run, max_drop=max_drop, out=out)
    say(comparison_summary(comparison))
    click.get_current_context().exit(comparison.exit_code)


if __name__ == "__main__":
    main()
