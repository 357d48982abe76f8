"""Tests the docs: their commands run as written, their links resolve, and their flags exist."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.docs import BLOCK, DOCS, assert_output_matches
from harness.models import SMOL, real_model
from harness.server import TIMEOUT, Server, isolated_environment, lorabay

ROOT = Path(__file__).parents[1]
GUIDES = ["customers", "memory", "qlora", "release", "training", "troubleshooting"]


def run_page(page, directory):
    """Runs each `sh` and `python` block of a page.

    A `text` block is the expected output of the block before it, where … matches anything.
    A server runs until the next one starts.
    """
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "NO_PROXY": "*"}
    url = ""
    output = ""
    with ExitStack() as running:
        for language, code in BLOCK.findall(page.read_text()):
            code = code.replace("http://localhost:3000", url)
            if language == "text":
                assert_output_matches(code, output)
            elif code.startswith("lorabay serve"):
                running.close()
                flags = shlex.split(code.replace("\\\n", ""))[2:]
                url = running.enter_context(Server(None, *flags, cwd=directory)).url
            else:
                program = {"sh": ["bash", "-eo", "pipefail"], "python": [sys.executable]}[language]
                run = subprocess.run(
                    [*program, "-c", code],
                    env=isolated_environment(LORABAY_URL=url, **variables),
                    cwd=directory,
                    capture_output=True,
                    text=True,
                    timeout=TIMEOUT,
                )
                assert run.returncode == 0, f"{code}\n{run.stderr}"
                output = run.stdout


@pytest.fixture(scope="module")
def tutorial_dir(tmp_path_factory):
    """Runs the tutorial in a directory where the model's id is a path, as servers reach no Hub."""
    directory = tmp_path_factory.mktemp("tutorial")
    (directory / SMOL).parent.mkdir()
    (directory / SMOL).symlink_to(real_model(SMOL))
    run_page(DOCS / "tutorial.md", directory)
    return directory


@pytest.mark.real_model
@pytest.mark.slow
@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_runs_after_the_tutorial(tutorial_dir, name):
    page = DOCS / "guides" / f"{name}.md"
    assert "```text" in page.read_text()
    run_page(page, tutorial_dir)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves_and_the_readme_links_every_page():
    """MkDocs checks the site, and this checks the pages as the repository shows them."""
    readme = ROOT / "README.md"
    pages = list(DOCS.rglob("*.md"))
    linked = set()
    for page in [readme, ROOT / "CHANGELOG.md", *pages]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, link)
            if page == readme:
                linked.add(target)
    assert set(pages) - linked == {DOCS / "index.md"}


def test_the_tables_of_flags_agree_with_the_help():
    entries = re.split(r"\n {2,6}(?:-\w, )?(?=--)", lorabay("serve", "--help").stdout)[1:]
    help_by_flag = {re.match(r"[a-z-]+", entry)[0]: " ".join(entry.split()) for entry in entries}
    del help_by_flag["--help"], help_by_flag["--version"]

    documented = set()
    pages = "\n".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    tables = re.findall(r"\n\| Flag \| Default \|.*\n.*\n((?:\|.*\n)+)", pages)
    for row in "".join(tables).splitlines():
        names, defaults = row.split("|")[1:3]
        defaults = re.sub(r"`|,", "", defaults).split()
        for flag, dagger in re.findall(r"`(--[a-z-]+)[^`]*`( †)?", names):
            documented.add(flag)
            variable = flag[2:].upper().replace("-", "_")
            # A dagger marks the flags that an environment variable can set.
            assert (f"[env: {variable}=" in help_by_flag[flag]) == bool(dagger), flag
            if default := re.search(r"\[default: ([^\s-]+)\]", help_by_flag[flag]):
                assert default[1] in defaults, flag
    assert documented == help_by_flag.keys()
