from pathlib import Path
from typing import Any

from binfeed.sources.options import SourceOptions
from binfeed.tasks.verify.targets import Selection
from binfeed.tasks.verify_dataset import Report, open_to_check, verify


def verify_dataset(name: str, selection: Selection, *, out_path: Path) -> Report:
    values: dict[str, Any] = vars(selection) | {
        "split": selection.cifar.split,
        "cifar_labels": selection.cifar.labels,
    }
    del values["cifar"]
    return verify(open_to_check(name, SourceOptions(**values)), out_path=out_path)
