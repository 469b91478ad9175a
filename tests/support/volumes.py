"""Mounts a volume for a test, where the user may."""

import contextlib
import subprocess

import pytest


@contextlib.contextmanager
def mounted(*arguments):
    if subprocess.run(["mount", *arguments], capture_output=True).returncode:
        pytest.skip("this user cannot mount")
    try:
        yield
    finally:
        subprocess.run(["umount", arguments[-1]], check=True)
