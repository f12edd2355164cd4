"""The one owner of rates: nothing outside this package reads or writes an optimizer's groups."""

from lightning_lrsched._core.rates import as_built, leftovers
from lightning_lrsched._core.rates.groups import ForeignWrite
from lightning_lrsched._core.rates.keys import DECAY, MOMENTUM, RATE, Knob
from lightning_lrsched._core.rates.loan import Loan
from lightning_lrsched._core.rates.owner import Rates

__all__ = ["DECAY", "MOMENTUM", "RATE", "ForeignWrite", "Knob", "Loan", "Rates", "as_built", "leftovers"]
