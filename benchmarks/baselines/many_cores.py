"""binfeed on pretended cores. Its decoder only waits, and holds the GIL as much as the real one."""

import ctypes
import sys
import time
from typing import Any
from unittest.mock import patch

from binfeed.cli.main import main

_WITH_THE_GIL = 0.08

cores, wait_ms, pools = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
holding = ctypes.PyDLL(None)  # whose calls keep the GIL


def fill(_producer: object, record: Any, row: Any) -> None:
    holding.usleep(round(1000 * wait_ms * _WITH_THE_GIL))
    time.sleep(wait_ms * (1 - _WITH_THE_GIL) / 1000)
    row[...] = record.size


patch("binfeed.data.images.producer.ImageProducer.fill", fill).start()
patch("binfeed.data.images.producer.TUNED_FROM_IMAGES", sys.maxsize).start()
for module in ("core.execution.executor", "batches.stream"):
    patch(f"binfeed.{module}.usable_cores", lambda: cores).start()
if pools == "one":
    patch("binfeed.core.execution.pools.MOST_THREADS", cores).start()
main(sys.argv[4:])
