"""Runs the request in FOLDER through the `run` of a module: python -m modelkiln.worker MODULE FOLDER"""

import contextlib
import gc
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

from modelkiln.errors import KilnError, explain
from modelkiln.launch import JOB_VARIABLE, REQUEST
from modelkiln.util import progress
from modelkiln.util.wording import one_line


def _die_with_parent() -> None:
    """Has this process and its children end when its parent does, even while a compiler holds the GIL."""
    if sys.platform == "win32":
        from modelkiln.util import windows

        # The parent sees a Ctrl-C only once this process has closed their pipe.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        windows.join_job(os.environ[JOB_VARIABLE])
    elif os.fork() == 0:  # This watcher outlives a worker that Ray kills.
        os.close(1)  # The parent reads it to its end.
        # The parent holds the other end of stdin, which closes however the parent ends.
        while os.read(0, 1):
            pass
        os.killpg(0, signal.SIGKILL)


def _work(module: str, folder: Path) -> dict[str, Any]:
    try:
        request = pickle.loads((folder / REQUEST).read_bytes())
        return {"result": importlib.import_module(module).run(request, folder)}
    except Exception as error:
        if isinstance(error, KilnError) or (isinstance(error, OSError) and error.errno):
            return {"error": str(explain(error))}
        if isinstance(error, MemoryError):
            message = "It ran out of memory. Close other programs, or use a machine with more."
            return {"error": message, "out_of_memory": True}
        with contextlib.suppress(OSError):
            traceback.print_exc()
        cause = one_line(f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]).removesuffix(":")
        advice = "If that does not show what to correct, please report it with the log."
        return {"error": f"It failed with {cause}. {advice}", "unexpected": True}


def main() -> NoReturn:
    _die_with_parent()
    # At its usual threshold, the collector takes a tenth of the time that importing torch and diffusers does.
    gc.set_threshold(50_000)
    # The reply goes down a pipe, which works on a full disk. What libraries print goes to the log.
    pipe = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    one_at_a_time = threading.Lock()

    def send(message: dict[str, Any]) -> None:
        with one_at_a_time:
            print(json.dumps(message), file=pipe, flush=True)

    with progress.sent_to(lambda sent: send({"message" if isinstance(sent, progress.Message) else "progress": sent})):
        send(_work(sys.argv[1], Path(sys.argv[2])))
    sys.stdout.flush()
    # Unloading torch takes a second and gains nothing.
    os._exit(0)


# A process that multiprocessing spawns, as for `bench`, imports this module again.
if __name__ == "__main__":
    main()
