"""The options that Python callers and several scripts share, each declared once. This loads no library."""

import math
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from binfeed.core.decoding import DECODERS, MOST_DETECTIONS, decoder_name, output_range
from binfeed.core.execution.sample_timeout import DEFAULT_TIME_LIMIT_S
from binfeed.core.options import Option, Parser, listed, number, numbers, path, setting, text, whole_number
from binfeed.data.labels.listing import NAMED_CLASS_MAPS
from binfeed.data.sources.options import LabelKind
from binfeed.recipes import recipe as steps
from binfeed.recipes.catalog import BY_NAME
from binfeed.runtime.backends import BACKENDS, INPUT_KINDS, PRECISIONS
from binfeed.verdict.tasks import TASKS

AnyPath = str | os.PathLike[str]
Settings = Mapping[str, object] | Sequence[str]

_LARGEST_BATCH = 65_536
_LONGEST_BUDGET_S = 3_600
_LONGEST_TIME_LIMIT_S = 1_000_000
_LARGEST_LABEL_OFFSET = 100_000
_LAST_DLA_CORE = 63
_MOST_THREADS = 1_024


def _limit(low: float, high: float, example: float) -> Parser:
    upper = f"to below {high:g}" if high < math.inf else "up"
    return number(
        float, lambda value: low <= value < high, f"a number from {low:g} {upper}, such as {example}"
    )


def _one_or(count: int, kind: type, example: str) -> Parser:
    """Make a parser of `count` numbers, or of one that stands for all."""
    parse = numbers(kind, lambda found: len(found) in (1, count), f"one number or {count}, such as {example}")
    return lambda value: (parse(value) * count)[:count]


def _some_of(names: Collection[str]) -> Parser:
    def parse(value: object) -> tuple[str, ...]:
        chosen = tuple(name.strip() for name in listed(value).lower().split(","))
        if unknown := [name for name in chosen if name not in names]:
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(names)}.")
        return chosen

    return parse


def _command_line(value: Any) -> str:
    return shlex.join(map(text, value)) if isinstance(value, list | tuple) else text(value)


def _class_map(value: Any) -> str | Path:
    return value if value in NAMED_CLASS_MAPS else path(value)


def _condition(value: object) -> str:
    if (words := text(value)).find("=") < 1:
        raise ValueError(f"{words!r} is not COLUMN=VALUE, such as split=val.")
    return words


def _further_input(value: object) -> str:
    name, _, kind = (words := text(value)).rpartition("=")
    if not name or kind not in INPUT_KINDS:
        raise ValueError(f"{words!r} is not NAME=KIND, where KIND is one of {', '.join(INPUT_KINDS)}.")
    return words


_NUMBER = number(float, lambda _: True, "a number")
_PER_CHANNEL = _one_or(3, float, "0.485,0.456,0.406")
_BATCH_SIZES = numbers(
    int,
    lambda sizes: all(1 <= size <= _LARGEST_BATCH for size in sizes),
    f"whole numbers from 1 to {_LARGEST_BATCH}, such as 1,8,64",
)
_BUDGET = number(
    float, lambda seconds: 0 <= seconds <= _LONGEST_BUDGET_S, f"0 to {_LONGEST_BUDGET_S} seconds"
)
_TIME_LIMIT = number(
    float,
    lambda seconds: 0 < seconds <= _LONGEST_TIME_LIMIT_S,
    f"above 0, up to {_LONGEST_TIME_LIMIT_S:,} seconds",
)

_CfgOptions = Annotated[
    Settings,
    Option(
        'Change settings of the config, such as a.b=1 c="[1,2]".',
        "KEY=VALUE ...",
        setting("test_dataloader.batch_size=8"),
        many=True,
    ),
]
_Task = Annotated[
    str,
    Option(
        "What the model's outputs mean, which decides how they are judged.",
        choices=TASKS,
        shown_default="the model's own, else by its labels, else tensor",
    ),
]


class GateKeywords(TypedDict, total=False):
    """The verdict"""

    max_drop: Annotated[
        float,
        Option(
            "The largest drop in the task's first figure: 1.0 allows an accuracy of 76% to become 75%.",
            "POINTS",
            _limit(0, 100, 0.5),
            shown_default="the task's own gate",
        ),
    ]
    task: _Task
    min_agreement: Annotated[
        float,
        Option(
            "The lowest share of equal predictions, of a class map's pixels, or of confident boxes.",
            "PERCENT",
            _limit(0, 100, 99),
        ),
    ]
    max_error: Annotated[
        float,
        Option(
            "The largest difference of any output, relative to the reference's, by their norms.",
            "E",
            _limit(0, math.inf, 0.05),
        ),
    ]
    min_cosine: Annotated[
        float, Option("The lowest cosine of any output to the reference's.", "C", _limit(-1, 1, 0.999))
    ]
    min_psnr: Annotated[
        float,
        Option("The lowest PSNR of any output picture against the reference's.", "DB", _limit(0, 100, 40)),
    ]
    max_class_drop: Annotated[
        float,
        Option(
            "FAIL if one class has certainly lost more than this.",
            "POINTS",
            _limit(0, 100, 20),
            shown_default="50",
        ),
    ]
    max_slowdown: Annotated[
        float, Option("Throughput must be at least 1/X of the reference's.", "X", _limit(0, math.inf, 1.1))
    ]
    max_latency: Annotated[
        float, Option("The longest median time for a batch.", "MS", _limit(0, math.inf, 10))
    ]


class DecoderKeywords(TypedDict, total=False):
    """Outputs that are boxes or pictures"""

    decoder: Annotated[
        str,
        Option(
            f"How outputs become boxes: {', '.join(DECODERS)} or FILE.py:NAME. Words after a colon say how "
            "it writes a box or a class, as in boxes:yxyx,normalized,from-1.",
            "NAME",
            decoder_name,
            shown_default="the model's own",
        ),
    ]
    score_threshold: Annotated[
        float,
        Option("Keep the boxes that score more.", "S", _limit(0, 1, 0.25), shown_default="the decoder's"),
    ]
    nms_iou: Annotated[
        float,
        Option(
            "Drop a box that overlaps a better one of its class by more.",
            "IOU",
            number(float, lambda iou: 0 <= iou <= 1, "a number from 0 to 1, such as 0.65"),
            shown_default="the decoder's",
        ),
    ]
    max_detections: Annotated[
        int,
        Option("The most boxes for a picture.", "N", whole_number(1, MOST_DETECTIONS), shown_default="300"),
    ]
    output_range: Annotated[
        Sequence[float],
        Option(
            "The values of black and white in an output that is a picture, such as -1,1.",
            "LOW,HIGH",
            output_range,
            shown_default="as in the input",
        ),
    ]


class TwoDecoderKeywords(DecoderKeywords, total=False):
    """Outputs that are boxes or pictures"""

    reference_decoder: Annotated[
        str, Option("The reference's.", "NAME", decoder_name, shown_default="its own, else the port's")
    ]


class WeightsKeywords(TypedDict, total=False):
    """The model's weights"""

    checkpoint: Annotated[
        AnyPath,
        Option("A PyTorch or safetensors file of weights, in place of the published ones.", "FILE", path),
    ]
    checkpoint_key: Annotated[
        str,
        Option(
            "The checkpoint's entry that holds the weights, or the prefix of their names.",
            "KEY",
            shown_default="the averaged weights, if there are any",
        ),
    ]
    model_kwargs: Annotated[
        Settings,
        Option(
            "Arguments to build the model with, such as img_size=384 in_chans=1.",
            "KEY=VALUE ...",
            setting("num_classes=10"),
            many=True,
        ),
    ]
    cfg_options: _CfgOptions


class RecipeKeywords(TypedDict, total=False):
    """Steps that replace the recipe's"""

    recipe: Annotated[
        str,
        Option(
            f"{', '.join(BY_NAME)}, or a model's: timm:NAME, torchvision:NAME or hf:REPO.",
            "NAME",
            shown_default="the model's own",
        ),
    ]
    size: Annotated[
        int | Sequence[int], Option("Height and width, or one for both.", "H,W", _one_or(2, int, "224,224"))
    ]
    crop: Annotated[
        float, Option("The share of the resized picture to keep, such as 0.875.", "SHARE", _NUMBER)
    ]
    crop_mode: Annotated[
        steps.CropMode,
        Option(
            "How the picture is fitted, as in timm. first crops, then resizes. letterbox pads it. blob is "
            "OpenCV's blobFromImage with crop=True."
        ),
    ]
    pad_value: Annotated[
        int | Sequence[int],
        Option(
            "A letterbox's padding, in levels from 0 to 255. One number stands for all three.",
            "R,G,B",
            _one_or(3, int, "114"),
            shown_default="114",
        ),
    ]
    pad_position: Annotated[steps.PadPosition, Option("Where the picture lies in a letterbox.")]
    crop_rounding: Annotated[
        steps.CropRounding,
        Option("Of a crop that would begin on half a pixel. timm rounds; MLPerf and transformers floor."),
    ]
    resize_rounding: Annotated[
        steps.ResizeRounding,
        Option("Of the side that does not fit. timm floors. factor is int(side * factor) for both sides."),
    ]
    resize_library: Annotated[
        steps.Library,
        Option("opencv also decodes. torchvision is its resize of tensors, which transformers uses."),
    ]
    interpolation: Annotated[steps.Filter, Option("The resampling filter. area is OpenCV's.")]
    scale: Annotated[
        float, Option("Pixels are divided by this first: 255, or 1 to keep their scale.", "N", _NUMBER)
    ]
    mean: Annotated[
        float | Sequence[float],
        Option("Then subtracted. In RGB order, even for BGR batches.", "R,G,B", _PER_CHANNEL),
    ]
    std: Annotated[
        float | Sequence[float],
        Option("Then divided by. In RGB order, even for BGR batches.", "R,G,B", _PER_CHANNEL),
    ]
    channel_order: Annotated[steps.ChannelOrder, Option("grey makes one channel, before resizing.")]
    layout: Annotated[steps.Layout, Option("Channels first, or last.")]
    dtype: Annotated[steps.Dtype, Option("uint8 holds the pixels, not normalised.")]
    quantize: Annotated[
        tuple[float, int] | AnyPath,
        Option(
            "Write int8: the normalised value / SCALE + ZERO_POINT, or as a model quantises its input.",
            "SCALE,ZERO_POINT|FILE",
            listed,
        ),
    ]
    exif: Annotated[steps.Exif, Option("Whether to turn pictures upright. timm does not.")]


class ModelKeywords(WeightsKeywords, RecipeKeywords, total=False):
    untrained: Annotated[bool, Option("Seeded random weights: good for speed, not for accuracy.")]


class _SessionKeywords(TypedDict, total=False):
    device: Annotated[
        str,
        Option(
            "cpu, cuda or cuda:N. For openvino: cpu, gpu, gpu:N or npu.",
            shown_default="CUDA if it works, else the CPU",
        ),
    ]
    calibration: Annotated[AnyPath, Option("For int8: a few hundred other, typical samples.", "SET", path)]
    threads: Annotated[
        int,
        Option(
            "How many a CPU backend uses.", "N", whole_number(1, _MOST_THREADS), shown_default="one a core"
        ),
    ]
    tf32: Annotated[bool, Option("Let a GPU use TF32 for float32 arithmetic.", default=True)]
    output_name: Annotated[str, Option("Take this output alone.", "NAME", shown_default="every output")]
    input: Annotated[
        Settings,
        Option(
            "Feed a further input with the picture's size, size-wh (width first), scale or mask of padding. "
            "May be repeated.",
            "NAME=KIND",
            _further_input,
            many=True,
        ),
    ]
    plugin: Annotated[
        AnyPath | Sequence[AnyPath],
        Option("TensorRT: a plugin library to load. May be repeated.", "FILE", path, many=True),
    ]
    dla_core: Annotated[int, Option("TensorRT: the DLA core to use.", "N", whole_number(0, _LAST_DLA_CORE))]
    cuda_adapter: Annotated[
        Literal["cuda-bindings", "pycuda"],
        Option(
            "TensorRT: the package that reaches CUDA. pycuda has no CUDA graphs.", default="cuda-bindings"
        ),
    ]
    cuda_graph: Annotated[bool, Option("TensorRT: launch each batch as a CUDA graph.", default=True)]


class BackendKeywords(_SessionKeywords, total=False):
    """What runs the model"""

    backend: Annotated[
        str,
        Option(
            "What runs the model. One that you name never falls back.",
            choices=("auto", *BACKENDS),
            default="auto",
        ),
    ]
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "int8"],
        Option(
            "What the model computes in. Its input and outputs keep their types.",
            shown_default="as the model is",
        ),
    ]
    keep_float: Annotated[
        Sequence[str],
        Option("A node to leave in float32, as compare-layers names it. May be repeated.", "NODE", many=True),
    ]


class CommandKeywords(TypedDict, total=False):
    """A device that a command reaches"""

    run: Annotated[
        str,
        Option(
            "Runs the model's file on the batch files in {inputs}, and leaves what score reads in "
            "{outputs}, as in './board.sh {model} {inputs} {outputs}'. --device and --precision are then "
            "only for the report, and --layout, --dtype and --quantize are the device's alone.",
            "COMMAND",
            _command_line,
        ),
    ]
    run_portion: Annotated[
        int,
        Option(
            "The most inputs and outputs for one call, beyond one batch.", "MB", whole_number(0), default=128
        ),
    ]
    run_time_limit: Annotated[float, Option("For one call.", "SECONDS", _TIME_LIMIT, default=600.0)]
    output_dtype: Annotated[Settings, Option("As score's --dtype.", "[NAME=]TYPE", many=True)]
    output_shape: Annotated[Settings, Option("As score's --shape.", "[NAME=]SIDES", many=True)]
    dequantize: Annotated[Settings, Option("As score's.", "[NAME=]SCALE,ZERO_POINT", many=True)]
    classes: Annotated[int, Option("As score's.", "N", whole_number(2))]


class MeasureKeywords(TypedDict, total=False):
    """How it is measured"""

    batch_size: Annotated[
        int | Sequence[int], Option("Such as 1,8,64.", "N[,N...]", _BATCH_SIZES, shown_default="the set's")
    ]
    time_budget: Annotated[float, Option("For timing each batch size.", "SECONDS", _BUDGET, default=5.0)]
    allow_mismatch: Annotated[bool, Option("Run although normalisation or channel order differs.")]
    stream: Annotated[bool, Option("Feed a dataset's tensors to the model, and write no batches.")]


class LabelKeywords(TypedDict, total=False):
    labels: Annotated[
        AnyPath,
        Option(
            "A list of the images and their labels, such as val.txt or a CSV file. For boxes: COCO's JSON, "
            "YOLO's data.yaml, or a folder of YOLO's text or VOC's XML. For masks or target pictures: their "
            "folder, or a list of pairs.",
            "PATH",
            path,
            shown_default="the class folders",
        ),
    ]
    class_map: Annotated[
        AnyPath,
        Option(
            "auto follows the model's own names, and gives WordNet ids their ImageNet-1k indices; folders "
            "numbers the classes from 0 as timm does; a file lists them in the model's order. For masks: "
            "cityscapes, binary for 0 and 255, or a file of values and their classes.",
            "auto|folders|FILE",
            _class_map,
            default="auto",
        ),
    ]
    label_offset: Annotated[
        int,
        Option(
            "Added to every label: -1 for a list that counts from 1, 0 to confirm its numbers, 1 for a model "
            "with a background class.",
            "N",
            whole_number(-_LARGEST_LABEL_OFFSET, _LARGEST_LABEL_OFFSET),
        ),
    ]
    ignore_index: Annotated[
        int,
        Option("The value in masks that does not count.", "N", whole_number(0, 65_535), shown_default="255"),
    ]
    file_column: Annotated[
        str | int, Option("The column of files: its title, or its number from 1.", "COLUMN")
    ]
    label_column: Annotated[
        str | int, Option("The column of labels: its title, or its number from 1.", "COLUMN")
    ]
    where: Annotated[
        Settings,
        Option(
            "Take only these rows. Repeat it for another column, or another value of the same.",
            "COLUMN=VALUE",
            _condition,
            many=True,
        ),
    ]


class DatasetKeywords(LabelKeywords, total=False):
    """The dataset and its labels"""

    split: Annotated[
        str,
        Option(
            "Which shards, which folder in an archive, or which split of YOLO's or VOC's labels. For CIFAR: "
            "test, the default, or train.",
            "NAME",
        ),
    ]
    cifar_labels: Annotated[
        LabelKind, Option("CIFAR-100's 100 fine classes, or its 20 coarse ones.", shown_default="fine")
    ]


class SourceKeywords(DatasetKeywords, total=False):
    """An OpenMMLab config, and videos"""

    config: Annotated[str, Option(metavar="CONFIG")]
    task: Annotated[
        Literal["segmentation", "image"],
        Option(
            "Whether --labels are masks or target pictures.", shown_default="pictures, if in many colours"
        ),
    ]
    cfg_options: _CfgOptions
    phase: Annotated[
        Literal["train", "test", "val"],
        Option("Which of a config's datasets to check.", shown_default="train"),
    ]
    ann_file: Annotated[
        AnyPath,
        Option(
            "The list of videos and labels, for an mmaction2 config.",
            "FILE",
            path,
            shown_default="the config's",
        ),
    ]
    data_root: Annotated[
        AnyPath, Option("Where the names in that list begin.", "FOLDER", path, shown_default="the config's")
    ]
    time_limit: Annotated[
        float,
        Option(
            "A video that takes longer to decode is broken. Waiting for the output's disk does not count.",
            "SECONDS",
            _TIME_LIMIT,
            shown_default=f"{DEFAULT_TIME_LIMIT_S:g}",
        ),
    ]


class SubsetKeywords(TypedDict, total=False):
    """A part of the dataset"""

    limit: Annotated[
        int,
        Option(
            "Take N samples: one from each class, then in proportion to the classes' sizes.",
            "N",
            whole_number(1),
        ),
    ]
    per_class: Annotated[int, Option("Take N samples of each class.", "N", whole_number(1))]
    seed: Annotated[
        int,
        Option(
            "Which samples --limit and --per-class take.", "N", whole_number(0, 2**32 - 1), shown_default="0"
        ),
    ]


class CallKeywords(TypedDict, total=False):
    accept: Annotated[
        str | Sequence[str],
        Option(
            "Go on despite the doubt of this name, which an error gave. Results record it. May be repeated.",
            "NAME",
            many=True,
        ),
    ]
    verbose: bool


class _RunKeywords(
    BackendKeywords,
    CommandKeywords,
    MeasureKeywords,
    DatasetKeywords,
    SubsetKeywords,
    CallKeywords,
    total=False,
):
    pass


class BenchKeywords(_RunKeywords, ModelKeywords, DecoderKeywords, total=False):
    out: Annotated[
        AnyPath, Option("The run folder.", "RUN", path, shown_default="WORK_DIR/runs/NAME", short="-o")
    ]
    work_dir: Annotated[AnyPath, Option("Where runs and a dataset's batches go.", "DIR", path, Path("out"))]
    task: _Task
    convert: Annotated[
        bool,
        Option("Give the model the set's values in its own layout and type, as a TFLite file always gets."),
    ]
    scenario: Annotated[
        Literal["single-stream", "multi-stream", "server", "offline"],
        Option("Measure under load too, with MLCommons' LoadGen."),
    ]
    max_latency: Annotated[
        float,
        Option(
            "For --scenario server: find the highest rate at which 99% of the queries take at most this.",
            "MS",
            _NUMBER,
        ),
    ]


class CompareKeywords(GateKeywords, CallKeywords, total=False):
    out: Annotated[AnyPath, Option("Write the report and the changed samples here.", "DIR", path, short="-o")]


class _JudgingKeywords(GateKeywords, WeightsKeywords, RecipeKeywords, TwoDecoderKeywords, total=False):
    stop_early: Annotated[
        bool, Option("Take the samples in a random order, by --seed, and end once the verdict is certain.")
    ]
    on_error: Annotated[
        Literal["stop", "skip"],
        Option("Stop at broken samples, or leave them out and record them.", default="stop"),
    ]


class ValidateKeywords(_JudgingKeywords, _RunKeywords, total=False):
    out: Annotated[
        AnyPath,
        Option(
            "Gets the batches, both runs and the comparison.", "DIR", path, Path("out/validate"), short="-o"
        ),
    ]


class TuneKeywords(
    _JudgingKeywords,
    _SessionKeywords,
    MeasureKeywords,
    DatasetKeywords,
    SubsetKeywords,
    CallKeywords,
    total=False,
):
    backend: Annotated[
        str | Sequence[str],
        Option("Try only these.", "NAME[,NAME...]", _some_of(BACKENDS), shown_default="all that are at hand"),
    ]
    precision: Annotated[
        str | Sequence[str],
        Option(
            f"Try only these, of {', '.join(PRECISIONS)}.",
            "NAME[,NAME...]",
            _some_of(PRECISIONS),
            shown_default="all that the device computes in",
        ),
    ]
    out: Annotated[
        AnyPath,
        Option("Gets the models, their runs and the page.", "DIR", path, Path("out/tune"), short="-o"),
    ]
