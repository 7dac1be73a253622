"""compare-inputs against 50 preprocessors with one to three random mistakes each, on real photos.

Run it as `python -m tests.slow.check_inputs [SEED [COUNT]]`, with BINFEED_TEST_DATA set. A case is named
exactly if just its mistakes are named, with their values, and wrongly if anything else is claimed.
"""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import binfeed
from tests.support.preprocessors import NORMALISATIONS, tensor_of, write_tensors

PHOTOS, SIZE, SHORT = 12, 224, 256
LIMIT_S, EXACT_SHARE = 20, 0.9
FILTERS = {
    "pillow": ["nearest", "box", "bilinear", "hamming", "lanczos"],
    "opencv": ["nearest", "bilinear", "area", "lanczos"],
    "torchvision": ["nearest", "bilinear", "lanczos"],
    "tensors": ["bilinear"],
}
LIBRARIES = {"opencv": "opencv", "tensors": "torchvision"}
TITLES = {
    "layout": "nhwc",
    "type": "dtype",
    "channel order": "bgr",
    "scale": "normalise",
    "mean": "normalise",
    "deviation (std)": "normalise",
    "crop share": "short",
    "crop mode": "mode",
    "crop rounding": "offset",
    "resize rounding": "sizing",
    "resize library": "tool",
    "resize filter": "filter",
    "EXIF orientation": "exif",
    "order of the samples": "order",
}


def draw_case(chance):
    """A tool and its mistakes. Another library's resize is one of them."""
    tool = chance.choice(["pillow", "pillow", "opencv", "opencv", "opencv", "torchvision", "tensors"])
    choices = {
        "nhwc": [True],
        "dtype": ["float16", "float64", "uint8"],
        "bgr": [True],
        "normalise": [name for name in NORMALISATIONS if "right" not in name and name != "gamma"],
        "short": [SIZE, 232, 248, chance.randrange(225, 330)],
        "mode": ["squash"],
        "filter": FILTERS[tool],
        "exif": [True],
        "order": ["shuffled", "reversed"],
    }
    if tool in ("pillow", "opencv"):
        choices |= {"offset": ["floor", "ceil"], "sizing": ["round", "ceil", "factor"]}
        choices["mode"].append("first")
    names = chance.sample(sorted(choices), chance.randint(1, 3) - (tool in LIBRARIES))
    return {"tool": tool} | {name: chance.choice(choices[name]) for name in names}


def tensors_of(paths, case):
    how = {"size": SIZE, "short": SHORT} | {name: value for name, value in case.items() if name != "order"}
    if mode := how.pop("mode", None):
        how["squash" if mode == "squash" else "crop_first"] = True
    return [tensor_of(path, **how) for path in paths]


def with_effect(paths, case, tensors):
    """The mistakes without which these photos would give other tensors."""
    kept = dict(case)
    for name in ("offset", "sizing", "exif", "normalise"):
        without = {key: value for key, value in kept.items() if key != name}
        if name in kept and np.array_equal(tensors_of(paths, without), tensors):
            kept = without
    return {name: value for name, value in kept.items() if name != "tool" or value in LIBRARIES}


def judge(found, mistakes):
    named = {TITLES.get(each.partition(":")[0], each) for each in found["differences"]}
    if not found["exact"]:
        return "wrong" if named or found["same"] else "not named"
    recipe = found["recipe"]
    library = recipe.get("library", "pillow")
    values = {
        "tool": {value: name for name, value in LIBRARIES.items()}.get(library),
        "filter": recipe["interpolation"],
        "mode": recipe["crop_mode"],
        "short": int(SIZE / recipe["crop"]),
        "offset": recipe.get("crop_rounding", "floor" if library == "opencv" else "round"),
        "sizing": recipe.get("resize_rounding"),
    }
    if named - mistakes.keys() or any(values[name] != mistakes[name] for name in named & values.keys()):
        return "wrong"
    return "exact" if named == mistakes.keys() else "partly named"


def copy_photos(chance, data):
    """Some photos, of which two get an EXIF orientation, as a phone's have."""
    everything = sorted(Path(os.environ["BINFEED_TEST_DATA"], "photos").glob("*/*"))
    for number, photo in enumerate(chance.sample(everything, PHOTOS)):
        (path := data / "ab"[number % 2] / f"photo{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo.read_bytes())
        if number < 2:
            (exif := Image.Exif())[0x0112] = chance.choice([3, 6, 8])
            Image.open(photo).convert("RGB").save(path, exif=exif, quality=92)


def binfeed_command(*words):
    return subprocess.run(
        [sys.executable, "-m", "binfeed", *map(str, words)], capture_output=True, text=True, check=False
    )


def run_case(chance, root, number):
    names = binfeed.open_batches(root / "set").sources
    paths, case = [root / "data" / name for name in names], draw_case(chance)
    tensors = tensors_of(paths, case)
    mistakes = with_effect(paths, case, tensors)
    if case.get("order") == "shuffled":
        chance.shuffle(tensors)
    elif "order" in case:
        tensors.reverse()
    files = chance.choice(["batches.bin", "padded.bin", "pictures.bin", "batches.npy", "pictures.npy"])
    with tempfile.TemporaryDirectory(dir=root) as theirs:
        write_tensors(theirs, tensors, names, files, chance.choice([1, 4, 5, 16]))
        began, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        flags = ["--data", root / "data", "--png", root / "sheet.png", "--json"]
        done = binfeed_command("compare-inputs", root / "set", theirs, *flags)
        cpu_s, wall_s = (
            sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before,
            time.perf_counter() - began,
        )
    found = json.loads(done.stdout or "null")
    outcome = judge(found, mistakes) if found else "not named"
    print(f"{number:2} {outcome:12} {cpu_s:4.1f} s of CPU, {wall_s:4.1f} s  {files} {mistakes}", flush=True)
    if outcome != "exact":
        print(f"   {found and [found['differences'], found['unproven']]} {done.stderr[-500:]}", flush=True)
    return outcome, cpu_s


def main(seed=2024, count=50):
    chance, results = random.Random(seed), []
    for first in range(0, count, 10):
        with tempfile.TemporaryDirectory() as folder:
            copy_photos(chance, Path(folder, "data"))
            flags = ["--recipe", "resnet50", "--crop", SIZE / SHORT, "--batch-size", 4]
            binfeed_command(
                "preprocess-images", f"{folder}/data", "-o", f"{folder}/set", *flags
            ).check_returncode()
            results += [
                run_case(chance, Path(folder), number) for number in range(first, min(count, first + 10))
            ]
    outcomes, seconds = zip(*results, strict=True)
    exact, wrong = outcomes.count("exact"), outcomes.count("wrong")
    print(f"{exact} of {count} named exactly, and {wrong} wrongly.")
    print(f"Seconds of CPU: median {np.median(seconds):.1f}, longest {max(seconds):.1f}.")
    return exact < EXACT_SHARE * count or wrong > 0 or max(seconds) >= LIMIT_S


def test_nine_cases_in_ten_are_named_exactly_and_none_wrongly(photos, monkeypatch):
    monkeypatch.setenv("BINFEED_TEST_DATA", str(photos.parent))  # absolute, as tests change the folder
    assert not main()


if __name__ == "__main__":
    sys.exit(int(main(*map(int, sys.argv[1:]))))
