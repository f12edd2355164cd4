"""Optimizers that update in their own way, are replaced, or are written to by others."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import transformers
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback
from tests.helpers import Model, cosine, every_step, fit, loader, no_warning, one_warning, rates
from tests.lr_schedule.test_hyperparameters import TwoParts
from tests.lr_schedule.test_plateau import Stuck
from tests.package import Callback, CSVLogger
from tests.range_test.test_apply import FOUND, finder
from tests.test_loggers import column


class Sam(torch.optim.Optimizer):
    """Driven by two methods of its own. It writes through `.data`, which no version counter sees."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def ascend(self):
        pass

    def descend(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=-self.param_groups[0]["lr"])


class SamAroundSgd(Sam):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.inner = torch.optim.SGD(self.param_groups, lr)

    def descend(self):
        self.inner.step()


class Sharp(Model):
    automatic_optimization = False

    def __init__(self, optimizer, every=1):
        super().__init__(optimizer)
        self.every, self.seen = every, []

    def configure_optimizers(self):
        return self.make(self.parameters(), 1.0)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(loss := self.loss(batch))
        if (batch_idx + 1) % self.every == 0:
            self.seen.append(optimizer.param_groups[0]["lr"])
            self.update(optimizer, batch)
            optimizer.zero_grad()
        return loss

    def update(self, optimizer, batch):
        optimizer.ascend()
        self.manual_backward(self.loss(batch))
        optimizer.descend()


class UpdatesItself(Sharp):
    @torch.no_grad()
    def update(self, optimizer, batch):
        for parameter in self.parameters():
            parameter -= optimizer.param_groups[0]["lr"] * parameter.grad


class ClearsFirst(UpdatesItself):
    """Only at its next backward pass does it show that the gradients were used up."""

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        if batch_idx % self.every == 0:
            optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        if (batch_idx + 1) % self.every == 0:
            self.seen.append(optimizer.param_groups[0]["lr"])
            self.update(optimizer, batch)


SHARP = [partial(Sharp, Sam), partial(Sharp, SamAroundSgd), partial(UpdatesItself, torch.optim.SGD)]


@pytest.mark.parametrize("every", [1, 2])
def test_a_module_that_updates_the_weights_itself_and_clears_the_gradients_first(every):
    model = ClearsFirst(torch.optim.SGD, every)
    with no_warning():
        fit(model, LRScheduleCallback("constant", warmup=4), loader(6 * every))
    assert model.seen == [0, 0.25, 0.5, 0.75, 1, 1]


class Helpful(torch.optim.SGD):
    def get_lr(self):
        return self.param_groups[0]["lr"]

    def second_step(self):
        pass

    def clip(self):
        pass

    log_step_stats = clip


class Clamps(Callback):
    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        for parameter in module.parameters():
            parameter.clamp_(-1, 1)


class Accumulates(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for helper in ("get_lr", "clip", "log_step_stats"):
            getattr(self.optimizers(), helper)()
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class OverridesTheStep(Model):
    def optimizer_step(self, *arguments, **options):
        super().optimizer_step(*arguments, **options)


class JoinsLate(Model):
    automatic_optimization = False

    def configure_optimizers(self):
        return self.watched(Helpful(self.net[0].parameters(), 1.0)), torch.optim.SGD(self.net[2].parameters(), 0.1)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[batch_idx < 8 :]:
            optimizer.step()
        self.zero_grad()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("model", "window"), [(Accumulates, 1), (OverridesTheStep, 3), (JoinsLate, 1)])
def test_neither_a_clamp_nor_a_helper_method_is_an_update(model, window, order):
    callbacks = [Clamps(), LRScheduleCallback("constant", warmup=4)][::order]
    assert rates(callbacks, loader(12), model(Helpful), accumulate_grad_batches=window) == [0, 0.25, 0.5, 0.75]


def test_a_run_that_turns_to_sam_after_plain_steps():
    class Turns(Sharp):
        def update(self, optimizer, batch):
            optimizer.step() if len(self.seen) < 2 else optimizer.second_step()

    model = Turns(Helpful)
    fit(model, LRScheduleCallback("linear", total=4), loader(4))
    assert model.seen == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("make", SHARP)
@pytest.mark.parametrize("every", [1, 2])
def test_an_update_counts_although_step_is_never_called(make, every):
    model, logger = make(every=every), CSVLogger("logs")
    with no_warning():
        fit(model, LRScheduleCallback("constant", warmup=2), loader(4 * every), logger=logger, log_every_n_steps=1)
    assert model.seen == [0, 0.5, 1, 1] == [lr for _, lr in column(logger, "lr_schedule/lr")]
    assert not {"ascend", "descend"} & vars(model.trainer.optimizers[0]).keys()


@pytest.mark.parametrize("make", SHARP)
@pytest.mark.parametrize("order", [1, -1])
def test_the_range_test_counts_such_updates_too(make, order):
    model, test = make(every=2), finder()
    fit(model, [test, LRScheduleCallback("constant", warmup=2)][::order], loader(8))
    assert test.result.updates == 3 and model.seen == pytest.approx([0, FOUND / 2, FOUND, FOUND])


def test_an_engine_that_hides_the_gradients():
    class Hides(Model):
        def on_after_backward(self):
            self.zero_grad()

    assert rates(LRScheduleCallback("constant", warmup=2), loader(4), Hides()) == [0, 0.5, 1, 1]


def test_an_optimizer_that_sits_out_does_not_tick_when_another_moves_its_weights():
    class Takes(Model):
        automatic_optimization = False

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1), super().configure_optimizers()

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers()[batch_idx >= 3].step()

    assert rates(LRScheduleCallback("constant", warmup=2, optimizer_idx=1), loader(6), Takes()) == [0, 0.5, 1]


class Replaces(Callback):
    def __init__(self, lr, hook="on_train_epoch_start", kind=torch.optim.Adam):
        self.lr, self.kind, self.done = lr, kind, False
        setattr(self, hook, self.replace)

    def replace(self, trainer, module, *_):
        if trainer.current_epoch == 1 and not self.done:
            self.done, trainer.optimizers = True, [module.watched(self.kind(module.parameters(), self.lr))]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start"])
@pytest.mark.parametrize("curve", [{}, {"lr_scheduler": sched.CosineAnnealingLR}])
@pytest.mark.parametrize(
    ("built_at", "lr", "bases"), [(0.5, None, (1, 0.5)), (0.5, 0.1, (0.1, 0.5)), (1, 0.1, (0.1, 0.1))]
)
def test_a_replaced_optimizer_follows_the_curve_from_its_own_base(order, hook, curve, built_at, lr, bases):
    with no_warning():
        used = rates([LRScheduleCallback(lr=lr, **curve), Replaces(built_at, hook)][::order], loader(3), max_epochs=2)
    assert used == pytest.approx([bases[t >= 3] * cosine(t, 6) for t in range(6)])


def test_a_replaced_optimizer_keeps_the_drops():
    class LateReplaces(Replaces):
        def replace(self, trainer, module, *_):
            if trainer.current_epoch == 2:
                trainer.optimizers = [module.watched(torch.optim.SGD(module.parameters(), self.lr))]

    wrapped = LRScheduleCallback(lr_scheduler=partial(sched.ReduceLROnPlateau, patience=0, factor=0.5))
    assert rates([wrapped, LateReplaces(0.1)], loader(1), Stuck(), val=loader(1), max_epochs=3) == [1, 1, 0.05]


@pytest.mark.parametrize(("kind", "expected"), [(torch.optim.SGD, FOUND), (torch.optim.Adam, 1)])
@pytest.mark.parametrize("others", [list, lambda: [LRScheduleCallback("constant")]])
def test_an_applied_rate_passes_only_to_the_same_kind_of_optimizer(kind, expected, others):
    with no_warning():
        assert rates([finder(), *others(), Replaces(1.0, kind=kind)], loader(1), max_epochs=2) == [FOUND, expected]


def test_an_optimizer_that_is_put_into_the_list_in_place_is_not_the_one_that_lightning_steps():
    class InPlace(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.optimizers[0] = torch.optim.SGD(module.parameters(), 0.1)

    with one_warning("replaced in place.*whole list"):
        assert rates([LRScheduleCallback("linear"), InPlace()], loader(2), max_epochs=2) == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("order", [1, -1])
def test_apply_does_not_blame_our_own_schedule_for_moving_a_replaced_optimizer(order):
    with no_warning():
        used = rates(
            [*[finder(), LRScheduleCallback()][::order], Replaces(1.0, kind=torch.optim.SGD)], loader(2), max_epochs=2
        )
    assert used == pytest.approx([FOUND * cosine(t, 4) for t in range(4)])


def test_an_earlier_state_that_is_loaded_in_mid_run_does_not_bring_its_rate_along():
    class GoesBack(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 0:
                self.state = deepcopy(trainer.optimizers[0].state_dict())
            trainer.optimizers[0].load_state_dict(self.state)

    assert rates([LRScheduleCallback("linear"), GoesBack()], loader(2), max_epochs=2) == [1, 0.75, 0.5, 0.25]


class Writes(Callback):
    def __init__(self, key="lr"):
        self.key = key

    def on_train_epoch_start(self, trainer, module):
        group = trainer.optimizers[0].param_groups[1]
        if trainer.current_epoch and isinstance(group[self.key], torch.Tensor):
            group[self.key].fill_(0.125)
        elif trainer.current_epoch:
            group[self.key] = 0.125


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("lr", [1.0, torch.tensor(1.0)])
@pytest.mark.parametrize(
    "curve", [{"schedule": "constant"}, {"lr_scheduler": partial(sched.MultiStepLR, milestones=[9])}]
)
def test_another_writer_gets_one_warning_with_the_group_and_both_values(order, lr, curve):
    with one_warning(r"`lr` of group 1 to 0\.125, where the schedule had 0\.5"):
        fit(Model(lr=lr, ratios=(1, 0.5)), [LRScheduleCallback(**curve), Writes()][::order], loader(2), max_epochs=4)


def test_another_writer_of_the_momentum_is_only_told_if_we_move_it():
    with one_warning("`momentum` of group 1"):
        fit(Model(ratios=(1, 1)), [LRScheduleCallback(momentum=0.9), Writes("momentum")], max_epochs=2)
    with no_warning():
        fit(Model(ratios=(1, 1)), [LRScheduleCallback(), Writes("momentum")], max_epochs=2)


def test_a_rate_that_was_edited_in_the_checkpoint_is_told():
    fit(Model(), [LRScheduleCallback("linear"), every_step()])
    checkpoint = torch.load("ckpt/step=5.ckpt", weights_only=True)
    checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.001
    torch.save(checkpoint, "edited.ckpt")
    with one_warning(r"to 0\.001, where the schedule had 0\.5"):
        fit(Model(), LRScheduleCallback("linear"), ckpt_path="edited.ckpt")


@pytest.mark.parametrize("default", [{"lr": 0.001}, {"lr": 0.5}])
def test_a_wrapped_scheduler_sees_lr_in_the_optimizers_defaults(default):
    def run(*callbacks, **options):
        model = Model(partial(torch.optim.SGD, **default), 0.001)
        scheduler = partial(transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup, min_lr=1e-4)
        callback = LRScheduleCallback(lr_scheduler=scheduler, lr=0.01)
        with no_warning():
            trainer = fit(model, [callback, *callbacks], **options)
        assert trainer.optimizers[0].defaults["lr"] == default["lr"]
        return model.lrs + callback.last_lr

    expected = [1e-4 + (0.01 - 1e-4) * cosine(t, 10) for t in range(11)]
    assert run(every_step()) == pytest.approx(expected)
    assert run(ckpt_path="ckpt/step=4.ckpt") == pytest.approx(expected[4:])


class Adds(TwoParts):
    def __init__(self, epoch, **group):
        super().__init__()
        self.epoch, self.group = epoch, group

    def configure_optimizers(self):
        return self.watched(torch.optim.SGD(self.net[2].parameters(), 1e-3))

    def on_train_epoch_start(self):
        if self.current_epoch == self.epoch:
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters(), **self.group})


@pytest.mark.parametrize("epoch", [0, 1, 2])
@pytest.mark.parametrize(
    "callbacks",
    [
        lambda: LRScheduleCallback(lr=1e-5, warmup=3),
        lambda: LRScheduleCallback(warmup=3),
        lambda: LRScheduleCallback(lr=1e-5, lr_scheduler=sched.CosineAnnealingLR),
        lambda: [finder(), LRScheduleCallback(warmup=3)],
        lambda: [finder(at_epochs=1), LRScheduleCallback(warmup=3)],
        finder,
    ],
)
def test_a_group_added_without_a_rate_gets_that_of_group_0(epoch, callbacks):
    model = Adds(epoch)
    with no_warning():
        fit(model, callbacks(), loader(2), max_epochs=4)
    assert model.values(group=1) == pytest.approx(model.lrs[2 * epoch :])


def test_a_group_whose_ratio_in_the_warmup_takes_it_past_the_peak_is_told():
    with one_warning(r"will peak at 0\.004, above the others' 0\.001"):
        fit(Adds(1, lr=1e-3), LRScheduleCallback("constant", warmup=8), loader(2), max_epochs=5)


def test_rprop_does_not_listen():
    with one_warning("Rprop reads the rate at its first update only"):
        fit(Model(torch.optim.Rprop, 0.01), LRScheduleCallback(warmup=2))
    with no_warning():
        fit(Model(torch.optim.Rprop, 0.01), LRScheduleCallback("constant", lr=0.1))
    with one_warning("Rprop reads"):
        fit(Model(torch.optim.Rprop, 0.01), LRRangeTestCallback(num_steps=5, method=lambda *_: 0.1))
