"""`make_scheduler`."""

import copy
import io
import json

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, make_scheduler
from lightning_lrsched.schedules import Chain, Linear, Milestones
from lightning_lrsched.schedules.names import CURVES
from tests.helpers import FIXTURES, Model, cosine, fit, loader, no_warning, one_warning

MODEL = {"lr": 0.1, "ratios": (1, 0.5), "momentum": 0.9, "weight_decay": 0.01}
KEYS = ("lr", "momentum", "weight_decay")
OPTIONS = {
    **{name: {"schedule": name, "warmup": "10%"} for name in CURVES},
    **{name: {"schedule": name, "end": 0.5} for name in ("exponential", "exponential_growth")},
    "all three values": {"schedule": "one_cycle", "lr": 0.3, "momentum": (0.95, 0.85), "weight_decay": "cosine"},
    "a curve of the momentum": {"momentum": Linear(0.8, 0.9), "momentum_total": "2 epochs", "frequency": 3},
    "epochs": {"schedule": Milestones(["2 epochs"]), "warmup": "0.5 epochs", "warmup_start": 0.1},
    "phases": {"schedule": Chain(["constant", "linear"], ["60%"]), "warmup": 3, "warmup_shape": "cosine"},
}


def built(**options):
    optimizer = Model(**MODEL).configure_optimizers()
    return optimizer, make_scheduler(optimizer, **{"total": "4 epochs", "steps_per_epoch": 5} | options)


def values(optimizer, scheduler, updates):
    rows = []
    for _ in range(updates):
        rows.append([float(group[key]) for group in optimizer.param_groups for key in KEYS])
        assert scheduler.get_last_lr() == rows[-1][::3]
        optimizer.step()
        scheduler.step()
    return rows


def lrs(optimizer, scheduler, updates):
    return [row[0] for row in values(optimizer, scheduler, updates)]


def saved(thing):
    torch.save(thing.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", OPTIONS)
def test_it_has_the_callbacks_values_and_resumes_in_any_order(name):
    fit(model := Model(**MODEL), LRScheduleCallback(**OPTIONS[name]), loader(5), max_epochs=4)
    expected = [[group[key] for group in groups for key in KEYS] for groups in model.used]
    with no_warning():
        pair = built(**OPTIONS[name])
        assert isinstance(pair[1], sched.LRScheduler) and values(*pair, 7) == expected[:7]
        states = list(map(saved, pair))
        for order in ([0, 1], [1, 0], [1]):
            resumed = built(**OPTIONS[name])
            for index in order:
                resumed[index].load_state_dict(copy.deepcopy(states[index]))
            assert values(*resumed, 13) == expected[7:]
        optimizer = Model(**MODEL).configure_optimizers()
        optimizer.load_state_dict(states[0])
        scheduler = make_scheduler(optimizer, total=20, steps_per_epoch=5, **OPTIONS[name])
        scheduler.load_state_dict(states[1])
        assert values(optimizer, scheduler, 13) == expected[7:]


def test_it_goes_back_into_its_warmup():
    optimizer, scheduler = built(schedule="linear", total=8, warmup=4)
    state, first = saved(scheduler), lrs(optimizer, scheduler, 8)
    scheduler.load_state_dict(state)
    assert lrs(optimizer, scheduler, 8) == first == pytest.approx([0, 0.025, 0.05, 0.075, 0.1, 0.075, 0.05, 0.025])


def test_a_resume_with_another_plan_is_told_and_a_new_lr_wins():
    values(*(pair := built(total=10, lr=0.3)), 5)
    optimizer, scheduler = built(total=20, lr=0.2)
    with one_warning("total was 10 steps, is 20 steps; lr was 0.3, is 0.2"):
        scheduler.load_state_dict(saved(pair[1]))
    assert lrs(optimizer, scheduler, 1) == pytest.approx([0.2 * cosine(5, 20)])


@pytest.mark.parametrize("folder", ["v3", "v4"])
def test_a_stored_state_resumes_and_a_foreign_or_damaged_one_is_refused(folder):
    state = json.loads((FIXTURES / folder / "scheduler.json").read_text())
    optimizer, scheduler = built(warmup=2)
    with no_warning():
        scheduler.load_state_dict(state)
    assert lrs(optimizer, scheduler, 1) == pytest.approx([0.1 * cosine(5, 18)])
    spoilt = {"newer": state | {"version": 2}, "`last_epoch`": state | {"last_epoch": None}}
    for message, other in (spoilt | {"did not write it": saved(sched.StepLR(optimizer, 1))}).items():
        with pytest.raises(ValueError, match=message):
            scheduler.load_state_dict(other)


def test_it_is_a_phase_among_torchs_schedulers():
    optimizer = Model(**MODEL).configure_optimizers()
    phases = [sched.LinearLR(optimizer, 0.5, total_iters=2), make_scheduler(optimizer, total=4)]
    found = lrs(optimizer, sched.SequentialLR(optimizer, phases, [2]), 6)
    assert found == pytest.approx([0.05, 0.075, *(0.1 * cosine(t, 4) for t in range(4))])


def test_a_tensor_rate_is_filled_in_place_and_a_new_group_keeps_its_ratio():
    rate = torch.tensor(1.0)
    optimizer = torch.optim.SGD([torch.zeros(1)], rate, momentum=0.5)
    scheduler = make_scheduler(optimizer, "linear", total=4)
    assert lrs(optimizer, scheduler, 2) == [1, 0.75] and optimizer.param_groups[0]["lr"] is rate
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.25})
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25, 0.125]


def test_apply_rescales_it_where_a_module_returns_it():
    class Returns(Model):
        def configure_optimizers(self):
            scheduler = make_scheduler(optimizer := super().configure_optimizers(), "linear", total=4, warmup=2)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with no_warning():
        fit(model := Returns(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.5, apply=True), loader(4))
    assert model.lrs == [0, 0.25, 0.5, 0.25]


def test_a_curve_without_an_end_needs_no_total():
    found = lrs(*built(schedule="inverse_sqrt", warmup=2, total=None), 5)
    assert found == pytest.approx([0, 0.05, 0.1, 0.1 * (2 / 3) ** 0.5, 0.1 * (2 / 4) ** 0.5])


def test_what_cannot_be_meant_is_told():
    with one_warning("stepped 8 times.*`total`, which is 6"):
        values(*built(total=6), 20)
    with one_warning("rate is 0"):
        make_scheduler(Model(lr=0.0).configure_optimizers(), total=4)
    with one_warning("`frequency=100` is more"):
        built(frequency=100)
    with one_warning("Rprop"):
        make_scheduler(Model(torch.optim.Rprop).configure_optimizers(), total=4)
    with one_warning("gets the run's progress"):
        built(schedule=lambda step: min(1, step / 500))
    with one_warning("`weight_decay=` to multiply"):
        make_scheduler(Model().configure_optimizers(), total=4, weight_decay="cosine")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total": "50%"}, "share"),
        ({"total": 0}, "above 0"),
        ({"total": None, "steps_per_epoch": 5}, "Pass `total=`"),
        ({"total": "3 epochs"}, "Pass `steps_per_epoch=`"),
        ({"total": 10, "schedule": "cosine_restarts"}, r"Pass `steps_per_epoch=`.*CosineRestarts\(cycles"),
        ({"total": 10, "warmup": 11}, "longer than"),
        ({"total": 10, "schedule": "cosien"}, "Did you mean 'cosine'"),
        ({"total": 10, "momentum": 0.9}, "neither `momentum` nor `betas`"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    optimizer = Model(torch.optim.Adagrad).configure_optimizers()
    before = optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        make_scheduler(optimizer, lr=0.5, **options)
    assert optimizer.state_dict()["param_groups"] == before


def by_the_callback(optimizer):
    model = Model()
    model.configure_optimizers = lambda: optimizer
    fit(model, LRScheduleCallback(lr=0.5, weight_decay="cosine", momentum=0.5))


def by_another(optimizer):
    values(optimizer, make_scheduler(optimizer, total=4, lr=0.5, weight_decay="cosine", momentum=0.5), 4)


@pytest.mark.parametrize("earlier", [by_the_callback, by_another])
@pytest.mark.parametrize(("by_hand", "lr", "peak"), [(None, None, 0.1), (None, 0.2, 0.2), (0.3, None, 0.3)])
def test_an_optimizer_that_was_scheduled_before_starts_from_what_it_was_given(earlier, by_hand, lr, peak):
    earlier(optimizer := Model(**MODEL).configure_optimizers())
    if by_hand:
        optimizer.param_groups[0]["lr"] = by_hand
    with no_warning():
        rows = values(optimizer, make_scheduler(optimizer, "linear", total=2, lr=lr), 2)
    assert [row[:3] for row in rows] == [pytest.approx([peak * share, 0.9, 0.01]) for share in (1, 0.5)]


def test_lr_is_the_peak_after_a_one_cycle_too():
    sched.OneCycleLR(optimizer := Model(**MODEL).configure_optimizers(), 1.0, total_steps=10)
    assert lrs(optimizer, make_scheduler(optimizer, "linear", total=2, lr=0.2), 2) == [0.2, 0.1]


def test_another_writer_is_told_once():
    optimizer, scheduler = built(schedule="constant")
    with one_warning("`lr` of group 1 to 0.7, where the schedule had 0.05"):
        for _ in range(3):
            values(optimizer, scheduler, 2)
            optimizer.param_groups[1]["lr"] = 0.7
            scheduler.step()
