"""What preprocess-volo does before its first batch: list, label, plan, store the plan. Arguments: SRC OUT."""

import sys
from pathlib import Path

from binfeed.batches.format import Settings
from binfeed.batches.plan import Request, index_name, make_plan, write_plan
from binfeed.core.execution.resources import gc_paused
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.listing import BY_FOLDERS
from binfeed.data.labels.tree import walk_images


def main(source: Path, out: Path) -> None:
    settings = Settings(
        sample_shape=(3, 224, 224), dtype="float32", layout="nchw", batch_size=16, tail="pad", recipe={}
    )
    with gc_paused():
        dataset = label_files(walk_images(source), BY_FOLDERS)
    request = Request(settings, dataset.records, (), index_name, "image")
    write_plan(out, make_plan(request), request)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
