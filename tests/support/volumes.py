"""Mounts a volume for a test, where the user may."""

import contextlib
import shutil
import subprocess
import tempfile

import pytest


def can_mount():
    if not shutil.which("mount"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True).returncode:
            return False
        subprocess.run(["umount", folder], check=True)
    return True


@contextlib.contextmanager
def mounted(*arguments):
    """A test that uses this is marked `mounts`."""
    if subprocess.run(["mount", *arguments], capture_output=True).returncode:
        pytest.skip("this user cannot mount")
    try:
        yield
    finally:
        subprocess.run(["umount", arguments[-1]], check=True)
