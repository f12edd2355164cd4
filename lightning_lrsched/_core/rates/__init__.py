"""The one owner of rates: nothing outside this package reads or writes an optimizer's groups."""

from lightning_lrsched._core.rates import leftovers, replaced, selection
from lightning_lrsched._core.rates.groups import ForeignWrite
from lightning_lrsched._core.rates.keys import DECAY, MOMENTUM, RATE, Knob
from lightning_lrsched._core.rates.loan import Loan
from lightning_lrsched._core.rates.owner import Rates, optimizer_at

__all__ = [
    "DECAY",
    "MOMENTUM",
    "RATE",
    "ForeignWrite",
    "Knob",
    "Loan",
    "Rates",
    "leftovers",
    "optimizer_at",
    "replaced",
    "selection",
]
