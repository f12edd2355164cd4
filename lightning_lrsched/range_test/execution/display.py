"""What the progress bar says while a sweep or a trial runs."""

import math
from collections.abc import Callable

from lightning_lrsched._reporting.progress import Show


class Display:
    """`used` tells how much of the whole test is done."""

    def __init__(self, show: Show, used: Callable[[], float]) -> None:
        self._show, self._used = show, used

    def of(self, title: str, sign: int) -> Callable[[float, float], None]:
        """The function to call with each point's rate and loss."""
        best = math.inf

        def on_point(rate: float, loss: float) -> None:
            nonlocal best
            best = min(best, loss)
            self._show(self._used(), title, f"lr={rate:.2e}, loss={sign * loss:.4g}, best={sign * best:.4g}")

        return on_point
