"""report: several runs to one HTML page."""

from collections.abc import Sequence
from pathlib import Path

from binfeed.batches.reader import require_outside_sets
from binfeed.commands.compare import judge_runs
from binfeed.core.errors import UsageError
from binfeed.reports.page import Port, withdraw_page, write_page
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.result import Comparison
from binfeed.verdict.run_folder import read_run


def report(runs: Sequence[Path], out: Path, gates: Gates) -> list[Comparison]:
    """Write one HTML page of several runs, and give each later run's comparison with the first.

    Args:
        runs: Their folders, the reference first.
        out: The .html file to write.
        gates: What each later run is judged by.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The output is {out}. Give a file name that ends in .html.")
    require_outside_sets(out, "-o")
    if gates.are_named and len(runs) < 2:
        raise UsageError("A gate judges a run against the first. Give two runs or more.")
    withdraw_page(out, "report")
    reference, *others = map(read_run, runs)
    ports = [Port(*judge_runs(reference, run, gates)) for run in others]
    write_page(out, reference, ports, "report")
    return [port.comparison for port in ports]
