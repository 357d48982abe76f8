"""Finds the external programs that only some tests need."""

import os
import shutil
import subprocess

import pytest

from harness.hosts import UNSHARE


def installed(*names):
    """Returns the path of the first program found. Without one the test skips, or fails in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    _give_up(f"{names[0]} is not installed")


def require_hosts():
    """Skips the test where `harness.hosts` cannot make its namespaces, or fails it in CI."""
    for program in ("ip", "ss", "unshare", "nsenter", "curl"):
        installed(program)
    if subprocess.run([*UNSHARE, "--map-root-user", "true"]).returncode:
        _give_up("namespaces cannot be made here")


def _give_up(reason):
    give_up = pytest.fail if os.environ.get("LORABAY_REQUIRE_PROGRAMS") else pytest.skip
    give_up(reason)


def with_tmpfs(variable, size):
    """Returns a command prefix that mounts a private tmpfs at the path in an environment variable.

    Skips the test where that is not permitted.
    """
    script = f'mount -t tmpfs -o size={size} tmpfs "${variable}" && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    if subprocess.run([*prefix, "true"], env=os.environ | {variable: "/tmp"}).returncode:
        pytest.skip("a small file system cannot be mounted here")
    return prefix
