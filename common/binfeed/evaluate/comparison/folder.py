"""A comparison's folder. Of what is there, only the files that an earlier comparison lists are replaced."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_json, writing
from binfeed.core.text import some_names
from binfeed.evaluate.comparison.result import Comparison
from binfeed.evaluate.run_folder import FIGURE, MARKDOWN

FORMAT = 1
RECORD = "comparison.json"
CHANGED = "changed.csv"
SHEET = "changed.png"

_NAMES = (RECORD, CHANGED, SHEET, FIGURE, MARKDOWN)


def replaceable_files(folder: Path) -> list[str]:
    """An earlier comparison's files. Raises BinfeedError if anything else is in the way."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise BinfeedError(f"{folder} is not a folder. Give -o a folder for the comparison.")
    present = [name for name in _NAMES if os.path.lexists(folder / name)]
    own = _listed_files(folder)
    if foreign := [name for name in present if name not in own or not (folder / name).is_file()]:
        raise BinfeedError(
            f"{folder} holds {some_names(foreign)}, which no earlier comparison wrote. "
            "Give -o another folder."
        )
    return present


def _listed_files(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        record = json.loads((folder / RECORD).read_bytes())
        if record["written_by"].startswith("binfeed") and record["format"] <= FORMAT:
            return list(record["files"])
    return []


@contextmanager
def drafting_comparison(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to write to. Its files replace the earlier ones when the block ends well.

    The record leaves last and arrives first, so at every moment it lists whatever else is there.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".binfeed-", dir=folder) as draft:
            yield Path(draft)
            for name in reversed(replaceable_files(folder)):
                (folder / name).unlink()
            for name in _NAMES:
                if Path(draft, name).exists():
                    Path(draft, name).replace(folder / name)


def write_record(comparison: Comparison, draft: Path) -> None:
    """After the other files, which it lists."""
    header = {
        "format": FORMAT,
        "written_by": f"binfeed {comparison.versions['binfeed']}",
        "verdict": comparison.verdict,
        "worst_batch_size": comparison.worst.batch_size,
    }
    body = {name: value for name, value in asdict(comparison).items() if name != "folder"}
    write_json(draft / RECORD, header | body | {"files": sorted([RECORD, *os.listdir(draft)])})
