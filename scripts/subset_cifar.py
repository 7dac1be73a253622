"""Write a class-balanced subset of CIFAR-10 or CIFAR-100 as pickles."""

from pathlib import Path

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import source_options
from binfeed.cli.options import PATH, SEED, accept_option
from binfeed.core.text import counted, printable, shell_word
from binfeed.data.sources.options import SourceOptions


@click.command(
    cls=Command,
    example="binfeed subset-cifar --input_dir cifar-10-batches-py -o out/subset --chunk_size 100",
    help=__doc__,
)
@click.option(
    "--input_dir",
    "--input-dir",
    "source",
    type=PATH,
    default="./cifar-10-batches-py",
    help="CIFAR's folder or .tar.gz.",
)
@click.option(
    "-o",
    "--out",
    "--output_dir",
    "--output-dir",
    "out",
    type=PATH,
    default="./pickle-cifar-10",
    help="Gets a data_batch_I.pkl for each class.",
)
@click.option(
    "--chunk_size",
    "--chunk-size",
    type=click.IntRange(min=1),
    default=100,
    metavar="N",
    help="Images of each class, and rows of each file.",
)
@click.option("--seed", type=SEED, default=0, metavar="S", help="Decides the images' order.")
@source_options(
    "split",
    "cifar_labels",
    split={"shown_default": "train", "metavar": "train|test", "help": "Which images to take."},
)
@accept_option
def main(source: Path, out: Path, chunk_size: int, seed: int, source_options: SourceOptions) -> None:
    from binfeed.commands.subset_cifar import subset_cifar
    from binfeed.data.images.cifar.archive import cifar_split
    from binfeed.recipes.catalog import cifar_recipe_name

    split, kind = cifar_split(source_options.split), source_options.cifar_labels
    subset = subset_cifar(source, out, chunk_size=chunk_size, seed=seed, split=split, kind=kind)
    files = len(subset.stamp.class_names)
    say(
        f"{counted(files * chunk_size, subset.noun)}, {chunk_size:,} of each class -> "
        f"{counted(files, 'file')} of {counted(chunk_size, 'row')} in {printable(out)} (seed {seed})"
    )
    if subset.removed:
        say(f"Removed {counted(subset.removed, 'file')} of an earlier subset.")
    if subset.is_beside_source:
        say("That folder is still read as the whole dataset. To use the subset, give -o another.")
        return
    recipe = cifar_recipe_name(subset.stamp.dataset)
    flags = f"-o out/{recipe} --recipe {recipe} --batch-size 100"
    say(f"Next: binfeed preprocess-images {shell_word(out)} {flags}")


if __name__ == "__main__":
    main()
