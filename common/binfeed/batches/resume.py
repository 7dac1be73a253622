"""Which files of a plan an earlier run has left in good order."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from binfeed.batches.check import content_fault, size_fault
from binfeed.batches.format import BatchFile, Contents, Settings
from binfeed.batches.receipts import read_receipts
from binfeed.execution.crew import Crew
from binfeed.progress import progress


def whole_by_size(folder: Path, finished: Contents) -> dict[str, BatchFile]:
    return {file.name: file for file in finished.files if not size_fault(folder, finished.settings, file)}


def whole_by_receipt(folder: Path, planned: Contents, crew: Crew) -> dict[str, BatchFile]:
    """Each file is read back: if it was never synced, after a power cut its receipt alone proves nothing."""
    return _read_back(folder, planned.settings, _claims(folder, planned), crew)


def whole_by_share_receipt(folder: Path, planned: Contents, crew: Crew) -> dict[str, BatchFile]:
    """For files that shards have vouched for. Only one with receipts that disagree is read back."""
    claims = _claims(folder, planned)
    counts = Counter(file.name for file in claims)
    sure = (file for file in claims if counts[file.name] == 1)
    whole = {file.name: file for file in sure if not size_fault(folder, planned.settings, file)}
    return whole | _read_back(
        folder, planned.settings, [file for file in claims if counts[file.name] > 1], crew
    )


def _claims(folder: Path, planned: Contents) -> list[BatchFile]:
    receipts = read_receipts(folder)
    return [
        file._replace(checksum=checksum, facts=facts)
        for file in planned.files
        for checksum, facts in receipts.get(file.name, {}).items()
        if len(facts) in (0, file.rows)
    ]


def _read_back(
    folder: Path, settings: Settings, claims: Sequence[BatchFile], crew: Crew
) -> dict[str, BatchFile]:
    whole: dict[str, BatchFile] = {}
    with progress("Checking what is written", len(claims), "files") as advance:

        def collect(file: BatchFile | None) -> None:
            if file:
                whole[file.name] = file
            advance(1)

        crew.do(partial(_if_whole, folder, settings), claims, collect)
    return whole


def _if_whole(folder: Path, settings: Settings, file: BatchFile) -> BatchFile | None:
    return None if content_fault(folder, settings, file) else file
