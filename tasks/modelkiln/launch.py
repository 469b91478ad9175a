"""Runs a worker in a child process, so that its memory goes back and its crash fails only one task."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from modelkiln.errors import KilnError
from modelkiln.store import open_files
from modelkiln.util import progress

if sys.platform == "win32":
    from modelkiln.util import windows

REQUEST = "request.pickle"
JOB_VARIABLE = "MODELKILN_WORKER_JOB"
"""On Windows, this variable names the job object that a worker is to join."""
_KILLED = "was killed (SIGKILL), which usually means that the machine ran out of memory"
_FIRST_WINDOWS_ERROR = 0xC000_0000
_WORKER_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}


class WorkerError(KilnError):
    """Says why a worker has failed, and names its log if that tells more."""

    def __init__(self, cause: str, log: Path | None = None) -> None:
        super().__init__(f"{cause} Log: {log}" if log else cause)
        self.cause, self.log = cause, log


class OutOfMemory(WorkerError):
    """Says that a worker has ended as it does when memory runs out."""

    def with_cure(self, cure: str | None) -> KilnError:
        return WorkerError(f"{self.cause} {cure}", self.log) if cure else self


def describe_exit(code: int) -> str:
    """Says how a process ended, given its status as Python or a shell reports it."""
    if code >= _FIRST_WINDOWS_ERROR:
        return f"crashed (status 0x{code:X})"
    number = -code if code < 0 else code - 128
    if number not in signal.valid_signals():
        return f"exited with status {code}"
    name = signal.Signals(number).name if number < 32 else f"signal {number}"
    return _KILLED if name == "SIGKILL" else f"crashed ({name})"


def _listen(pipe: IO[bytes]) -> dict[str, Any] | None:
    """Passes on a worker's progress and messages, and returns its reply. Each is a line of JSON."""
    reply, listener = None, progress.listener()
    for line in pipe:
        if not line.endswith(b"\n"):
            break
        message = json.loads(line)
        if "progress" in message:
            listener(progress.Progress(*message["progress"]))
        elif "message" in message:
            listener(progress.Message(*message["message"]))
        else:
            reply = message
    return reply


@contextlib.contextmanager
def _started(command: Sequence[str], log: IO[bytes], env: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a worker. When the block ends, the worker dies with all the processes that it has started."""
    job, pipe = f"modelkiln-{os.urandom(8).hex()}", subprocess.PIPE
    env = {**os.environ, **_WORKER_ENVIRONMENT, JOB_VARIABLE: job, **env}
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            stack.enter_context(windows.job(job))
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=env, start_new_session=True) as child:
            try:
                yield child
            finally:
                if sys.platform == "win32":
                    stack.close()
                else:
                    with contextlib.suppress(OSError):
                        os.killpg(child.pid, signal.SIGKILL)


def run_worker(
    module: str, request: tuple[Any, ...], folder: Path, log: Path, env: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Calls `run(request, folder)` of a module. What that prints goes to `log`."""
    import pickle

    (folder / REQUEST).write_bytes(pickle.dumps(request))
    # -P: a file of the user's in the working folder must not shadow a library.
    command = [sys.executable, "-P", "-m", "modelkiln.worker", module, str(folder)]
    try:
        with log.open("wb") as output, _started(command, output, env or {}) as child:
            assert child.stdout is not None
            reply = _listen(child.stdout)
            child.wait()
    finally:
        open_files.remove(folder / REQUEST)

    name = module.rpartition(".")[2]
    if child.returncode != 0 or reply is None:
        ending = describe_exit(child.returncode)
        kind = OutOfMemory if ending == _KILLED else WorkerError
        raise kind(f"The {name} process {ending}.", log)
    if "error" in reply:
        log_says_more = reply.get("unexpected") or name in ("trace", "compile", "ray")
        kind = OutOfMemory if reply.get("out_of_memory") else WorkerError
        raise kind(reply["error"], log if log_says_more else None)
    result: dict[str, Any] = reply["result"]
    return result
