"""The README and docs/: links lead somewhere, commands exist, and the reference is up to date."""

import re
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote

import click
import pytest

from binfeed.cli.main import main
from tests.support.command_reference import PAGE as REFERENCE
from tests.support.command_reference import REGENERATE, reference
from tests.support.manual import CHECKOUT, anchors, commands, links

PAGES = [CHECKOUT / name for name in ("README.md", "CHANGELOG.md", "data/README.md")]
PAGES += sorted(CHECKOUT.glob("docs/*.md"))
MAKEFILES = "\n".join(path.read_text() for path in (CHECKOUT / "Makefile", *CHECKOUT.glob("make/*.mk")))
TARGETS = set(re.findall(r"^([a-z-]+):.*## ", MAKEFILES, re.MULTILINE))
VARIABLES = set(re.findall(r"^#: (\w+)", MAKEFILES, re.MULTILINE))
ADDED_BY_THE_READER = "my-task"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))


def dead_links(page):
    for link in links(page.read_text()):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            yield link


def binfeed_fault(words, whole):
    """A command within a sentence need not be `whole`: it may leave out values and arguments."""
    if not words or words[0] in ("--help", "--version", ADDED_BY_THE_READER):
        return None
    command = main.get_command(click.Context(main), words[0])
    if command is None:
        return "no such command"
    flags = {
        "-h",
        "--help",
        *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts)),
    }
    if unknown := [word for word in words if re.match("--?[a-z]", word) and word.split("=")[0] not in flags]:
        return f"no option {unknown[0]}"
    if whole and "--help" not in words:
        try:
            command.make_context(words[0], words[1:])
        except click.UsageError as error:
            return error.format_message()
    return None


def make_fault(words, whole):
    targets = [word for word in words if "=" not in word and not word.startswith("-") and word != "..."]
    settings = dict(word.split("=", 1) for word in words if "=" in word)
    unknown = [
        name for name in settings if name not in VARIABLES and not name.startswith(("CK_", "BINFEED_"))
    ]
    if unknown := unknown or [target for target in targets if target not in TARGETS]:
        return f"no {unknown[0]}"
    if targets and main.get_command(click.Context(main), targets[-1]):
        return binfeed_fault([targets[-1], *settings.get("ARGS", "").split()], whole=False)
    return None


def faulty_commands(text):
    checks = {"binfeed": binfeed_fault, "make": make_fault}
    return [
        (" ".join(words), fault)
        for words, whole in commands(text)
        if (fault := checks[words[0]](words[1:], whole))
    ]


@each_page
def test_every_link_resolves(page):
    assert list(dead_links(page)) == []


@each_page
def test_every_command_parses(page):
    assert faulty_commands(page.read_text()) == []


def test_the_readme_leads_to_every_page():
    linked = {CHECKOUT / link.partition("#")[0] for link in links(PAGES[0].read_text())}
    assert set(CHECKOUT.glob("docs/*.md")) <= linked


def test_the_page_on_doubts_lists_every_name_that_accept_takes():
    raised = set()
    for path in CHECKOUT.glob("common/binfeed/**/*.py"):
        for name in re.findall(r'\b(?:doubt|withhold)\(\s*("[a-z-]+"|[A-Z_]+),', path.read_text()):
            module = ".".join(path.relative_to(CHECKOUT / "common").with_suffix("").parts)
            raised.add(name.strip('"') if '"' in name else getattr(import_module(module), name))
    assert raised == set(
        re.findall(r"^\| `([a-z-]+)`", (CHECKOUT / "docs/doubts.md").read_text(), re.MULTILINE)
    )


def test_the_command_reference_is_up_to_date():
    assert REFERENCE.read_text() == reference(), f"A command's help has changed. Run: {REGENERATE}"


def test_the_reference_lists_a_shared_option_once():
    size = click.Option(["--size"], default=3, show_default=True, help="Rows <a>.")
    copy = click.Command("copy", help="Copy.", params=[click.Argument(["src"]), size])
    own_size = click.Option(["--size"], required=True, help="Bytes.")
    group = click.Group(
        commands=[
            copy,
            click.Command("cut", help="Cut.", params=[own_size, click.Option(["--secret"], hidden=True)]),
            click.Command("move", help="Move.", params=[size]),
        ]
    )
    assert reference(group).partition("## ")[2].split("\n\n") == [
        *("copy", "`binfeed copy SRC`: Copy.", "[Shared](#shared-options): `--size`."),
        *("## cut", "`binfeed cut`: Cut.", "- `--size TEXT` Bytes. Required."),
        *("## move", "`binfeed move`: Move.", "[Shared](#shared-options): `--size`."),
        *("## Shared options", "For copy, move:", "- `--size INTEGER` Rows \\<a>. [3]\n"),
    ]


def test_the_reference_gives_a_commands_own_default():
    section = reference().partition("## preprocess-video")[2].partition("## ")[0]
    assert re.search(r"^- `--tail .* \[short\]$", section, re.MULTILINE)


def test_dead_links_are_found():
    Path("a.md").write_text("# The `bench` run, again\n```sh\n# Comment\n```\n")
    page = Path("b.md")
    page.write_text("[a](a.md#the-bench-run-again) [b\nc](a.md#comment) [d](#none) [e](no.md) `[f](code)`")
    assert list(dead_links(page)) == ["a.md#comment", "#none", "no.md"]


@pytest.mark.parametrize(
    "text",
    [
        "Run `binfeed bnech`.",
        "Run `binfeed bench\nSET --modle m`.",
        "```sh\nX=1 .venv/bin/binfeed bench set \\\n  --backend tpu  # it's wrong\n```",
        "```console\n$ cd x && binfeed rebatch set\n```",
        "Run `make bnech`.",
        "```sh\nmake bench MODLE=m\n```",
        '```sh\nmake bench ARGS="--modle m"\n```',
    ],
)
def test_faulty_commands_are_found(text):
    assert len(faulty_commands(text)) == 1
