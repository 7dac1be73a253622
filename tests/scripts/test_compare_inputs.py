"""compare-inputs, against preprocessors that were written without binfeed."""

import json
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import binfeed
from binfeed.recipes.recipe import ImageRecipe
from tests.support.letterbox import letterboxed
from tests.support.preprocessors import MEAN, STD, tensor_of, through_nv12, write_tensors

SIZE, SHORT = 24, 27
SIDES = [(49, 80), (61, 43), (57, 57), (40, 71), (90, 55), (47, 66), (52, 75), (70, 49), (45, 59), (58, 83)]


@pytest.fixture(scope="module")
def made(run, tmp_path_factory):
    """Ten textured pictures, of which the fourth is turned by EXIF, and their set."""
    root, chance = tmp_path_factory.mktemp("made"), np.random.default_rng(0)
    for number, (height, width) in enumerate(SIDES):
        blobs = Image.fromarray(chance.integers(20, 236, (6, 7, 3), np.uint8)).resize((width, height))
        pixels = (np.asarray(blobs) + chance.normal(0, 12, (height, width, 3))).clip(0, 255)
        (exif := Image.Exif())[0x0112] = 6 if number == 3 else 1
        (path := root / f"data/{'ab'[number // 5]}/im{number * 3}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels.astype(np.uint8)).save(path, exif=exif, quality=95)
    run(
        "preprocess-images",
        root / "data",
        "-o",
        root / "set",
        "--size",
        SIZE,
        "--crop",
        0.875,
        "--batch-size",
        4,
    )
    return root


@pytest.fixture
def theirs(made):
    names = binfeed.open_batches(made / "set").sources
    return lambda **how: [
        tensor_of(made / "data" / name, **{"size": SIZE, "short": SHORT} | how) for name in names
    ]


@pytest.fixture(autouse=True)
def _without_torch(monkeypatch):
    """It is slow to import, so one test alone tries its resize."""
    monkeypatch.setattr("binfeed.commands.compare_inputs.has_extra", lambda _: False)


@pytest.fixture
def compare(run, made):
    def call(tensors, files="batches.bin", ok=False, as_json=True):
        write_tensors("theirs", tensors, binfeed.open_batches(made / "set").sources, files)
        flags = ["--json"] * as_json
        result = run("compare-inputs", made / "set", "theirs", "--data", made / "data", *flags, ok=ok)
        return json.loads(result.stdout) if as_json else result.output

    return call


def titles(differences):
    return {difference.partition(":")[0] for difference in differences}


@pytest.mark.parametrize("files", ["batches.bin", "padded.bin", "pictures.bin", "padded.npy", "pictures.npy"])
def test_the_right_tensors_pass(compare, theirs, files):
    found = compare(theirs(), files, ok=True)
    assert (found["same"], found["exact"], found["identical"], found["differences"]) == (True, True, True, [])
    assert not Path("compare-inputs.png").exists()


def test_other_arithmetic_passes_and_is_told(compare, theirs):
    assert "to within float32's rounding" in compare(
        theirs(normalise="right, in grey levels"), ok=True, as_json=False
    )


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ({"bgr": True, "normalise": "reversed"}, {"channel order", "mean", "deviation (std)"}),
        ({"nhwc": True, "dtype": "uint8", "filter": "nearest"}, {"layout", "type", "resize filter"}),
        ({"dtype": "float16", "normalise": "no 255"}, {"type", "scale"}),
        ({"dtype": "float64", "short": 32}, {"type", "crop share"}),
        ({"crop_first": True, "short": SIZE}, {"crop mode", "crop share"}),
        ({"crop_first": True, "short": 32, "tool": "opencv"}, {"crop mode", "crop share", "resize library"}),
        ({"exif": True}, {"EXIF orientation"}),
        ({"offset": "floor", "sizing": "round"}, {"crop rounding", "resize rounding"}),
        ({"size": 28, "short": 32}, {"size"}),
        ({"dtype": "int8"}, {"type", "scale", "mean", "deviation (std)", "int8 scale and zero point"}),
        (
            {"tool": "opencv", "filter": "bilinear", "squash": True, "short": SIZE},
            {"resize library", "resize filter", "crop mode", "crop share"},
        ),
        ({"tool": "opencv", "normalise": "caffe"}, {"resize library", "scale", "mean", "deviation (std)"}),
    ],
)
def test_mistakes_are_named_and_the_flags_reproduce_them(run, made, compare, theirs, how, named):
    found = compare(tensors := theirs(**how))
    assert (found["same"], found["exact"], titles(found["differences"])) == (False, True, named)
    run("preprocess-images", made / "data", "-o", "again", *found["flags"])
    again = binfeed.open_batches("again")
    assert ImageRecipe.from_json(again.recipe) == ImageRecipe.from_json(found["recipe"])
    np.testing.assert_allclose(
        next(again.read(10)).data, tensors, atol=1e-6 * (how.get("dtype") == "float64"), rtol=0
    )
    assert Path(found["png"]).is_file()


def test_torchvision_is_tried_though_one_picture_needs_no_resize(compare, theirs, monkeypatch):
    monkeypatch.setattr("binfeed.commands.compare_inputs.has_extra", lambda _: True)
    monkeypatch.setattr("binfeed.commands.compare_inputs._PROBES", len(SIDES))
    found = compare(theirs(tool="tensors", filter="bilinear", short=40))
    assert titles(found["differences"]) == {"crop share", "resize library", "resize filter"}


def test_an_int8_scale_and_zero_point_are_solved_for(compare, theirs):
    tensors = [(np.rint(each / np.float32(0.0153)) - 14).clip(-128, 127).astype("i1") for each in theirs()]
    assert compare(tensors)["recipe"]["quantisation"] == {"scale": 0.0153, "zero_point": -14}


@pytest.mark.parametrize(
    ("how", "named"), [({}, set()), ({"bgr": True, "short": 30}, {"channel order", "crop share"})]
)
def test_another_order_is_named(made, compare, theirs, how, named):
    names, tensors = binfeed.open_batches(made / "set").sources, theirs(**how)
    found = compare([tensors[number] for number in np.argsort(names)])
    assert titles(found["differences"]) == {"order of the samples", *named}
    assert (
        "plain strings. input_0.bin[1] is a/im12.jpg, where the set has a/im3.jpg" in found["differences"][-1]
    )


def test_lost_repeated_and_extra_samples_are_named(compare, theirs):
    tensors = theirs()
    assert compare(tensors[:8])["differences"] == [
        "missing samples: they have no tensor for 2 (b/im24.jpg, b/im27.jpg)"
    ]
    found = compare([*tensors[:9], tensors[8], -tensors[0]])
    assert titles(found["differences"]) == {
        "order of the samples",
        "missing samples",
        "repeated samples",
        "extra tensors",
    }


@pytest.mark.parametrize("damage", [np.nan, 0.5])
def test_one_wrong_value_fails_and_blames_no_step(compare, theirs, damage):
    tensors = theirs()
    tensors[5][2, 3, 4] += damage
    found = compare(tensors)
    assert (found["exact"], found["unexplained"]) == (False, ["input_1.bin[1]"])
    assert found["differences"] == found["unproven"] == []


def test_what_cannot_be_reproduced_is_not_claimed(compare, theirs):
    found = compare(theirs(normalise="gamma", short=32))
    assert (found["exact"], found["differences"], found["recipe"]["crop"]) == (False, [], 0.75)
    assert found["error"]["rms"] > 1
    assert "no proven cause" in compare(theirs(normalise="gamma"), as_json=False)


def test_tensors_of_other_pictures_get_no_nearest_recipe(compare):
    noise = np.random.default_rng(0).standard_normal((10, 3, SIZE, SIZE)).astype(np.float32)
    said = compare(list(noise), as_json=False)
    assert "look like none of the set's pictures" in said
    assert "nearest" not in said


def test_blank_pictures_do_not_decide_the_type(run):
    Path("data").mkdir()
    for number in range(8):
        pixels = np.full((8, 8, 3), 250 * (number // 4), np.uint8)
        pixels[4, 4] = number, 0, 0
        Image.fromarray(pixels).save(f"data/{number}.png")
    run("preprocess-images", "data", "-o", "set", "--size", 8, "--crop", 1)
    tensors = [tensor_of(f"data/{n}.png", size=8, short=8, bgr=True, normalise="0 to 1") for n in range(8)]
    write_tensors("theirs", tensors, ())
    found = json.loads(run("compare-inputs", "set", "theirs", "--data", "data", "--json", ok=False).stdout)
    assert titles(found["differences"]) == {"channel order", "mean", "deviation (std)"}


def test_files_and_data_that_cannot_be_compared_are_named(run, made, compare, theirs):
    compare(theirs(bgr=True))
    said = run("compare-inputs", made / "set", "theirs", "--data", made / "data/a", ok=False).stderr
    assert "lacks 10 of the pictures" in said
    Path("theirs/input_9.bin").write_bytes(bytes(1001))
    assert "input_9.bin  1,001 bytes" in compare(theirs(), as_json=False)


def test_a_picture_of_the_user_s_is_left_alone(compare, theirs):
    Path("compare-inputs.png").write_text("mine")
    assert "channel order: theirs is BGR, and the set's is RGB" in compare(theirs(bgr=True), as_json=False)
    assert Path("compare-inputs.png").read_text() == "mine"


def test_the_advised_command_keeps_the_subset_and_makes_their_tensors(run, made):
    common = ["preprocess-images", made / "data", "--size", SIZE, "--limit", 3, "--seed", 5]
    run(*common, "-o", "set")
    run(*common, "-o", "theirs", "--channel-order", "bgr")
    said = run("compare-inputs", "set", "theirs", "--data", made / "data", ok=False).stdout
    run(*shlex.split(said.partition("  binfeed ")[2].splitlines()[0]))
    assert binfeed.open_batches("NEW_SET").identity == binfeed.open_batches("theirs").identity


@pytest.mark.parametrize(
    ("own", "how", "said"),
    [
        (
            "--crop 0.875",
            {},
            [
                "crop mode: theirs is letterbox, and the set's is center",
                "resize rounding: theirs is round, and the set's is floor",
                "pad value: theirs is 114,114,114, and the set's is none",
                "pad position: theirs is center, and the set's is none",
            ],
        ),
        ("--recipe resnet50", {"colour": (0, 0, 0)}, ["pad value: theirs is 0,0,0, and the set's is none"]),
        ("--crop-mode border --crop 1", {}, ["crop mode: theirs is letterbox, and the set's is border"]),
        (
            "--recipe ck-resnet",
            {"rounding": "factor", "position": "top-left", "colour": (3, 20, 255)},
            ["pad value: theirs is 255,20,3, and the set's is none"],
        ),
        ("--recipe yolo", {"rounding": "ceil"}, ["resize rounding: theirs is ceil, and the set's is round"]),
        (
            "--recipe yolo",
            {"colour": (0, 0, 0)},
            ["pad value: theirs is 0,0,0, and the set's is 114,114,114"],
        ),
        ("--recipe yolox", {}, ["pad position: theirs is center, and the set's is top-left"]),
    ],
)
def test_a_letterbox_is_found(run, made, own, how, said):
    run("preprocess-images", made / "data", "-o", "set", "--size", SIZE, *own.split())
    pictures = [cv2.imread(str(made / "data" / name)) for name in binfeed.open_batches("set").sources]
    tensors = [
        letterboxed(each, (SIZE, SIZE), **how).transpose(2, 0, 1) / np.float32(255) for each in pictures
    ]
    write_tensors("theirs", tensors, ())
    found = json.loads(
        run("compare-inputs", "set", "theirs", "--data", made / "data", "--json", ok=False).stdout
    )
    assert set(said) <= set(found["differences"])
    assert "crop share" not in titles(found["differences"])
    run("preprocess-images", made / "data", "-o", "again", *found["flags"])
    np.testing.assert_array_equal(next(binfeed.open_batches("again").read(10)).data, tensors)


@pytest.mark.parametrize(
    ("own", "change", "named"),
    [
        ("--recipe yolo", "--crop-mode squash", {"crop mode"}),
        ("--recipe yolo", "--crop-mode center --crop 0.75", {"crop mode", "crop share"}),
        (
            "--recipe yolo --pad-value 9,8,7",
            "--channel-order grey --pad-value 5",
            {"channel order", "pad value"},
        ),
        ("--recipe yolo", "--quantize 0.02,-128", {"type", "int8 scale and zero point"}),
        ("--crop-mode border --crop 1", "--channel-order bgr", {"channel order"}),
    ],
)
def test_a_padded_set_is_told_only_what_differs(run, made, own, change, named):
    common = ["preprocess-images", made / "data", "--size", SIZE, *own.split()]
    run(*common, "-o", "set")
    run(*common, "-o", "theirs", *change.split())
    found = json.loads(
        run("compare-inputs", "set", "theirs", "--data", made / "data", "--json", ok=False).stdout
    )
    assert titles(found["differences"]) == named
    run("preprocess-images", made / "data", "-o", "again", *found["flags"])
    assert binfeed.open_batches("again").identity == binfeed.open_batches("theirs").identity


@pytest.mark.parametrize(
    ("how", "turn", "named"),
    [
        ({"bgr": True}, lambda chw: chw.swapaxes(1, 2), {"height and width", "channel order"}),
        ({"short": 32}, lambda chw: chw[:, ::-1], {"rows", "crop share"}),
        ({"nhwc": True, "dtype": "uint8"}, lambda hwc: hwc[:, ::-1], {"columns", "layout", "type"}),
        ({}, lambda chw: np.rot90(chw, axes=(1, 2)), {"height and width", "rows"}),
    ],
)
def test_a_turn_is_named_and_the_flags_reproduce_the_rest(run, made, compare, theirs, how, turn, named):
    found = compare([turn(tensor) for tensor in theirs(**how)])
    assert (found["same"], found["exact"], titles(found["differences"])) == (False, True, named)
    assert list(found["turn"].values()) == [each in named for each in ("height and width", "rows", "columns")]
    run("preprocess-images", made / "data", "-o", "again", *found["flags"])
    np.testing.assert_array_equal(next(binfeed.open_batches("again").read(10)).data, theirs(**how))


def test_a_turn_is_found_in_another_order(compare, theirs):
    found = compare([tensor[:, ::-1] for tensor in reversed(theirs())])
    assert titles(found["differences"]) == {"rows", "order of the samples"}


@pytest.mark.parametrize("files", ["batches.bin", "pictures.npy"])
def test_swapped_sides_of_two_lengths_are_no_other_size(run, made, files):
    run("preprocess-images", made / "data", "-o", "set", "--size", "20,32")
    ours = binfeed.open_batches("set")
    write_tensors("theirs", next(ours.read(10)).data[:, ::-1].swapaxes(2, 3).copy(), ours.sources, files)
    said = run("compare-inputs", "set", "theirs", "--data", made / "data", ok=False).stdout
    assert "height and width: theirs are swapped" in said
    assert "size: theirs" not in said
    assert "No option changes the height and width. Apart from that, this reproduces each" in said


def test_symmetric_pictures_are_not_called_mirrored(run):
    Path("data").mkdir()
    for number, half in enumerate(np.random.default_rng(0).integers(0, 256, (4, 6, 3, 3), np.uint8)):
        Image.fromarray(np.hstack([half, half[:, ::-1]])).resize((48, 48)).save(f"data/{number}.png")
    run("preprocess-images", "data", "-o", "set", "--size", SIZE, "--crop", 1)
    write_tensors("theirs", [tensor_of(f"data/{n}.png", size=SIZE, short=32) for n in range(4)], ())
    found = json.loads(run("compare-inputs", "set", "theirs", "--data", "data", "--json", ok=False).stdout)
    assert titles(found["differences"]) == {"crop share"}


def test_blob_from_image_is_reproduced(run, made, compare):
    pictures = [cv2.imread(str(made / "data" / name)) for name in binfeed.open_batches(made / "set").sources]
    tensors = cv2.dnn.blobFromImages(pictures, 1, (SIZE, SIZE), (104, 117, 123), crop=True)
    found = compare(list(tensors))
    named = {"crop mode", "channel order", "EXIF orientation", "scale", "mean", "deviation (std)"}
    assert (found["identical"], titles(found["differences"])) == (True, named)
    run("preprocess-images", made / "data", "-o", "again", *found["flags"])
    np.testing.assert_array_equal(next(binfeed.open_batches("again").read(10)).data, tensors)


@pytest.mark.parametrize(
    ("written", "read", "how", "expected", "others"),
    [
        ("limited", "full", {}, "limited", set()),
        ("full", "limited", {"bgr": True}, "stretched", {"channel order"}),
        ("limited", "full", {"dtype": "uint8", "short": 32}, "limited", {"type", "crop share"}),
    ],
)
def test_a_colour_range_after_nv12_is_offered_and_no_mean_or_std(
    compare, theirs, written, read, how, expected, others
):
    found = compare(theirs(decoded=lambda rgb: through_nv12(rgb, written, read), **how))
    assert (found["exact"], found["differences"], found["colour_range"]) == (False, [], expected)
    assert titles(found["unproven"]) - {"resize filter", "resize library"} == {"colour range", *others}


def test_a_colour_range_is_told_by_brightness_where_the_chroma_is_coarse(compare, theirs):
    pictures = [through_nv12(each, "full", "limited") for each in theirs(dtype="uint8", nhwc=True)]
    found = compare([each.transpose(2, 0, 1) / np.float32(255) for each in pictures])
    assert (found["colour_range"], found["recipe"]["mean"]) == ("stretched", [0, 0, 0])


def test_a_colour_range_that_reproduces_the_tensors_is_a_fact(compare, theirs):
    found = compare(theirs(decoded=lambda rgb: cv2.convertScaleAbs(rgb, alpha=219 / 255, beta=16)))
    assert titles(found["differences"]) == {"colour range"}


def test_a_colour_range_that_was_never_rounded_is_no_mean_or_std(compare, theirs):
    mean, std = (np.float32(each)[:, None, None] for each in (MEAN, STD))
    found = compare([((each * 219 + 16) / 255 - mean) / std for each in theirs(normalise="0 to 1")])
    assert titles(found["differences"] + found["unproven"]) == {"colour range"}


@pytest.mark.parametrize(
    ("normalise", "decoded"), [("clip", None), ("right", lambda rgb: through_nv12(rgb, "limited", "limited"))]
)
def test_the_right_colour_range_is_not_blamed(compare, theirs, normalise, decoded):
    assert compare(theirs(normalise=normalise, decoded=decoded, bgr=True))["colour_range"] is None


def test_differences_come_with_their_errors_and_the_largest_first(compare, theirs):
    mistakes = {"channel order": {"bgr": True}, "resize filter": {"filter": "bilinear"}}
    tensors = [tensor[:, ::-1] for tensor in theirs(bgr=True, filter="bilinear", normalise="no std")]
    errors = (found := compare(tensors))["difference_errors"]
    assert [each.partition(":")[0] for each in found["differences"]] == list(errors)
    assert list(errors.values()) == sorted(errors.values(), reverse=True)
    for title, how in mistakes.items():
        gaps = np.subtract(theirs(**how), theirs()) * 255 * np.array(STD)[:, None, None]
        assert errors[title] == pytest.approx(np.sqrt(np.square(gaps).mean()), rel=0.2)
    assert f"RGB (an error of {errors['channel order']:.2f} grey levels)" in compare(tensors, as_json=False)


@pytest.mark.parametrize(("normalise", "is_left"), [("0 to 1", False), ("gamma", True)])
def test_the_picture_shows_what_the_nearest_recipe_leaves(compare, theirs, monkeypatch, normalise, is_left):
    drawn = []
    monkeypatch.setattr(
        "binfeed.reports.contact_sheet.draw", lambda pictures, *_, **__: drawn.extend(pictures)
    )
    compare([tensor[:, ::-1] for tensor in theirs(normalise=normalise)])
    _, _, difference, left = drawn[0]
    assert (difference.any(), left.any()) == (True, is_left)


def test_steps_that_need_another_share_an_error_with_it(run, made):
    run("preprocess-images", made / "data", "-o", "set", "--size", SIZE, "--crop-mode", "blob")
    said = run("compare-inputs", "set", made / "set", "--data", made / "data", ok=False).stdout
    (line,) = (each for each in said.splitlines() if each.startswith("  resize library"))
    assert "together with" in line
