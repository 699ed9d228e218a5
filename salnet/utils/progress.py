"""Console output and progress bars."""

import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

# Markup is off because file and class names may contain brackets.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL = 15.0  # seconds between progress lines when stderr is not a terminal


def print_lines(lines: Iterable[object], target: Console = console) -> None:
    """Print each non-empty string or table of `lines` on `target`."""
    for line in filter(None, lines):
        target.print(line, soft_wrap=isinstance(line, str))


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield `items`, showing the completed count out of `total` and the remaining time."""
    if error_console.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=error_console, transient=True) as bar:
            yield from bar.track(items, total, description=description)
        return
    start_time = log_time = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if time.monotonic() - log_time > _LOG_INTERVAL and count < total:
            log_time = time.monotonic()
            remaining_seconds = (log_time - start_time) / count * (total - count)
            error_console.print(f"{description}: {count}/{total}, {remaining_seconds:.0f} s left")
