"""A comparison's report.md."""

from collections.abc import Iterator

from binfeed.evaluate.comparison import words
from binfeed.evaluate.comparison.folder import CHANGED, SHEET
from binfeed.evaluate.comparison.result import Comparison, Side
from binfeed.evaluate.report import markdown_command, markdown_table, model_title, runtime_title, set_title
from binfeed.evaluate.run_reader import FIGURE
from binfeed.text import markdown_text

_METHOD = (
    "Points are the run's top-1 percentage minus the reference's, with Tango's score interval for paired "
    "proportions. A lost sample is right only in the reference, and a gained one only in the run."
)


def comparison_markdown(comparison: Comparison, *, has_sheet: bool) -> Iterator[str]:
    reference, run = comparison.reference, comparison.run
    yield f"# {markdown_text(words.headline(comparison))}\n"
    yield f"- Reference: {markdown_text(words.side_title(reference))}"
    yield f"- Run: {markdown_text(words.side_title(run))}\n"
    finding, *grounds = map(markdown_text, words.conclusion(comparison))
    yield f"**{finding}** {' '.join(grounds)}\n"
    yield f"![The comparison at each batch size]({FIGURE})\n"
    yield from _section("Predictions", words.accuracy_table(comparison))
    if comparison.verdict:
        yield f"{_METHOD}\n"
    yield from _section("Outputs", words.outputs_table(comparison))
    yield from _section("Speed", words.speed_table(comparison))
    yield from _section("What differs", words.differences_table(comparison), "---")
    if remarks := [*words.legend(comparison), *comparison.notes]:
        yield "## Notes\n"
        yield "".join(f"- {markdown_text(remark)}\n" for remark in remarks)
    if any(row.changed for row in comparison.rows):
        yield f"## Changed samples\n\n[{CHANGED}]({CHANGED}) lists them all.\n"
    if has_sheet:
        yield f"![Changed samples]({SHEET})\n"
    before, after = _record(reference), _record(run)
    rows = [
        [name, ours.get(name, "-"), theirs.get(name, "-")]
        for ours, theirs in zip(before, after, strict=True)
        for name in ours | theirs
    ]
    yield from _section("Record", [["What", "Reference", "Run"], *rows], "---")
    versions = ", ".join(f"{name} {version}" for name, version in comparison.versions.items())
    yield f"Compared at {comparison.created} with {markdown_text(versions)}. To repeat the comparison:\n"
    yield markdown_command(comparison.command) + "\n"
    for name, side in (("reference", reference), ("run", run)):
        yield f"The {name} was made by:\n\n{markdown_command(side.record.command)}\n"


def _section(heading: str, table: words.Table, rule: str = "--:") -> Iterator[str]:
    if table:
        yield f"## {heading}\n"
        yield from markdown_table(table[0], rule, table[1:])


def _record(side: Side) -> list[dict[str, str]]:
    """In groups, since two runs may have different entries in each."""
    run = side.record
    facts = {
        "Made": run.created,
        "Model": model_title(run),
        "Model SHA-256": run.model.sha256 or "unknown",
        "Backend": runtime_title(run),
        "Batch set": set_title(run),
        "Batch set identity": run.batch_set.identity,
        "Recipe": str(run.batch_set.recipe.get("name", "unnamed")),
    }
    return [
        facts,
        {f"Checksum of {name}": checksum for name, checksum in side.checksums.items()},
        {f"Machine: {name}": value for name, value in run.machine.items()},
        {f"Version of {name}": version for name, version in run.versions.items()},
    ]
