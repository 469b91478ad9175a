"""Takes earlier commits of this repository out of its history."""

import io
import subprocess
import sys
import tarfile

import pytest

from support.workspace import CHECKOUT, Workspace

FIRST_RELEASE, SECOND_RELEASE = "e37d286", "5f5f35f"


def checked_out(made_once, commit):
    """Returns a folder that holds the files of a commit."""

    def write(folder):
        archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"this is not a clone that has the commit {commit}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(folder, filter="data")

    return made_once(f"commit-{commit}", write)


def last_commit_of(file):
    """Returns the commit that last changed a file, or nothing outside a clone."""
    command = ["git", "log", "-1", "--format=%H", "--", file]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()


def at(folder, release=None):
    """A project with a user cache of its own, run by the release or by today's code."""
    workspace = Workspace(folder)
    workspace.env["MODELKILN_CACHE_DIR"] = folder / "cache"
    if release:
        workspace.program, workspace.env["PYTHONPATH"] = [sys.executable, "-m", "modelkiln"], release / "tasks"
    return workspace
