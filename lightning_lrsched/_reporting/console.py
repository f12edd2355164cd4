"""Lines and warnings on the console."""

import warnings

from lightning_utilities.core.rank_zero import rank_zero_only
from tqdm import tqdm

from lightning_lrsched._lightning.flavour import rank_zero_info, rank_zero_warn


def say(line: str) -> None:
    """Print on rank zero, clear of the progress bar."""
    with tqdm.external_write_mode():
        rank_zero_info(line)


@rank_zero_only
def warn_each_time(text: str) -> None:
    """Warn, also if the same text has been shown before. Python would hide it as a repeat in a loop over seeds."""
    warnings.warn_explicit(text, UserWarning, __file__, 0, module=__name__)


class Once:
    """Warnings that are given once for each cause."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def warn(self, text: str, cause: str | None = None) -> None:
        """Without a `cause`, the text is its own."""
        if (cause or text) not in self._told:
            self._told.add(cause or text)
            rank_zero_warn(text)
