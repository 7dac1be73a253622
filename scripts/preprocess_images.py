"""Turn images in a folder, archives, parquet or CIFAR into a batch set, by a recipe or a config."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import DATASET, gathered_options, source_options
from binfeed.cli.options import BATCH_SIZE, PATH, accept_option, tuned_option, write_options
from binfeed.cli.summary import set_summary
from binfeed.commands.keywords import RecipeKeywords
from binfeed.commands.settings import RecipeChoice, Values, recipe_choice_of
from binfeed.core.options import declared, flag_of
from binfeed.core.text import printable
from binfeed.data.sources.options import SourceOptions

_CONFIG_HELP = (
    "An mmpretrain config, by path or shipped name, whose validation set and pipeline are used. "
    "SRC then replaces its data_root, and may be left out."
)


def _recipe(values: Values) -> RecipeChoice:
    for name in (*declared(RecipeKeywords), "tuned") if values["config"] is not None else ():
        if values[name] is not None:
            flag = "--tuned/--plain" if name == "tuned" else flag_of(name)
            raise click.UsageError(
                f"{flag} does not go with --config, which decides every step. "
                "Change the config with --cfg-options."
            )
    if values["file_format"] == "ck" and values["layout"] == "nchw":
        raise click.UsageError("CK's files are always height x width x channels. Leave --layout out.")
    return recipe_choice_of(values)


@click.command(
    cls=Command,
    example="binfeed preprocess-images /data/val -o out/val --recipe resnet50 --batch-size 16",
    help=__doc__,
)
@click.argument("target", metavar="[SRC]", required=False, type=PATH)
@click.option("-o", "--out", required=True, type=PATH, help="The set's folder.")
@click.option("--batch-size", type=BATCH_SIZE, default=1, metavar="N", help="Images in each file.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["bin", "npy", "ck"]),
    default="bin",
    help="bin is raw, and npy NumPy's. ck is Collective Knowledge's layout: a .rgb8 or .rgbf32 file an "
    "image, and their lists.",
)
@click.option("--input-list", type=PATH, metavar="FILE", help="Also list the files, for Qualcomm's tools.")
@source_options("config", "cfg_options", *DATASET, "task", config={"help": _CONFIG_HELP})
@gathered_options("recipe", _recipe, RecipeKeywords, recipe={"shown_default": "resnet50, or CIFAR's own"})
@tuned_option
@write_options
@accept_option
def main(
    target: Path | None,
    out: Path,
    input_list: Path | None,
    source_options: SourceOptions,
    recipe: RecipeChoice,
    **choices: Any,
) -> None:
    from binfeed.commands.preprocess import preprocess
    from binfeed.commands.sources import open_source
    from binfeed.runtime.vendors.qualcomm import check_input_list, write_input_list

    if source_options.config is None and source_options.cfg_options:
        raise click.UsageError("--cfg-options changes an mmpretrain config. Give one as --config.")
    if source_options.config is None and target is None:
        raise click.UsageError("Give SRC, such as a folder of images, or an mmpretrain config as --config.")
    if input_list and choices["file_format"] == "npy":
        raise click.UsageError(
            "--input-list is for Qualcomm's tools, which read raw files. Leave --format out."
        )
    if input_list:
        check_input_list(input_list, out)
    source = open_source(target, source_options)
    if source.command != "preprocess-images":
        raise click.UsageError(f"{printable(source.name)} is {source.kind}. Give it to {source.command}.")
    result = preprocess(source, out, recipe=recipe.recipe_for(source), **choices)
    if input_list:
        write_input_list(input_list, result.written)
    say(set_summary(result))


if __name__ == "__main__":
    main()
