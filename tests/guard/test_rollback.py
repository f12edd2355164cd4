import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback, ValueScheduleCallback
from lightning_lrsched._sandbox.training_state import TrainingState
from lightning_lrsched.schedules import Linear
from tests.guard.runs import (
    Learner,
    LongGan,
    States,
    Stream,
    assert_same,
    at,
    explode,
    fp16,
    guarded,
    held_out_loss,
    kill,
    nan_at,
    poison,
)
from tests.helpers import cosine, fit, loader, our_warnings
from tests.measured import At, Pair
from tests.package import pl
from tests.range_test.scenarios import Lazy


@pytest.mark.parametrize("folder", [None, "scratch"])
@pytest.mark.parametrize(("fault", "cause"), [(poison, "not finite"), (explode, "explosion"), (kill, "collapse")])
def test_back_to_the_exact_state_at_half_the_rate(fault, cause, folder):
    states, guard = States(), LRGuardCallback(checkpoint_dir=folder)
    model = Learner()
    with our_warnings() as texts:
        fit(model, [at(125, fault), guard, states], Stream(250))
    [event], [warning] = guard.rollbacks, texts
    assert (event.cause, event.factor, event.lr) == (cause, 0.5, 0.01) and 80 <= event.to_step <= 125 < event.step < 200
    assert f"At step {event.step}" in warning and f"state of step {event.to_step}" in warning
    assert model.lrs == [0.02] * event.step + [0.01] * (250 - event.step) and held_out_loss(model) < 0.3
    assert_same(states.by_step[event.step], states.by_step[event.to_step])


def test_buffers_and_the_scaler_go_back_too():
    states = States()
    _, [event], _ = guarded(at(65, poison), states, model=Learner(norm=nn.BatchNorm1d), steps=100, **fp16())
    assert_same(states.by_step[event.step], states.by_step[event.to_step])
    assert states.by_step[event.step - 1][2] != states.by_step[event.step][2]


def scheduled(make):
    class Scheduled(Learner):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": make(optimizer), "interval": "step"}]

    return Scheduled()


RATES = {
    "alone": lambda: (Learner(), []),
    "a tensor": lambda: (Learner(lr=torch.tensor(0.02, dtype=torch.float64), foreach=False), []),
    "ours": lambda: (Learner(), [LRScheduleCallback(warmup=10, lr=0.01)]),
    "ours, by epoch": lambda: (Learner(), [LRScheduleCallback(interval="epoch")]),
    "ours, in a cooldown": lambda: (Learner(), [LRScheduleCallback("constant", cool_down_for=120)]),
    "ours, for one group": lambda: (Learner(ratios=(1, 0.5)), [LRScheduleCallback(groups=[1])]),
    "wrapped": lambda: (Learner(), [LRScheduleCallback(lr_scheduler="CosineAnnealingLR")]),
    "a cosine": lambda: (scheduled(lambda each: sched.CosineAnnealingLR(each, 120, 0.001)), []),
    "one cycle": lambda: (scheduled(lambda each: sched.OneCycleLR(each, 0.02, 121)), []),
    "a lambda": lambda: (scheduled(lambda each: sched.LambdaLR(each, lambda t: cosine(t, 120))), []),
    "a suggestion": lambda: (Learner(), [LRRangeTestCallback(1e-4, 1e-2, 3, method=lambda *_: 0.03, apply=True)]),
}


@pytest.mark.parametrize("name", RATES)
def test_the_schedule_goes_on_at_half_its_height_also_after_a_resume(name):
    def run(*callbacks, **options):
        model, own = RATES[name]()
        return guarded(*own, *callbacks, model=model, data=Stream(40), max_epochs=3, **options)

    saver = pl.callbacks.ModelCheckpoint("ckpt", "{step}", save_top_k=-1)
    healthy, (cut, [event], warnings) = run()[0], run(at(55, poison), saver)
    assert len(warnings) == 1
    for group in range(len(cut.ratios)):
        expected = [lr / 2 if t >= event.step else lr for t, lr in enumerate(healthy.values(group=group))]
        assert cut.values(group=group) == pytest.approx(expected)
    resumed, rollbacks, warnings = run(ckpt_path="ckpt/step=80.ckpt")
    assert (resumed.lrs, rollbacks, warnings) == (pytest.approx(cut.lrs[80:]), [event], [])


class KeepsItsRate(Learner):
    """`apply` hands the suggestion to its `lr`."""

    lr = 0.02

    def configure_optimizers(self):
        self.rate = self.lr
        return super().configure_optimizers()


@pytest.mark.parametrize("name", ["alone", "ours", "a suggestion", "a suggestion and ours"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_further_fit_keeps_the_lowered_rate_and_another_trainer_does_not(name, order):
    (model, own), guard = RATES[name.removesuffix(" and ours")](), LRGuardCallback()
    own = [LRScheduleCallback("constant", lr=0.01)] if name == "ours" else own
    if name.endswith("and ours"):
        model, own = KeepsItsRate(), [*own, LRScheduleCallback("constant")]
    with our_warnings():
        trainer = fit(model, [*own, at(25, poison), guard][::order], Stream(40))
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, Stream(40))
    assert model.lrs[30:] == pytest.approx([model.lrs[0] / 2] * 50) and len(guard.rollbacks) == 1
    other = Learner()
    assert guarded(model=other, guard=guard, steps=20)[1] == [] and other.lrs == [0.02] * 20


def test_an_optimizer_that_is_built_again_is_guarded_at_the_lowered_rate():
    rebuild = at(60, lambda trainer: trainer.strategy.setup_optimizers(trainer))
    model, rollbacks, _ = guarded(at(25, poison), rebuild, at(95, poison), steps=150)
    assert [event.lr for event in rollbacks] == [0.01, 0.005] and rollbacks[1].to_step >= 60
    assert held_out_loss(model) < 0.5


def test_a_rate_that_is_set_by_hand_gets_a_warning():
    class ByHand(Learner):
        def on_train_batch_start(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.02

    warnings = guarded(at(25, poison), model=ByHand(), steps=80)[2]
    assert len(warnings) == 2 and "Something else has set the rate to 0.02" in warnings[1]


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_failure_in_the_warmup_sets_the_peak_below_the_rate_at_which_it_came(is_ours):
    model = Learner() if is_ours else scheduled(lambda each: sched.LambdaLR(each, lambda t: min(t / 200, 1)))
    own = [LRScheduleCallback("constant", warmup=200)] if is_ours else []
    _, [event], _ = guarded(*own, at(50, explode), model=model, steps=220)
    assert 40 / 200 / 4 <= event.factor <= 50 / 200 / 4 and model.lrs[-1] == pytest.approx(0.02 * event.factor)


def test_a_rate_that_is_really_too_high():
    def loss_at(*guard):
        model = Learner(torch.optim.SGD, 10.0, momentum=0.9)
        with our_warnings():
            fit(model, [LRScheduleCallback(warmup=40), *guard], Stream(400))
        return held_out_loss(model)

    assert not loss_at() < 1 and loss_at(LRGuardCallback()) < 0.25


def test_a_second_failure_goes_further_back():
    _, [first, second], _ = guarded(at(325, explode), at(365, explode), steps=400)
    assert first.to_step >= 280 and second.to_step < first.to_step


@pytest.mark.parametrize("most", [0, 2])
def test_after_max_rollbacks_it_restores_and_raises(most):
    model, guard = Learner(), LRGuardCallback(max_rollbacks=most)
    with pytest.raises(RuntimeError, match=f"max_rollbacks={most}"):
        guarded(*(at(step, poison) for step in (95, 135, 175)), model=model, guard=guard)
    assert len(guard.rollbacks) == most and held_out_loss(model) < 1.5
    assert "save_checkpoint" not in vars(model.trainer) and "training_step" not in vars(model.trainer.strategy)


def test_a_collapse_too_late_to_judge_is_told():
    decay = at(175, lambda trainer: trainer.optimizers[0].param_groups[0].update(weight_decay=50))  # zeroes the weights
    _, rollbacks, [warning] = guarded(decay, model=Learner(torch.optim.AdamW), steps=190)
    assert rollbacks == [] and "too late for the guard" in warning


def test_a_nan_batch_leaves_the_sound_buffers_alone():
    class Counts(Learner):
        def on_train_batch_start(self, *_):
            self.count += 1

    model = Counts(norm=nn.BatchNorm1d)
    model.register_buffer("count", torch.tensor(0.0))
    assert guarded(model=model, data=Stream(100, nan_at(lambda index: index == 75)), **fp16())[1] == []
    assert model.count == 100 and held_out_loss(model) < 0.4


@pytest.mark.parametrize("change", ["a new optimizer", "an unfreezing"])
def test_a_change_in_the_middle_of_a_failure_does_not_hide_it(change):
    def act(trainer):
        if change == "a new optimizer":
            trainer.strategy.setup_optimizers(trainer)
        model.net[2].bias.requires_grad_(True)

    model = Learner()
    model.net[2].bias.requires_grad_(False)
    _, [event], _ = guarded(at(103, kill), at(125, act), model=model, steps=250)
    assert event.to_step <= 103 and held_out_loss(model) < 0.3


def test_a_group_that_is_added_after_a_cut_brings_no_second_one():
    add = at(
        60, lambda trainer: trainer.optimizers[0].add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.02})
    )
    assert guarded(at(25, poison), add, steps=80)[0].lrs[-1] == 0.01


def test_an_error_that_broken_weights_cause_is_survived_and_any_other_is_not():
    class Checks(Learner):
        def training_step(self, batch, batch_idx):
            if batch_idx == 90:
                raise ValueError("a bug")
            return (
                -torch.distributions.Categorical(logits=self.net(batch[0]), validate_args=True)
                .log_prob(batch[1])
                .mean()
            )

    model, guard = Checks(), LRGuardCallback()
    with pytest.raises(ValueError, match="a bug"):
        guarded(at(45, poison), model=model, guard=guard)
    assert [event.step for event in guard.rollbacks] == [45] and len(model.lrs) == 90


def test_validation_and_the_end_of_the_run_never_see_nan():
    stopper = pl.callbacks.EarlyStopping("val_loss", patience=9)
    model, rollbacks, _ = guarded(at(45, poison), at(90, poison), stopper, steps=45, max_epochs=2, val=Stream(1))
    assert [event.step for event in rollbacks] == [45, 90] and held_out_loss(model) < 1.5
    assert held_out_loss(guarded(at(45, poison), steps=45)[0]) < 1.5


@pytest.mark.parametrize(("chosen", "rates"), [(0, [0.01, 0.002]), (1, [0.02, 0.001]), ("all", [0.01, 0.001])])
def test_all_optimizers_go_back_and_the_chosen_ones_are_cut(chosen, rates):
    states, guard = States(), LRGuardCallback(optimizer_idx=chosen)
    model, [event], _ = guarded(at(90, poison), states, model=Pair(), data=loader(80, 64), guard=guard)
    assert model.used[-1] == pytest.approx(rates)
    assert_same(states.by_step[event.step], states.by_step[event.to_step])


def test_a_gan_that_returns_no_loss():
    model, [event], _ = guarded(at(50, poison), model=LongGan(), data=loader(60))
    assert event.cause == "not finite" and all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("options", [dict, fp16])
def test_a_step_by_hand_that_returns_nothing_is_judged_by_what_it_differentiates(options):
    class Silent(Learner):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    assert [event.cause for event in guarded(at(105, kill), model=Silent(), **options())[1]] == ["collapse"]


def test_lazy_weights():
    model, [event], _ = guarded(at(5, poison), model=Lazy(), data=loader(30))
    assert event.to_step == 1 and all(weight.isfinite().all() for weight in model.parameters())


def test_averages_of_the_weights_and_a_carried_state_lose_their_nan():
    class Averages(pl.Callback):
        def on_fit_start(self, trainer, module):
            self.model = torch.optim.swa_utils.AveragedModel(module.net)
            self.shadow = {name: weight.detach().clone() for name, weight in module.named_parameters()}

        def on_train_batch_start(self, trainer, module, *_):
            self.model.update_parameters(module.net)
            for name, weight in module.named_parameters():
                self.shadow[name] = self.shadow[name].lerp(weight.detach(), 0.1)

    class Carries(Learner):
        hidden = None

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) + (0 if self.hidden is None else 0 * self.hidden[0])
            self.hidden = (loss.detach(),)
            return loss

    averages = Averages()
    assert len(guarded(averages, at(45, poison), model=Carries(), steps=120)[1]) == 1
    assert all(each.isfinite().all() for each in (*averages.model.parameters(), *averages.shadow.values()))


def test_counters_and_scheduled_values_do_not_go_back():
    model = Learner()
    model.register_buffer("temperature", torch.tensor(0.0))
    model.seen = []
    notes = At(60, lambda trainer: model.seen.append(float(model.temperature)))
    callbacks = ValueScheduleCallback("temperature", Linear(0, 1)), at(55, poison), notes
    _, [event], warnings = guarded(*callbacks, model=model, steps=100)
    assert (event.step, len(warnings), model.trainer.global_step) == (60, 1, 100)
    assert model.seen == [pytest.approx(0.6)]


def test_what_an_optimizer_keeps_in_its_groups_goes_back():
    class Estimates(torch.optim.SGD):
        def step(self, closure):
            loss = super().step(closure)
            self.param_groups[0]["estimate"] = self.param_groups[0].get("estimate", 0) + loss.item()
            return loss

    model = guarded(at(45, poison), model=Learner(Estimates), steps=60)[0]
    assert math.isfinite(model.trainer.optimizers[0].param_groups[0]["estimate"])


@pytest.mark.parametrize("callback", [LRGuardCallback, lambda: LRRangeTestCallback(1e-3, 1, 5, trials=0)])
def test_optimizer_state_in_a_mapped_file_is_restored(callback):
    """bitsandbytes' paged optimizers keep their state in such a mapping."""

    class Paged(torch.optim.SGD):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.paged = self.state[self.param_groups[0]["params"][0]]
            self.paged["sum"] = torch.from_file("paged", shared=True, size=2**19)

        def step(self, closure):
            self.paged["sum"] += 1 + 0 * super().step(closure).detach()

    callback, model = callback(), Learner(Paged)
    with our_warnings():
        fit(model, [at(25, poison)] * isinstance(callback, LRGuardCallback) + [callback], Stream(40))
    undone = sum(event.step - event.to_step for event in getattr(callback, "rollbacks", []))
    assert model.trainer.optimizers[0].paged["sum"].unique().tolist() == [40 - undone]


@pytest.mark.parametrize("every", [7, 130])
def test_never_more_than_three_states_and_none_after_the_fit(every, monkeypatch):
    alive, counts, save = weakref.WeakSet(), [], TrainingState._save

    def counted(state):
        save(state)
        alive.add(state._weights_and_optimizers)
        counts.append(len(alive))

    monkeypatch.setattr(TrainingState, "_save", counted)
    gc.disable()  # a copy of a large model cannot wait for the collector
    try:
        saver = pl.callbacks.ModelCheckpoint("ckpt", every_n_train_steps=every)
        guarded(at(125, kill), at(505, poison), saver, steps=600)
        assert max(counts) == 3 and not alive
    finally:
        gc.enable()


def test_early_stopping_does_not_count_the_checks_before_a_rollback():
    class Stalled(Learner):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1.0)

    callbacks = at(65, poison), pl.callbacks.EarlyStopping("val_loss", patience=3)
    model, [event], _ = guarded(*callbacks, model=Stalled(), steps=20, val=Stream(1), max_epochs=20)
    assert event.step < 80 and model.trainer.current_epoch == 6  # three checks after the rollback in the fourth
