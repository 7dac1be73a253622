"""report: several runs to one HTML page."""

from collections.abc import Sequence
from pathlib import Path

from binfeed.batches.reader import require_outside_sets
from binfeed.core.errors import UsageError
from binfeed.evaluate.comparison.align import pair_runs
from binfeed.evaluate.comparison.gates import Gates
from binfeed.evaluate.comparison.result import Comparison
from binfeed.evaluate.run_folder import read_run
from binfeed.reports.page import Port, withdraw_page, write_page
from binfeed.tasks.compare import judge_runs


def report(runs: Sequence[Path], out: Path, gates: Gates) -> list[Comparison]:
    """Write the page `out`, and give each later run's comparison with the first."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The output is {out}. Give a file name that ends in .html.")
    require_outside_sets(out, "-o")
    withdraw_page(out)
    reference, *others = map(read_run, runs)
    pairings = (pair_runs(reference, run) for run in others)
    ports = [Port(*judge_runs(each, gates.with_default(each, must_judge=True))) for each in pairings]
    write_page(out, reference, ports)
    return [port.comparison for port in ports]
