"""What a search for the rate is, and the ones that `method=` can name."""

from collections.abc import Callable, Sequence
from typing import Protocol

from lightning_lrsched.range_test.suggest.answer import Answer, Scope
from lightning_lrsched.range_test.suggest.search import Allowed, Bracketing
from lightning_lrsched.range_test.suggest.trials import Tried


class Policy(Protocol):
    """Decides from its trials so far, and never runs one."""

    def next_trial(self, tried: Sequence[Tried], left: float) -> tuple[float, int] | None:
        """(peak rate, updates) of the trial to run now, or None when it is done. `left` is the budget in updates."""

    def answer(self, tried: Sequence[Tried]) -> Answer | None:
        """None if no trial got anywhere."""


# Each asks for the quick trials. A budget's rehearsals go on from those.
POLICIES: dict[str, Callable[[Scope, Allowed], Policy]] = {"auto": Bracketing}
