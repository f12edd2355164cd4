import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_lrsched import LRRangeTestCallback
from tests.helpers import QUIET, Model, fit, loader, our_warnings
from tests.package import BatchSizeFinder, Trainer
from tests.range_test.scenarios import Gan, scaler

SEEN = []  # the groups at each training step, out of a restore's reach


class Scripted(Model):
    """Its loss is a given function of the rate, or of the rate and the batch."""

    def __init__(self, curve=lambda lr: 1.0, **options):
        super().__init__(**options)
        self.curve = curve
        SEEN.clear()

    def value(self, lr, batch, batch_idx):
        return self.curve(lr)

    def training_step(self, batch, batch_idx):
        groups = self.trainer.optimizers[0].param_groups
        SEEN.append([{**group, "params": None, "size": len(batch[0])} for group in groups])
        value = self.value(max(group["lr"] for group in groups), batch, batch_idx)
        return None if value is None else 0 * self.loss(batch).double() + value


def sweep(model, *arguments, data=None, val=None, trainer=None, **options):
    callback = LRRangeTestCallback(*arguments, **{"trials": 0, "stop_after": True, **options})
    fit(model, callback, data, val, **(trainer or {}))
    return callback.result


def valley_at(decade):
    return lambda lr: 2 - math.exp(-((math.log10(lr) - decade) ** 2)) + max(math.log10(lr) - decade, 0) ** 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1e-4, 1e-3, 1e-2, 1e-1, 1]),
        ({"mode": "linear"}, np.linspace(1e-4, 1, 5)),
        ({"mode": "power"}, 1e-4 + (1 - 1e-4) * np.linspace(0, 1, 5) ** 5),
        ({"mode": "Power", "power": 2}, 1e-4 + (1 - 1e-4) * np.linspace(0, 1, 5) ** 2),
    ],
)
def test_each_loss_is_recorded_with_the_rate_that_was_used(options, expected):
    result = sweep(Scripted(lambda lr: -lr), "1e-4", 1, 5, **options)
    assert result.lrs == pytest.approx(expected) and (result.lrs[0], result.lrs[-1]) == (1e-4, 1)
    assert result.losses == [-lr for lr in result.lrs]


def test_accumulation_neither_divides_the_loss_nor_shortens_a_window():
    trainer = {"accumulate_grad_batches": 4, "max_steps": 2}
    result = sweep(Scripted(lambda lr: 3.0), 1e-5, 1, 20, early_stop_threshold=None, trainer=trainer)
    assert (len(SEEN), result.updates, result.losses) == (80, 20, [3.0] * 20)


def test_a_point_of_several_updates_is_weighted_by_batch_size():
    class BySize(Scripted):
        def value(self, lr, batch, batch_idx):
            return float(len(batch[0]))

    data = DataLoader(TensorDataset(torch.zeros(8, 8), torch.zeros(8).long()), 6)
    result = sweep(BySize(), num_steps=5, updates_per_point=2, data=data)
    assert result.losses == [(6 * 6 + 2 * 2) / 8] * 5 and result.updates == 10


def test_num_steps_as_a_duration():
    assert len(sweep(Scripted(), num_steps="2 epochs", trainer={"accumulate_grad_batches": 4}).lrs) == 6


def test_steps_that_return_none_leave_the_pairs_intact():
    class Skips(Scripted):
        def value(self, lr, batch, batch_idx):
            return None if batch_idx in (3, 12) else -lr

    result = sweep(Skips(), num_steps=20, data=loader(16))
    assert result.losses == [-lr for lr in result.lrs] and len(result.lrs) == 20 and len(SEEN) == 23


def test_groups_keep_their_ratio_and_the_largest_is_reported():
    result = sweep(Scripted(lr=0.01, ratios=(0.1, 1)), num_steps=5)
    assert [groups[1]["lr"] for groups in SEEN] == result.lrs
    assert [10 * groups[0]["lr"] for groups in SEEN] == pytest.approx(result.lrs)


def test_a_warmup_written_in_the_module_does_not_bend_the_sweep():
    used = []

    class WarmsItself(Model):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.param_groups[0]["lr"] = 0.0
            optimizer.step(closure=closure)
            used.append(optimizer.param_groups[0]["lr"])

    assert sweep(WarmsItself(), num_steps=6).lrs == used


def test_another_loader_and_a_fixed_momentum():
    sweep(Scripted(momentum=0.9), num_steps=5, dataloader=loader(2, 32), momentum=0)
    assert [(groups[0]["size"], groups[0]["momentum"]) for groups in SEEN] == [(32, 0)] * 5


@pytest.mark.parametrize("order", [1, -1])
def test_it_uses_the_batch_size_that_the_finder_settles_on(order):
    class Sized(Scripted):
        batch_size = 2

        def train_dataloader(self):
            return loader(256 // self.batch_size, self.batch_size)

    model, test, finder = Sized(), LRRangeTestCallback(num_steps=5, stop_after=True), BatchSizeFinder(max_trials=3)
    Trainer(**QUIET, max_epochs=1, enable_checkpointing=False, callbacks=[test, finder][::order]).fit(model)
    assert len(test.result.lrs) == 5
    assert [groups[0]["size"] for groups in SEEN[-5:]] == [finder.optimal_batch_size] * 5


@pytest.mark.parametrize("logs", [True, False])
def test_validation_loss(logs):
    class Validates(Scripted):
        def validation_step(self, batch, batch_idx):
            loss = torch.tensor(batch_idx - self.trainer.optimizers[0].param_groups[0]["lr"])
            return self.log("val_loss", loss) if logs else loss

    result = sweep(Validates(), num_steps=5, loss_source="validation", val_batches=3, val=loader(20))
    assert result.losses == pytest.approx([1 - lr for lr in result.lrs], abs=1e-6)


def test_a_gan_needs_a_monitor():
    with pytest.raises(ValueError, match="monitor='d_loss'"):
        sweep(Gan())
    with pytest.raises(ValueError, match=r"not logged.*\['d_loss', 'g_loss'\]"):
        sweep(Gan(), monitor="loss")
    for index, name in enumerate(["d_loss", "g_loss"]):
        result = sweep(Gan(), max_lr=0.1, num_steps=30, monitor=name, optimizer_idx=index)
        assert len(set(result.losses)) == len(result.lrs) >= 20


@pytest.mark.parametrize(
    ("options", "weight", "debiased"),
    [({}, 0.02, True), ({"smoothing": "plain"}, 0.05, False), ({"smoothing_weight": 0.5}, 0.5, True)],
)
def test_smoothing(options, weight, debiased):
    result = sweep(Scripted(valley_at(-2)), num_steps=20, **options)
    average, expected = 0 if debiased else result.losses[0], []
    for count, loss in enumerate(result.losses, 1):
        average = (1 - weight) * average + weight * loss
        expected.append(average / (1 - (1 - weight) ** count) if debiased else average)
    assert result.smoothed == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "points"),
    [
        ({"early_stop_threshold": 4}, 7),
        ({"early_stop_threshold": 4, "min_points": 8}, 9),
        ({"early_stop_threshold": "off"}, 9),
    ],
)
def test_the_customary_threshold(options, points):
    result = sweep(Scripted(lambda lr: 1.0 if lr < 0.05 else 5.0), num_steps=9, smoothing_weight=1, **options)
    assert len(result.lrs) == points


@pytest.mark.parametrize("shift", [-1.5, -100, 1000])
def test_a_constant_added_to_the_loss_changes_nothing(shift):
    options = {"trials": 5, "trainer": {"max_steps": 1000}}
    plain, shifted = (sweep(Scripted(lambda lr, s=s: valley_at(-3)(lr) + s), **options) for s in (0, shift))
    assert plain.stop_reason == "diverged" and len(plain.trials) >= 4
    assert (shifted.lrs, shifted.suggestion, shifted.good_range) == (plain.lrs, plain.suggestion, plain.good_range)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("trainer", [dict, scaler])
def test_nan_and_infinity_are_divergence(bad, trainer):
    class Breaks(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (bad if self.trainer.optimizers[0].param_groups[0]["lr"] > 0.05 else 1)

    result = sweep(Breaks(), num_steps=9, early_stop_threshold=None, trainer=trainer())
    assert result.stop_reason == "non_finite" and result.lrs[-1] == pytest.approx(0.1)


@pytest.mark.parametrize(("bound", "reason"), [(1e3, "error"), (None, "non_finite")])
def test_exploded_weights_are_divergence_whether_or_not_they_trip_a_check(bound, reason):
    class Gaussian(Model):
        def training_step(self, batch, batch_idx):
            mean, log_scale = self.net(batch[0]).unbind(1)
            scale = torch.nn.functional.softplus(log_scale) if bound is None else (mean.abs() < bound).float()
            normal = torch.distributions.Normal(mean, scale, validate_args=True)
            return -normal.log_prob(batch[0][:, 0]).mean()

    torch.manual_seed(0)
    result = sweep(
        Gaussian(torch.optim.Adam),
        1e-4,
        1e6,
        20,
        data=loader(8, 64),
        early_stop_threshold=None,
        trials=3,
        trial_steps=8,
        trainer={"max_steps": 99},
    )
    assert result.stop_reason == reason and ("Expected parameter" in str(result.error)) == (reason == "error")
    assert 1e-3 < result.suggestion < 2


@pytest.mark.parametrize(
    ("curve", "options", "reason"),
    [
        (valley_at(-3), {"num_steps": 2}, "too short"),
        (lambda lr: 1.0, {}, "flat"),
        (lambda lr: math.log(lr), {}, "rising from the start"),
        (lambda lr: 1 + lr, {"method": "minimum"}, "rising from the start"),
        (lambda lr: math.nan if lr < 0.1 else 1.0, {}, "Lower `min_lr`"),
    ],
)
def test_no_suggestion_is_a_warning_and_training_keeps_its_rate(curve, options, reason):
    model, callback = Scripted(curve, lr=0.5), LRRangeTestCallback(apply=True, **options)
    with our_warnings() as caught:
        fit(model, callback)
    assert callback.result.suggestion is None and model.lrs == [0.5] * 10
    assert len(caught) == 1 and reason in caught[0]
    with pytest.raises(RuntimeError, match=reason):
        fit(Scripted(curve), LRRangeTestCallback(on_failure="error", **options))


def test_a_sweep_that_never_turned_upward_says_so():
    with pytest.warns(UserWarning, match="`max_lr=0.0001` was too low"):
        assert sweep(Scripted(valley_at(-3)), max_lr=1e-4).suggestion <= 1e-4


def test_a_users_rule_gets_the_trimmed_smoothed_curve():
    def fifth(lrs, losses):
        assert len(lrs) == len(losses) == 10
        return lrs[4]

    result = sweep(Scripted(), num_steps=15, method=fifth, skip_start=3, skip_end=2)
    assert result.suggestion == result.rules["fifth"] == result.lrs[7]
    assert set(result.rules) == {"auto", "valley", "steep", "minimum", "slide", "walk_back", "fifth"}


@pytest.mark.parametrize(("max_steps", "most"), [(10_000, 350), (300, 250), (60, 130), (10, 100)])
def test_the_cost_stays_within_350_updates_and_half_of_the_run(max_steps, most):
    callback = LRRangeTestCallback(stop_after=True, early_stop_threshold=None)
    fit(Scripted(valley_at(-1)), callback, max_steps=max_steps)
    assert 0.8 * most <= callback.result.updates == len(SEEN) <= most


@pytest.mark.parametrize("is_shown", [True, False])
def test_the_progress_bar_obeys_the_trainer(is_shown, capsys):
    sweep(Scripted(), num_steps=5, trainer={"enable_progress_bar": is_shown})
    assert ("lr=1.00e-07, loss=1, best" in capsys.readouterr().err) == is_shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"min_lr": value}, "min_lr") for value in (0, math.nan, 11, -1, "small")],
        ({"max_lr": math.inf}, "finite"),
        ({"num_steps": 1}, "from 2"),
        ({"num_steps": 1_000_001}, "1,000,000"),
        ({"method": "vally"}, "Did you mean 'valley'"),
        ({"mode": "exponental"}, "Did you mean 'exponential'"),
        ({"apply": "maybe"}, "true or false"),
        ({"early_stop_threshold": 0.5}, "1 or more"),
        ({"at_epochs": []}, "never run"),
    ],
)
def test_errors_at_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        LRRangeTestCallback(**arguments)


def test_groups_are_swept_at_the_ratio_that_their_scheduler_gives_them():
    class PerGroup(Scripted):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda t: 0.01, lambda t: 1])]

    result = sweep(PerGroup(ratios=(1, 1)), num_steps=5)
    assert [100 * groups[0]["lr"] for groups in SEEN] == pytest.approx(result.lrs)


def test_a_module_that_updates_once_an_epoch_by_hand():
    class OnceAnEpoch(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(loss := self.loss(batch))
            if self.trainer.is_last_batch:
                self.optimizers().step()
            return loss

    assert sweep(OnceAnEpoch(), num_steps=2, data=loader(120, 1)).updates == 2


def test_stop_iteration_from_the_module_is_not_the_end_of_an_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        sweep(Scripted(lambda lr: next(iter([]))))


def test_stop_after_warns_if_it_will_not_stop():
    with pytest.warns(UserWarning, match="trains on"):
        assert sweep(Model(), at_epochs=3) is None


def test_an_unknown_argument_names_the_callback():
    with pytest.raises(TypeError, match=r"LRRangeTestCallback.*'nmu_steps'"):
        LRRangeTestCallback(nmu_steps=3)
