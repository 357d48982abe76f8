"""Tests that the wheel holds everything that a server needs."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness.reference import assert_same_output


@pytest.mark.slow
def test_the_wheel_serves_outside_the_checkout(launch, server, llama, adapter, tmp_path):
    def run(*command):
        subprocess.run([sys.executable, "-m", *command], cwd=Path(__file__).parents[1], check=True)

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
