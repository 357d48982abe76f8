"""The manual is true: its commands run as written, its links lead somewhere, its flags exist."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.models import SMOL, real_model
from harness.server import TIMEOUT, Server, isolated_environment, lorabay

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GUIDES = ["customers", "memory", "qlora", "training", "troubleshooting"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def follow(page, folder):
    """Runs each `sh` and `python` block. A `text` block is the output of the one before it, with …
    for anything. A server runs until the next one starts."""
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "NO_PROXY": "*"}
    address, output = "", ""
    with ExitStack() as running:
        for language, code in BLOCK.findall(page.read_text()):
            code = code.replace("http://localhost:3000", address)
            if language == "text":
                pattern = ".*".join(re.escape(" ".join(own.split())) for own in code.split("…"))
                assert re.fullmatch(pattern, " ".join(output.split())), output
            elif code.startswith("lorabay serve"):
                running.close()
                flags = shlex.split(code.replace("\\\n", ""))[2:]
                address = running.enter_context(Server(None, *flags, cwd=folder)).url
            else:
                program = {"sh": ["bash", "-eo", "pipefail"], "python": [sys.executable]}[language]
                run = subprocess.run(
                    [*program, "-c", code],
                    env=isolated_environment(LORABAY_URL=address, **variables),
                    cwd=folder,
                    capture_output=True,
                    text=True,
                    timeout=TIMEOUT,
                )
                assert run.returncode == 0, f"{code}\n{run.stderr}"
                output = run.stdout


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory):
    """Its directory, in which the model's id is a path, since servers in tests reach no Hub."""
    folder = tmp_path_factory.mktemp("tutorial")
    (folder / SMOL).parent.mkdir()
    (folder / SMOL).symlink_to(real_model(SMOL))
    follow(DOCS / "tutorial.md", folder)
    return folder


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_can_be_followed_after_the_tutorial(after_the_tutorial, name):
    page = DOCS / "guides" / f"{name}.md"
    assert "```text" in page.read_text()
    follow(page, after_the_tutorial)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_somewhere_and_each_page_is_in_the_readme():
    pages, linked = [ROOT / "README.md", *DOCS.rglob("*.md")], set()
    for page in pages:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, link)
            linked |= {target} if page == pages[0] else set()
    assert set(pages[1:]) <= linked


def test_the_tables_of_flags_agree_with_the_help():
    entries = re.split(r"\n {2,6}(?:-\w, )?(?=--)", lorabay("serve", "--help").stdout)[1:]
    shown = {re.match(r"[a-z-]+", entry)[0]: " ".join(entry.split()) for entry in entries}
    del shown["--help"], shown["--version"]

    documented = set()
    pages = "\n".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    tables = re.findall(r"\n\| (?:Flag|Limit) \| Default \|.*\n.*\n((?:\|.*\n)+)", pages)
    for row in "".join(tables).splitlines():
        names, defaults = row.split("|")[1:3]
        defaults = re.sub(r"`|,", "", defaults).split()
        for flag, dagger in re.findall(r"`(--[a-z-]+)[^`]*`( †)?", names):
            documented.add(flag)
            variable = flag[2:].upper().replace("-", "_")
            assert (f"[env: {variable}=" in shown[flag]) == bool(dagger), flag
            if default := re.search(r"\[default: ([^\s-]+)\]", shown[flag]):
                assert default[1] in defaults, flag
    assert documented == shown.keys()
