"""The guard undoes only what the optimizer did."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lightning_lrsched import LRGuardCallback, ValueScheduleCallback
from lightning_lrsched.guard import updates
from lightning_lrsched.schedules import Linear, Piecewise
from tests.guard.reinforcement import Dqn, Reinforce
from tests.guard.runs import Learner, States, Stream, assert_same, at, explode, guarded, held_out_loss, kill, poison
from tests.helpers import fit, no_warning
from tests.measured import At
from tests.package import pl


class Weighted(Learner):
    """Has a mask over its hidden units, and a second term whose weight is a buffer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("mask", torch.ones(16))
        self.register_buffer("weight", torch.tensor(0.0))
        self.net[1].register_forward_hook(lambda _, __, hidden: hidden * self.mask)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.weight * (1 + self.net[2].weight.square().mean())


def reset(trainer):
    for layer in trainer.lightning_module.net[::2]:
        layer.reset_parameters()


def sort_by_class(index, x, y):
    rows = (y == index // 40 % 4).nonzero()[:, 0]
    rows = rows[torch.arange(len(y)) % len(rows)]
    x[:], y[:] = x[rows], y[rows]


def pruning():
    return pl.callbacks.ModelPruning("l1_unstructured", amount=0.5, use_lottery_ticket_hypothesis=False)


HEALTHY = {
    "pruning": lambda: ([pruning()], {"data": Stream(80), "max_epochs": 5}),
    "a mask": lambda: ([At(150, lambda trainer: trainer.lightning_module.mask[1:].zero_())], {}),
    "a reset": lambda: ([At(150, reset)], {}),
    "a ramp in a buffer": lambda: ([ValueScheduleCallback("weight", Linear(0, 5))], {}),
    "a term switched on": lambda: ([ValueScheduleCallback("weight", Piecewise(at=[0, "50%"], levels=[0, 20]))], {}),
    "sorted data": lambda: ([], {"data": Stream(400, sort_by_class)}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_change_that_is_made_on_purpose_is_no_failure(name):
    def run(*guard):
        (callbacks, options), model = HEALTHY[name](), Weighted()
        with no_warning():
            fit(model, [*callbacks, *guard], options.pop("data", Stream(400)), **options)
        return model.state_dict(), model.lrs

    guard = LRGuardCallback()
    assert_same(run(guard), run())
    assert guard.rollbacks == []


@pytest.mark.slow
@pytest.mark.parametrize("make", [Dqn, Reinforce, lambda seed: Reinforce(seed, 0.01, 150, acts_in_the_step=True)])
def test_reinforcement_learning_has_the_same_bits(make):
    def run(*guard):
        agent = make(0)
        with no_warning():
            fit(agent, guard, agent.train_dataloader(), max_steps=min(agent.updates, 800))
        return agent.state_dict()

    assert_same(run(LRGuardCallback()), run())


@pytest.mark.parametrize(("optimizer", "lr"), [(torch.optim.SGD, 0.1), (torch.optim.Adam, 0.01)])
@pytest.mark.parametrize("init", [0, 0.01])
def test_values_that_grow_from_small_weights_are_no_failure(optimizer, lr, init):
    class Bootstraps(Learner):
        def training_step(self, batch, batch_idx):
            values = self.net(batch[0].abs() / 3)
            return (values - (1 + 0.98 * values.detach().roll(1, 0).amax(1, keepdim=True))).square().mean()

    model = Bootstraps(optimizer, lr)
    model.net = nn.Linear(8, 4)
    for weight in model.parameters():
        nn.init.normal_(weight, 0, init)
    assert guarded(model=model, steps=400)[1:] == ([], [])


def test_a_rollback_keeps_masks_and_loss_weights_and_restores_running_statistics():
    def change(trainer):
        model.mask[8:], model.weight = 0, torch.tensor(0.1)
        prune.l1_unstructured(model.net[2], "weight", 0.5)

    model, states = Weighted(norm=nn.BatchNorm1d), States()
    _, [event], _ = guarded(At(123, change), at(125, poison), states, model=model)
    assert (model.mask.sum(), float(model.weight), model.net[2].weight_mask.mean()) == (8, pytest.approx(0.1), 0.5)
    assert event.to_step < 123
    assert_same(*(states.by_step[step][0]["net.1.0.running_var"] for step in (event.step, event.to_step)))


@pytest.mark.parametrize("shape", [(), (8,)])
def test_a_buffer_that_follows_the_training_goes_back(shape):
    class Tracks(Learner):
        def training_step(self, batch, batch_idx):
            self.average.lerp_((loss := self.loss(batch)).detach(), 0.5)
            return loss

    model, states = Tracks(), States()
    model.register_buffer("average", torch.zeros(shape))
    guard = LRGuardCallback()
    with pytest.warns(UserWarning, match="gone back"):
        fit(model, [at(125, explode), guard, states], Stream(150))
    assert_same(states.by_step[guard.rollbacks[0].step], states.by_step[guard.rollbacks[0].to_step])


@pytest.mark.parametrize(("fault_at", "can_read_flags"), [(126, True), (145, False)])
@pytest.mark.parametrize("how", ["in place", "by assignment"])
def test_a_rollback_never_goes_back_past_an_edit_of_the_weights(how, fault_at, can_read_flags, monkeypatch):
    def shrink(trainer):
        for weight in trainer.lightning_module.parameters():
            weight.data = weight.data / 2

    if not can_read_flags:  # as on an accelerator, where the guard learns of an edit at its next check
        monkeypatch.setattr(updates, "read_if_on_cpu", lambda flag: None)
    _, [event], _ = guarded(At(123, reset if how == "in place" else shrink), at(fault_at, poison))
    assert 123 < event.to_step < fault_at


def test_cuts_that_change_nothing_are_undone_and_the_run_goes_on():
    """Something other than the optimizer breaks the model every 60 updates."""
    model, guard = Learner(), LRGuardCallback()
    fit(model, [], Stream(100))
    _, rollbacks, warnings = guarded(
        *(at(step, kill) for step in range(105, 400, 60)), model=model, guard=guard, steps=450
    )
    assert len(rollbacks) == 3 and min(model.lrs) == 0.02 / 8 and model.lrs[-1] == pytest.approx(0.02)
    assert ["raised the base rate back to 0.02" in text for text in warnings] == [False, False, False, True]


def test_a_cut_is_undone_if_the_loss_is_as_high_after_the_rollback():
    """The loss changes for good in the same update in which the weights explode."""
    change = at(125, lambda trainer: trainer.lightning_module.weight.fill_(50))
    model, [event], warnings = guarded(change, at(125, explode), model=Weighted(), steps=260)
    assert event.factor == 0.5 and model.lrs[-1] == 0.02 and "just as high after the rollback" in warnings[1]


def test_a_finite_run_goes_on_after_max_rollbacks():
    model, rollbacks, [warning] = guarded(at(95, explode), guard=LRGuardCallback(max_rollbacks=0))
    assert rollbacks == [] and len(model.lrs) == 200 and "max_rollbacks=0" in warning


def test_a_burst_of_the_rate_is_the_optimizers_doing():
    def multiply(factor):
        return lambda trainer: trainer.optimizers[0].param_groups[0].update(lr=0.02 * factor)

    model, [event], _ = guarded(at(125, multiply(1000)), at(128, multiply(1)), steps=300)
    assert event.to_step <= 125 and held_out_loss(model) < 0.3


def test_a_rare_class_is_still_learnt():
    class Rare(Learner):
        def training_step(self, batch, batch_idx):
            x, y = batch[0], (batch[0][:, 0] > 1).long()
            is_shown = (y == 0) & (x[:, 0] < 0.5) | (batch_idx % 120 == 119)
            return nn.functional.cross_entropy(self.net(x[is_shown]), y[is_shown])

    guard = LRGuardCallback()
    assert guarded(model=Rare(), guard=guard, steps=720)[1:] == ([], []) and guard.spikes <= 2
