"""CIFAR's files in each of their forms, holding random images."""

import pickle
import struct
import tarfile

import numpy as np

NAMES_10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
FINE_NAMES = [f"fine_{index}" for index in range(100)]
COARSE_NAMES = [f"coarse_{index}" for index in range(20)]


class _Python2Pickler:
    """The bytes of Python 2.7's cPickle.dumps(value, 2), with numpy 1's names."""

    def __init__(self):
        self.parts, self.memo = [b"\x80\x02"], 0

    def emit(self, data, put=False):
        self.parts.append(data)
        if put:
            self.memo += 1
            self.emit(b"q" + bytes([self.memo]) if self.memo < 256 else b"r" + struct.pack("<I", self.memo))

    def string(self, data, put):
        head = b"U" + bytes([len(data)]) if len(data) < 256 else b"T" + struct.pack("<I", len(data))
        self.emit(head + data, put)

    def save(self, value):
        if isinstance(value, str):
            self.string(value.encode(), put=True)
        elif isinstance(value, int):
            self.emit(b"K" + bytes([value]) if value < 256 else b"M" + struct.pack("<H", value))
        elif isinstance(value, list):
            self.emit(b"]", put=True)
            self.marked(value, 1000, b"e")
        elif isinstance(value, dict):
            self.emit(b"}", put=True)
            self.marked([part for item in value.items() for part in item], 2000, b"u")
        else:
            self.array(value)

    def marked(self, items, most, opcode):
        for first in range(0, len(items), most):
            self.emit(b"(")
            for item in items[first : first + most]:
                self.save(item)
            self.emit(opcode)

    def array(self, value):
        self.emit(b"cnumpy.core.multiarray\n_reconstruct\n", put=True)
        self.emit(b"cnumpy\nndarray\n", put=True)
        self.emit(b"K\x00\x85U\x01b\x87R", put=True)
        self.emit(b"(K\x01")
        for side in value.shape:
            self.save(side)
        self.emit(b"\x86cnumpy\ndtype\n", put=True)
        self.emit(b"U\x02u1K\x00K\x01\x87R", put=True)
        self.emit(b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89")
        self.string(value.tobytes(), put=False)
        self.emit(b"tb")


def python2_pickle(value):
    pickler = _Python2Pickler()
    pickler.save(value)
    return b"".join([*pickler.parts, b"."])


def python3_pickle(protocol, key=str):
    return lambda value: pickle.dumps({key(name): each for name, each in value.items()}, protocol)


def cifar10_files(rows=30):
    """What each of the official files holds, by its name."""
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    files = {name: _batch(seed, rows, 10, "labels") for seed, name in enumerate(names)}
    return files | {"batches.meta": {"num_cases_per_batch": rows, "label_names": NAMES_10, "num_vis": 3072}}


def cifar100_files():
    files = {"train": _batch(10, 300, 100, "fine_labels"), "test": _batch(11, 100, 100, "fine_labels")}
    for batch in files.values():
        batch["coarse_labels"] = [label % 20 for label in batch["fine_labels"]]
    return files | {"meta": {"fine_label_names": FINE_NAMES, "coarse_label_names": COARSE_NAMES}}


def _batch(seed, rows, classes, key):
    rng = np.random.default_rng(seed)
    return {
        "data": rng.integers(0, 256, (rows, 3072), np.uint8),
        key: rng.permutation(np.arange(rows) % classes).tolist(),
        "batch_label": f"batch {seed}",
        "filenames": [f"picture_s_{row:06}.png" for row in range(rows)],
    }


def write_pickles(folder, files, dumps=python2_pickle):
    folder.mkdir(parents=True)
    for name, value in files.items():
        (folder / name).write_bytes(dumps(value))
    return folder


def write_binary(folder, files):
    folder.mkdir(parents=True)
    for name, value in files.items():
        if "data" in value:
            labels = [value[key] for key in ("labels", "coarse_labels", "fine_labels") if key in value]
            np.column_stack([*labels, value["data"]]).astype(np.uint8).tofile(folder / f"{name}.bin")
        for key in value.keys() & {"label_names", "fine_label_names", "coarse_label_names"}:
            text_name = "batches.meta" if key == "label_names" else key
            (folder / f"{text_name}.txt").write_text("\n".join(value[key]) + "\n\n")
    return folder


def pack(folder, archive):
    """The official archives, too, hold their files out of order."""
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for path in sorted(folder.iterdir(), reverse=True):
            tar.add(path, f"{folder.name}/{path.name}")
    return archive


def split_of(files, split, key="labels"):
    """Images [N, 3072] and labels, in file order."""
    batches = [v for name, v in files.items() if "data" in v and name.startswith("test") == (split == "test")]
    return np.concatenate([each["data"] for each in batches]), [n for each in batches for n in each[key]]
