from functools import partial

import pytest
import torch
import transformers
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRScheduleCallback
from tests.helpers import Model, cosine, every_step, fit, loader, our_warnings, rates
from tests.schedules.test_curves import theirs


@pytest.mark.parametrize(
    ("given", "kwargs", "reference"),
    [
        (
            "torch.optim.lr_scheduler.CosineAnnealingLR",
            {"eta_min": "1e-1"},
            lambda o: sched.CosineAnnealingLR(o, 10, 0.1),
        ),
        ("StepLR", {"step_size": "3"}, lambda o: sched.StepLR(o, 3)),
        (sched.OneCycleLR, None, lambda o: sched.OneCycleLR(o, 1, 10)),
        (partial(sched.OneCycleLR, max_lr=0.5), None, lambda o: sched.OneCycleLR(o, 0.5, 10)),
        (
            "transformers.get_scheduler",
            {"name": "linear", "num_warmup_steps": 2},
            lambda o: transformers.get_linear_schedule_with_warmup(o, 2, 10),
        ),
        (
            [partial(sched.ExponentialLR, gamma=0.9), lambda o: sched.StepLR(o, 4)],
            None,
            lambda o: sched.ChainedScheduler([sched.ExponentialLR(o, 0.9), sched.StepLR(o, 4)]),
        ),
    ],
)
def test_lengths_are_filled_in_and_every_resume_is_exact(given, kwargs, reference):
    def callback():
        return LRScheduleCallback(lr_scheduler=given, lr_scheduler_kwargs=kwargs)

    whole = Model()
    fit(whole, [callback(), every_step()], loader(5), max_epochs=2)
    assert whole.lrs == pytest.approx(theirs(reference, 10))
    for step in (3, 5):
        resumed = Model()
        with our_warnings() as caught:
            fit(resumed, callback(), loader(5), max_epochs=2, ckpt_path=f"ckpt/step={step}.ckpt")
        assert (resumed.lrs, resumed.values("momentum")) == (whole.lrs[step:], whole.values("momentum")[step:])
        assert not caught


def test_the_warmup_goes_to_a_scheduler_that_asks_for_it():
    used = rates(LRScheduleCallback(warmup="20%", lr_scheduler="transformers.get_cosine_schedule_with_warmup"))
    assert used == pytest.approx(theirs(lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, 10), 10))


def test_our_warmup_comes_before_one_that_has_none():
    used = rates(LRScheduleCallback(warmup=2, lr_scheduler=sched.CosineAnnealingLR))
    assert used == pytest.approx([0, 0.5, *(cosine(t, 8) for t in range(8))])


def test_past_its_total_it_holds():
    used = rates(LRScheduleCallback(lr_scheduler=sched.CosineAnnealingLR, total=4))
    assert used == pytest.approx([cosine(t, 4) for t in range(10)])


def test_a_longer_run_refills_the_length():
    fit(Model(), [LRScheduleCallback(lr_scheduler=sched.CosineAnnealingLR), every_step()])
    with our_warnings() as caught:
        used = rates(
            LRScheduleCallback(lr_scheduler=sched.CosineAnnealingLR), max_epochs=2, ckpt_path="ckpt/step=10.ckpt"
        )
    assert used == pytest.approx([cosine(t, 20) for t in range(10, 20)])
    assert len(caught) == 1


class Halves:
    """It keeps a count, and has no `state_dict`."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.5**self.count


class StoresAnObject(Halves):
    def state_dict(self):
        return {"not plain data": self.step}

    def load_state_dict(self, state):
        raise AssertionError("such a state is replayed")


@pytest.mark.parametrize("scheduler", [Halves, StoresAnObject])
def test_a_scheduler_without_plain_state_is_replayed(scheduler):
    fit(Model(), [LRScheduleCallback(lr_scheduler=scheduler), every_step()])
    torch.load("ckpt/step=4.ckpt", weights_only=True)
    used = rates(LRScheduleCallback(lr_scheduler=scheduler), ckpt_path="ckpt/step=4.ckpt")
    assert used == [0.5**t for t in range(4, 10)]


class LikeTimm:
    """timm's protocol: it is told the position, and ignores the method of the other clock."""

    def __init__(self, optimizer, t_initial, t_in_epochs=True):
        self.optimizer, self.t_initial, self.t_in_epochs = optimizer, t_initial, t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = cosine(epoch, self.t_initial)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = cosine(num_updates, self.t_initial)


@pytest.mark.parametrize("by_epoch", [True, False])
def test_timms_protocol(by_epoch):
    callback = LRScheduleCallback(
        lr_scheduler=partial(LikeTimm, t_in_epochs=by_epoch), interval="epoch" if by_epoch else "step"
    )
    expected = [cosine(t // 2, 3) if by_epoch else cosine(t, 6) for t in range(6)]
    assert rates(callback, loader(2), max_epochs=3) == pytest.approx(expected)


def test_by_epoch_our_warmup_runs_even_if_the_scheduler_has_one():
    callback = LRScheduleCallback(lr_scheduler=transformers.get_linear_schedule_with_warmup, warmup=1, interval="epoch")
    assert rates(callback, loader(2), max_epochs=3) == [0, 0.5, 1, 1, 0.5, 0.5]
