"""VOLO's batches from a plain timm loader loop. Arguments: SRC OUT BATCH_SIZE WORKERS."""

import sys
from pathlib import Path

from timm.data import ImageDataset, create_loader


def main(source: str, out: Path, batch_size: int, workers: int) -> None:
    out.mkdir()
    loader = create_loader(
        ImageDataset(source),
        input_size=(3, 224, 224),
        batch_size=batch_size,
        crop_pct=0.96,
        interpolation="bicubic",
        num_workers=workers,
        use_prefetcher=False,
    )
    for index, (images, _) in enumerate(loader):
        images.numpy().tofile(out / f"test_{index}.bin")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
