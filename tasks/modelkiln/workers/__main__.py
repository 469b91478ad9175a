"""Runs the request in FOLDER through worker NAME: python -m modelkiln.workers NAME FOLDER"""

import contextlib
import importlib
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from modelkiln import progress
from modelkiln.errors import KilnError, explain
from modelkiln.launch import REQUEST


def _die_with_parent() -> None:
    # The parent holds the other end of stdin, which closes however the parent ends.
    while os.read(0, 1):
        pass
    if os.name == "posix":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _supervise() -> None:
    """Returns in a fork. The watcher needs a process of its own: a compiler may hold the GIL for minutes."""
    child = os.fork() if os.name == "posix" else None
    if child == 0:
        return
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if child is not None:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(128 - code if code < 0 else code)


def _work(name: str, folder: Path) -> dict[str, Any]:
    try:
        request = pickle.loads((folder / REQUEST).read_bytes())
        return {"result": importlib.import_module(f"modelkiln.workers.{name}").run(request, folder)}
    except Exception as error:
        if isinstance(error, KilnError) or (isinstance(error, OSError) and error.errno):
            return {"error": str(explain(error))}
        if isinstance(error, MemoryError):
            return {"error": "It ran out of memory. Close other programs, or use a machine with more."}
        with contextlib.suppress(OSError):
            traceback.print_exc()
        lines = str(error).strip().splitlines()
        return {
            "error": f"It failed with {type(error).__name__}: {lines[0] if lines else ''}",
            "unexpected": True,
        }


def main() -> NoReturn:
    _supervise()
    # The reply goes down a pipe, which works on a full disk. What libraries print goes to the log.
    pipe, one_at_a_time = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)

    def send(message: dict[str, Any]) -> None:
        with one_at_a_time:
            print(json.dumps(message), file=pipe, flush=True)

    with progress.sent_to(lambda event: send({"progress" if isinstance(event, progress.Update) else "message": event})):
        send(_work(sys.argv[1], Path(sys.argv[2])))
    sys.stdout.flush()
    # Unloading torch takes a second and gains nothing.
    os._exit(0)


main()
