"""Turns a command's failures into one line and an exit code, whatever its streams and its folder are."""

import contextlib
import io
import os
import signal
import sqlite3
import sys
from collections.abc import Callable
from typing import Any

from modelkiln.errors import KilnError, explain

TASK_FAILED, BAD_INPUT = 1, 3


def prepare_streams() -> None:
    """Lets anything be printed: a closed stream takes it unseen, and one that lacks a character escapes it."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def complain(error: object, code: int) -> int:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"ERROR: {error}\n")
    return code


def guarded(command: Callable[[], Any]) -> Any:
    prepare_streams()
    try:
        code = command()
        sys.stdout.flush()
        return code
    except KilnError as error:
        return complain(error, BAD_INPUT)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        return complain(explain(error), BAD_INPUT)
    except sqlite3.Error as error:
        return complain(f"doit cannot save its database ({error}). Free some space and run again.", BAD_INPUT)
    except KeyboardInterrupt:
        return complain("Interrupted. Finished steps are kept.", 128 + signal.SIGINT)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
