"""Runs the real command, and kills it with SIGKILL at an exact moment: python kills.py EVENTS NUMBER TEXT ARGUMENT…"""

import itertools
import os
import runpy
import signal
import sys

CHANGES = "os.mkdir,os.link,os.rename,os.remove,os.rmdir,os.chmod"


def killed_at(events, number, text=""):
    """A program that dies just before the audit event of that number, of those with this text in their arguments."""
    return [sys.executable, "-P", __file__, events, str(number), str(text)]


def main():
    def count(event, arguments):
        if event in events.split(",") and text in str(arguments) and next(seen) == int(number):
            os.kill(os.getpid(), signal.SIGKILL)

    events, number, text = sys.argv[1:4]
    del sys.argv[1:4]
    seen = itertools.count(1)
    sys.addaudithook(count)
    runpy.run_module("modelkiln", run_name="__main__")


if __name__ == "__main__":
    main()
