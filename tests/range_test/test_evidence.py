"""`apply=True` replaces the configured rate only where the test can tell good rates from bad."""

import json
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, RangeTestResult
from lightning_lrsched.range_test import budget as budgets
from tests.guard.reinforcement import ActorCritic, Dqn, Reinforce
from tests.helpers import QUIET, Model, X, Y, console, fit, loader, no_warning, on_ranks, one_warning, our_warnings
from tests.package import Callback, Trainer
from tests.range_test.other_kinds import MOMENTUM, Byol, Forecast, Job, RandomRows, SimSiam, digits, mlp
from tests.range_test.scenarios import Gan
from tests.range_test.test_budget import CLOCK, Remembers
from tests.range_test.test_sweep import Scripted, sweep, valley_at


class StopAtOnce(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


def first_rate(module, *callbacks, **options):
    """(the result, the rate of the first update) in a run of the job's full length."""
    test = LRRangeTestCallback(**{"apply": True, **options})
    trainer = Trainer(max_steps=module.updates, callbacks=[test, *callbacks, StopAtOnce()], **QUIET)
    trainer.fit(module)
    return test.result, trainer.optimizers[0].param_groups[0]["lr"]


class Classifier(Job):
    def __init__(self, seed, lr=1e-3, optimizer=torch.optim.Adam, widths=(32,)):
        super().__init__(seed, lr, optimizer)
        self.net = mlp(64, *widths, 10)

    def train_dataloader(self):
        return RandomRows(*digits())

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


DOUBTFUL = {
    "BYOL": (Byol, "`teacher`, a frozen copy"),
    "SimSiam": (SimSiam, "judge the trials by a score"),
    "SimSiam with AdamW": (partial(SimSiam, lr=1e-3, optimizer=torch.optim.AdamW), "goes on falling"),
    "DQN": (Dqn, "`target`, a frozen copy"),
    "A2C": (ActorCritic, "inputs depend on its weights"),
    "REINFORCE": (Reinforce, "loader calls the model"),
    "a deep plain net": (partial(Classifier, lr=0.01, optimizer=MOMENTUM, widths=[48] * 6), "learnt nothing"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_the_configured_rate_stays_where_the_loss_is_no_guide(name):
    job, cause = DOUBTFUL[name]
    with our_warnings() as texts:
        result, lr = first_rate(job(1))
    assert lr == result.configured_lr == job(1).lr and not result.reliable and not result.applied
    assert cause in texts[-1] and f"keeps the configured rate, {lr:g}" in texts[-1]


def test_a_loader_that_acts_is_not_used_with_the_sweeps_weights():
    with our_warnings():
        assert first_rate(Reinforce(0))[0].updates == 1


def test_always_applies_a_suggestion_that_is_unreliable():
    with one_warning("goes on falling"):
        result, lr = first_rate(SimSiam(1), apply=" Always")
    assert lr == result.suggestion != result.configured_lr and result.applied and not result.reliable


class WithAnAverage(Classifier):
    """It keeps a copy for evaluation, and has frozen the first of two layers that are alike."""

    def __init__(self, seed):
        super().__init__(seed, widths=(32, 32, 32))
        self.average = mlp(64, 32, 32, 32, 10).requires_grad_(False)
        self.net[3].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())
        return super().training_step([nn.functional.dropout(batch[0], 0.1), batch[1]], batch_idx)


class Distils(Classifier):
    """Its teacher has the student's shapes, and other weights."""

    def __init__(self, seed):
        super().__init__(seed)
        self.teacher = mlp(64, 32, 10).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return (
            super().training_step(batch, batch_idx) + 0.01 * (self.net(batch[0]) - self.teacher(batch[0])).abs().mean()
        )


class FeedsItsOwnPrediction(Classifier):
    def training_step(self, batch, batch_idx):
        guess = nn.functional.one_hot(self.net(batch[0]).argmax(1), 64)
        return super().training_step([batch[0] + 0.1 * guess, batch[1]], batch_idx)


class HasTwoOptimizersForOneLoss(Classifier):
    automatic_optimization = False

    def configure_optimizers(self):
        return [self.optimizer(layer.parameters(), self.lr) for layer in (self.net[0], self.net[-1])]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()
        return loss


@pytest.mark.parametrize("position", [10, 30, 45])
def test_a_nan_batch_that_ends_every_trial_is_named_and_the_rate_stays(position):
    batches = list(loader(60, 32))
    batches[position][0][0, 0] = torch.nan
    torch.manual_seed(0)
    model, test = Model(torch.optim.Adam, 1e-2), LRRangeTestCallback(apply=True)
    with one_warning("Every trial diverged.*look for NaN in the data"):
        fit(model, [test, StopAtOnce()], DataLoader(batches, batch_size=None), max_steps=1000)
    assert model.lrs == [1e-2] and not test.result.reliable


@pytest.mark.parametrize("index", [0, "all"])
def test_a_gan_keeps_its_rates(index):
    test = LRRangeTestCallback(apply=True, monitor="d_loss", optimizer_idx=index)
    with one_warning("step on different losses"):
        fit(Gan(), [test, StopAtOnce()], max_steps=500)
    assert test.result.suggestion is not None and not test.result.reliable and not test.result.applied


@pytest.mark.parametrize("job", [Classifier, WithAnAverage, Distils, FeedsItsOwnPrediction, HasTwoOptimizersForOneLoss])
def test_a_supervised_job_is_reliable_and_the_console_gives_the_old_rate(job):
    with no_warning(), console() as lines:
        result, lr = first_rate(job(0))
    assert result.reliable and result.applied and 3e-3 < lr == result.suggestion < 0.1
    assert result.configured_lr == 1e-3 and f"applied, peak rate {lr:.3g}, was 0.001" in str(lines)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_small_net_on_unscaled_targets_gets_a_rate_that_works(seed):
    def error(*callbacks):
        module = Forecast(seed, raw=False)
        Trainer(max_steps=module.updates, callbacks=list(callbacks), **QUIET).fit(module)
        return -module.score()

    assert error(LRRangeTestCallback(apply=True)) < 1.5 * error()


@pytest.mark.parametrize("seed", range(3))
def test_trials_too_short_to_learn_cast_no_doubt_on_a_clear_sweep(seed):
    module = Classifier(seed, 1e-5)
    module.updates = 48
    with our_warnings():
        result, lr = first_rate(module)
    assert {trial.updates for trial in result.trials} == {8} and result.reliable and 1e-3 < lr < 0.3


def test_a_loop_over_seeds_is_told_each_time():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            fit(Scripted(), LRRangeTestCallback(num_steps=9, apply=True))
    assert sum("keeps the configured rate" in str(each.message) for each in caught) == 3


def test_the_configured_rate_is_the_peak_that_the_run_would_have_had():
    class Cycles(Scripted):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 + epoch % 3)]

    assert sweep(Cycles(lr=0.01), num_steps=3, trainer={"max_epochs": 5}).configured_lr == pytest.approx(0.03)
    test = LRRangeTestCallback(num_steps=3, stop_after=True)
    fit(Model(lr=0.01, ratios=(1, 2)), [test, LRScheduleCallback(lr=0.5, warmup=3)])
    assert test.result.configured_lr == 0.5


@pytest.mark.parametrize(("configured", "expected"), [(1e-6, 1e-4), (1e-2, 1e-2)])
def test_a_sweep_that_ends_too_early_says_nothing_of_a_higher_configured_rate(configured, expected):
    model = Scripted(valley_at(-3), lr=configured)
    with one_warning("`max_lr"):
        fit(model, [LRRangeTestCallback(max_lr=1e-4, apply=True), LRScheduleCallback()], loader(100))
    assert max(model.lrs) == pytest.approx(expected)


def test_bounds_that_the_user_writes_are_obeyed():
    with our_warnings():
        result = sweep(Scripted(valley_at(2)), max_lr=10, trials=5, trainer={"max_steps": 1000})
    assert max(*result.lrs, result.suggestion, *(trial.lr for trial in result.trials)) <= 10
    assert len(sweep(Remembers(), trials=5, budget=3000, trainer={"max_steps": 1000}).trials) == 5


@pytest.mark.parametrize(("max_time", "has_an_answer"), [(130, False), (1000, True), (10_000, True)])
def test_without_a_budget_it_takes_at_most_a_fifth_of_max_time(max_time, has_an_answer, monkeypatch):
    monkeypatch.setattr(budgets, "time", type("Clock", (), {"monotonic": lambda: CLOCK.now}))
    model, test, CLOCK.now = Remembers(lr=0.5), LRRangeTestCallback(apply=True), 0.0
    model.seconds = (1, 0)
    with no_warning() if has_an_answer else one_warning("a fifth of `max_time`.*keeps the configured rate, 0.5"):
        fit(model, [test, StopAtOnce()], max_time={"seconds": max_time}, max_steps=1000)
    assert CLOCK.now - 1 <= max_time / 5 and (model.lrs != [0.5]) == has_an_answer == test.result.reliable
    assert RangeTestResult.from_json(test.result.to_json()) == test.result and test.result.plot()


class Divides(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == trainer.world_size - 1:
            batch[0].data /= 255


class Clips(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        nn.utils.clip_grad_norm_(module.parameters(), self.norm)

    norm = 1e-3


class OnlyLooks(Clips):
    norm = 1e9

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0] = batch[0].clone()


class Saves(Model):
    def __init__(self, lr=0.01):
        super().__init__(lr=lr)
        self.save_hyperparameters()


def beside(other, order=1, trainer=None, **options):
    model, test = Saves(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.3, **{"apply": True, **options})
    data = torch.utils.data.DataLoader(list(zip(X[:32], Y[:32], strict=True)), 4)
    trainer = fit(model, [test, LRScheduleCallback("constant"), other][::order], data, **(trainer or {}))
    assert len(trainer.callbacks) == 3
    return set(model.lrs), model.hparams.lr, test.result.reliable, test.result.applied


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", [Divides, Clips])
def test_a_silenced_callback_that_changes_the_task_keeps_the_configured_rate(kind, order):
    with one_warning(
        rf"{kind.__name__} changes.*with_callbacks=\['{kind.__name__}'\].*keeps the configured rate, 0.01"
    ):
        found = beside(kind(), order, {"accumulate_grad_batches": 2, "logger": True})
    assert found == ({0.01}, 0.01, False, False)
    (folder,) = Path("lightning_logs/version_0").glob("lr_range_test*")
    assert json.loads((folder / "result.json").read_text())["applied"] is False
    assert "lr: 0.01" in Path("lightning_logs/version_0/hparams.yaml").read_text()
    with no_warning():
        assert beside(kind(), order, with_callbacks=kind.__name__) == ({0.3}, 0.3, True, True)
    with one_warning("changes the batches"):
        assert beside(kind(), order, apply="always") == ({0.3}, 0.3, False, True)


@pytest.mark.parametrize("order", [1, -1])
def test_a_silenced_callback_that_changes_nothing_casts_no_doubt(order):
    with no_warning():
        assert beside(OnlyLooks(), order) == ({0.3}, 0.3, True, True)


def test_taking_a_rate_back_restores_the_modules_own_value():
    model, test = Saves(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.3, apply=True)
    with one_warning("Clips changes"):
        fit(model, [test, LRScheduleCallback("constant", lr=0.05), Clips()])
    assert set(model.lrs) == {0.05} and model.hparams.lr == model.hparams_initial.lr == 0.01


def _one_rank_divides():
    return beside(Divides(), trainer={"strategy": "ddp", "devices": 2})


@pytest.mark.slow
def test_all_ranks_keep_the_configured_rate_if_one_sees_a_change():
    assert on_ranks(2, _one_rank_divides) == [({0.01}, 0.01, False, False)] * 2
