"""Fills a directory with all that `make verify-gpu` needs beside PyTorch.

To rehearse a bundle with the oldest supported PyTorch and Triton, install torch 2.11.0, triton
3.6.0, `numpy<2.3`, scipy, pillow and grpcio in a new environment. That Triton's interpreter fails
on NumPy 2.5. Then run `make verify-gpu` in the bundle, with `PYTHON` set to that environment's
Python and `ARGS="--tiny --minutes 30 --models dense"`.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.gpu.bundle import CHECKPOINTS, MANIFEST, ROOT, VLLM_KERNELS, WHEELS, commit
from harness.models import tiny_model
from harness.quantized import FORMATS, SIZES, quantize

_ALWAYS_INSTALLED = ("torch", "triton")
# These are large, and most machines with PyTorch have them.
_USUALLY_INSTALLED = ("grpcio", "numpy", "pillow", "scipy")
# No stage downloads anything, or quantises with bitsandbytes.
_UNUSED = ("bitsandbytes", "boto3", "hf-xet")
_TESTS = (
    "Makefile",
    "conftest.py",
    "pyproject.toml",
    "benchmarks",
    "integration-tests/harness",
    "integration-tests/test_gpu.py",
    "server/tests/conftest.py",
    "server/tests/backends",
)
_GLIBC_MINORS = range(17, 29)  # those of the wheels that PyTorch's own would run beside


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-bundle ARGS=")
    add = parser.add_argument
    add("--directory", type=Path, default=Path("gpu-bundle"))
    add("--python-version", default="3.12", help="that of the machine with the GPU")
    add("--everything", action="store_true", help=f"adds {', '.join(_USUALLY_INSTALLED)}")
    arguments = parser.parse_args()
    bundle = arguments.directory.absolute()
    if bundle.exists() and any(bundle.iterdir()) and not (bundle / MANIFEST).exists():
        parser.error(f"{bundle} holds files, and is no earlier bundle")

    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        content = scratch / "bundle"
        excluded = [*_ALWAYS_INSTALLED, *_UNUSED]
        excluded += [] if arguments.everything else _USUALLY_INSTALLED
        _download_wheels(content / WHEELS, arguments.python_version, excluded, scratch)
        _run(
            "maturin",
            "build",
            "--release",
            "--locked",
            "-i",
            sys.executable,
            "-o",
            content / WHEELS,
        )
        _write_checkpoints(content / CHECKPOINTS, scratch)
        _copy_tests(content)
        if vllm_kernels := os.environ.get("VLLM_KERNELS"):
            shutil.copytree(vllm_kernels, content / VLLM_KERNELS)
        wheels = sorted(wheel.name for wheel in (content / WHEELS).iterdir())
        manifest = {"commit": commit(), "python": arguments.python_version, "wheels": wheels}
        (content / MANIFEST).write_text(json.dumps(manifest, indent=1))
        shutil.rmtree(bundle, ignore_errors=True)
        shutil.move(content, bundle)
    size = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
    print(f"{bundle} has {size / 2**20:.0f} MiB, for Python {arguments.python_version}")


def _download_wheels(directory: Path, python: str, excluded: list[str], scratch: Path) -> None:
    excludes = scratch / "excludes.txt"
    excludes.write_text("\n".join(excluded))
    pins = scratch / "requirements.txt"
    machine = platform.machine()
    _run(
        *("uv", "pip", "compile", "--quiet", "pyproject.toml", "--group", "gpu-tests"),
        *("--python-version", python, "--python-platform", f"{machine}-manylinux_2_28"),
        *("--excludes", excludes, "--output-file", pins),
    )
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    _run(
        *("pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"),
        *("--only-binary", ":all:", "--python-version", python),
        *(f"--platform={tag}_{machine}" for tag in tags),
        *("--requirement", pins, "--dest", directory),
    )


def _write_checkpoints(file: Path, scratch: Path) -> None:
    """Has each format's own library quantise a tiny model, and read its weights back."""
    original = tiny_model(scratch / "original", **SIZES)
    with tarfile.open(file, "w:xz") as archive:
        for name, write in FORMATS.items():
            for directory in quantize(write, original, scratch / name):
                archive.add(directory, f"{name}/{directory.name}")


def _copy_tests(directory: Path) -> None:
    for name in _TESTS:
        target = directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, target)


def _run(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
