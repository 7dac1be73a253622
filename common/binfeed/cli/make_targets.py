"""The commands that each Make target stands for.

This holds what only Make decides: the names under OUT, the newest set, and the fall-back to the sample
photos. Any other choice is the command's, so a variable that is not set adds no option.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from binfeed.batches.format import MANIFEST
from binfeed.batches.reader import open_batches
from binfeed.cli.main import main as binfeed
from binfeed.core.errors import BinfeedError
from binfeed.core.extras import request_extra
from binfeed.core.progress import warn

DEFAULT_OUT = "out"
DEFAULT_BATCH_SIZE = "16"
IMAGENET = "data/imagenet/val"
CIFAR = "data/cifar-10-batches-py"

Word = str | Path

# The variables that a target cannot do without, what they are, and an example.
_REQUIRED = {
    "compare": (["A", "B"], "two runs, the reference first", "A=out/runs/torch B=out/runs/port"),
    "compare-inputs": (["BATCHES", "THEIRS"], "the set and the files", "BATCHES=out/val THEIRS=dump"),
    "import-batches": (["THEIRS"], "the folder of tensors", "THEIRS=dump BATCHES=out/val"),
    "quantize": (["CALIBRATION"], "a batch set too", "MODEL=model.onnx CALIBRATION=out/train"),
    "rebatch": (["BATCHES"], "the set to regroup", "BATCHES=out/volo-bs16 BS=8"),
    "report": (["A"], "the runs, the reference first", "A=out/runs/torch B=out/runs/port"),
    "score": (["OUTPUTS", "BATCHES"], "the outputs and their set", "OUTPUTS=result BATCHES=out/volo-bs16"),
}


@dataclass(frozen=True)
class Make:
    """One run of a target: the variables that are set, the words of ARGS, and what runs a command."""

    variables: Mapping[str, str]
    args: Sequence[str]
    execute: Callable[[Sequence[str]], None]

    def __getitem__(self, name: str) -> str:
        """Give a variable's value, which is empty if it is not set."""
        return self.variables.get(name, "")

    @property
    def out(self) -> Path:
        return Path(self["OUT"] or DEFAULT_OUT)

    @property
    def batch_size(self) -> str:
        """The batch size of a set to be written."""
        return self["BS"] or DEFAULT_BATCH_SIZE

    @property
    def real_data(self) -> str:
        """DATA, else ImageNet if it is there, else nothing."""
        # A link to a disk that is not mounted is an error to report, not a reason to use the sample photos.
        return self["DATA"] or (IMAGENET if os.path.lexists(IMAGENET) else "")

    def images(self) -> Word:
        """Give the real data, or else write the sample photos and give those."""
        return self.real_data or self.write_sample("sample-data")

    def labelled_images(self) -> list[Word]:
        return [self.images(), *self.options("LABELS")]

    def write_sample(self, command: str) -> Path:
        self.run(command, "-o", self.out / command)
        return self.out / command

    def config(self) -> str:
        """Give CONFIG, for a command to read. A shipped name is known only once OpenMMLab is installed."""
        if self["CONFIG"]:
            request_extra("openmmlab")
        return self["CONFIG"]

    def output(self, name: str) -> Path:
        return self.out / _file_name(name)

    def set_options(self, name: str) -> list[Word]:
        """Give the options that write the set OUT/NAME-bsN."""
        return ["-o", self.output(f"{name}-bs{self.batch_size}"), "--batch-size", self.batch_size]

    def options(self, *names: str) -> list[str]:
        """Spell each of these variables that is set as the option of its name."""
        return [word for name in names for word in _option(_flag(name), self[name])]

    def run(self, *words: Word) -> None:
        self.execute(["binfeed", *map(str, words)])


def run_target(target: str, make: Make) -> None:
    """Run the target's function, or for a target without one, the command of its name."""
    required, meaning, example = _REQUIRED.get(target, ([], "", ""))
    if not all(make[name] for name in required):
        raise BinfeedError(f"Give {meaning}, as in: make {target} {example}")
    if function := _TARGETS.get(target):
        function(make)
        return
    flags = _flags_of(target)
    names = [name for name in make.variables if name != "OUT"]
    options = [name for name in names if _flag(name) in flags]
    arguments = [make[name] for name in names if name not in options]
    output = ["-o", str(make.output(target))] if "-o" in flags else []
    make.run(target, *arguments, *make.options(*options), *output, *make.args)


def _verify_dataset(make: Make) -> None:
    checked: Sequence[Word]
    if config := make.config():
        checked = [config, *_video_list_options(make)]
    else:
        checked = [make["BATCHES"]] if make["BATCHES"] else make.labelled_images()
    make.out.mkdir(parents=True, exist_ok=True)
    make.run("verify-dataset", *checked, "--out-path", make.output("brokenfiles.log"), *make.args)


def _subset_cifar(make: Make) -> None:
    source, out = make["DATA"] or CIFAR, make.output("pickle-cifar-10")
    make.run("subset-cifar", "--input_dir", source, "--output_dir", out, *make.args)


def _preprocess_images(make: Make) -> None:
    source: Sequence[Word]
    if config := make.config():
        source, name = [*filter(None, [make["DATA"]]), "--config", config], _config_name(config)
    else:
        source = [make.images()]
        name = _recipe_name(make, source[0])
    make.run(
        "preprocess-images", *source, *make.set_options(name), *make.options("RECIPE", "LABELS"), *make.args
    )


def _recipe_name(make: Make, images: Word) -> str:
    """Give the name that the set's recipe will have, after ARGS."""
    from binfeed.commands.sources import open_source
    from binfeed.recipes.catalog import MODEL_STEPS, named_for_its_steps
    from binfeed.recipes.recipe import step_keyword
    from binfeed.runtime.models.kinds import recipe_named

    values = _parsed("preprocess-images", [*make.options("RECIPE"), *make.args])
    name = values["recipe"] or open_source(images).default_recipe()
    steps = {step: values.get(step_keyword(step)) for step in MODEL_STEPS}
    if name and (changes := {step: value for step, value in steps.items() if value is not None}):
        return named_for_its_steps(recipe_named(name).with_changes(changes)).name
    return name or Path(images).name


def _preprocess_video(make: Make) -> None:
    source: Sequence[Word]
    if config := make.config():
        source, name = [config, *_video_list_options(make)], _config_name(config)
    elif make["DATA"] or make["LABELS"]:
        raise BinfeedError(
            "Videos need a pipeline, so give CONFIG too: an mmaction2 config, as a file or by name."
        )
    else:
        clips = make.write_sample("sample-videos")
        source, name = [clips / "tsn.py", "--data-root", clips, "--ann-file", clips / "list.txt"], clips.name
    make.run("preprocess-video", "--config", *source, *make.set_options(name), *make.args)


def _preprocess_volo(make: Make) -> None:
    labels = [*_label_file_option(make, "volo"), *make.options("LABELS")]
    make.run("preprocess-volo", "--src", make.images(), *make.set_options("volo"), *labels, *make.args)


def _rebatch(make: Make) -> None:
    batches = make["BATCHES"]
    name = re.sub(r"-bs[0-9]+$", "", Path(batches).name)
    labels = _label_file_option(make, name) if open_batches(batches).recipe.get("name") == "volo" else []
    make.run("rebatch", batches, *make.set_options(name), *labels, *make.args)


def _import_batches(make: Make) -> None:
    described = [*_option("--like", make["BATCHES"]), *make.options("LABELS")]
    make.run("import-batches", make["THEIRS"], *described, "-o", make.output("import-batches"), *make.args)


def _inspect_batches(make: Make) -> None:
    batches = make["BATCHES"] or _newest_set([*make.out.glob("[!.]*"), *make.out.glob("batches/[!.]*")])
    if not batches:
        raise BinfeedError(
            f"There is no finished batch set in {make.out}. Run a preprocess target, or give BATCHES."
        )
    make.run("inspect-batches", batches, "--png", make.output(f"{Path(batches).name}.png"), *make.args)


def _export(make: Make, args: Sequence[str]) -> Path:
    """Export MODEL, else CONFIG's model, else the default, and return the file."""
    model = _model_or_default(make)
    name = _config_name(model) if make["CONFIG"] and not make["MODEL"] else model
    make.run("export-model", model, "-o", make.output(f"{name}.onnx"), *args)
    return make.output(f"{name}.onnx")


def _quantize(make: Make) -> None:
    model = _model_or_default(make)
    out = make.output(f"{_config_name(model).removesuffix('.onnx')}-int8.onnx")
    make.run("quantize", model, *make.options("CALIBRATION", "BATCHES"), "-o", out, *make.args)


def _build_engine(make: Make) -> None:
    from binfeed.runtime.models.kinds import is_converted

    request_extra("tensorrt")
    source: Word = make["MODEL"]
    args = make.args
    if not is_converted(make["MODEL"]):
        export_args, args = _split_export_args(args)
        source = _export(make, export_args)
    make.run(
        "build-engine", source, "-o", make.output(f"{Path(source).stem}.engine"), *make.options("BS"), *args
    )


def _split_export_args(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Part the options that only export-model has, such as --checkpoint, from build-engine's."""
    export_flags, build_flags = _flags_of("export-model"), _flags_of("build-engine")
    build_flags -= {"--input"}  # an export has no further input, so it means the batch's type
    export: list[str] = []
    build: list[str] = []
    current = build
    for word in args:
        if (flag := word.partition("=")[0]) in export_flags | build_flags:
            current = build if flag in build_flags else export
        current.append(word)
    return export, build


def _bench(make: Make) -> None:
    _request_backend(make, "bench", make["MODEL"])
    model = make["MODEL"] or make.config()
    batches = make["BATCHES"] or _set_to_bench(make)
    source = [batches] if batches else make.labelled_images()
    options = [*_option("--model", model), *make.options("BACKEND", "BS")]
    make.run("bench", *source, "--work-dir", make.out, *options, *make.args)


def _set_to_bench(make: Make) -> Path | None:
    """Find CONFIG's newest set, or the newest VOLO set unless a variable names other data or a model."""
    if "--stream" in make.args:
        return None
    if make["CONFIG"]:
        return _newest_set_named(make, _config_name(make["CONFIG"]))
    if make["MODEL"] or make["DATA"] or make["LABELS"]:
        return None
    volo = _newest_set_named(make, "volo")
    if volo and make.real_data and open_batches(volo).demo:  # ImageNet has arrived since it was made
        _preprocess_volo(
            Make({"OUT": make["OUT"], "BS": volo.name.removeprefix("volo-bs")}, (), make.execute)
        )
    return volo


def _bench_ck(make: Make) -> None:
    """Run bench-ck. CK's variables, where set, replace DATA and MODEL and say where the files go."""
    _request_backend(make, "bench-ck", os.environ.get("CK_ENV_TENSORRT_MODEL_FILENAME") or make["MODEL"])
    has_images = os.environ.get("CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR")
    source = [] if has_images else ["--data", *make.labelled_images(), "-o", make.output("ck")]
    make.run("bench-ck", *source, *make.options("MODEL", "RECIPE", "BACKEND", "BS"), *make.args)


def _score(make: Make) -> None:
    outputs, batches = make["OUTPUTS"], make["BATCHES"]
    run = make.out / "runs" / _file_name(f"{Path(batches).name}-{Path(outputs).name}")
    make.run("score", outputs, "--batches", batches, "-o", run, *make.args)


def _compare(make: Make) -> None:
    make.run("compare", make["A"], make["B"], "-o", make.output("comparison"), *make.args)


def _report(make: Make) -> None:
    make.run("report", *filter(None, (make["A"], make["B"])), "-o", make.output("report.html"), *make.args)


def _compare_inputs(make: Make) -> None:
    options = ["--data", make.images(), "--png", make.output("compare-inputs.png")]
    make.run("compare-inputs", make["BATCHES"], make["THEIRS"], *options, *make.args)


def _validate(make: Make, command: str = "validate") -> None:
    if make["CONFIG"] and not (make["BATCHES"] or make["DATA"]):
        raise BinfeedError("Give the config's data too: DATA as its root, or BATCHES.")
    _request_backend(make, command, make["MODEL"])
    source = [make["BATCHES"]] if make["BATCHES"] else make.labelled_images()
    models = ["--model", _model_or_default(make), *_option("--reference", make["MODEL"] and make.config())]
    options = [*make.options("BACKEND", "BS", *(["CALIBRATION"] if command == "tune" else [])), *make.args]
    make.run(command, *source, *models, "-o", make.output(command), *options)


def _speed(make: Make) -> None:
    if make["BINFEED_TEST_DATA"] and not make.real_data:
        photos: Word = Path(make["BINFEED_TEST_DATA"], "photos")
    else:
        photos = make.images()
    make.execute(
        [sys.executable, "-m", "benchmarks", "--data", str(photos), "--work-dir", str(make.out), *make.args]
    )


_TARGETS: dict[str, Callable[[Make], object]] = {
    "bench": _bench,
    "bench-ck": _bench_ck,
    "build-engine": _build_engine,
    "compare": _compare,
    "report": _report,
    "compare-inputs": _compare_inputs,
    "export-model": lambda make: _export(make, make.args),
    "import-batches": _import_batches,
    "inspect-batches": _inspect_batches,
    "preprocess-images": _preprocess_images,
    "preprocess-video": _preprocess_video,
    "preprocess-volo": _preprocess_volo,
    "quantize": _quantize,
    "rebatch": _rebatch,
    "score": _score,
    "speed": _speed,
    "subset-cifar": _subset_cifar,
    "tune": lambda make: _validate(make, "tune"),
    "validate": _validate,
    "verify-dataset": _verify_dataset,
}


def _model_or_default(make: Make) -> str:
    from binfeed.runtime.models.model import DEFAULT_MODEL

    return make["MODEL"] or make.config() or DEFAULT_MODEL


def _request_backend(make: Make, command: str, model: str) -> None:
    """Install what the backend needs for a GPU. A failure stops only a command that names TensorRT."""
    from binfeed.runtime.backends.devices import gpu_names
    from binfeed.runtime.models.engine import is_engine

    values = _parsed(command, [*make.options("BACKEND"), *make.args])
    named = values["backend"] or "auto"
    backends = {named} if isinstance(named, str) else set(named)  # tune takes a list
    if "tensorrt" in backends or is_engine(Path(values["model"] or model)):
        request_extra("tensorrt")
    elif values["device"] == "cpu" or not gpu_names():
        return
    elif "auto" in backends:
        request_extra("gpu-once")
    elif "onnxruntime" in backends:
        try:
            request_extra("onnxruntime-gpu")
        except BinfeedError as error:
            warn(f"{error} Going on without it.")


def _video_list_options(make: Make) -> list[str]:
    return [*_option("--data-root", make["DATA"]), *_option("--ann-file", make["LABELS"])]


def _label_file_option(make: Make, name: str) -> list[Word]:
    return ["--label-file", make.output(f"{name}_val_bs{make.batch_size}.txt")]


def _newest_set_named(make: Make, name: str) -> Path | None:
    """Find the newest finished OUT/NAME-bsN."""
    pattern = re.compile(re.escape(_file_name(name)) + "-bs[0-9]+")
    return _newest_set(folder for folder in make.out.glob("*") if pattern.fullmatch(folder.name))


def _newest_set(folders: Iterable[Path]) -> Path | None:
    """Find the batch set among these folders that was finished last."""
    finished = sorted(folder for folder in folders if os.path.isfile(folder / MANIFEST))
    return max(finished, key=lambda folder: (folder / MANIFEST).stat().st_mtime_ns, default=None)


def _config_name(config: str) -> str:
    """Give `tsn` for `configs/tsn.py` and for `mmaction::tsn`."""
    return Path(config).name.removesuffix(".py").rpartition("::")[2]


def _file_name(name: str) -> str:
    return re.sub("[/:]", "-", name)


def _flag(variable: str) -> str:
    return "--batch-size" if variable == "BS" else f"--{variable.lower().replace('_', '-')}"


def _option(flag: str, value: str) -> list[str]:
    return [flag, value] if value else []


def _command(name: str) -> click.Command:
    command = binfeed.get_command(click.Context(binfeed), name)
    if command is None:
        raise BinfeedError(f"binfeed has no command {name}. Name the target after its script.")
    return command


def _parsed(name: str, words: list[str]) -> dict[str, Any]:
    """Parse a command's options without running it. Its own run reports what is wrong with them."""
    return _command(name).make_context(name, words, resilient_parsing=True).params


def _flags_of(name: str) -> set[str]:
    """List every spelling of every option of a binfeed command."""
    options = (each for each in _command(name).params if isinstance(each, click.Option))
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
