"""Random runs through real fits, against rates that a plain loop works out."""

import math
import random
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.optim import lr_scheduler as sched

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, Plateau
from lightning_lrsched.schedules import Chain, Linear, Milestones, Repeat, StepDecay
from lightning_lrsched.schedules.names import CURVES
from tests.helpers import Model, Unsized, cosine, every_step, fit, loader, no_warning, our_warnings
from tests.lr_schedule.test_clocks import ByHand
from tests.lr_schedule.test_hyperparameters import TwoParts, Unfreeze
from tests.lr_schedule.test_run_length import every_epoch, overstated
from tests.lr_schedule.test_second_fit import go_on
from tests.package import CSVLogger, GradientAccumulationScheduler, LearningRateMonitor
from tests.range_test.scenarios import scaler

FORMULAS = {
    "linear": lambda p: 1 - p,
    "cosine": lambda p: cosine(p, 1),
    "half_cosine": lambda p: 1 - math.sin(math.pi * p / 2),
}


@dataclass
class Drawn:
    curve: str
    interval: str
    warmup: Fraction
    end: float
    lr: float
    batches: int
    claimed: int
    window: int
    epochs: int

    def callback(self):
        warmup = f"{100 * self.warmup}%"
        return LRScheduleCallback(self.curve, interval=self.interval, warmup=warmup, end=self.end, lr=self.lr)

    def fit(self, model, *callbacks, **options):
        callback, data = self.callback(), overstated(self.claimed, self.batches)
        options |= {"max_epochs": self.epochs, "accumulate_grad_batches": self.window}
        return fit(model, [callback, *callbacks], data, **options), callback


def planned_tick(tick, knots):
    """Interpolate between the (real, planned) knots. Past the last knot, the last slope goes on."""
    pieces = [(start, end) for start, end in pairwise(knots) if end[0] > start[0]]
    (x0, y0), (x1, y1) = next((piece for piece in pieces if tick <= piece[1][0]), pieces[-1])
    return round(y0 + (tick - x0) * (y1 - y0) / (x1 - x0), 9)


def expected_rates(runs):
    """The rate of each update by the manual's rules, from the `Drawn` that is in force in each epoch.

    Whenever the run turns out to have another size, the planned ticks that are left are spread over the real ones.
    """
    first, rates, done, knots, warm_at = runs[0], [], 0, [(0, 0), (1, 1)], None

    def ticks_in(batches):
        return batches if first.interval == "batch" else math.ceil(batches / first.window)

    for epoch, run in enumerate(runs):
        # Lightning drops a short last window unless `len` has announced it.
        trained = run.batches if run.claimed == run.batches else run.batches // run.window * run.window
        total = run.epochs * ticks_in(first.claimed)
        rise = math.ceil(run.warmup * total)
        end = done + (run.epochs - epoch) * ticks_in(trained if epoch else run.claimed)
        if epoch == 0 or run != runs[epoch - 1] or run.claimed != run.batches:
            now = planned_tick(done, knots)
            knots = [(done, now), (end, total)]
            if now < rise:
                rest_of_rise = math.ceil(round((rise - now) * math.ceil(run.warmup * end) / rise, 9))
                knots.insert(1, (done + rest_of_rise, rise))
        for batch in range(0, trained, run.window):
            position = planned_tick(done + ticks_in(batch), knots)
            progress = (position - rise) / (total - rise)
            if run.interval == "epoch":
                if warm_at is None and planned_tick(done + ticks_in(batch) + 1, knots) >= rise:
                    warm_at = epoch  # this update ends the warmup
                lead = max(math.ceil(run.warmup * run.epochs), warm_at or 0)
                progress = max(epoch - lead, 0) / (run.epochs - lead)
            fallen = run.end + (1 - run.end) * FORMULAS[run.curve](progress)
            rates.append(run.lr * (position / rise if position < rise else fallen))
        done += run.batches if run.interval == "batch" else ticks_in(trained)
    return rates


@pytest.mark.parametrize("seed", range(120))
def test_each_update_has_the_formulas_rate(seed):
    draw = random.Random(seed)
    window, epochs = draw.randint(1, 3), draw.randint(3, 5)
    batches = draw.randint(window, 7)
    run = Drawn(
        *(draw.choice(list(FORMULAS)), draw.choice(["step", "step", "batch", "epoch"])),
        *(draw.choice([Fraction(0), Fraction(1, 10), Fraction(1, 4)]), draw.choice([0, 0.1]), draw.choice([0.01, 0.3])),
        *(batches, batches + draw.choice([0, 0, 1, 5]), window, epochs),
    )
    event = draw.choice(["none", "resume", "resume in mid-epoch", "another batch size", "second fit", "idle fit"])
    model, runs, first = Model(), [run] * epochs, 0
    is_as_planned = run.claimed == run.batches and event not in ("another batch size", "second fit")
    with our_warnings() as caught:
        if event == "second fit":
            runs[:-1] = [replace(run, epochs=epochs - 1)] * (epochs - 1)
            trainer, callback = runs[0].fit(model)
            go_on(trainer, model, epochs, overstated(run.claimed, run.batches))
        else:
            trainer, callback = run.fit(model, every_step("steps"), every_epoch())
        if event == "idle fit":
            go_on(trainer, model, epochs, overstated(run.claimed, run.batches))
        elif event not in ("none", "second fit"):
            epoch = draw.randrange(epochs - 1)
            first, path = len(model.lrs) // epochs * (epoch + 1), f"ckpt/epoch={epoch}.ckpt"
            if event == "resume in mid-epoch" and run.claimed == run.batches:
                first = draw.randrange(1, len(model.lrs))
                path = f"steps/step={first}.ckpt"
            if event == "another batch size":
                size = draw.choice([size for size in range(window, 12) if size != run.claimed])
                run = replace(run, batches=size, claimed=size)
                runs[epoch + 1 :] = [run] * (epochs - epoch - 1)
            rate_then, model = model.lrs[first], Model()
            callback = run.fit(model, ckpt_path=path)[1]
            assert model.lrs[0] == pytest.approx(rate_then), "the rate jumps at the resume"
    assert model.lrs == pytest.approx(expected_rates(runs)[first:]), (run, event)
    assert not (is_as_planned and caught), caught
    assert max(model.lrs) <= run.lr * (1 + 1e-9)
    assert callback.last_lr == pytest.approx([run.lr * run.end]), "the decay does not end with the run"


class Validates:
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


def healthy_run(draw):
    """(a function that makes the model, one that makes the callbacks, the Trainer's options)."""
    curves = [{"schedule": name} for name in CURVES if "exponential" not in name]
    curves += [{"schedule": "exponential", "end": 0.01}, {"schedule": lambda p: 1 - p**2}]
    composed = [
        Milestones(["50%"]),
        StepDecay("1 epoch"),
        Chain(["constant", "cosine"], ["1 epoch"]),
        Repeat("linear", 2),
    ]
    curves += [{"schedule": curve} for curve in composed]
    wrapped = [
        sched.CosineAnnealingLR,
        partial(sched.OneCycleLR, cycle_momentum=False),
        partial(sched.StepLR, step_size=3),
    ]
    wrapped += [sched.ReduceLROnPlateau, "transformers.get_linear_schedule_with_warmup"]
    arguments = draw.choice([draw.choice(curves), draw.choice(curves), {"lr_scheduler": draw.choice(wrapped)}])
    choices = {
        "warmup": [0, "10%", "2 steps", "1 epoch"],
        "interval": ["step", "step", "batch", "epoch"],
        "frequency": [1, 1, 2],
        "lr": [None, 0.02],
        "momentum": [None, 0.9, (0.95, 0.85), Linear(0.8, 0.9)],
        "weight_decay": [None, "cosine"],
        "plateau": [None, Plateau("val_loss", patience=0)],
    }
    arguments = arguments | {name: draw.choice(values) for name, values in choices.items()}
    setup = draw.choice(
        ["plain", "groups", "tensor", "by hand", "scaler", "changing accumulation", "unfreezing", "stream"]
    )
    options = {"max_epochs": 4, "data": loader(draw.randint(6, 9), 32), "val": loader(1)}
    options |= {"accumulate_grad_batches": draw.randint(1, 3)} if setup in ("plain", "groups", "tensor") else {}
    base, others = {"by hand": ByHand, "unfreezing": TwoParts}.get(setup, Model), list
    if base is Model:
        optimizer, lr = draw.choice([torch.optim.SGD, torch.optim.AdamW]), 0.01
        ratios = (1, 0.1) if setup == "groups" else (1,)
        build = lambda kind: kind(optimizer, torch.tensor(lr) if setup == "tensor" else lr, ratios, weight_decay=0.1)  # noqa: E731
    else:
        build, arguments["weight_decay"] = lambda kind: kind(), None
    if setup == "by hand" and "lr_scheduler" in arguments:
        arguments["interval"] = "batch"
    elif setup == "scaler":
        options |= scaler()
    elif setup == "changing accumulation":
        others = lambda: [GradientAccumulationScheduler({1: 2})]  # noqa: E731
    elif setup == "unfreezing":
        others = lambda: [Unfreeze(2)]  # noqa: E731
    elif setup == "stream":
        options |= {"data": Unsized(9), "limit_train_batches": 8}
    finds = setup != "by hand" and draw.random() < 0.3
    apply, order = draw.random() < 0.5, draw.choice([1, -1])

    def callbacks():
        test = [LRRangeTestCallback(num_steps=4, max_lr=1e-2, method=lambda *_: 0.01, apply=apply)] if finds else []
        return [*test, LRScheduleCallback(**arguments), LearningRateMonitor(), *others()][::order]

    return lambda: build(type("Healthy", (Validates, base), {})), callbacks, options


@pytest.mark.parametrize("seed", range(80))
def test_a_healthy_run_and_its_resume_give_no_warning(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, callbacks, options = healthy_run(draw)
    whole, resumed = model(), model()
    with no_warning():
        fit(whole, [*callbacks(), every_epoch()], logger=CSVLogger("logs"), **options)
        path = f"ckpt/epoch={draw.randrange(3)}.ckpt"
        fit(resumed, callbacks(), logger=CSVLogger("logs"), ckpt_path=path, **options)
    assert resumed.lrs and resumed.lrs == pytest.approx(whole.lrs[-len(resumed.lrs) :])
