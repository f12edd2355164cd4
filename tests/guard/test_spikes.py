"""A bad gradient never reaches the weights, and costs neither a rollback nor a cut."""

import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchmetrics import MeanSquaredError, MetricCollection

from lightning_lrsched import LRGuardCallback, LRScheduleCallback
from lightning_lrsched.guard import spikes, updates
from tests.guard.runs import (
    Learner,
    Scaled,
    States,
    Stream,
    assert_same,
    at,
    fp16,
    guarded,
    held_out_loss,
    nan_at,
    poison,
)
from tests.helpers import console, cosine, fit
from tests.package import ModelCheckpoint, loggers, pl


@pytest.fixture(params=["on a CPU", "without reading a flag, as on an accelerator"])
def _either_path(request, monkeypatch):
    for module in (updates, spikes) if "accelerator" in request.param else ():
        monkeypatch.setattr(module, "read_if_on_cpu", lambda flag: None)


class ByHand(Scaled):
    automatic_optimization, is_wrapped = False, True

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers(use_pl_optimizer=self.is_wrapped).step()


class Unwrapped(ByHand):
    is_wrapped = False


SET_UPS = {
    "plain": lambda factors: (Scaled(factors), {}),
    "momentum": lambda factors: (Scaled(factors, torch.optim.SGD, 0.1, momentum=0.9), {}),
    "accumulation": lambda factors: (Scaled(factors, lr=0.05), {"accumulate_grad_batches": 2}),
    "clipping": lambda factors: (Scaled(factors), {"gradient_clip_val": 100}),
    "by hand": lambda factors: (ByHand(factors), {}),
    "by hand, unwrapped": lambda factors: (Unwrapped(factors), {}),
}


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("factor", [1e4, 1e30, math.inf, math.nan])
@pytest.mark.parametrize("name", SET_UPS)
def test_two_bad_batches_leave_the_run_as_good_as_a_clean_one(name, factor):
    (model, options), guard = SET_UPS[name]({30: factor, 75: factor}), LRGuardCallback()
    assert guarded(model=model, guard=guard, steps=150, **options)[1:] == ([], [])
    assert guard.spikes == 2 and held_out_loss(model) < 0.25


def applied_norms(model, guard=None, steps=60, **options):
    norms = []

    def note(*_):
        norms.append(float(nn.utils.get_total_norm([weight.grad for weight in model.parameters()])))

    with register_optimizer_step_post_hook(note):
        guarded(model=model, guard=guard, steps=steps, **options)
    return norms


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("scaler", [dict, fp16])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_spike_is_scaled_to_the_largest_recent_norm(scaler, is_fused):
    options = scaler(init_scale=1.0) if scaler is fp16 else {}
    norms = applied_norms(Scaled({40: 1e3}, fused=is_fused), **options)
    assert norms[40] == pytest.approx(max(norms[:40]), rel=1e-3)


@pytest.mark.parametrize(("threshold", "count"), [(None, 0), (1e4, 0), ("1e1", 1)])
def test_the_threshold(threshold, count):
    guard = LRGuardCallback(spike_threshold=threshold)
    norms = applied_norms(Scaled({40: 1e3}), guard)
    assert guard.spikes == count and (norms[40] > 100 * max(norms[:40])) == (count == 0)


@pytest.mark.parametrize("step", [0, 1, 35])
def test_a_nan_batch_changes_no_weight_no_moment_and_no_buffer(step):
    states, model = States(), Learner(torch.optim.AdamW, norm=nn.BatchNorm1d)
    guarded(states, model=model, data=Stream(40, nan_at(lambda index: index == step)))
    assert_same(states.by_step[step + 1], states.by_step[step])


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("scale", [1e4, 1e12, math.nan])
def test_huge_inputs_do_not_stay_in_the_running_statistics(scale):
    class Centres(Learner):
        def training_step(self, batch, batch_idx):
            self.centre = 0.9 * self.centre + 0.1 * batch[0].mean(0)
            return self.loss((batch[0] - self.centre, batch[1]))

    model = Centres()
    model.register_buffer("centre", torch.zeros(8))
    assert guarded(model=model, data=Stream(60, lambda index, x, y: index == 45 and x.mul_(scale)))[1:] == ([], [])
    assert model.centre.abs().max() < 0.2 and held_out_loss(model) < 0.4


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("scale", [1e4, 1e20])
def test_huge_inputs_that_a_batch_norm_hides_from_the_gradient_are_a_spike_too(scale):
    guard, data = LRGuardCallback(), Stream(100, lambda index, x, y: index == 95 and x.mul_(scale))
    model, *told = guarded(model=Learner(norm=nn.BatchNorm1d), guard=guard, data=data)
    assert told == [[], []] and guard.spikes == 1
    assert model.net[1][0].running_var.max() < 10 and held_out_loss(model) < 0.5  # chance is at 1.39


def test_four_bad_batches_in_a_row_do_no_harm():
    model, *told = guarded(model=Scaled(dict.fromkeys(range(30, 34), 1e4)), steps=150)
    assert told == [[], []] and held_out_loss(model) < 0.25


def test_a_rise_that_lasts_is_the_new_level_after_a_few_updates():
    guard = LRGuardCallback()
    norms = applied_norms(Scaled(dict.fromkeys(range(40, 60), 1e4)), guard)
    assert 3 <= guard.spikes <= 5 and min(norms[45:]) > 100 * max(norms[:43])


@pytest.mark.parametrize(("factor", "count"), [(100, 2), (1e4, 7)])
def test_moderate_spikes_that_keep_coming_are_part_of_the_task(factor, count):
    guard = LRGuardCallback()
    guarded(model=Scaled(dict.fromkeys(range(32, 130, 16), factor), lr=1e-3), guard=guard, steps=130)
    assert guard.spikes == count


def test_gradients_of_zero_do_not_lower_the_level():
    guard = LRGuardCallback()
    guarded(model=Scaled(dict.fromkeys({*range(300)} - {20, 150, 290}, 0.0)), guard=guard, steps=300)
    assert guard.spikes == 0


def test_a_scalers_own_skips_are_no_spikes():
    guard, model = LRGuardCallback(), Learner(norm=nn.BatchNorm1d)
    data = Stream(150, nan_at(lambda index: index == 75))
    assert guarded(model=model, guard=guard, data=data, **fp16(init_scale=2.0**30))[1:] == ([], [])
    assert guard.spikes == 0 and held_out_loss(model) < 0.3


def test_a_scaler_may_skip_many_updates_to_find_its_scale():
    model, *told = guarded(steps=150, **fp16(init_scale=2.0**60))
    assert told == [[], []] and held_out_loss(model) < 0.3


def test_a_nan_gradient_in_every_25th_update_leaves_the_planned_rates():
    model = Scaled(dict.fromkeys(range(24, 200, 25), math.nan))
    assert guarded(LRScheduleCallback("cosine"), model=model)[1:] == ([], [])
    assert model.lrs == pytest.approx([0.02 * cosine(step, 200) for step in range(200)])


def test_a_recurrent_state_loses_the_nan_of_a_batch():
    class Carries(Learner):
        hidden = None

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) + (0 if self.hidden is None else 0 * self.hidden)
            self.hidden = loss.detach()
            return loss

    model, *told = guarded(model=Carries(), data=Stream(150, nan_at(lambda index: index == 45)))
    assert told == [[], []] and held_out_loss(model) < 0.3


def test_a_stretch_of_nan_batches_gets_one_warning():
    model, rollbacks, [warning] = guarded(data=Stream(250, nan_at(lambda index: 130 <= index < 190)))
    assert rollbacks == [] and "Look for NaN in the data" in warning and held_out_loss(model) < 0.3


@pytest.mark.parametrize("window", [1, 4])
def test_data_that_stays_nan_ends_the_run_with_its_weights_and_its_rate(window):
    model, guard = Learner(), LRGuardCallback(max_rollbacks=3)
    data = Stream(300 * window, nan_at(lambda index: index >= 95 * window and index % window == window - 1))
    with pytest.raises(RuntimeError, match="Look for NaN in the data"):
        guarded(model=model, guard=guard, data=data, accumulate_grad_batches=window)
    assert guard.rollbacks == [] and held_out_loss(model) < 0.3


def test_a_finite_loss_whose_gradient_is_always_nan_gets_a_warning_and_no_error():
    class Roots(Learner):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (0 * self.net[0].bias.sum()).sqrt()

    _, rollbacks, [warning] = guarded(model=Roots(), guard=LRGuardCallback(max_rollbacks=1), steps=80)
    assert rollbacks == [] and "skipped 20 updates in a row" in warning


@pytest.mark.parametrize("scale", [1e25, math.nan])
def test_without_the_filter_a_rollback_repairs_the_weights_and_the_moments(scale):
    model, [event], _ = guarded(model=Scaled({75: scale}), guard=LRGuardCallback(spike_threshold=None))
    moments = [each for state in model.trainer.optimizers[0].state.values() for each in state.values()]
    assert event.factor == 1 and all(each.isfinite().all() for each in moments) and held_out_loss(model) < 0.3


def test_spikes_are_counted_logged_and_listed():
    logger, guard, counts = loggers.TensorBoardLogger("logs"), LRGuardCallback(), []
    model = Scaled({33: 1e4, 77: math.nan})
    with console() as lines:
        fit(model, [guard, at(35, lambda _: counts.append(guard.spikes))], Stream(90), logger=logger)
    assert [each.value for each in EventAccumulator(logger.log_dir).Reload().Scalars("lr_guard/spikes")] == [1, 2]
    assert [line for line in lines if "lr_guard" in line] == [
        "lr_guard: scaled down or dropped 2 bad gradients, at steps 33, 77."
    ]
    assert (counts, guard.spikes) == ([1], 2)


def test_a_resume_knows_the_level_and_the_count():
    def run(*callbacks, **options):
        model, guard, data = Scaled({12: 1e4, 45: 1e4}), LRGuardCallback(), Stream(45)
        data.index = 45 * ("ckpt_path" in options)
        guarded(*callbacks, model=model, guard=guard, data=data, max_epochs=2, **options)
        return model.state_dict(), guard.spikes

    whole = run(ModelCheckpoint("ckpt", "{step}", save_top_k=-1))
    assert_same(run(ckpt_path="ckpt/step=45.ckpt"), whole)
    assert whole[1] == 2


class LogsMeans(Scaled):
    def setup(self, stage):
        self.error, self.seen = MeanSquaredError(), []

    def training_step(self, batch, batch_idx):
        self.seen.append(loss := super().training_step(batch, batch_idx))
        self.error(loss.detach(), torch.tensor(0.0))
        self.log_dict({"loss": loss, "error": self.error}, on_epoch=True)
        return loss


@pytest.mark.parametrize(("factors", "poisoned"), [({0: math.nan, 79: math.inf}, []), ({}, [65])])
def test_an_epochs_mean_is_that_of_its_finite_batches(factors, poisoned):
    stoppers = [pl.callbacks.EarlyStopping(name, patience=9) for name in ("loss", "error")]
    model = guarded(
        *stoppers, *(at(step, poison) for step in poisoned), model=LogsMeans(factors), steps=40, max_epochs=2
    )[0]
    losses = torch.stack([loss for loss in model.seen[40:] if loss.isfinite()]).detach()
    assert len(losses) < 40 and not model.trainer.should_stop
    assert float(model.trainer.callback_metrics["loss"]) == pytest.approx(float(losses.mean()))
    assert float(model.trainer.callback_metrics["error"]) == pytest.approx(float(losses.square().mean()))


def test_an_epoch_without_a_finite_batch_does_not_stop_the_run():
    stopper = pl.callbacks.EarlyStopping("loss", patience=9)
    model = guarded(stopper, at(21, poison), model=LogsMeans({}), steps=3, max_epochs=20)[0]
    assert model.trainer.global_step == 60


def test_metrics_that_share_their_state_stay_right():
    class Collects(Learner):
        def setup(self, stage):
            self.errors = MetricCollection({"mse": MeanSquaredError(), "rmse": MeanSquaredError(squared=False)})

        def training_step(self, batch, batch_idx):
            self.errors.update(torch.tensor([float(batch_idx)]), torch.zeros(1))
            self.log_dict(self.errors, on_step=False, on_epoch=True)
            return self.loss(batch)

    logged = guarded(model=Collects(), steps=5)[0].trainer.callback_metrics
    assert (float(logged["mse"]), float(logged["rmse"])) == pytest.approx((6, 6**0.5))
