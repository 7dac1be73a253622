"""A DataLoader over a config's test set, then the model's preprocessor, then a file for each batch.

Arguments: CONFIG ANN_FILE DATA_ROOT OUT BATCH_SIZE WORKERS.
"""

import sys
from pathlib import Path
from unittest.mock import Mock

import torch
from mmaction.registry import DATASETS, MODELS
from mmaction.utils import dependency
from mmengine import Config, init_default_scope
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader


def main(config_file: str, ann_file: str, root: str, out: Path, batch_size: int, workers: int) -> None:
    sys.modules["mmaction.models.localizers.drn.drn"] = Mock()  # missing from mmaction2's wheel
    dependency.WITH_MULTIMODAL = False  # those models fail to import beside a recent transformers
    init_default_scope("mmaction")
    config = Config.fromfile(config_file)
    config.test_dataloader.dataset.update(ann_file=ann_file, data_prefix={"video": root})
    dataset = DATASETS.build(config.test_dataloader.dataset)
    preprocessor = MODELS.build(config.model.data_preprocessor)
    out.mkdir(parents=True)
    loader = DataLoader(dataset, batch_size, num_workers=workers, collate_fn=pseudo_collate)
    with torch.inference_mode():
        for index, batch in enumerate(loader):
            first = index * batch_size
            labels = "_".join(str(sample.gt_label.item()) for sample in batch["data_samples"])
            inputs = preprocessor(batch)["inputs"]
            inputs.contiguous().numpy().tofile(out / f"bin{first}-{first + batch_size - 1}_{labels}.bin")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]), int(sys.argv[5]), int(sys.argv[6]))
