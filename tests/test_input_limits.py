"""Every argument refuses input that is too large or too deep. The work runs in a process with capped memory."""

import dataclasses
import inspect
import itertools
import sys
from functools import partial, reduce

import pytest
import torch

import lightning_lrsched as ours
from lightning_lrsched import schedules
from tests.helpers import on_ranks

HUGE = {
    "long": range(10**9),
    "longer than an index": range(10**30),
    "deep": reduce(lambda inner, _: [inner], range(5000), []),
    "deep mapping": reduce(lambda inner, _: {"monitor": inner}, range(5000), {}),
    "shared": reduce(lambda inner, _: [inner, inner], range(40), []),
    "shared and wide": reduce(lambda inner, _: [inner] * 1000, range(5), []),
    "tensor": torch.zeros(1).expand(10**6, 10**6),
    "text": "a." * 10**6,
}
NEEDED = {
    "schedule": "linear",
    "target": "beta",
    "monitor": "loss",
    "total": 10,
    "optimizer": torch.optim.SGD([torch.zeros(1)]),
    "phases": ["linear"],
    "function": abs,
    **dict.fromkeys(("at", "levels", "lengths"), (1,)),
    **dict.fromkeys(("every", "end_lr"), 1),
}


def entry_points():
    curves = [getattr(schedules, name) for name in schedules.__all__ if name not in ("Schedule", "Span")]
    assert all(map(dataclasses.is_dataclass, curves))
    schedule, value = ours.LRScheduleCallback(), ours.ValueScheduleCallback("beta", 1)
    callbacks = ours.LRScheduleCallback, ours.ValueScheduleCallback, ours.LRRangeTestCallback, ours.LRGuardCallback
    return [*curves, *callbacks, ours.Plateau, ours.make_scheduler, schedule.preview, value.preview]


def cap_the_memory():
    import resource

    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def outcome(call):
    try:
        call()
    except ValueError as error:
        return str(error)[:300]
    return "accepted"


def unclear_refusals():
    cap_the_memory()
    found = []
    for function in entry_points():
        parameters = inspect.signature(function).parameters
        given = {name: NEEDED[name] for name, each in parameters.items() if each.default is each.empty}
        for name, kind in itertools.product(parameters.keys() - {"dataloader"}, HUGE):
            others = {"times": 2} if function is schedules.Repeat and name != "every" else {}
            text = outcome(partial(function, **given | others | {name: HUGE[kind]}))
            if not (name in text and "more than" in text):
                found.append((function.__qualname__, name, kind, text))
    return found


def other_refusals():
    cap_the_memory()
    restarts = ours.LRScheduleCallback(lr_scheduler="CosineAnnealingWarmRestarts", lr_scheduler_kwargs={"T_0": 9})
    calls = [
        lambda: ours.LRScheduleCallback().preview(10**12, points=10**12),
        lambda: ours.ValueScheduleCallback("beta", 1).preview(10**12, points=10**12),
        lambda: restarts.preview(10**12, points=10),
        lambda: schedules.Cosine().values(10**12),
        lambda: ours.LRRangeTestCallback(at_epochs=itertools.count()),
        lambda: ours.LRScheduleCallback().cool_down(HUGE["shared"]),
        lambda: ours.find_lr(torch.nn.Linear(1, 1), [], run_steps=HUGE["shared"]),
    ]
    return list(map(outcome, calls))


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")


def test_each_argument_of_each_entry_point_names_its_limit():
    assert on_ranks(1, unclear_refusals) == [[]]


def test_sizes_that_are_given_as_numbers_or_as_iterators():
    [texts] = on_ranks(1, other_refusals)
    limits = ["10,000,000", "10,000,000", "100,000,000", "1e+07", "1,000,000", "16 deep", "16 deep"]
    assert [limit in text for limit, text in zip(limits, texts, strict=True)] == [True] * 7, texts


def test_a_tick_looks_at_few_of_many_milestones():
    class Counting(schedules.Span):
        def place(self, duration):
            looked_at.append(duration)
            return super().place(duration)

    looked_at, curve = [], schedules.Milestones([*range(10_000, 0, -1), "10%", "90%"], factor=0.999)
    assert curve.value(5000, Counting(20_000)) == pytest.approx(0.999**5001) and len(looked_at) < 20
