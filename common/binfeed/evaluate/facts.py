"""What a run records of its batch set and of the machine."""

import os
import platform
from contextlib import suppress

from binfeed.backends.devices import Device
from binfeed.batches.reader import BatchSet, finished_manifest
from binfeed.evaluate.run import SetFacts
from binfeed.text import byte_size


def set_facts(batch_set: BatchSet) -> SetFacts:
    subset = finished_manifest(batch_set.path).contents.settings.subset
    return SetFacts(
        path=str(batch_set.path),
        identity=batch_set.identity,
        samples=batch_set.sample_count,
        skipped=len(batch_set.skipped),
        demo=batch_set.demo,
        recipe=dict(batch_set.recipe),
        subset=None if subset is None else str(subset),
    )


def machine_facts() -> dict[str, str]:
    """No host or user name: a report is for handing over."""
    facts = {"system": platform.platform(), "cpu": Device().hardware_name()}
    with suppress(OSError, ValueError):
        facts["memory"] = byte_size(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return facts
