import json
import os
import pickle
from pathlib import Path

import pytest

from binfeed.core.errors import BinfeedError
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.tree import walk_files
from binfeed.data.video.listing import list_video_folder, list_videos
from binfeed.recipes.openmmlab.config import is_video_config, load_config
from binfeed.recipes.openmmlab.video_config import video_config, video_recipe
from tests.support.legacy_cases import VARIANTS, write_legacy_config
from tests.support.mmaction import HAS_MMACTION, mmaction_dataset

pytestmark = pytest.mark.skipif(not HAS_MMACTION, reason="mmaction2 needs x86-64")

TSN = "tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb"
JOINED = "slowonly_imagenet-pretrained-r50_32xb8-8x8x1-steplr-150e_kinetics710-rgb"
FRAMES = {"type": "RawframeDataset"}
AS_LISTED = Labelling(label_offset=0)
SEVERAL = {"multi_class": True, "num_classes": 9}


@pytest.fixture(autouse=True)
def _files(_own_working_folder):
    frames = (f"{folder}/img_00001.jpg" for folder in ("f", "g", "my clip 1", "1", "2", "30"))
    for name in ("a.mp4", "b.mp4", "run/c.avi", "my, own.mp4", "#1.mp4", *frames):
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Path("root", name).write_bytes(b"12345")


def config_for(text, more="", **settings):
    Path("list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    prefix = {"img" if settings.get("type") == "RawframeDataset" else "video": "root"}
    dataset = {"type": "VideoDataset", "ann_file": "list.txt", "data_prefix": prefix, **settings}
    dataset.setdefault("pipeline", [{"type": "PackActionInputs"}])
    Path("config.py").write_text(
        f"model = dict(cls_head=dict(num_classes=9))\ntest_dataloader = dict(dataset={dataset!r})\n{more}"
    )
    return load_config("config.py")


def listed(text, labelling=AS_LISTED, **settings):
    return list_videos(video_config(config_for(text, **settings)), labelling)


def samples(videos):
    assert not videos.dataset.faults
    assert [record.source for record in videos.dataset.records] == list(videos.infos)
    keys = ("total_frames", "label")
    return [(source, *(info[key] for key in keys if key in info)) for source, info in videos.infos.items()]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("b.mp4 2\nrun/c.avi 0\n#1.mp4 1\na.mp4 8\n", {}),
        ("b.mp4\na.mp4\n", {}),
        ("b.mp4 -1\nrun/c.avi -1\n", {}),
        ("b.mp4 -1\r\na.mp4 3", {"start_index": 1}),
        ("my, own.mp4::2\na.mp4::1\n", {"delimiter": "::"}),
        ("b.mp4 2 5 7\na.mp4 1\nrun/c.avi\n", SEVERAL),
        ("b.mp4 2\nrun/c.avi 0\na.mp4 8\n", {"indices": [2, 0]}),
        ("b.mp4 2\nrun/c.avi 0\na.mp4 8\n", {"indices": -2}),
        ("2 30 1\n1\t2  2\n30 1 1\n", {**FRAMES, "filename_tmpl": "{:05}.jpg"}),
        ("g 12\nf 30\n", {**FRAMES, "modality": "Flow"}),
        ("f 10 5 1\nf 0 5 2\n", {**FRAMES, "with_offset": True}),
        ("f 10 5 1 2\ng 0 5 3\n", {**FRAMES, **SEVERAL, "with_offset": True}),
    ],
)
def test_same_infos_as_mmaction2(text, settings):
    config = config_for(text, **settings)
    theirs = mmaction_dataset(config, "list.txt", "root")
    expected = [theirs.get_data_info(index) for index in range(len(theirs))]
    if settings.get("multi_class"):
        expected = [{**info, "label": info["label"].nonzero().ravel().tolist()} for info in expected]
    videos = list_videos(video_config(config), AS_LISTED)
    assert not videos.dataset.faults
    assert list(videos.infos.values()) == expected
    labels = [
        None if info["label"] == -1 or "multi_class" in settings else info["label"] for info in expected
    ]
    assert [record.label for record in videos.dataset.records] == labels


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffmy, own.mp4 2\r\n\r\n# remark\r\nrun\\c.avi 0\r\n",
        'path,label\n"my, own.mp4",2\nrun/c.avi,0\n',
        "label;video\n2.0;my, own.mp4\n0.0;./run/c.avi\n",
        "my, own\t2\nrun/c.avi\t0\n".encode("utf-16"),
    ],
)
def test_videos_as_people_list_them(text):
    assert samples(listed(text)) == [("my, own.mp4", 2), ("run/c.avi", 0)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffmy clip 1 30 2\n\n2 12 1\n",
        '"my clip 1" 30 2\n2 12 1\n',
        "my clip 1,30,2\n2,12,1\n",
        "frame_dir\ttotal_frames\tlabel\nmy clip 1/\t30\t2\n2/\t12\t1\n",
        ",label,frames,path\n0,2,30,my clip 1\n1,1,12,2\n",
    ],
)
def test_frames_as_people_list_them(text):
    assert samples(listed(text, **FRAMES)) == [("my clip 1", 30, 2), ("2", 12, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "my, own.mp4 2 5 7\na.mp4 1\n",
        "my, own.mp4\t2\t5\t7\na.mp4\t1\t\t\n",
        'path,labels\n"my, own.mp4","2,5,7"\na.mp4,1',
    ],
)
def test_several_labels_as_people_list_them(text):
    assert samples(listed(text, **SEVERAL)) == [("my, own.mp4", [2, 5, 7]), ("a.mp4", [1])]


def faults(videos):
    return [(fault.source, fault.kind, fault.reason.partition(":")[0]) for fault in videos.dataset.faults]


def test_faults_name_their_lines():
    videos = listed("gone.mp4 1\na.mp4 9\n\nb.mp4 cat\nrun/c.avi\n#1.mp4 1\n#1.mp4 2\n#2.mp4 1\nf 1\n")
    assert faults(videos) == [
        ("gone.mp4", "missing", "line 1"),
        ("a.mp4", "label-out-of-range", "line 2"),
        ("b.mp4", "bad-entry", "line 4"),
        ("run/c.avi", "bad-entry", "line 5"),
        ("#1.mp4", "listed-twice", "line 7"),
        ("#2.mp4", "missing", "line 8"),
        ("f", "bad-entry", "line 9"),
    ]
    assert [record.label for record in videos.dataset.records] == [None, None, None, 1]


def test_faults_of_frame_lists():
    assert faults(listed("gone 3 1\nf 0 1\ng 3\n1 3 1 2\n2 3 1\n30 x 1\n", **FRAMES)) == [
        ("gone", "missing", "line 1"),
        ("f", "bad-entry", "line 2"),
        ("g", "bad-entry", "line 3"),
        ("1", "bad-entry", "line 4"),
        ("30", "bad-entry", "line 6"),
    ]
    assert faults(listed("f\t1,000\t1\ng\t30.0\t1\n", **FRAMES)) == [("f", "bad-entry", "line 1")]
    assert faults(listed("x 30 1\ny 2 1\n", **FRAMES)) == [
        ("x", "missing", "line 1"),
        ("y", "missing", "line 2"),
    ]
    assert "with_offset=True" in listed("f 0 5 1\ng 0 5 1\n", **FRAMES).dataset.faults[0].reason


def test_a_folders_record_follows_its_frames():
    [before] = listed("f 1 1", **FRAMES).dataset.records
    os.utime("root/f/img_00001.jpg", ns=(0, before.mtime_ns + 10**9))
    [after] = listed("f 1 1", **FRAMES).dataset.records
    assert (after.size, after.mtime_ns) == (5, before.mtime_ns + 10**9)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "is empty"),
        ("x.mp4 1", {"ann_file": "other.txt"}, "other.txt, does not exist.*--ann-file"),
        ("x.mp4 1", {"ann_file": None}, "no ann_file"),
        ("x.mp4 1", {"data_prefix": {"video": "gone"}}, "gone is not a folder.*--data-root"),
        ("x.mp4 1", {"data_prefix": {"img": "root"}}, "data_prefix has no video"),
        ("x.mp4 1", {"data_prefix": {"video": "s3://bucket"}}, "remote"),
        ("x 3 4\ny 3 4", FRAMES, "names no folder of frames in root"),
        ("path,label,size\nf,1,31\ng,1,31\n", FRAMES, "Cannot tell the columns"),
        ("a.mp4 1", {"type": "PoseDataset"}, "not poses"),
        ("a.mp4 1", {"start_idnex": 1}, "start_idnex"),
        ("a.mp4 1", {"indices": [4]}, "indices"),
        ("a.mp4 1", {"pipeline": []}, "list of steps"),
    ],
)
def test_refusals(text, settings, message):
    with pytest.raises(BinfeedError, match=message):
        listed(text, **settings)


def test_a_shipped_config_with_overrides():
    Path("list.txt").write_text("a.mp4 399\n")
    loaded = load_config(TSN)
    config = video_config(loaded, ann_file=Path("list.txt"), data_root=Path("root"))
    assert is_video_config(loaded)
    assert not is_video_config(load_config("resnet18_8xb32_in1k"))
    assert (config.generation, config.average_clips, config.num_classes) == ("1.x", "prob", 400)
    assert video_recipe(config)["averages_frames"]
    assert pickle.loads(pickle.dumps(config)) == config
    assert samples(list_videos(config)) == [("a.mp4", 399)]
    recipe = video_recipe(config)
    assert json.loads(json.dumps(recipe, allow_nan=False)) == recipe == video_recipe(video_config(loaded))
    assert (recipe["mean"][0], recipe["channel_order"], recipe["format"]) == (123.675, "RGB", "NCHW")


def test_a_0x_config():
    Path("list.JSON").write_text('[{"filename": "b.mp4", "label": [4]}]')
    dataset = {"type": "VideoDataset", "ann_file": "list.JSON", "data_prefix": "root"}
    path = write_legacy_config(Path("old.py"), dataset, VARIANTS["to-bgr"][1])
    loaded = load_config(str(path), ["test_cfg.average_clips=score"])
    config = video_config(loaded)
    assert is_video_config(loaded)
    assert (config.generation, config.average_clips, config.preprocessor) == ("0.x", "score", None)
    assert video_recipe(config)["channel_order"] == "BGR"
    assert samples(list_videos(config)) == [("b.mp4", 4)]
    with pytest.raises(BinfeedError, match=r"no val set.*has one for test"):
        video_config(loaded, phase="val")


def test_joined_datasets():
    options = []
    for index, (folder, text) in enumerate(
        [("root", "b.mp4 1"), ("root/run", "c.avi 2"), ("root", "a.mp4 709")]
    ):
        Path(f"{index}.txt").write_text(text)
        key = f"test_dataloader.dataset.datasets.{index}"
        options += [f"{key}.ann_file={index}.txt", f"{key}.data_prefix.video={folder}"]
    loaded = load_config(JOINED, options)
    assert samples(list_videos(video_config(loaded))) == [("b.mp4", 1), ("run/c.avi", 2), ("a.mp4", 709)]
    one = video_config(loaded, ann_file=Path("0.txt"), data_root=Path("root"))
    assert samples(list_videos(one)) == [("b.mp4", 1)]
    with pytest.raises(BinfeedError, match="Give both"):
        video_config(loaded, ann_file=Path("0.txt"))


def test_a_dataset_type_of_ones_own(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("reversed_videos.py").write_text(
        "from mmaction.datasets import VideoDataset\n"
        "from mmaction.registry import DATASETS\n"
        "@DATASETS.register_module()\n"
        "class Reversed(VideoDataset):\n"
        "    def load_data_list(self):\n"
        "        return super().load_data_list()[::-1]\n"
    )
    config = config_for(
        "a.mp4 1\nb.mp4 2", "custom_imports = dict(imports=['reversed_videos'])", type="Reversed"
    )
    assert samples(list_videos(video_config(config), AS_LISTED)) == [("b.mp4", 2), ("a.mp4", 1)]


def test_the_walk_takes_videos_and_counts_images(tmp_path):
    (folder := tmp_path / "walked").mkdir()
    for name in ("10.mp4", "2.MP4", ".hidden.mp4", "cover.jpg", "list.txt"):
        (folder / name).write_text("x")
    (folder / "gone.mp4").symlink_to("nowhere")
    tree = walk_files(folder, (".mp4",))
    assert [record.source for record in tree.files] == ["2.MP4", "10.mp4", "gone.mp4"]
    assert tree.ignored == {"hidden or system file": 1, "image": 1, "other file": 1}


def add(*names):
    for name in names:
        Path("sports", name).parent.mkdir(parents=True, exist_ok=True)
        Path("sports", name).write_text("x")


def test_names_alone_take_their_labels_from_class_folders():
    add("a/1.avi", "b/2.avi", "c/3.avi", "a/x/img_00001.jpg", "b/y/img_00001.jpg", "c/z/img_00001.jpg")
    with pytest.raises(BinfeedError, match="3 classes from 0, and the model has 9"):
        listed("c/3.avi\na/1.avi\n", data_prefix={"video": "sports"})
    in_order = Labelling(class_map="folders")
    videos = listed("c/3.avi\na/1.avi\n", in_order, data_prefix={"video": "sports"})
    assert (samples(videos), videos.dataset.class_names) == (
        [("c/3.avi", 2), ("a/1.avi", 0)],
        ("a", "b", "c"),
    )
    by_model = listed(
        "c/3.avi\n", Labelling(model_classes=tuple("zyxwvucba")), data_prefix={"video": "sports"}
    )
    assert samples(by_model) == [("c/3.avi", 6)]
    assert samples(listed("c/z 1\n", in_order, **FRAMES, data_prefix={"img": "sports"})) == [("c/z", 1, 2)]
    assert [record.label for record in list_video_folder(Path("sports")).dataset.records] == [0, 1, 2]


@pytest.mark.parametrize("folders", [["videos"], ["test", "train"], list("abcdefghij")])
def test_folders_that_are_not_the_models_classes_give_no_labels(folders, capsys):
    add(*(f"{folder}/1.avi" for folder in folders))
    name = f"{folders[0]}/1.avi"
    assert samples(listed(name, data_prefix={"video": "sports"})) == [(name, -1)]
    assert "no labels from their folders" in capsys.readouterr().err


def test_an_offset_moves_every_label_but_the_mark_for_none():
    text, lower = "a.mp4 1\nb.mp4 2\nrun/c.avi -1\n", Labelling(label_offset=-1)
    assert [label for _, label in samples(listed(text))] == [1, 2, -1]
    with pytest.raises(BinfeedError, match="Pass --label-offset -1"):
        listed(text, Labelling())
    videos = list_videos(video_config(config_for(text)), lower)
    assert [label for _, label in samples(videos)] == [0, 1, -1]
    assert videos.dataset.class_names == tuple("012345678")
    assert samples(list_videos(video_config(config_for("a.mp4 1 9", **SEVERAL)), lower)) == [
        ("a.mp4", [0, 8])
    ]
    assert "since num_classes is 9; if the list counts from 1" in listed("a.mp4 9").dataset.faults[0].reason


def test_columns_and_rows_of_frames_and_of_several_labels():
    def infos(text, chosen=None, **settings):
        videos = list_videos(video_config(config_for(text, **settings)), Labelling(**chosen or {}))
        assert not videos.dataset.faults
        return {name: (info["label"], info.get("total_frames")) for name, info in videos.infos.items()}

    assert infos("video,u,v,w\na.mp4,1,0,1\nb.mp4,0,1,0\n", **SEVERAL) == {
        "a.mp4": ([0, 2], None),
        "b.mp4": ([1], None),
    }
    assert infos('{"f": "a.mp4", "label": [4, 2]}\n', **SEVERAL) == {"a.mp4": ([4, 2], None)}
    chosen = {"label_column": "verb", "where": ["fold=2"]}
    assert infos("fold,dir,frames,noun,verb\n1,f,30,1,2\n2,g,31,3,4\n", chosen, **FRAMES) == {"g": (4, 31)}
    assert infos("f 30 5 1\ng 31 6 2\n", {"where": ["4=2"]}, **FRAMES) == {"g": (6, 31)}
