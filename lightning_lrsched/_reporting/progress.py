"""The progress bar of a sweep or a trial, beside whichever bar the Trainer shows."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from lightning_lrsched._lightning.flavour import Trainer


@contextmanager
def progress(trainer: Trainer, title: str, points: int) -> Iterator[Callable[[float, float], None]]:
    """Yields the function to call with each point's rate and loss."""
    best = math.inf

    def status(rate: float, loss: float) -> str:
        nonlocal best
        best = min(best, loss)
        return f"lr={rate:.2e}, loss={loss:.4g}, best={best:.4g}"

    # Rich's display owns the terminal while it runs, and would garble another bar.
    rich = getattr(trainer.progress_bar_callback, "progress", None)
    if not trainer.is_global_zero or trainer.progress_bar_callback is None:
        yield lambda rate, loss: None
    elif rich is not None and rich.console.is_terminal:
        task = rich.add_task(title, total=points)
        try:
            yield lambda rate, loss: rich.update(task, advance=1, description=f"{title}: {status(rate, loss)}")
        finally:
            rich.remove_task(task)
    else:
        with tqdm(total=points, desc=title, leave=False) as bar:

            def show(rate: float, loss: float) -> None:
                bar.set_postfix_str(status(rate, loss), refresh=bar.n == 0)
                bar.update()

            yield show
