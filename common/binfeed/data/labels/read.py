"""Reads a list into entries: a line number, a file's name and a label, as they are written."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable, shell_word, some_names
from binfeed.data.labels.columns import Entries, entries_of
from binfeed.data.labels.imagenet import bare_labels, image_name, wordnet_ids
from binfeed.data.labels.listing import BY_FOLDERS, Labelling
from binfeed.data.labels.match import SourceMatcher
from binfeed.data.labels.table import DELIMITERS, parse_table
from binfeed.data.labels.text import Line

_LAST_NUMBERS = re.compile(r"(?<![\s,;|])(?:[\s,;|]+-?\d+(?:\.0+)?){1,1000}[\s,;|]*$")
_LONG_LIST, _NAMES_TRIED, _FEWEST_FOUND = 10_000, 1_000, 10
_TITLE_LINES = 20
_KINETICS_NAMES = r"""awk -F, 'NR>1 {printf "%s_%06d_%06d.mp4,%s\n", $2, $3, $4, $1}'"""


class UnmatchedListError(BinfeedError):
    """A list names none of the dataset's files. `fault` is the message without its way out."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault}Give the folder that its paths start from, or another list as --labels.")
        self.fault = fault


def read_entries(
    path: Path,
    lines: Sequence[Line],
    matcher: SourceMatcher,
    suffixes: tuple[str, ...],
    labelling: Labelling = BY_FOLDERS,
    *,
    counts: Sequence[str] = (),
    several_labels: bool = False,
) -> Entries:
    """Find the columns in the `lines` of the list `path`. Several labels on a line are joined by spaces."""
    if not lines:
        raise BinfeedError(f"{printable(path)} is empty. Give a list with a line for each {matcher.noun}.")
    if lines[0][1].lstrip().startswith(('["', "[{", "[[", "<")) or lines[0][1].strip() in ("[", "{"):
        raise _not_a_table(path)
    bare = bare_labels(lines)
    if bare and (matcher.matches(image_name(1)) or not any(matcher.matches(cell) for _, cell in bare[:20])):
        labelling.refuse_columns(f"{printable(path)} has labels alone")
        names = [image_name(position) for position in range(1, len(bare) + 1)]
        return Entries([line for line, _ in bare], names, *wordnet_ids(path, matcher.root, bare))
    require_some_files(path, lines, matcher, suffixes, labelling)
    more_labels: dict[int, str] = {}
    if several_labels and not (labelling.names_columns or _has_titles_for_all(lines)):
        cut = [(number, *_cut_after(line, len(counts) + 1)) for number, line in lines]
        lines, more_labels = [row[:2] for row in cut], {number: rest for number, _, rest in cut}
    table = parse_table(path, lines, lambda cell: matcher.rate(cell, suffixes))
    if table is None:
        if lines[0][1].lstrip().startswith("{") and len(lines) == 1:
            raise _not_a_table(path)
        raise UnmatchedListError(
            f"{printable(path)} names no {matcher.noun} in {printable(matcher.root)}. "
            f"Line {lines[-1][0]:,} is: {printable(lines[-1][1][:100])}\n{_what_it_is(path, lines)}"
        )
    entries = entries_of(path, table, labelling, counts, several_labels=several_labels)
    if entries.labels and more_labels:
        pairs = zip(entries.labels, entries.lines, strict=True)
        return replace(entries, labels=[f"{first} {more_labels[line]}".strip() for first, line in pairs])
    return entries


def require_some_files(
    path: Path, lines: Sequence[Line], matcher: SourceMatcher, suffixes: tuple[str, ...], labelling: Labelling
) -> None:
    """Refuse a long list of which next to no file is there, without the time that reading it would take."""
    if len(lines) <= _LONG_LIST or labelling.where or not labelling.needs_every_file:
        return
    some = [*lines[:_TITLE_LINES], *lines[_TITLE_LINES :: len(lines) // _NAMES_TRIED]]
    if not (table := parse_table(path, some, lambda cell: matcher.rate(cell, suffixes))):
        return
    names = (name for column in table.name_columns for name in table.column(column))
    found = (
        name for name in names if matcher.matches(name) or os.path.isfile(os.path.join(matcher.root, name))
    )
    if len(present := list(islice(found, _FEWEST_FOUND))) < _FEWEST_FOUND:
        missing = [name for name in table.column(table.name_columns[0]) if name not in present]
        raise UnmatchedListError(
            f"{printable(path)} has {len(lines):,} lines, and of {len(table.lines):,} that were tried, "
            f"{len(missing):,} name a file that is missing from {printable(matcher.root)}: "
            f"{some_names(missing, 2)}.\nTo go on without them, preprocess with --on-error skip. "
        )


def _not_a_table(path: Path) -> BinfeedError:
    return BinfeedError(
        f"{printable(path)} is JSON or XML. Give a list such as val.txt, a CSV file, or JSON Lines with an "
        "object for each file. Images' boxes may be COCO's .json, or the folder of VOC's XML."
    )


def _what_it_is(path: Path, lines: Sequence[Line]) -> str:
    """Explain the well-known lists that name no files, and how to make one that does."""
    if re.sub(r'[" ]', "", lines[0][1]).startswith("label,youtube_id,time_start,time_end"):
        return (
            "It lists YouTube clips, as Kinetics does. If the files are called ID_000010_000020.mp4, this "
            f"names them: {_KINETICS_NAMES} {shell_word(path)} > {shell_word(f'{path.stem}-files.csv')}\n"
            "--class-map then gives the model's order of classes. "
        )
    if all(re.fullmatch(r"\d+( [\d.]+)+", line.strip()) for _, line in lines[:20]):
        return (
            "If it goes by the numbers in another list, as CUB-200's do, run: join images.txt "
            "train_test_split.txt > list.txt\nWith that and --where 3=0, the test images are labelled by "
            "their class folders. "
        )
    return ""


def _has_titles_for_all(lines: Sequence[Line]) -> bool:
    """Whether a header is as wide as every row. Otherwise, rows of several labels differ in width."""
    first = lines[0][1]
    return first.startswith("{") or (
        not _LAST_NUMBERS.search(first)
        and any(all(line.count(mark) == first.count(mark) > 1 for _, line in lines) for mark in DELIMITERS)
    )


def _cut_after(line: str, count: int) -> tuple[str, str]:
    """Cut the line after `count` of the numbers that end it."""
    last = _LAST_NUMBERS.search(line)
    numbers = list(re.finditer(r"[-\d.]+", last[0])) if last else []
    end = last.start() + numbers[count - 1].end() if last and len(numbers) > count else len(line)
    return line[:end], line[end:]
