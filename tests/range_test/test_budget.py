"""`budget=`: what it may cost, and what it buys."""

import math
import re
import signal
from datetime import timedelta
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as sched
from torch.utils.data import DataLoader, TensorDataset

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, RangeTestResult, find_lr
from lightning_lrsched.range_test import budget as budgets
from tests.helpers import Model, X, Y, console, cosine, fit, loader, no_warning, on_ranks, one_warning, our_warnings
from tests.package import is_overridden
from tests.range_test.scenarios import SCENARIOS, Scenario, differences

STEPS, ROWS = [], []  # (rate, momentum) of each training batch, and the rows of each validation batch
LOOKED = []  # the targets of each validation
CLOCK = SimpleNamespace(now=0.0)


def bowl(peak, decade):
    return 2 - math.exp(-((math.log10(max(peak, 1e-30)) - decade) ** 2)) + max(math.log10(max(peak, 1e-30)) - decade, 0)


class Remembers(Model):
    """Its losses go by the highest rate so far: training likes 1e-2, and validation 1e-3."""

    seconds = (0.0, 0.0)  # of a training batch and of a validation batch

    def __init__(self, **options):
        super().__init__(**options)
        self.peak = 0.0
        STEPS.clear()
        ROWS.clear()

    def training_step(self, batch, batch_idx):
        group = self.trainer.optimizers[0].param_groups[0]
        STEPS.append((group["lr"], group["momentum"]))
        CLOCK.now += self.seconds[0]
        self.peak = max(self.peak, group["lr"])
        return 0 * self.loss(batch).double() + bowl(self.peak, -2)


class Validates(Remembers):
    def validation_step(self, batch, batch_idx):
        ROWS.append(len(batch[0]))
        CLOCK.now += self.seconds[1]
        self.report(torch.tensor(bowl(self.peak, -3)))

    def report(self, loss):
        self.log("val_loss", loss)
        self.log("val_acc", 2 - bowl(self.peak, -2.5))


def search(budget, model=None, callbacks=(), data=None, val=None, trainer=None, **options):
    test, model = LRRangeTestCallback(budget=budget, **{"stop_after": True, **options}), model or Validates()
    val = loader(20) if val is None and is_overridden("validation_step", model) else val
    fit(model, [test, *callbacks], data or loader(100), val, **{"max_steps": 400, **(trainer or {})})
    return test.result


def spent(training_rows=8):
    return len(STEPS) + sum(ROWS) / training_rows / 3


def is_near_the_best_rates(result):
    """Training likes 1e-2 and validation 1e-3. A run 10 times as long as its trials may get up to a decade less."""
    lowest = 1e-5 if result.method == "valley" else 1e-4  # that rule picks a point early in the descent
    return lowest <= result.suggestion <= 1e-2 * 1.5


def last_trial(result):
    trial, end = result.trials[-1], result.updates
    return trial, STEPS[end - trial.updates : end]


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(budgets, "time", SimpleNamespace(monotonic=lambda: CLOCK.now))
    CLOCK.now = 0.0


@pytest.mark.parametrize(
    ("budget", "most"),
    [(60, 60), ("25%", 100), (" 75 % ", 300), ("7e2 steps", 700), ("9 epochs", 900), ("500%", 2000), (0.5, 200)],
)
@pytest.mark.parametrize("val_rows", [4, 64])
@pytest.mark.slow
def test_it_uses_most_of_the_budget_and_never_more(budget, most, val_rows):
    result = search(budget, val=loader(20, val_rows))
    assert 0.7 * most <= spent() <= most
    assert (result.updates, result.cost) == (len(STEPS), pytest.approx(spent()))


@pytest.mark.parametrize(
    "options",
    [
        {"trials": 0},
        {"method": "valley"},
        {"trials": 3},
        {"trial_steps": 30},
        {"num_steps": 150},
        {"updates_per_point": 3},
        {"loss_source": "validation"},
        {"loss_source": "validation", "val_batches": 1},
        {"val_batches": 20},
    ],
    ids=str,
)
def test_no_other_option_breaks_the_budget(options):
    result = search(200, **options)
    assert spent() <= 200 and is_near_the_best_rates(result)
    assert len(result.trials) <= options.get("trials", 100)
    if "trial_steps" in options:
        assert {trial.updates for trial in result.trials} == {30}


def test_a_budget_counts_updates_under_accumulation():
    result = search(150, trainer={"accumulate_grad_batches": 2})
    assert len(STEPS) == 2 * result.updates and 100 < result.cost <= 150


@pytest.mark.parametrize("budget", ["1000 batches", "100 epochs"])
def test_a_budget_in_batches_holds_where_an_epoch_ends_in_a_short_window(budget):
    search(budget, Remembers(), data=loader(10), trainer={"accumulate_grad_batches": 8})
    assert 700 < len(STEPS) <= 1000


def test_a_budget_counts_each_of_several_updates_in_a_batch():
    class Thrice(Remembers):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for _ in range(3):
                self.manual_backward(loss := super().training_step(batch, batch_idx))
                self.optimizers().step()
            return loss

    result = search(300, Thrice())
    assert result.updates == len(STEPS) <= 300 and len(result.trials) >= 3


@pytest.mark.parametrize(
    ("budget", "options", "message"),
    [
        ("5%", {}, "pays for 20 updates, and the range test needs at least 60"),
        (200, {"num_steps": 190}, "at least 226"),
        (200, {"trial_steps": 100}, "at least 324.*lower `trial_steps`"),
        (80, {"loss_source": "validation"}, "at least 124"),
    ],
)
def test_a_budget_that_is_too_small_is_refused_before_training(budget, options, message):
    model = Validates()
    with pytest.raises(ValueError, match=f"`budget=.*` is too small.*{message}"):
        search(budget, model, stop_after=False, **options)
    assert model.lrs == []


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("5m", "'5 min', or '5e6 steps'"),
        ("10 mnutes", "'10 min'"),
        (1.5, "'150%'"),
        (0, "budget"),
        ("-3 min", "budget"),
    ],
)
def test_a_budget_that_cannot_be_read(budget, message):
    with pytest.raises(ValueError, match=message):
        LRRangeTestCallback(budget=budget)


def test_a_share_needs_a_run_of_known_length():
    with pytest.raises(ValueError, match=r"`budget='25%'` is a share of the run.*'2000 steps'"):
        search("25%", trainer={"max_steps": -1, "max_epochs": -1})


@pytest.mark.parametrize("budget", ["10 min", "600s", "600 Seconds", timedelta(minutes=10)], ids=str)
@pytest.mark.parametrize("seconds", [(1, 0.3), (0.5, 4), (7, 1)], ids=str)
def test_a_budget_in_time(budget, seconds, clock):
    model = Validates()
    model.seconds = seconds
    result = search(budget, model)
    assert 0.65 * 600 <= CLOCK.now <= 600 and len(result.trials) >= 3


def test_a_pace_that_slows_down_ends_the_search_in_time(clock):
    class SlowsDown(Validates):
        @property
        def seconds(self):
            return (1 if len(STEPS) < 350 else 4), 0.1

    result = search("10 min", SlowsDown())
    assert CLOCK.now <= 600 and is_near_the_best_rates(result)


def test_too_little_time_is_an_error_at_the_start_and_a_warning_in_mid_run(clock):
    model = Remembers(lr=0.5)
    model.seconds = (1, 0)
    with pytest.raises(ValueError, match="`budget='30 s'` is too small"):
        search("30 s", model, stop_after=False)
    assert CLOCK.now <= 30
    with one_warning("too small.*keeps the configured rate"):
        search("30 s", model, stop_after=False, at_epochs=1, trainer={"max_steps": 110})
    assert model.lrs == [0.5] * 110


class EndsSlowly(Validates):
    seconds = (0.1, 0.01)

    def on_validation_epoch_end(self):
        CLOCK.now += 20


def test_slow_validation_hooks_leave_the_time_to_trials_on_the_training_loss(clock):
    with console() as lines:
        result = search("80 s", EndsSlowly())
    assert CLOCK.now <= 80 and len(result.trials) >= 3 and result.stages[-1].judged_by == "training loss"
    assert "because one validation would take over 5%" in "".join(lines)


def test_a_budget_that_ends_before_the_first_trial_says_so(clock):
    with one_warning("ended before the first trial"):
        result = search("80 s", EndsSlowly(), monitor="val_loss")
    assert CLOCK.now <= 80 and not result.trials


def test_too_many_validation_batches_leave_it_to_the_training_loss():
    result = search(200, val=loader(100), val_batches=100)
    assert len(result.trials) >= 3 and result.stages[-1].judged_by == "training loss"


@pytest.mark.parametrize("options", [{"budget": 300}, {"budget": None, "loss_source": "validation"}], ids=str)
def test_a_part_of_a_sorted_validation_set_is_a_fair_sample_and_always_the_same(options):
    class Looks(Validates):
        def on_validation_epoch_start(self):
            LOOKED.append([])

        def validation_step(self, batch, batch_idx):
            LOOKED[-1] += batch[1].tolist()
            super().validation_step(batch, batch_idx)

    LOOKED.clear()
    search(model=Looks(), val=DataLoader(TensorDataset(torch.zeros(4000, 8), torch.arange(4000)), 8), **options)
    samples = {tuple(rows) for rows in LOOKED[1:]}
    assert len(samples) == 1 and {row // 1000 for row in samples.pop()} == {0, 1, 2, 3}


class NeedsAllBatches(Validates):
    def on_validation_epoch_end(self):
        if self.global_rank == self.trainer.world_size - 1:
            raise ValueError("Only one class is present")


def test_an_error_in_a_validation_that_nobody_asked_for_is_a_warning():
    with one_warning("Only one class is present.*`val_batches=0`"):
        result = search(200, NeedsAllBatches())
    with no_warning():
        assert search(200, NeedsAllBatches(), val_batches=0).suggestion == pytest.approx(result.suggestion, rel=0.3)
    assert result.stages[-1].judged_by == "training loss" and not ROWS


def _one_rank_cannot_validate():
    return search(200, NeedsAllBatches(), trainer={"strategy": "ddp", "devices": 2})


@pytest.mark.slow
def test_all_ranks_leave_validation_out_if_one_cannot_validate():
    first, second = on_ranks(2, _one_rank_cannot_validate)
    assert first == second and first.stages[-1].judged_by == "training loss"


@pytest.mark.parametrize(
    ("model", "cause"), [(Validates, r"logs \['val_acc', 'val_loss'\], and not 'val_ac'"), (Remembers, "no validation")]
)
def test_a_monitor_that_validation_does_not_give_names_the_cause(model, cause):
    with pytest.raises(ValueError, match=cause):
        search(200, model(), monitor="val_ac")


@pytest.mark.parametrize(("name", "judged_by"), [("ce_loss", "ce_loss"), ("val_ce", "training loss")])
def test_a_returned_accuracy_is_not_taken_for_the_loss(name, judged_by):
    class ReturnsAccuracy(Validates):
        def validation_step(self, batch, batch_idx):
            loss = torch.tensor(bowl(self.peak, -3))
            self.log_dict({name: loss, "val_acc": 2 - loss})
            return 2 - loss

    assert search(200, ReturnsAccuracy()).stages[-1].judged_by == judged_by


def test_a_winner_that_ruins_the_training_loss_is_not_believed():
    class ReturnsAScore(Remembers):
        def validation_step(self, batch, batch_idx):
            return -torch.tensor(math.log10(max(self.peak, 1e-30)))

    with one_warning("learnt nothing"):
        assert search(1000, ReturnsAScore()).suggestion == pytest.approx(1e-2, rel=0.5)


@pytest.mark.slow
def test_trials_are_judged_on_validation_data_where_there_is_some():
    with no_warning():
        validated, plain = search(2000), search(2000, Remembers())
    assert 5e-4 < validated.suggestion < 2e-3 and plain.suggestion == pytest.approx(1e-2, rel=0.3)
    assert [result.stages[-1].judged_by for result in (validated, plain)] == ["val_loss", "training loss"]
    assert validated.trials[-1].loss == pytest.approx(bowl(validated.trials[-1].lr, -3))


@pytest.mark.parametrize(("name", "judged_by"), [("val/loss", "val/loss"), ("ce_loss", "ce_loss"), (None, None)])
def test_the_validation_loss_is_found_under_its_usual_names(name, judged_by):
    class Named(Validates):
        def validation_step(self, batch, batch_idx):
            loss = torch.tensor(bowl(self.peak, -3))
            return self.log(name, loss) if name else loss

    result = search(1000, Named())
    assert result.stages[-1].judged_by == (judged_by or "validation loss") and result.suggestion < 3e-3


def test_validation_without_a_loss_leaves_it_to_the_training_loss():
    class Silent(Validates):
        def report(self, loss):
            self.log("val_acc", loss)

    assert search(200, Silent()).stages[-1].judged_by == "training loss"


def test_a_validation_stream_is_left_for_the_run():
    stream = iter(list(loader(3)))
    assert search(200, val=stream).stages[-1].judged_by == "training loss" and len(list(stream)) == 3


@pytest.mark.parametrize("options", [{"budget": 1500}, {"budget": None, "loss_source": "validation"}], ids=str)
def test_a_score_is_maximised(options):
    with no_warning():
        result = search(monitor="val_acc", monitor_mode="MAX", **options)
    best = max(result.trials[-result.stages[-1].trials :], key=lambda trial: trial.loss)
    assert result.suggestion == pytest.approx(10**-2.5, rel=0.3) and best.loss == pytest.approx(1, abs=0.07)
    assert result.stages[-1][2:] == ("val_acc", "max")
    if options["budget"] is None:
        assert result.losses[:40] == pytest.approx([2 - bowl(lr, -2.5) for lr in result.lrs[:40]], abs=1e-6)


@pytest.mark.parametrize("options", [{"budget": 700}, {"budget": None, "loss_source": "validation"}], ids=str)
def test_a_score_that_is_read_as_a_loss_names_the_option(options):
    with one_warning("`monitor_mode='max'`"):
        search(monitor="val_acc", **options)


def test_max_needs_a_monitor():
    with pytest.raises(ValueError, match="monitor='val_acc'"):
        LRRangeTestCallback(monitor_mode="max")


class HasAScheduler(Validates):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [sched.StepLR(optimizer, 2, 0.1)]


SHAPES = {
    "ours": (Validates, lambda: [LRScheduleCallback("linear", warmup="25%")], lambda p: min(4 * p, (1 - p) / 0.75)),
    "the module's": (HasAScheduler, list, lambda p: 1 if p < 0.5 else 0.1),
    "none, and the rate is for a later run": (Validates, list, lambda p: min(20 * p, cosine(max(p - 0.05, 0), 0.95))),
}


@pytest.mark.parametrize("name", SHAPES)
def test_trials_follow_the_runs_schedule(name):
    model, callbacks, shape = SHAPES[name]
    trial, steps = last_trial(search(1200, model(), callbacks()))
    expected = [shape(update / trial.updates) for update in range(trial.updates)]
    assert [lr / trial.lr for lr, _ in steps] == pytest.approx(expected, abs=0.015) and trial.updates > 100


def test_trials_follow_the_schedules_momentum():
    trial, steps = last_trial(search(1200, callbacks=[LRScheduleCallback("linear", momentum=(0.9, 0.5))]))
    assert [momentum for _, momentum in steps] == pytest.approx([0.9 - 0.4 * lr / trial.lr for lr, _ in steps])


def test_trials_hold_the_rate_for_a_run_without_a_schedule():
    trial, steps = last_trial(search(300, stop_after=False, trainer={"max_steps": 50}))
    assert {lr for lr, _ in steps} == {trial.lr}


def test_no_trial_is_longer_than_the_run():
    result = search(2000, trainer={"max_steps": 120})
    assert max(trial.updates for trial in result.trials) == 120 and result.extrapolation == 1 and not result.advice


def test_the_console_gives_the_plan_first_and_then_each_stage():
    class Agrees(Validates):
        def report(self, loss):
            self.log("val_loss", bowl(self.peak, -2))

    with console() as lines:
        result = search(1000, Agrees(), trainer={"max_steps": 5000})
    plan, quick, long, outcome, advice = (line for line in lines if line.startswith("lr_range_test"))
    assert re.search("at most 1000 updates.*5% warmup and a cosine.*val_loss", plan)
    assert "training loss in trials" in quick and f"val_loss in trials of {result.stages[-1].updates} updates" in long
    assert all(f"{trial.loss:.4g} at {trial.lr:.2g}" in quick + long for trial in result.trials)
    assert "suggested lr" in outcome and "`budget='100%'`" in advice and result.advice in advice
    assert result.extrapolation == 5000 / result.stages[-1].updates


@pytest.mark.slow
def test_the_figure_shows_each_stage_and_names_the_values():
    class Dollars(Validates):
        def report(self, loss):
            self.log("$_^$", loss)

    result = search(3000, Dollars(), monitor="$_^$", trainer={"max_steps": 3000})
    (figure := result.plot()).savefig("figure.png")
    assert [panel.get_ylabel() for panel in figure.axes] == ["Training loss", "Training loss", "$_^$"]
    lengths = [updates for updates, _ in groupby(trial.updates for trial in result.trials)]
    assert [panel.get_title() for panel in figure.axes] == ["Sweep", *(f"Trials of {each} updates" for each in lengths)]
    assert "configured: 1" in [text.get_text() for text in figure.legends[0].get_texts()]
    assert RangeTestResult.load("lr_range_test/result.json") == result


def test_one_progress_bar_shows_the_whole_budget(capsys):
    search(300, trainer={"enable_progress_bar": True})
    counts = re.findall(r"(?:Sweeping|Trial at)[^\r\n]*?(\d+)/(\d+)", capsys.readouterr().err)
    assert {total for _, total in counts} == {"300"} and int(counts[-1][0]) > 200


def test_ctrl_c_restores_the_state_and_prints_the_best_rate_so_far():
    class Interrupted(Validates):
        def on_train_batch_end(self, *_):
            if len(STEPS) == 500:
                raise KeyboardInterrupt

    model, handler = Interrupted(), signal.getsignal(signal.SIGINT)
    with console() as lines, pytest.raises(SystemExit):
        search(2000, model)
    signal.signal(signal.SIGINT, handler)  # Lightning switches Ctrl-C off once it has caught one
    assert model.peak == 0 and model.lrs == []
    assert 1e-3 < float(re.search(r"best rate so far ([\d.e-]+),", "".join(lines))[1]) < 3e-2


@pytest.mark.slow
def test_long_trials_on_a_stream_say_that_they_repeat_its_batches():
    with our_warnings() as texts:
        search(2500, data=iter(list(loader(300))), trainer={"max_steps": 2000})
    assert any("went round its first 256 batches" in text for text in texts)


UNDER_A_BUDGET = {"num_steps": 100, "trials": None, "trial_steps": None, "budget": 70}


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in ("validation loss", "compiled")])
@pytest.mark.slow
def test_a_budget_leaves_no_trace(name):
    scenario = SCENARIOS[name]
    changed, result = differences(Scenario(**vars(scenario) | {"test": scenario.test | UNDER_A_BUDGET}))
    assert changed == [] and result.cost <= 70


def _on_a_rank(budget):
    """Rank 1 is twice as slow, and has a shorter validation loader."""
    budgets.time = SimpleNamespace(monotonic=lambda: CLOCK.now)

    class Uneven(Validates):
        @property
        def seconds(self):
            return 1 + self.global_rank, 0.2

        def val_dataloader(self):
            return loader(6 - 4 * self.global_rank)

    test = LRRangeTestCallback(budget=budget, stop_after=True)
    fit(Uneven(), test, strategy="ddp", devices=2, max_steps=400, use_distributed_sampler=False)
    return test.result, CLOCK.now, spent()


@pytest.mark.parametrize("budget", ["50%", "10 min"])
@pytest.mark.slow
def test_two_ranks_keep_to_one_budget(budget):
    (first, *_), (second, seconds, cost) = on_ranks(2, _on_a_rank, budget)
    assert first == second and first.stages[-1].judged_by == "val_loss"
    assert 140 < cost <= 200 if budget == "50%" else 400 < seconds <= 600


def test_find_lr_takes_validation_data_for_a_plain_module():
    model = nn.Linear(8, 2)
    train, held = TensorDataset(X[:400], Y[:400]), TensorDataset(X[400:], Y[400:])
    result = find_lr(model, train, val_data=held, budget="100%", run_steps=300, trial_steps=8, val_batches=3)
    assert result.stages[-1].judged_by == "validation loss" and result.cost <= 300
    with torch.no_grad():
        assert min(trial.loss for trial in result.trials) < nn.functional.cross_entropy(model(X[400:]), Y[400:])
    with pytest.raises(ValueError, match="`val_data` needs a `validation_step`"):
        find_lr(Model(), train, val_data=DataLoader(held, 8), budget=100)
    with pytest.raises(ValueError, match="`val_data` is only read with a `budget`"):
        find_lr(model, train, val_data=held)
    with pytest.raises(TypeError, match="`val_data` must be a dataset"):
        find_lr(model, train, val_data=(X, Y), budget=100)
