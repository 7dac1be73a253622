"""Judge a run against a reference, sample by sample: PASS, FAIL or INCONCLUSIVE."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from binfeed.cli.command import Command, say
from binfeed.cli.model_options import gate_options, json_option
from binfeed.cli.options import PATH

if TYPE_CHECKING:
    from binfeed.evaluate.comparison.gates import Gates

_EXIT_CODES = "Exits with 0 for PASS, 1 for FAIL or runs that cannot be compared, 3 for INCONCLUSIVE."


@click.command(
    cls=Command,
    example="binfeed compare out/runs/torch out/runs/port -o out/comparison",
    help=__doc__,
    epilog=_EXIT_CODES,
)
@click.argument("reference", metavar="REFERENCE_RUN", type=PATH)
@click.argument("run", type=PATH)
@gate_options
@click.option("-o", "--out", type=PATH, metavar="DIR", help="Write the report and the changed samples here.")
@json_option
def main(reference: Path, run: Path, gates: "Gates", out: Path | None, as_json: bool) -> None:
    from binfeed.reports.comparison import comparison_json, comparison_summary
    from binfeed.tasks.compare import compare

    comparison = compare(reference, run, gates, out=out)
    say(comparison_json(comparison) if as_json else comparison_summary(comparison))
    click.get_current_context().exit(comparison.exit_code)


if __name__ == "__main__":
    main()
