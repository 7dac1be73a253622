"""Judge a run against a reference, sample by sample: PASS, FAIL or INCONCLUSIVE."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import json_option, keyword_options
from binfeed.cli.options import PATH
from binfeed.commands.keywords import CompareKeywords

_EXIT_CODES = "Exits with 0 for PASS, 1 for FAIL or runs that cannot be compared, 3 for INCONCLUSIVE."


@click.command(
    cls=Command,
    example="binfeed compare out/runs/torch out/runs/port -o out/comparison",
    help=__doc__,
    epilog=_EXIT_CODES,
)
@click.argument("reference", metavar="REFERENCE_RUN", type=PATH)
@click.argument("run", type=PATH)
@keyword_options(CompareKeywords)
@json_option
def main(reference: Path, run: Path, as_json: bool, **options: Any) -> None:
    from binfeed.commands.compare import compare

    result = compare(reference, run, **options)
    say(json.dumps(result.to_json(), indent=1) if as_json else str(result))
    sys.exit(result.exit_code)


if __name__ == "__main__":
    main()
