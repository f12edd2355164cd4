from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, make_scheduler
from tests.helpers import Model, console, cosine, every_step, fit, loader, no_warning, one_warning, our_warnings
from tests.package import Callback, CSVLogger, LearningRateMonitor, StochasticWeightAveraging
from tests.test_loggers import column

COSINE = [cosine(t, 10) for t in range(10)]
ONE_CYCLE = partial(sched.OneCycleLR, max_lr=3.0, total_steps=4)


class ByHand:
    """A warmup as people write one, which keeps nothing in the groups."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        self.step()

    def step(self):
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * min(self.count / 5, 1)
        self.count += 1

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


SCHEDULERS = {
    "written by hand": ByHand,
    "ours": partial(make_scheduler, total=5, warmup=2, lr=1.0, momentum=(0.95, 0.85)),
    "a warmup from 0": lambda o: sched.LambdaLR(o, lambda t: min(t / 100, 1)),
    "a warmup without an end": lambda o: sched.LambdaLR(o, lambda t: t / 100),
    "the Transformer's": lambda o: sched.LambdaLR(o, lambda t: min((t + 1) ** -0.5, (t + 1) * 4**-1.5)),
    "a constant warmup that is longer than the run": lambda o: sched.ConstantLR(o, 0.1, 30),
    "growth": lambda o: sched.ExponentialLR(o, 1.1),
    "a warmup from a share": lambda o: sched.LinearLR(o, 0.1),
    "phases": lambda o: sched.SequentialLR(o, [sched.ConstantLR(o, 0.5), sched.StepLR(o, 1)], [2]),
    "one cycle": ONE_CYCLE,
    "cycles": partial(sched.CyclicLR, base_lr=1e-4, max_lr=3.0),
    "two cycles": lambda o: sched.SequentialLR(o, [ONE_CYCLE(o), ONE_CYCLE(o)], [2]),
    "a plateau on a metric that is not logged": sched.ReduceLROnPlateau,
}
# Those of the two groups, where they are not the optimizer's own.
PEAKS = {"growth": (0.1 * 1.1**9, 0.05 * 1.1**9), "ours": (1, 0.5), "the Transformer's": (0.05, 0.025)} | dict.fromkeys(
    ("one cycle", "cycles", "two cycles"), (3, 3)
)


class Scheduled(Model):
    def __init__(self, scheduler, lr=0.1):
        super().__init__(lr=lr, ratios=(1, 0.5), momentum=0.3)
        self.build = scheduler

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        config = {"scheduler": self.build(optimizer), "interval": "step", "monitor": "missing"}
        return {"optimizer": optimizer, "lr_scheduler": config}


def replacing(**options):
    return LRScheduleCallback(replace_scheduler=True, **options)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_curve_peaks_where_the_scheduler_would_have_and_resumes(name):
    with no_warning():
        fit(model := Scheduled(SCHEDULERS[name]), [replacing(), every_step()])
        fit(resumed := Scheduled(SCHEDULERS[name]), replacing(), ckpt_path="ckpt/step=4.ckpt")
    for group, peak in enumerate(PEAKS.get(name, (0.1, 0.05))):
        assert model.values(group=group) == pytest.approx([peak * share for share in COSINE])
    assert resumed.lrs == model.lrs[4:] and set(model.values("momentum") + resumed.values("momentum")) == {0.3}


def test_a_peak_that_cannot_be_found_is_told():
    class NeedsIt(ByHand):
        def __init__(self, optimizer):
            self.optimizer, optimizer.defaults["lr"] = optimizer, 0.3
            optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = 0.02

        def step(self, count):
            raise AssertionError

    with one_warning("peak rate is unknown. The schedule takes 0.3.*`lr=`"):
        fit(model := Scheduled(NeedsIt), replacing())
    assert model.lrs[0] == pytest.approx(0.3)


def test_the_error_about_two_writers_names_the_option():
    with pytest.raises(ValueError, match="replace_scheduler=True"):
        fit(Scheduled(ONE_CYCLE), LRScheduleCallback())


def test_it_is_harmless_where_there_is_no_scheduler():
    with no_warning():
        fit(model := Model(), replacing())
    assert model.lrs == pytest.approx(COSINE)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["a warmup from 0", "one cycle"])
def test_a_suggestion_is_the_peak_of_our_curve(name, order):
    test = LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True)
    with no_warning():
        fit(model := Scheduled(SCHEDULERS[name]), [test, replacing()][::order])
    assert model.lrs == pytest.approx([0.25 * share for share in COSINE])


def test_the_trials_of_a_budget_follow_our_curve():
    test = LRRangeTestCallback(1e-3, apply=True, budget=200)
    torch.manual_seed(0)
    with console() as lines, our_warnings() as warnings:
        fit(model := Scheduled(ONE_CYCLE), [test, replacing()], loader(10, 32))
    assert "with the run's schedule" in str(lines) and "could not restore" not in str(warnings)
    assert model.lrs == pytest.approx([test.result.suggestion * share for share in COSINE])


def test_a_second_fit_goes_on():
    model = Scheduled(ONE_CYCLE)
    trainer = fit(model, replacing(total=10), loader(5))
    trainer.fit_loop.max_epochs = 2
    with no_warning():
        trainer.fit(model, loader(5))
    assert model.lrs == pytest.approx([3 * share for share in COSINE])


@pytest.mark.parametrize("name", ["a warmup from 0", "one cycle"])
def test_a_scheduler_that_is_built_again_in_mid_run_is_set_aside_too(name):
    class Rebuilds(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.strategy.setup_optimizers(trainer)

    with no_warning():
        fit(model := Scheduled(SCHEDULERS[name]), [Rebuilds(), replacing()], loader(5), max_epochs=2)
    assert model.lrs == pytest.approx([PEAKS.get(name, [0.1])[0] * share for share in COSINE])


def keeping(scheduler):
    """A module that has built its optimizer and scheduler once, before any fit."""
    model = Scheduled(scheduler)
    built = model.configure_optimizers()
    model.configure_optimizers = lambda: built
    return model


@pytest.mark.parametrize(("name", "peak"), [("one cycle", 3), ("cycles", 3), ("written by hand", 0.1)])
def test_a_scheduler_that_was_built_before_the_fit_and_lr(name, peak):
    with no_warning():
        fit(model := keeping(SCHEDULERS[name]), replacing())
        fit(with_lr := keeping(SCHEDULERS[name]), replacing(lr=0.5))
    assert (model.lrs[0], with_lr.lrs[0]) == (peak, 0.5)


@pytest.mark.parametrize(
    ("scheduler", "first"), [(ONE_CYCLE, lambda: replacing(lr=0.5)), (partial(sched.StepLR, step_size=2), list)]
)
def test_a_rate_that_is_set_on_a_kept_optimizer_wins(scheduler, first):
    fit(model := keeping(scheduler), first())
    model.configure_optimizers()["optimizer"].param_groups[0]["lr"] = 0.001
    with no_warning():
        fit(model, replacing())
    assert model.lrs[10:] == pytest.approx([0.001 * share for share in COSINE])


@pytest.mark.parametrize(("name", "base"), [("a warmup from a share", 0.1), ("cycles", 3), ("the Transformer's", 0.05)])
def test_it_may_join_at_a_resume(name, base):
    fit(Scheduled(SCHEDULERS[name]), every_step())
    with no_warning():
        fit(model := Scheduled(SCHEDULERS[name]), replacing(), ckpt_path="ckpt/step=4.ckpt")
    assert model.lrs == pytest.approx([base * share for share in COSINE[4:]])
    assert set(model.values("momentum")) == {0.3}


def test_a_checkpoint_from_after_a_fit_with_nothing_to_do():
    trainer = fit(model := Scheduled(ONE_CYCLE), replacing(total=10), loader(5))
    trainer.fit(model, loader(5))
    trainer.save_checkpoint("idle.ckpt")
    with no_warning():
        fit(model := Scheduled(ONE_CYCLE), replacing(total=10), loader(5), max_epochs=2, ckpt_path="idle.ckpt")
    assert model.lrs == pytest.approx([3 * share for share in COSINE[5:]])
    assert set(model.values("momentum")) == {0.3}


@pytest.mark.filterwarnings("error:.*SWA is currently")
def test_swa_takes_over_without_a_complaint():
    averaging = StochasticWeightAveraging(0.01, 2, annealing_epochs=1, device=None)
    fit(model := Scheduled(ONE_CYCLE), [replacing(), averaging], loader(2), max_epochs=5)
    assert model.lrs[:2] == pytest.approx([3 * share for share in COSINE[:2]]) and model.lrs[-1] == 0.01


class StepsItsSchedulers(Model):
    """Steps the first through its attribute, and the second through Lightning."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.seen = False, []

    def configure_optimizers(self):
        first, second = (torch.optim.SGD(self.net[index].parameters(), 1.0) for index in (0, 2))
        self.scheduler = sched.LambdaLR(first, lambda t: min(t, 5))
        return [first, second], [self.scheduler, sched.StepLR(second, 3, 0.5)]

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.seen.append([scheduler.get_last_lr()[0] for scheduler in self.lr_schedulers()])
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.scheduler.step()
        self.lr_schedulers()[1].step()


def test_a_module_may_step_and_read_it_and_another_optimizers_scheduler_stays():
    def run(*callbacks, **options):
        test = LRRangeTestCallback(num_steps=3, method=lambda *_: 0.25, apply=True, monitor="loss")
        model = StepsItsSchedulers()
        model.on_train_batch_end = lambda *_: model.log("loss", 1.0)
        fit(model, [test, replacing(total=10), *callbacks], **options)
        return model

    with no_warning():
        whole, resumed = run(every_step()), run(ckpt_path="ckpt/step=8.ckpt")
    assert whole.seen == [pytest.approx([0.25 * COSINE[t], 0.5 ** (t // 3)]) for t in range(10)]
    assert resumed.seen == whole.seen[4:] and type(whole.scheduler) is sched.LambdaLR


def test_lightnings_rate_monitor_sees_our_rates():
    model, logger = Scheduled(sched.ReduceLROnPlateau), CSVLogger("csv")
    fit(model, [LearningRateMonitor(), replacing()], logger=logger, log_every_n_steps=1)
    assert column(logger, "lr-SGD/pg1") == list(enumerate(model.lrs))
