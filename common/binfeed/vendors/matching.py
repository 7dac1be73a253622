"""Finds the folder of outputs, and pairs its files with a set's batches or samples by name."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, printable, shell_word, some_names
from binfeed.vendors.formats import SUFFIXES, begins_with_number, suffix_of
from binfeed.vendors.parts import NameIndex, Part

AIS_BENCH = "ais_bench"

# The first that fits as many files as any other wins, so the plain form must come before ais_bench's.
_FORMS = {
    "": re.compile(r"(?P<stem>.+)(?P<output>)", re.DOTALL),
    "msame": re.compile(r"(?P<stem>.+)_output_(?P<output>[0-9]+)", re.DOTALL),
    AIS_BENCH: re.compile(r"(?P<stem>.+)_(?P<output>[0-9]+)", re.DOTALL),
}
_TIME_STAMP = re.compile(r"20[0-9]{4,6}(_[0-9]+)+|20[0-9]{2}(_[0-9]{2}){2}-[0-9]{2}(_[0-9]{2}){2}")
_NUMBERS = re.compile(r"[0-9]+(_[0-9]+)*")

Fault = tuple[str, str]
"""A file or a part of the set, and what is wrong with it."""


@dataclass(frozen=True)
class Matched:
    """`files` are in the set's order. `faults` are the missing and the extra, and `remarks` the ignored."""

    folder: Path
    tool: str
    unit: str
    files: list[tuple[Part, Path]]
    faults: list[Fault]
    remarks: list[str]


class _Hit(NamedTuple):
    parts: list[int]
    output: str


class _Kind(NamedTuple):
    """The files that one way of naming explains."""

    division: NameIndex
    form: str
    hits: dict[str, _Hit]

    def coverage(self) -> int:
        return len({hit.parts[0] for hit in self.hits.values()})


def match_outputs(
    given: Path, divisions: Sequence[NameIndex], output_name: str | None, inputs: Collection[Path]
) -> Matched:
    """`inputs` are the set's own files, as real paths, which are never outputs."""
    folder, remarks = _outputs_folder(given, divisions, inputs)
    names = _file_names(folder, inputs)
    kinds = list(_kinds(folder, names, divisions))
    if not kinds:
        raise _nothing_found(folder, names, divisions[0].parts[0])
    kind = max(kinds, key=_Kind.coverage)
    example = next(iter(kind.hits))
    if rivals := sorted({name for other in kinds for name in other.hits} - kind.hits.keys()):
        raise BinfeedError(
            f"{folder} holds outputs of more than one kind: {some_names(list(kind.hits), 2)}, but also "
            f"{some_names(rivals, 2)}. Keep each run's files in a folder of their own."
        )
    files, faults = _pair(folder, kind, _chosen_output(folder, kind, output_name))
    others = [name for name in names if name not in kind.hits]
    extra = _extra(folder, others, kind)
    faults += [(name, f"extra: the set has no {kind.division.unit} of that name") for name in extra]
    if ignored := sorted(set(others) - set(extra)):
        remarks.append(f"Ignored {counted(len(ignored), 'other file')} in {folder}: {some_names(ignored)}.")
    return Matched(folder, kind.form or tool_of(example), kind.division.unit, files, faults, remarks)


def tool_of(name: str) -> str:
    """For a name that has neither msame's form nor ais_bench's."""
    if re.search(r"\.rgb(8|f32)\.txt$", name):
        return "ck"
    return {".json": "trtexec", ".npy": "npy", ".txt": "text", ".bin": "raw"}[suffix_of(name)]


def _outputs_folder(
    given: Path, divisions: Sequence[NameIndex], inputs: Collection[Path]
) -> tuple[Path, list[str]]:
    def holds_outputs(folder: Path) -> bool:
        return os.access(folder, os.R_OK) and any(_kinds(folder, _file_names(folder, inputs), divisions))

    # An empty time-stamped folder counts: it is a run that failed, and the other may be stale.
    runs = sorted(
        entry.name
        for entry in os.scandir(given)
        if entry.is_dir()
        and not entry.name.startswith(".")
        and (_TIME_STAMP.fullmatch(entry.name) or holds_outputs(Path(entry.path)))
    )
    if not runs:
        return given, []
    if holds_outputs(given):
        return given, [f"Read the outputs in {given} itself, and not those in {some_names(runs)}."]
    if len(runs) > 1:
        listing = "".join(f"  {printable(name)}\n" for name in runs[-20:])
        raise BinfeedError(
            f"{given} holds the folders of {len(runs):,} runs{', the last 20 being' * (len(runs) > 20)}:\n"
            f"{listing}Give the one to score, such as {shell_word(given / runs[-1])}."
        )
    return given / runs[0], []


def _file_names(folder: Path, inputs: Collection[Path]) -> list[str]:
    real = folder.resolve()
    return sorted(
        entry.name
        for entry in os.scandir(folder)
        if entry.is_file() and not entry.name.startswith(".") and real / entry.name not in inputs
    )


def _kinds(folder: Path, names: Sequence[str], divisions: Sequence[NameIndex]) -> Iterator[_Kind]:
    for suffix in SUFFIXES:
        bare = {name: name[: -len(suffix)] for name in names if suffix_of(name) == suffix}
        for division in divisions:
            for form, pattern in _FORMS.items():
                hits = {
                    name: _Hit(parts, match["output"])
                    for name, text in bare.items()
                    if (match := pattern.fullmatch(text)) and (parts := division.find(match["stem"]))
                }
                # A log for each batch is named as an output would be.
                are_logs = suffix == ".txt" and not any(begins_with_number(folder / name) for name in hits)
                if hits and not (
                    are_logs and any(suffix_of(name) in {*SUFFIXES} - {suffix} for name in names)
                ):
                    yield _Kind(division, form, hits)


def _chosen_output(folder: Path, kind: _Kind, output_name: str | None) -> str:
    outputs = sorted({hit.output for hit in kind.hits.values()}, key=lambda number: (len(number), number))
    if not kind.form or (output_name is None and len(outputs) == 1):
        return outputs[0]
    if output_name not in outputs:
        raise BinfeedError(
            f"{folder} holds the model's {'outputs' if outputs[1:] else 'output'} {some_names(outputs, 10)}. "
            f"Say which has the class scores, as in --output-name {outputs[0]}."
        )
    return str(output_name)


def _pair(folder: Path, kind: _Kind, output: str) -> tuple[list[tuple[Part, Path]], list[Fault]]:
    parts = kind.division.parts
    found: dict[int, str] = {}
    clashing: set[int] = set()
    faults = []
    for name, hit in kind.hits.items():
        if hit.output != output:
            continue
        if len(hit.parts) > 1:
            clashing.update(hit.parts)
            faults.append((name, f"could belong to any of {some_names([parts[n].name for n in hit.parts])}"))
        elif (earlier := found.setdefault(hit.parts[0], name)) != name:
            faults.append((name, f"extra: {earlier} is for {parts[hit.parts[0]].name} too"))
    faults += [
        (part.name, "missing: it has no output file")
        for number, part in enumerate(parts)
        if number not in found and number not in clashing
    ]
    return [(parts[number], folder / found[number]) for number in sorted(found)], faults


def _extra(folder: Path, others: Sequence[str], kind: _Kind) -> list[str]:
    """Those that are like the outputs in name, numbers aside, or in contents. The rest are logs and such."""
    suffix = suffix_of(next(iter(kind.hits)))
    if not (alike := [name for name in others if suffix_of(name) == suffix]):
        return []
    outlines = {_NUMBERS.sub("0", name) for name in kind.hits}
    sizes = {(folder / name).stat().st_size for name in kind.hits}

    def holds_scores(path: Path) -> bool:
        return begins_with_number(path) if suffix == ".txt" else path.stat().st_size in sizes

    return [name for name in alike if _NUMBERS.sub("0", name) in outlines or holds_scores(folder / name)]


def _nothing_found(folder: Path, names: Sequence[str], first: Part) -> BinfeedError:
    stem = os.path.splitext(first.name)[0]
    arrays = [name for name in names if suffix_of(name) == ".npy"]
    way_out = "Give the folder that the tool wrote, and as --batches the set that it read."
    if len(arrays) == 1:
        way_out = f"If one array holds the whole set's outputs, give it: {shell_word(folder / arrays[0])}."
    return BinfeedError(
        f"{folder} holds {some_names(names) or 'no files'}, and no output for the set. That of {first.name} "
        f"would be named like {stem}_output_0.txt, {stem}_0.bin, {stem}.npy or {stem}.json. {way_out}"
    )
