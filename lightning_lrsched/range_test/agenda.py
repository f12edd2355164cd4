"""When a range test is due, and telling the user of one that never comes."""

import reprlib
from collections.abc import Sequence

from lightning_lrsched._lightning.flavour import Trainer, rank_zero_warn
from lightning_lrsched._lightning.ranks import gather
from lightning_lrsched._lightning.trainer import is_dry_run
from lightning_lrsched.range_test.result import RangeTestResult
from lightning_lrsched.range_test.settings import Settings
from lightning_lrsched.schedules.run import Run


def epochs_left(trainer: Trainer, settings: Settings, results: Sequence[RangeTestResult]) -> list[int]:
    """The epochs of `at_epochs` that have no result. None is wanted under `fast_dev_run`."""
    done = {result.epoch for result in results}
    return [] if is_dry_run(trainer) else [epoch for epoch in settings.epochs if epoch not in done]


def first_open_epoch(trainer: Trainer) -> int:
    """The first epoch whose start is still to come, or is now."""
    return 1 if trainer.current_epoch == 0 and trainer.global_step > 0 else trainer.current_epoch


def check_agenda(trainer: Trainer, settings: Settings, left: list[int], run: Run) -> bool:
    """Warn of tests that this run cannot reach. Returns whether it has."""
    ahead = [epoch for epoch in left if first_open_epoch(trainer) <= epoch < (run.max_epochs or epoch + 1)]
    if trainer.world_size > 1 and any(ahead) and len(set(gather(trainer, [run.batches_per_epoch or 0])[0])) > 1:
        raise ValueError(
            "The ranks' loaders differ in length, so they would reach `at_epochs` at different times."
            " Give them equal lengths, for example with `limit_train_batches`."
        )
    if settings.stop_after and not ahead and not is_dry_run(trainer):
        rank_zero_warn(
            "`stop_after=True` has no effect, and this run trains on: it was resumed after the test, or it ends"
            " before the epochs in `at_epochs`."
        )
        return True
    missed = sorted(set(left).difference(ahead[:1] if settings.stop_after else ahead))
    tell_of_a_miss(missed, "will not run", "this run starts after that, or ends before it")
    return bool(missed)


def tell_of_a_miss(epochs: list[int], what: str, cause: str) -> None:
    """Warn, if there are any."""
    if epochs:
        rank_zero_warn(
            f"The range test {what} at epoch {reprlib.repr(epochs)[1:-1]}: {cause}. In `at_epochs`, name an epoch"
            " whose start the run reaches. The first is 0."
        )
