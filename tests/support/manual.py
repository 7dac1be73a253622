"""What a Markdown page of the manual links to, and the commands that it shows."""

import re
import shlex
from itertools import dropwhile, groupby
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent.parent

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
_SPAN = re.compile(r"`([^`]+)`")
_PROGRAM = re.compile(r"(?:^|[\s/])(?:binfeed|make) ")


def links(text):
    """The relative ones."""
    prose = _SPAN.sub("code", _BLOCK.sub("", text))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if not re.match(r"\w+:", link)]


def anchors(text):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.+)$", _BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def shell_lines(text):
    """The lines of `sh` blocks, and those after a prompt in other blocks."""
    for language, block in _BLOCK.findall(text):
        for line in block.replace("\\\n", " ").splitlines():
            if language in ("sh", "bash") or line.startswith("$ "):
                yield line.removeprefix("$ ")


def commands(text):
    """The words of each binfeed or make command, and whether it stands in a block."""
    spans = [(" ".join(span.split()), False) for span in _SPAN.findall(_BLOCK.sub("", text))]
    for line, in_block in [*((line, True) for line in shell_lines(text)), *spans]:
        if not _PROGRAM.search(line):
            continue
        lexer = shlex.shlex(line.replace("$SLURM_ARRAY_TASK_ID", "0"), posix=True, punctuation_chars="&|;>")
        lexer.whitespace_split = True
        for _, group in groupby(lexer, lambda word: word in ("&", "&&", "|", "||", ";", ">", ">>")):
            words = list(dropwhile(lambda word: re.match(r"\w+=|(do|if|then)$", word), group))
            if words and (program := words[0].removeprefix(".venv/bin/")) in ("binfeed", "make"):
                yield [program, *words[1:]], in_block
