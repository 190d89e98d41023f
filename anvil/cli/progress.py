"""Progress bars for operations that report through a `ProgressCallback`."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from anvil.models.cache import ProgressCallback


@contextmanager
def show_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that draws one bar for each task on stderr, if that is a terminal."""
    console = Console(stderr=True)
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn())
    display = bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )
    task_ids: dict[str, bars.TaskID] = {}

    def on_progress(task: str, completed: int, total: int | None) -> None:
        if task not in task_ids:
            task_ids[task] = display.add_task(task, total=total)
        display.update(task_ids[task], completed=completed, total=total)

    with display:
        yield on_progress
