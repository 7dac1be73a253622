"""How time and memory grow with the number of images."""

import os
from pathlib import Path

from benchmarks.photos import photo_folder
from benchmarks.race import Bench, Contender, baseline, binfeed, print_table, race, run_once
from binfeed.batches.class_names import imagenet_wnids

_FEW, _MANY = 5_000, 50_000
_FILES_A_CLASS = 1_300


def run(bench: Bench) -> None:
    def preprocess(count: int, out: Path) -> list[object]:
        flags = ["--recipe", "volo", "--dtype", "uint8", "--batch-size", 16]
        return binfeed("preprocess_images", photo_folder(bench, count), "-o", out, *flags)

    finished = Contender(f"{_MANY:,}, already finished", preprocess(_MANY, bench.folder / "finished"))
    run_once(bench, finished)
    contenders = [Contender(f"{count:,}", preprocess(count, bench.out)) for count in (_FEW, _MANY)]
    race(bench, [*contenders, finished])
    print_table("Photos to uint8 batches of 16", [*contenders, finished])

    count = _FILES_A_CLASS * len(imagenet_wnids())
    planning = [Contender("list and plan", baseline("plan_only", _training_set(bench), bench.out))]
    race(bench, planning)
    print_table(f"{count:,} files, named as in ImageNet's training set", planning)


def _training_set(bench: Bench) -> Path:
    """Empty files, since listing opens none."""
    root = bench.folder / "train"
    for wnid in imagenet_wnids():
        (root / wnid).mkdir(parents=True)
        for number in range(_FILES_A_CLASS):
            os.close(os.open(f"{root}/{wnid}/{wnid}_{number * 37 % 20_011}.JPEG", os.O_CREAT, 0o644))
    return root
