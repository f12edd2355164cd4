"""One progress bar for a whole range test, beside whichever bar the Trainer shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from lightning_lrsched._lightning.flavour import Trainer

Show = Callable[[float, str, str], None]


@contextmanager
def progress(trainer: Trainer, total: int, unit: str) -> Iterator[Show]:
    """Yields the function to call with how much is done, what is going on, and how that stands."""
    # Rich's display owns the terminal while it runs, and would garble another bar.
    rich = getattr(trainer.progress_bar_callback, "progress", None)
    if not trainer.is_global_zero or trainer.progress_bar_callback is None:
        yield lambda done, title, status: None
    elif rich is not None and rich.console.is_terminal:
        task = rich.add_task("Range test", total=total)
        try:
            yield lambda done, title, status: rich.update(
                task, completed=min(int(done), total), description=f"{title}: {status}"
            )
        finally:
            rich.remove_task(task)
    else:
        with tqdm(total=total, desc="Range test", unit=f" {unit}", leave=False, miniters=0) as bar:
            shown = ""

            def show(done: float, title: str, status: str) -> None:
                nonlocal shown
                is_new, shown = shown != title, title
                bar.set_description_str(title, refresh=False)
                bar.set_postfix_str(status, refresh=is_new)
                bar.update(min(int(done), total) - bar.n)

            yield show
