"""Which files of a plan an earlier run has left in good order."""

from pathlib import Path

from binfeed.batches.check import content_fault, size_fault
from binfeed.batches.format import BatchFile, Contents
from binfeed.batches.receipts import read_receipts
from binfeed.execution import run_in_threads
from binfeed.progress import progress


def whole_by_size(folder: Path, finished: Contents) -> dict[str, BatchFile]:
    return {file.name: file for file in finished.files if not size_fault(folder, finished.settings, file)}


def whole_by_receipt(folder: Path, planned: Contents, *, workers: int) -> dict[str, BatchFile]:
    """Each file is read back: it was never synced, so after a power cut its receipt alone proves nothing."""
    receipts = read_receipts(folder)
    claims = [
        file._replace(checksum=checksum, facts=facts)
        for file in planned.files
        for checksum, facts in receipts.get(file.name, {}).items()
        if len(facts) in (0, file.rows)
    ]
    whole: dict[str, BatchFile] = {}

    def verify(file: BatchFile) -> BatchFile | None:
        return None if content_fault(folder, planned.settings, file) else file

    with progress("Checking what is written", len(claims), "files") as advance:

        def collect(file: BatchFile | None) -> None:
            if file:
                whole[file.name] = file
            advance(1)

        run_in_threads(verify, claims, workers=workers, collect=collect)
    return whole
