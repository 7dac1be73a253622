"""Archives, WebDataset shards and parquet files, written by the libraries that users' files come from."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

from tests.support.images import encoded, picture


def photo(seed):
    return encoded(picture(20 + seed % 5, 16, seed))


def write_archive(path, members, **options):
    """`members` are pairs or a mapping of names and contents. A tar also takes a TarInfo for a content."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pairs = members.items() if isinstance(members, dict) else members
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in pairs:
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz" if path.suffix.endswith("gz") else "w", **options) as archive:
        for name, data in pairs:
            info = data if isinstance(data, tarfile.TarInfo) else tarfile.TarInfo()
            data = b"" if info is data else data.encode() if isinstance(data, str) else data
            info.name, info.size, info.mtime = name, len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return path


def write_parquet(path, pictures, *, paths=None, names=None, rows_in_group=3, options=None, **columns):
    """`names` gives the class names by column, as the Hub stores them."""
    import pyarrow.parquet

    images = [{"bytes": data, "path": paths and paths[row]} for row, data in enumerate(pictures)]
    table = pyarrow.table({"image": images, **columns})
    if names:
        features = {title: {"names": list(each), "_type": "ClassLabel"} for title, each in names.items()}
        features["image"] = {"_type": "Image"}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=rows_in_group, **options or {})
    return Path(path)
