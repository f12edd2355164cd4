"""Single groups, `lr_scale`, and several optimizers under one callback."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, Plateau, RangeTestResult, make_scheduler
from tests.helpers import Model, console, cosine, every_step, fit, loader, no_warning, one_warning, our_warnings
from tests.measured import At, Pair
from tests.package import pl

COSINE = [cosine(t, 10) for t in range(10)]
LINEAR = [1 - t / 10 for t in range(10)]


def times(base, factors):
    return pytest.approx([base * factor for factor in factors])


def applies(rate, **options):
    return LRRangeTestCallback(num_steps=3, max_lr=1e-3, method=lambda *_: rate, apply=True, **options)


def plan_line(model, callbacks):
    with console() as lines:
        fit(model, callbacks)
    return next(line for line in lines if line.startswith("lr_schedule"))


class Named(Model):
    def __init__(self, lr=1.0, ratios=(1, 0.1), scales=None, **options):
        super().__init__(lr=lr, ratios=ratios, **options)
        self.scales = scales

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        for index, group in enumerate(optimizer.param_groups):
            group.update({"name": ("body", "head")[index]} | ({"lr_scale": self.scales[index]} if self.scales else {}))
        return optimizer


@pytest.mark.parametrize("groups", [[1], 1, "head", ["head"], ["1"], (torch.tensor(1),)])
def test_the_other_groups_are_left_alone(groups):
    model, schedule = Named(momentum=0.5), LRScheduleCallback(groups=groups, lr=0.3, momentum=0.9)
    with no_warning():
        assert plan_line(model, schedule).endswith("nothing schedules body of optimizer 0 (SGD)")
    assert model.lrs == [1] * 10 and model.values("lr", 1) == times(0.3, COSINE) and schedule.last_lr == [0]
    assert (set(model.values("momentum")), set(model.values("momentum", 1))) == ({0.5}, {0.9})


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("head", [{"schedule": "cosine"}, {"lr_scheduler": "CosineAnnealingLR"}])
def test_two_callbacks_share_an_optimizer_with_a_suggestion_and_a_resume(head, order):
    def run(*others, **options):
        both = [LRScheduleCallback("linear", groups=["body"], warmup=2), LRScheduleCallback(groups=["head"], **head)]
        model = Named()
        with no_warning():
            fit(model, [*both[::order], applies(0.5), *others], loader(5), max_epochs=2, **options)
        return model

    whole, body = run(every_step()), [0, 0.5] + [1 - t / 8 for t in range(8)]
    assert whole.lrs == times(0.5, body) and whole.values("lr", 1) == times(0.05, COSINE)
    resumed = run(ckpt_path="ckpt/step=5.ckpt")
    assert resumed.lrs == times(0.5, body[5:]) and resumed.values("lr", 1) == times(0.05, COSINE[5:])


def test_an_unscheduled_group_keeps_its_ratio_in_a_test_during_the_others_warmup():
    model = Named()
    fit(model, [LRScheduleCallback("constant", groups=[0], warmup=2), applies(0.5)], loader(3))
    assert model.lrs == [0, 0.25, 0.5] and model.values("lr", 1) == times(0.05, [1] * 3)


def test_groups_that_share_a_tensor_rate():
    class Shares(Model):
        def configure_optimizers(self):
            groups = [{"params": self.net[index].parameters()} for index in (0, 2)]
            return self.watched(torch.optim.SGD(groups, lr=torch.tensor(1.0)))

    model = Shares()
    with no_warning():
        fit(model, LRScheduleCallback("linear", groups=[1]))
    assert model.lrs == [1] * 10 and model.values("lr", 1) == times(1, LINEAR)


def test_a_group_that_is_added_under_a_chosen_name_joins():
    def add(trainer):
        for name in ("other", "head"):
            trainer.optimizers[0].add_param_group({"params": [nn.Parameter(torch.ones(1))], "name": name, "lr": 0.5})

    model = Named()
    with no_warning():
        fit(model, [At(5, add), LRScheduleCallback("linear", groups="head")])
    assert model.values("lr", 2) == [0.5] * 5 and model.values("lr", 3) == times(0.5, LINEAR[5:])


def test_each_callback_has_its_own_key_and_logged_names():
    logger, both = pl.loggers.CSVLogger("logs"), [LRScheduleCallback(groups=[0]), LRScheduleCallback(groups=["head"])]
    fit(Named(), both, logger=logger, log_every_n_steps=1)
    assert {"lr_schedule_group_0/lr", "lr_schedule_group_head/lr"} <= set(logger.experiment.metrics_keys)
    assert both[1].state_key == "LRScheduleCallback{'optimizer_idx': 0, 'groups': ['head']}"
    assert LRScheduleCallback(optimizer_idx=[0]).state_key == "LRScheduleCallback{'optimizer_idx': 0}"


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([{"groups": ["haed"]}], "Did you mean 'head'"),
        ([{"groups": ["Head"]}], "Did you mean 'head'"),
        ([{"groups": [2]}], "has the index 2"),
        ([{"groups": [1]}, {"groups": ["head"]}], "group 1 of optimizer 0"),
        ([{}, {"groups": [1]}], "group 1 of optimizer 0"),
        ([{"optimizer_idx": "all"}, {}], "group 0 of optimizer 0"),
        ([{"optimizer_idx": [0, 1]}], "returned 1 optimizer"),
        ([{"groups": []}], "is empty"),
        ([{"groups": [-1]}], "0 or more"),
        ([{"optimizer_idx": []}], "is empty"),
        ([{"optimizer_idx": "al"}], "Did you mean 'all'"),
    ],
)
def test_errors_before_the_first_update(callbacks, message):
    model = Named()
    with pytest.raises(ValueError, match=message):
        fit(model, [LRScheduleCallback(**arguments) for arguments in callbacks])
    assert model.lrs == []


class TimmLike(LambdaLR):
    """timm's schedulers multiply by `lr_scale` as they write."""

    def __init__(self, optimizer):
        super().__init__(optimizer, lambda t: 1 - t / 10)

    def get_lr(self):
        return [
            lr * group.get("lr_scale", 1)
            for lr, group in zip(super().get_lr(), self.optimizer.param_groups, strict=True)
        ]


@pytest.mark.parametrize("arguments", [{"schedule": "linear"}, {"lr_scheduler": TimmLike}])
@pytest.mark.parametrize(("ratios", "words"), [((1, 1), "`lr_scale` multiplies"), ((0.25, 1), "`lr_scale` already")])
@pytest.mark.parametrize("lr", [None, 0.1])
def test_lr_scale_is_taken_once(arguments, ratios, words, lr):
    build, schedule = partial(Named, ratios=ratios, scales=(0.25, 1)), partial(LRScheduleCallback, lr=lr, **arguments)
    whole, resumed = build(), build()
    with no_warning():
        assert words in plan_line(whole, [schedule(), every_step()])
        fit(resumed, schedule(), ckpt_path="ckpt/step=5.ckpt")
    assert whole.lrs == times(0.25 * (lr or 1), LINEAR) and whole.values("lr", 1) == times(lr or 1, LINEAR)
    assert resumed.lrs == pytest.approx(whole.lrs[5:])


def test_lr_scale_with_a_kept_optimizer_and_without_a_trainer():
    model = Named(ratios=(1, 1), scales=(0.25, 1))
    optimizer = model.configure_optimizers()
    model.configure_optimizers = lambda: optimizer
    for _ in range(2):
        fit(model, LRScheduleCallback("linear"))
    assert model.lrs == times(0.25, LINEAR * 2)
    assert make_scheduler(optimizer, total=10).get_last_lr() == [0.25, 1]


@pytest.mark.parametrize("has_a_schedule", [False, True])
def test_the_test_sweeps_and_applies_with_lr_scale_also_in_a_second_fit(has_a_schedule):
    swept = []

    class Swept(Named):
        def on_before_optimizer_step(self, optimizer):
            swept.append([group["lr"] for group in optimizer.param_groups])

    model = Swept(ratios=(1, 1), scales=(0.25, 1))
    with no_warning():
        trainer = fit(model, [applies(0.5)] + [LRScheduleCallback("constant")] * has_a_schedule, loader(2))
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, loader(2))
    assert [low / high for low, high in swept] == pytest.approx([0.25] * 7) and model.values("lr", 1) == [0.5] * 4


@pytest.mark.parametrize("index", ["all", "ALL", [0, 1], (1, 0), "0,1"])
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 20}])
def test_one_schedule_moves_both_optimizers(index, limit):
    model, schedule = Pair(), LRScheduleCallback(optimizer_idx=index, lr=0.1)
    with no_warning():
        fit(model, schedule, **limit)
    assert model.lrs(0) == times(0.1, COSINE) and model.lrs(1) == times(0.01, COSINE) and schedule.last_lr == [0, 0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"total": 10},
        {"total": "80 samples", "lr": 0.02},
        {"total": 10, "lr_scheduler": "CosineAnnealingLR", "lr": 0.02},
    ],
)
def test_both_optimizers_resume(arguments):
    whole, resumed, schedule = Pair(), Pair(), partial(LRScheduleCallback, optimizer_idx="all", **arguments)
    with no_warning():
        fit(whole, [schedule(), every_step()], loader(5), max_epochs=2)
        fit(resumed, schedule(), loader(5), max_epochs=2, ckpt_path="ckpt/step=10.ckpt")
    assert whole.lrs(1) == times(0.002, COSINE) and resumed.used == whole.used[5:]


def test_optimizers_that_take_turns_share_one_clock_and_one_plateau():
    class Turns(Pair):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.net(batch[0]).square().mean())
            self.record([optimizer.param_groups[0]["lr"] for optimizer in self.optimizers()])
            self.optimizers()[batch_idx % 2].step()
            self.log("loss", 1.0)

    model, plateau = Turns(), Plateau("loss", patience=0, factor=0.5)
    fit(model, LRScheduleCallback("linear", total=10, optimizer_idx="all", plateau=plateau), loader(3), max_epochs=3)
    factors = [factor * 0.5 ** (t >= 6) for t, factor in enumerate(LINEAR[:9])]
    assert model.lrs(0) == times(0.02, factors) and model.lrs(1) == times(0.002, factors)


def test_the_plan_line_names_an_optimizer_that_nothing_schedules():
    assert plan_line(Pair(), LRScheduleCallback()).endswith("; nothing schedules optimizer 1 (AdamW)")
    both = plan_line(Pair(), LRScheduleCallback(optimizer_idx="all"))
    assert "and 0.002 for AdamW" in both and "nothing" not in both
    assert "nothing" not in plan_line(Pair(), [LRScheduleCallback(optimizer_idx=index) for index in (0, 1)])

    class HasItsOwn(Pair):
        def configure_optimizers(self):
            optimizers = super().configure_optimizers()
            return list(optimizers), [StepLR(optimizers[1], 1)]

    assert "nothing" not in plan_line(HasItsOwn(), LRScheduleCallback())


@pytest.mark.parametrize(
    "schedule",
    [None, {}, {"optimizer_idx": "all"}, {"optimizer_idx": "all", "lr_scheduler": "CosineAnnealingLR", "total": 10}],
)
def test_one_test_sweeps_and_applies_to_both_at_their_ratio(schedule):
    swept = []

    class Swept(Pair):
        def record(self, rates):
            super().record(rates)
            swept.append(rates)

    torch.manual_seed(0)
    model, test = Swept(), LRRangeTestCallback(optimizer_idx="all", apply=True)
    callbacks = [test] if schedule is None else [test, LRScheduleCallback(**schedule)]
    with no_warning():
        fit(model, [*callbacks, every_step()], loader(10, 32))
    result, in_the_test = test.result, swept[:-10]
    assert len(test.results) == 1 and len(in_the_test) == result.updates <= 350
    assert all(other == pytest.approx(rate / 10) for rate, other in in_the_test)
    assert model.used[0] == pytest.approx([result.suggestion, result.suggestion / 10])
    assert result.optimizer_idx == [0, 1] and RangeTestResult.from_json(result.to_json()).optimizer_idx == [0, 1]
    resumed = Pair()
    with no_warning():
        fit(resumed, callbacks, loader(10, 32), ckpt_path="ckpt/step=10.ckpt")
    assert resumed.used == model.used[5:]


def test_a_test_of_both_leaves_no_trace_and_its_suggestion_survives_a_second_fit():
    models = []
    for callbacks in ([], [LRRangeTestCallback(optimizer_idx="all", num_steps=20, trials=0)]):
        torch.manual_seed(0)
        models.append(Pair())
        fit(models[-1], callbacks)
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    model = Pair()
    trainer = fit(model, applies(0.5, optimizer_idx=[0, 1]), loader(1))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(1))
    assert model.used == [pytest.approx([0.5, 0.05])] * 2


@pytest.mark.parametrize(("budget", "size"), [("20k samples", 32), ("100k tokens", 256)])
def test_a_budget_and_a_sweep_in_samples_or_tokens(budget, size):
    torch.manual_seed(0)
    test = LRRangeTestCallback(budget=budget, num_steps=f"{40 * size} {budget.split()[1]}", stop_after=True)
    fit(Model(), test, loader(10, 32), max_steps=5000)
    limit = int(budget.split("k")[0]) * 1000
    assert limit / 2 < test.result.updates * size <= limit
    assert 0.1 <= test.result.suggestion <= 10  # in a plain loop, SGD fits these rows at each of these rates
    assert test.result.lrs[1] / test.result.lrs[0] == pytest.approx(1e8 ** (1 / 39))


def test_groups_in_one_text():
    assert LRScheduleCallback(groups="head, body").state_key == LRScheduleCallback(groups=["body", "head"]).state_key


@pytest.mark.parametrize("lr", [None, 0.1])
def test_a_new_group_with_the_common_rate_gets_its_lr_scale(lr):
    group = {"params": [nn.Parameter(torch.ones(1))], "lr": 1.0, "lr_scale": 0.5}
    model, add = (
        Named(ratios=(1, 1), scales=(0.25, 1)),
        At(5, lambda trainer: trainer.optimizers[0].add_param_group(group)),
    )
    fit(model, [add, LRScheduleCallback("linear", lr=lr)])
    assert model.values("lr", 2) == times(0.5 * (lr or 1), LINEAR[5:])


def test_a_run_that_release_0_1_began_leaves_lr_scale_to_its_wrapped_scheduler():
    build = partial(Named, ratios=(0.5, 1), scales=(0.25, 1))
    fit(build(), [LRScheduleCallback(lr_scheduler=TimmLike), every_step()])
    checkpoint = torch.load("ckpt/step=5.ckpt")
    state = checkpoint["callbacks"][LRScheduleCallback().state_key]
    state["wrapped"]["hides_scales"] = False
    torch.save(checkpoint, "old.ckpt")
    fit(model := build(), LRScheduleCallback(lr_scheduler=TimmLike), ckpt_path="old.ckpt")
    assert model.lrs[1:] == times(0.5 * 0.25, LINEAR[6:])


@pytest.mark.parametrize("lr", [None, 0.02])
@pytest.mark.parametrize(("before", "after"), [(0, "all"), ("all", 0), ([0, 1], "all")])
def test_a_resume_with_another_optimizer_idx_keeps_its_place(before, after, lr):
    schedule, size = partial(LRScheduleCallback, "linear", total=10, lr=lr), {"data": loader(5), "max_epochs": 2}
    fit(Pair(), [schedule(optimizer_idx=before), every_step()], **size)
    fit(model := Pair(), schedule(optimizer_idx=after), ckpt_path="ckpt/step=10.ckpt", **size)
    assert model.lrs(0) == times(0.02, LINEAR[5:]) and (after == 0 or model.lrs(1) == times(0.002, LINEAR[5:]))


def test_a_total_that_max_steps_halves_is_told():
    with our_warnings() as warnings:
        fit(Pair(), LRScheduleCallback(optimizer_idx="all", total=10), max_steps=10)
    assert any("`max_steps` counts the steps of all 2 optimizers" in text for text in warnings)


def test_an_optimizer_that_all_has_missed_is_told():
    late = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
    model, add = Pair(), At(2, lambda trainer: trainer.optimizers.append(late))
    with one_warning("not one that was added since"):
        fit(model, [add, LRScheduleCallback(optimizer_idx="all")], loader(3), max_epochs=2)


def test_an_applied_rate_of_an_unscheduled_group_survives_a_second_fit():
    model = Named()
    trainer = fit(model, [LRScheduleCallback("constant", groups=[0]), applies(0.5)], loader(2))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(2))
    assert model.lrs == [0.5] * 4 and model.values("lr", 1) == times(0.05, [1] * 4)
