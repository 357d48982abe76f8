"""Tests that the wheel holds everything that a server needs."""

import ast
import re
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from harness.reference import assert_same_output

ROOT = Path(__file__).parents[1]
# PyTorch and boto3 each pin the version of these that they need.
PINNED_BY_A_DEPENDENCY = {"triton", "botocore"}


def test_every_imported_package_is_a_dependency():
    """The development environment has many more, so no other test would notice a missing one."""

    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [name for extra in project["optional-dependencies"].values() for name in extra]
    declared = set(map(canonical, project["dependencies"] + extras))
    imported = set()
    for file in (ROOT / "server/lorabay").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    imported -= {"lorabay", *sys.stdlib_module_names, *PINNED_BY_A_DEPENDENCY}
    providers = packages_distributions()
    assert not [name for name in imported if declared.isdisjoint(map(canonical, providers[name]))]


@pytest.mark.slow
def test_the_wheel_serves_outside_the_checkout(launch, server, llama, adapter, tmp_path):
    def run(*command):
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)

    python = tmp_path / "venv" / "bin" / "python"
    run(
        "maturin", "build", "--release", "--locked", "--interpreter", sys.executable, "-o", tmp_path
    )
    run("venv", "--without-pip", tmp_path / "venv")
    run("uv", "pip", "install", "--no-deps", "--python", python, *tmp_path.glob("*.whl"))
    # This exposes the dependencies but not the checkout, as nested .pth files are not followed.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    adapter_dir = adapter()
    installed = launch(llama, command=[python.with_name("lorabay")], cwd=tmp_path)
    assert any(str(packages) in region.path for region in installed.shard().memory_maps())
    assert_same_output(
        installed.generate("a fox", adapter_dir), server.generate("a fox", adapter_dir)
    )
    launcher = subprocess.run([python.with_name("lorabay-launcher"), "--help"], capture_output=True)
    assert b"--adapter-memory-fraction" in launcher.stdout
