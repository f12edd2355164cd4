"""What the schedule is going to do with each group's rate, whoever schedules it."""

from lightning_lrsched._core.rates import MOMENTUM, RATE, Rates
from lightning_lrsched._lightning.engines import optimizers_of
from lightning_lrsched._lightning.flavour import Trainer
from lightning_lrsched._lightning.look_ahead import MOST_STEPS, Outlook, look_ahead_under, steppable_of, steps_undone
from lightning_lrsched._lightning.run_length import measure_run
from lightning_lrsched._lightning.set_aside import configs_of
from lightning_lrsched._lightning.trainer import our_schedules, schedulers_of
from lightning_lrsched.schedules.clocks import CLOCKS


def may_lack_scales(trainer: Trainer, rates: Rates) -> bool:
    """Whether `lr_scale` is the test's to take. A schedule of ours or of torch's shows what the run makes of it."""
    ours = our_schedules(trainer, optimizers_of(trainer).index(rates.optimizer))
    return not (ours or steppable_of(schedulers_of(trainer, rates.optimizer)))


def look_ahead(trainer: Trainer, rates: Rates) -> Outlook:
    """Return what the run's schedule is going to do with one of the Trainer's optimizers."""
    if may_lack_scales(trainer, rates):
        return Outlook(rates.with_scales(rates.peaks()))
    return look_ahead_under(trainer, rates, schedulers_of(trainer, rates.optimizer))


def values_ahead(trainer: Trainer, rates: Rates, points: int) -> tuple[list[float], list[float] | None] | None:
    """Over the rest of the run: the rate as a share of its peak, and the momentum if that moves.

    None unless Lightning steps the schedulers, and by the clock alone.
    """
    run, done = measure_run(trainer), {"step": trainer.global_step, "epoch": trainer.current_epoch}
    configs = configs_of(trainer, rates.optimizer)
    lengths = [CLOCKS[config.interval].length(run) or 0 for config in configs]
    is_foreseeable = trainer.lightning_module.automatic_optimization and not any(c.reduce_on_plateau for c in configs)
    if not (configs and is_foreseeable and all(0 < length <= MOST_STEPS for length in lengths)):
        return None
    peaks, stepped = look_ahead(trainer, rates).peaks, [0] * len(configs)
    shares, momenta = [], []
    with steps_undone(trainer, rates, [config.scheduler for config in configs]) as thinning:
        peaks = thinning.of_the_chosen(peaks)
        top = peaks.index(max(peaks))
        for point in range(points):
            for index, (config, length) in enumerate(zip(configs, lengths, strict=True)):
                while stepped[index] < point * (length - done[config.interval]) // points // config.frequency:
                    config.scheduler.step()
                    stepped[index] += 1
            shares.append(rates.read(RATE)[top] / peaks[top])
            momenta += rates.read(MOMENTUM)[top : top + 1]
    return shares, momenta if len(set(momenta)) > 1 else None
