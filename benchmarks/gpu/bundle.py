"""Unpacks the directory that `make gpu-bundle` fills. It needs no pip, and installs nothing."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]  # a checkout, or the bundle's own copy of its tests
MANIFEST = "manifest.json"
WHEELS = "wheels"
CHECKPOINTS = "checkpoints.tar.xz"
VLLM_KERNELS = "vllm-kernels"
_EXTENSION = "lorabay/_native.abi3.so"


class BundleError(Exception):
    """The bundle cannot be used on this machine."""


def commit() -> str:
    """Returns the commit of the code that runs, with "-dirty" if that has changes."""
    if (ROOT / MANIFEST).exists():
        return str(json.loads((ROOT / MANIFEST).read_text())["commit"])
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()
    return "unknown"


def unpack(bundle: Path, scratch: Path, environment: dict[str, str]) -> dict[str, str]:
    """Unpacks the packages and the checkpoints, and returns the variables that lead to them.

    A checkout's own Python code comes first, so a kernel can be edited without a new bundle."""
    packages = scratch / "packages"
    checkpoints = scratch / "checkpoints"
    try:
        manifest = json.loads((bundle / MANIFEST).read_text())
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        if manifest["python"] != python:
            raise BundleError(
                f"the bundle is for Python {manifest['python']}, and this is {python}; "
                f'make another with ARGS="--python-version {python}"'
            )
        for name in manifest["wheels"]:
            with zipfile.ZipFile(bundle / WHEELS / name) as wheel:
                wheel.extractall(packages)
        with tarfile.open(bundle / CHECKPOINTS) as archive:
            archive.extractall(checkpoints, filter="data")
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise BundleError(
            f"{bundle} is no whole bundle; run `make gpu-bundle` ({error})"
        ) from error

    extension = ROOT / "server" / _EXTENSION
    if extension.parent.is_dir() and not extension.exists():
        extension.write_bytes((packages / _EXTENSION).read_bytes())
    variables = {
        "PYTHONPATH": f"{environment['PYTHONPATH']}{os.pathsep}{packages}",
        "PREPARED_CHECKPOINTS": str(checkpoints),
    }
    if (bundle / VLLM_KERNELS).exists():
        variables["VLLM_KERNELS"] = str((bundle / VLLM_KERNELS).absolute())
    return variables
