"""Writes to the terminal: lines that stay, and below them a live line for each running step."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from modelkiln.util import progress
from modelkiln.util.wording import human_size, human_time

PLAIN_INTERVAL = 20
"""Where nothing can be redrawn, this many seconds pass between two lines about one step's progress."""
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def painter(stream: TextIO) -> Callable[[str, str], str]:
    """Returns a function that colours text. Importing rich for that would double a build with nothing to do."""
    if _is_terminal(stream) and not os.environ.get("NO_COLOR"):
        if sys.platform == "win32":
            import colorama

            colorama.just_fix_windows_console()  # The older console would print the codes.
        return lambda text, colour: f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"
    return lambda text, colour: text


def describe(update: progress.Progress) -> str:
    if not update.done:
        return update.phase
    of_total = f" of {human_size(update.total)}" if update.total else ""
    return f"{human_size(update.done)}{of_total}, {human_size(update.rate)}/s, {update.phase}"


class _Line:
    def __init__(self, name: str) -> None:
        self.name, self.text = name, ""
        self.started = self.printed = time.monotonic()


class Display:
    def __init__(self, stream: TextIO) -> None:
        self.stream, self.paint = stream, painter(stream)
        self.lock = threading.RLock()
        self._is_live = _is_terminal(stream)
        self._lines: dict[int, _Line] = {}
        self._live: Any = None

    def write(self, text: str, stream: TextIO | None = None) -> None:
        with self._redrawn():
            print(text, end="", file=stream or self.stream, flush=True)

    @contextlib.contextmanager
    def line(self, name: str, at_once: bool = False, tell: Callable[[str], None] | None = None) -> Iterator[None]:
        """Shows this thread's progress, from its first report unless `at_once`. Its messages go to `tell`."""
        line, is_open = _Line(name), True

        def show() -> None:
            with self._redrawn():
                if is_open:
                    self._lines[id(line)] = line

        def listen(event: progress.Progress | progress.Message) -> None:
            if isinstance(event, progress.Message):
                if tell and not event.is_warning:
                    tell(event.text)
                else:
                    self.write(f"{event}\n", sys.stderr)
                return
            line.text = describe(event)
            if self._is_live and id(line) not in self._lines:
                show()
            elif not self._is_live and (now := time.monotonic()) - line.printed >= PLAIN_INTERVAL:
                line.printed = now
                self.write(f"     ({name}) {human_time(now - line.started)}: {line.text}\n")

        if at_once and self._is_live:
            show()
        try:
            with progress.sent_to(listen):
                yield
        finally:
            is_open = False
            if id(line) in self._lines:
                with self._redrawn():
                    self._lines.pop(id(line), None)

    def close(self) -> None:
        """Ends the live lines for good. After an interrupt, other threads may still be in their steps."""
        with self._redrawn():
            self._is_live = False

    @contextlib.contextmanager
    def _redrawn(self) -> Iterator[None]:
        with self.lock:
            if self._live:
                self._live.stop()
                self._live = None
            yield
            if self._lines and self._is_live:
                self._start()

    def _start(self) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        def render() -> Group:
            lines, now = list(self._lines.values()), time.monotonic()
            width = max((len(line.name) for line in lines), default=0)
            texts = [f"   {line.name:{width}} {human_time(now - line.started):>6}  {line.text}" for line in lines]
            return Group(*(Text(text, "cyan", no_wrap=True, overflow="ellipsis") for text in texts))

        console = Console(file=self.stream)
        self._live = Live(
            console=console, get_renderable=render, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._live.start(refresh=True)
        # A build that is killed must not leave the terminal without a cursor.
        console.show_cursor()
