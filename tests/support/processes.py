"""Starts builds that a test can hold, watch or kill, and finds what they leave behind."""

import contextlib
import os
import shutil
import signal

import psutil
import pytest

from support.servers import wait_for
from support.workspace import TASK, Result, write_script


def living(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))


class Driver:
    """The real migraphx-driver behind a script that a test can hold at the start, or make misbehave."""

    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "migraphx-driver"
        self.behave("")

    def behave(self, lines):
        real = os.environ.get("MODELKILN_MIGRAPHX_DRIVER") or shutil.which("migraphx-driver")
        write_script(
            self.path,
            f"""if [ "$1" = compile ]; then
    echo >>'{self.folder}/starts'
    while [ -e '{self.folder}/hold' ]; do sleep 0.05; done
    {lines}
fi
exec '{real}' "$@"
""",
        )

    @property
    def starts(self):
        file = self.folder / "starts"
        return file.stat().st_size if file.exists() else 0

    def hold(self):
        (self.folder / "starts").unlink(missing_ok=True)
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)


def start_until_compiling(kiln, driver, *arguments):
    driver.hold()
    process = kiln.start(*arguments)
    wait_for(lambda: driver.starts)
    return process


def leftovers(kiln):
    return list(kiln.folder.rglob(".partial-*"))


class Watch:
    def __init__(self, kiln, *arguments):
        self.kiln, self.process = kiln, kiln.start("watch", "--sett", "0.3", TASK, *arguments)

    def until(self, words):
        """The tasks that ran before a line with these words."""
        text = ""
        for line in self.process.stdout:
            text += line
            if words in line:
                return Result(0, text, "").ran
        pytest.fail(text + self.process.stderr.read())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.result = self.kiln.finish(self.process)
