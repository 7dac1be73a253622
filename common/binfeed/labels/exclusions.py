"""The file of `--exclude`: what verify-dataset wrote, or any list of sources."""

from collections.abc import Collection
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, reason_table, some_names
from binfeed.labels.match import SourceMatcher
from binfeed.labels.table import parse_table
from binfeed.labels.text import read_lines


def read_exclusions(path: Path, root: Path, sources: Collection[str], suffixes: tuple[str, ...]) -> set[str]:
    """The sources that the file names. A name that fits none stays as it is, for the writer to report."""
    if not path.exists():
        raise BinfeedError(
            f"{printable(path)} does not exist. verify-dataset writes no file when nothing is broken: "
            "leave --exclude out then, or check the path."
        )
    here, anywhere = SourceMatcher(root, sources), SourceMatcher(root, sources, any_root=True)
    lines = read_lines(path, not_comments=anywhere.hash_names)
    table = parse_table(path, lines, lambda cell: anywhere.rate(cell, suffixes))
    if table is None:
        return {line.strip() for _, line in lines}
    excluded, moved, doubtful = set(), [], []
    for number, name in zip(table.lines, table.column(table.name_columns[0]), strict=True):
        found = here.matches(name)
        if (
            not found
            and here.source_for(name) == name.replace("\\", "/")
            and (found := anywhere.matches(name))
        ):
            moved.append(name)
        if len(found) > 1:
            doubtful.append((name, f"line {number:,}: fits {some_names(found)}"))
        excluded.add(found[0] if found else name)
    if doubtful:
        raise BinfeedError(
            f"{printable(path)} has names that fit several files:\n{reason_table(doubtful)}\n"
            "Give each its whole path."
        )
    if moved:
        note(
            f"Matched {counted(len(moved), 'path')} in {printable(path)} by the end alone, as the beginning "
            f"is not {printable(root)}: {some_names(moved)}."
        )
    return excluded - {""}
