"""Config loading, with the real mmengine and the configs that mmpretrain and mmaction2 ship."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.recipes.openmmlab.config import is_config, load_config

RESNET = "resnet18_8xb32_in1k"
TSN = "tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb"


def load(text, *options):
    Path("my config.py").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("my config.py", options)


def test_what_is_a_config():
    for text in ("typo.py", RESNET, f"mmpretrain::{RESNET}", "mmpretrain::typo", f"resnet/{RESNET}"):
        assert is_config(text), text
    Path(RESNET).mkdir()
    Path("folder.py").mkdir()
    for text in (RESNET, "folder.py", "photos", "", "a::b", "cifar10_bs16", f"typo/{RESNET}", "x" * 5000):
        assert not is_config(text), text


def test_asking_imports_nothing_heavy():
    code = (
        f"from binfeed.recipes.openmmlab.config import *; assert is_config({RESNET!r}); print(*sys.modules)"
    )
    code = f"import sys; {code}"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"mmengine", "mmpretrain", "torch", "numpy", "cv2"} & set(modules)


@pytest.mark.parametrize("name", [RESNET, f"{RESNET}.py", f"mmpretrain::resnet/{RESNET}.py"])
def test_a_shipped_config_loads_by_name(name):
    assert load_config(name, []).model.backbone.depth == 18


@pytest.mark.skipif(not find_spec("mmaction"), reason="decord has no wheels for this platform")
@pytest.mark.parametrize("name", [TSN, f"mmaction::{TSN}", f"mmaction2::recognition/tsn/{TSN}.py"])
def test_so_does_one_of_mmaction2(name):
    assert load_config(name, []).model.cls_head.type == "TSNHead"


def test_a_shipped_base_works_and_nothing_reaches_standard_output(capfd):
    config = load(f"_base_ = 'mmpretrain::resnet/{RESNET}.py'\nprint('hello')")
    assert config.model.backbone.depth == 18
    assert capfd.readouterr() == ("", "hello\n")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("resnet18_8xb32_in1", f"Close matches: mmpretrain::resnet/{RESNET}.py"),
        (f"typo/{RESNET}.py", "neither a file nor"),
        ("zzz.py", "Check the path"),
        ("beit-base-p16_8xb64_in1k", "Several configs .* mmpretrain::beit/.*mmpretrain::beitv2/"),
    ],
)
def test_a_name_that_fits_no_single_config(name, said):
    with pytest.raises(BinfeedError, match=said):
        load_config(name, [])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a = 1\nb = (", "line 2 is not valid Python"),
        ("a = 1\nb = c", "line 2 raised NameError: name 'c'"),
        ("raise SystemExit(0)", "line 1 raised SystemExit"),
        ("_base_ = 'gone.py'", "its _base_ .*gone.py does not exist"),
        ("_base_ = 'mmpretrain::resnet/gone.py'", "gone.py"),
        ("_base_ = 'bad.py'", "line 3 of .*bad.py is not valid Python"),
        ("_base_ = 'my config.py'", "RecursionError"),
        ("\ufeffa = 1", "byte order mark"),
        ("a = 1".encode("utf-16"), "not UTF-8"),
        ("custom_imports = dict(imports=['not_here'])", "No module named 'not_here'"),
    ],
)
def test_a_fault_in_a_config_is_placed(text, said):
    Path("bad.py").write_text("\n\na b")
    with pytest.raises(BinfeedError, match=said):
        load(text)


def test_options_follow_mmengines_rules(capsys):
    options = ["a.b=1", "c=[1,2]", "d=[(1,x),(2.5,None)]", "e=true", "f=x=y", "steps.0.size=3", "g=1,2"]
    assert load("a = dict(b=0, kept=0)\nsteps = [dict(size=1)]", *options).to_dict() == {
        "a": {"b": 1, "kept": 0},
        "steps": [{"size": 3}],
        "c": [1, 2],
        "d": [(1, "x"), (2.5, None)],
        "e": True,
        "f": "x=y",
        "g": [1, 2],
    }
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("option", ["a", "=1", "a=[1,(2]", "a.b=1", "steps.4.size=1"])
def test_a_bad_option_is_wrong_usage(option):
    with pytest.raises(UsageError, match="--cfg-options"):
        load("a = 1\nsteps = [dict(size=1)]", option)


def test_an_option_keeps_its_spaces_or_is_refused():
    config = load("model = dict()", "model.root=my data (1)/a", "model.mean=[1, 2]", "val_dataloader.n=2")
    assert (config.model, config.val_dataloader.n) == ({"root": "my data (1)/a", "mean": [1, 2]}, 2)
    with pytest.raises(UsageError, match="drop the spaces"):
        load("model = dict()", "model.classes=[sea lion,seal]")


def test_a_misspelt_option_is_refused():
    with pytest.raises(UsageError, match="Did you mean test_dataloader"):
        load("test_dataloader = dict()", "test_dataloder.dataset.ann_file=a.txt")
