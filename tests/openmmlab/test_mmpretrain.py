"""Listing through the real mmpretrain. Nothing is decoded, so the images hold a few bytes."""

import json
import sys
from pathlib import Path

import pytest

from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError
from binfeed.core.quiet import library_logs_hidden
from binfeed.data.mmpretrain.dataset import list_mmpretrain
from binfeed.recipes.openmmlab.config import load_config

FILES = ["cat/10.jpg", "cat/2.jpg", "dog/é b.png"]
FOLDERS = {"type": "CustomDataset", "data_root": "data", "data_prefix": "val"}
LISTED = {**FOLDERS, "ann_file": "list.txt", "classes": ["cat", "dog"]}
CLEAN = "cat/10.jpg 0\ncat/2.jpg 0\ndog/é b.png 1\n"
LABELS = list(zip(FILES, [0, 0, 1], strict=True))


@pytest.fixture(autouse=True)
def _images(_own_working_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("gc.collect", lambda: 0)  # mmengine collects for every dataset, which is slow
    for name in FILES:
        path = Path("data/val", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def listed(dataset, lines=CLEAN, more=""):
    Path("data/list.txt").write_bytes(lines if isinstance(lines, bytes) else lines.encode())
    Path("config.py").write_text(f"val_dataloader = dict(dataset={dataset!r})\n{more}")
    return list_mmpretrain(load_config("config.py", []), "val")


def labels(dataset):
    return [(record.source, record.label) for record in dataset.records]


def mmpretrains_own(settings):
    from mmpretrain.datasets import build_dataset

    with library_logs_hidden():
        built = build_dataset(settings)
    samples = map(built.get_data_info, range(len(built)))
    return [(Path(sample["img_path"]), sample.get("gt_label")) for sample in samples]


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        (FOLDERS, ""),
        ({**FOLDERS, "data_root": "./data//"}, ""),
        ({**FOLDERS, "with_label": False}, ""),
        (LISTED, CLEAN.replace("\n", "\r\n")),
        ({**LISTED, "with_label": False}, "\n".join(reversed(FILES))),
        ({**LISTED, "indices": [2, 0]}, CLEAN),
        ({**LISTED, "data_prefix": "val/cat"}, "2.jpg 1\n../dog/é b.png 0\n{cwd}/data/val/cat/10.jpg 1"),
        ({"type": "CustomDataset", "ann_file": "data/list.txt"}, "./data/val/cat/2.jpg 7"),
        ({"type": "ImageNet", "data_root": "data", "split": "val", "classes": ["a", "b"]}, ""),
        ({"type": "ImageNet", "data_root": "data", "split": "val", "ann_file": "list.txt"}, CLEAN),
    ],
)
def test_paths_labels_and_order_are_mmpretrains(settings, lines, capfd):
    dataset = listed(settings, lines.format(cwd=Path.cwd()))
    assert capfd.readouterr().out == ""
    assert [(dataset.root / source, label) for source, label in labels(dataset)] == mmpretrains_own(settings)
    assert not dataset.faults
    for source, label, size, mtime_ns in dataset.records:
        status = (dataset.root / source).stat()
        assert (size, mtime_ns) == (status.st_size, status.st_mtime_ns)
        assert label is None or label < len(dataset.class_names)


def test_a_shipped_config_with_options():
    Path("data/meta").mkdir()
    Path("data/meta/val.txt").write_text(CLEAN + "cat/gone.jpg 999\n")
    config = load_config("resnet18_8xb32_in1k", ["val_dataloader.dataset.data_root=data"])
    before = config.to_dict()
    dataset = list_mmpretrain(config, "val")
    assert (dataset.root, labels(dataset), len(dataset.class_names)) == (Path("data/val"), LABELS, 1000)
    assert dataset.faults == [("cat/gone.jpg", "missing", "line 4 of val.txt: no such file")]
    assert config.to_dict() == before
    with pytest.raises(BinfeedError, match="data/imagenet/train, which is not a folder"):
        list_mmpretrain(config, "train")


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "RepeatDataset", "times": 3, "dataset": LISTED},
        {"type": "ClassBalancedDataset", "oversample_thr": 1.0, "dataset": LISTED},
        {
            "type": "ConcatDataset",
            "datasets": [LISTED, {"type": "RepeatDataset", "times": 2, "dataset": LISTED}],
        },
    ],
)
def test_a_wrappers_repeats_are_no_fault_but_a_lists_are(settings):
    dataset = listed(settings)
    assert (labels(dataset), dataset.faults) == (LABELS, [])
    assert [fault[:2] for fault in listed(settings, CLEAN + "cat/2.jpg 0").faults] == [
        ("cat/2.jpg", "listed-twice")
    ]


def test_an_empty_folder_is_a_doubt_if_it_shifts_labels():
    Path("data/val/scripts").mkdir()
    assert labels(listed(FOLDERS)) == LABELS
    Path("data/val/.ipynb_checkpoints").mkdir()
    with pytest.raises(BinfeedError, match=r"shifts the later ones: \.ipynb_checkpoints\."):
        listed(FOLDERS)
    with accepting(["empty-class-folder"]):
        assert labels(listed(FOLDERS)) == [(source, label + 1) for source, label in LABELS]


def test_k_fold_gives_its_fold():
    settings = {"type": "KFoldDataset", "dataset": LISTED, "fold": 1, "num_splits": 3}
    assert labels(listed(settings)) == [LABELS[0], LABELS[2]]
    assert labels(listed({**settings, "test_mode": True})) == [LABELS[1]]


@pytest.mark.parametrize("absolute", [False, True])
def test_joined_datasets_share_a_root(absolute):
    folders = [Path("data/val/dog"), Path("data/val/cat").resolve() if absolute else Path("data/val/cat")]
    parts = [{"type": "CustomDataset", "data_prefix": str(path), "with_label": False} for path in folders]
    dataset = listed({"type": "ConcatDataset", "datasets": parts})
    expected = [folders[0] / "é b.png", folders[1] / "10.jpg", folders[1] / "2.jpg"]
    assert [dataset.root / record.source for record in dataset.records] == expected


def test_every_fault_is_found_in_one_pass():
    lines = "path label\ncat/10.jpg 2\ngone.jpg 0\n\ncat/2.jpg 0\n./cat/2.jpg 1\ndog 1\ndog/é b.png -1\n"
    dataset = listed(LISTED, lines)
    assert labels(dataset) == [("cat/10.jpg", None), ("cat/2.jpg", 0), ("dog/é b.png", None)]
    assert [(Path(source).name, kind, reason.split()[1]) for source, kind, reason in dataset.faults] == [
        ("list.txt:1", "bad-entry", "1:"),
        ("list.txt:4", "bad-entry", "4:"),
        ("10.jpg", "label-out-of-range", "2"),
        ("gone.jpg", "missing", "3"),
        ("2.jpg", "listed-twice", "6"),
        ("dog", "bad-entry", "7"),
        ("é b.png", "label-out-of-range", "8"),
    ]
    assert "label 0 there and 1 here" in dataset.faults[4].reason
    assert Path("data/list.txt").read_text() == lines


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("\ufeffcat/10.jpg 0", "byte order mark"),
        ("image,label", "header"),
        ("cat/10.jpg\t0", "a tab"),
        ("cat/10.jpg,0", "a comma"),
        ("cat/10.jpg, 0", "the , after"),
        ("cat/10.jpg  0", "extra space"),
        ("cat/10.jpg 0 1", "fewer columns"),
        ("cat/10.jpg 0.0", "no integer label"),
        ('"cat/10.jpg" 0', "quotes"),
        ("cat\\10.jpg 0", "backslash"),
        (" ", "blank"),
    ],
)
def test_a_line_that_mmpretrain_gets_wrong_is_explained(line, cause):
    dataset = listed(LISTED, f"{line}\ncat/2.jpg 0\n")
    [(_, kind, reason)] = dataset.faults
    assert (kind, reason[:6]) == ("bad-entry", "line 1")
    assert cause in reason
    assert labels(dataset)[-1] == ("cat/2.jpg", 0)
    try:
        [(path, _), _] = mmpretrains_own(LISTED)
    except ValueError:
        return
    assert not path.exists()


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (CLEAN.encode("utf-16"), "line 1 is UTF-16"),
        (CLEAN.encode("latin-1"), "line 3 is not UTF-8"),
        ("cat/10.jpg\t0\ncat/2.jpg\t0\n", "no line of .*\n  line 1  a tab"),
        ("", "is empty"),
    ],
)
def test_a_list_that_mmpretrain_cannot_read_at_all(lines, said):
    with pytest.raises(BinfeedError, match=said):
        listed(LISTED, lines)


@pytest.mark.parametrize(("model", "faults"), [("ImageClassifier", 1), ("MoCo", 0)])
def test_a_classifiers_head_limits_the_labels(model, faults):
    more = f"model = dict(type={model!r}, head=dict(num_classes=5))"
    dataset = listed({**LISTED, "type": "ImageNet", "classes": None}, "cat/2.jpg 5\ncat/10.jpg 4", more)
    assert ["num_classes is 5" in fault.reason for fault in dataset.faults] == [True] * faults


@pytest.mark.parametrize(
    ("kind", "given", "wrong"),
    [("MultiLabelDataset", [[0, 1], [], [1, 2]], FILES[2:]), ("MultiTaskDataset", [{"a": 5}] * 3, [])],
)
def test_several_labels_a_sample(kind, given, wrong):
    samples = [{"img_path": name, "gt_label": label} for name, label in zip(FILES, given, strict=True)]
    Path("data/val/a.json").write_text(
        json.dumps({"metainfo": {"classes": ["a", "b"]}, "data_list": samples})
    )
    dataset = listed({"type": kind, "data_root": "data/val", "ann_file": "a.json"})
    assert (dataset.root, labels(dataset)) == (Path("data/val"), [(name, None) for name in FILES])
    assert [fault[:2] for fault in dataset.faults] == [(name, "label-out-of-range") for name in wrong]


def test_custom_imports_and_no_download():
    Path("my_pets.py").write_text(
        "from mmpretrain.datasets import BaseDataset\n"
        "from mmpretrain.registry import DATASETS\n"
        "@DATASETS.register_module()\n"
        "class Pets(BaseDataset):\n"
        "    def __init__(self, key, download=True, **more):\n"
        "        assert not download\n"
        "        self.key = key\n"
        "        super().__init__('', **more)\n"
        "    def load_data_list(self):\n"
        "        return [{self.key: 'data/val/cat/2.jpg', 'gt_label': 1}]\n"
    )
    settings = {"type": "Pets", "key": "img_path", "pipeline": [{"type": "NeverBuilt"}]}
    more = "custom_imports = dict(imports=['my_pets'])"
    assert labels(listed(settings, more=more)) == [("data/val/cat/2.jpg", 1)]
    with pytest.raises(BinfeedError, match="has no img_path"):
        listed({**settings, "key": "img"}, more=more)


def test_a_config_in_the_pure_python_style():
    Path("config.py").write_text(
        "from mmengine.dataset import RepeatDataset\n"
        "from mmpretrain.datasets import CustomDataset\n"
        "inner = dict(type=CustomDataset, data_root='data/val')\n"
        "val_dataloader = dict(dataset=dict(type=RepeatDataset, times=2, dataset=inner))\n"
    )
    assert labels(list_mmpretrain(load_config("config.py", []), "val")) == LABELS


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"type": "CIFAR100", "data_root": "new"}, "CIFAR100, which keeps its images in arrays"),
        ({"type": "RepeatDataset", "dataset": {"type": "MNIST", "data_root": "new"}}, "dataset is MNIST"),
        ({"type": "Typo"}, "Typo, which mmpretrain does not know"),
        ({**FOLDERS, "data_prefix": {"img_path": "petrel://new"}}, "only local files"),
        ({**FOLDERS, "type": "ImageNet"}, r"number of subfolders \(2\)"),
        ({**FOLDERS, "ann_file": "gone.txt"}, "annotation file data/gone.txt"),
        ({**FOLDERS, "typo": 1}, "unexpected keyword argument 'typo'"),
        (None, "no val_dataloader.dataset"),
    ],
)
def test_a_dataset_that_cannot_be_listed(settings, said):
    with pytest.raises(BinfeedError, match=said):
        listed(settings)
    assert not Path("new").exists()
