"""Time and memory at ten times the usual size, over those at the usual size. Linear growth gives 10 or less."""

import tracemalloc
from functools import partial
from timeit import timeit

from torch.optim.lr_scheduler import CosineAnnealingLR, CosineAnnealingWarmRestarts

from lightning_lrsched import LRGuardCallback, LRRangeTestCallback, LRScheduleCallback
from lightning_lrsched.schedules import Chain, CosineRestarts, Milestones, Span
from tests.benchmarks.runs import SWEEP, Stack, fit, in_fresh_processes, peak


def by_layers(layers, is_tested=True):
    tests = [LRRangeTestCallback(num_steps=10, trials=0, **SWEEP)] * is_tested
    fit(Stack(3072, layers), tests, 2, 32)
    return peak()


def by_groups(groups, is_wrapped=True):
    schedule = LRScheduleCallback(lr_scheduler=CosineAnnealingLR if is_wrapped else None)
    model = Stack(8, 1, spare_groups=groups - 1)
    fit(model, [schedule, LRRangeTestCallback(apply=True, stop_after=True)], 100_000)


def by_points(points):
    fit(Stack(8, 2), [LRRangeTestCallback(num_steps=points, trials=0, stop_after=True, **SWEEP)], 10)


def by_updates(updates):
    fit(Stack(8, 2), [LRScheduleCallback(warmup="5%"), LRGuardCallback()], updates)


def by_previewed(scheduler, updates):
    LRScheduleCallback(lr_scheduler=scheduler).preview(updates, points=1000)


def by_parts(make, count):
    curve = make(count)
    for tick in range(count):
        curve.value(tick, Span(count))


CURVES = {
    "milestones": (lambda count: Milestones(range(count), 0.999), 1000),
    "phases of a chain": (lambda count: Chain(["linear"] * count, [1] * count), 100),
    "growing restarts": (lambda count: CosineRestarts(count, growth=1.001), 1000),
}


def seconds(work, *arguments):
    return min(timeit(partial(work, *arguments), number=1) for _ in range(2))


def traced_bytes(work, size):
    """Of Python and numpy."""
    tracemalloc.start()
    work(size)
    try:
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resident_bytes(work, size):
    """What the test adds to the process."""
    [tested], [plain] = (in_fresh_processes(partial(work, is_tested=each), [size]) for each in (True, False))
    return tested - plain


def growth():
    restarts = partial(CosineAnnealingWarmRestarts, T_0=1000)
    for name, work, size, memory in (
        ("layers of 9M parameters, in a 10-point sweep", by_layers, 1, resident_bytes),
        ("groups, in a default test with `apply` and a wrapped scheduler", by_groups, 100, traced_bytes),
        ("points of a sweep", by_points, 1000, traced_bytes),
        ("updates under a schedule and the guard", by_updates, 1000, traced_bytes),
        *((f"{name} and ticks", partial(by_parts, make), size, traced_bytes) for name, (make, size) in CURVES.items()),
        ("updates in the preview of CosineAnnealingLR", partial(by_previewed, CosineAnnealingLR), 10**5, traced_bytes),
        ("updates in that of CosineAnnealingWarmRestarts", partial(by_previewed, restarts), 10**5, traced_bytes),
    ):
        (small, large), used = ([measure(work, each) for each in (size, 10 * size)] for measure in (seconds, memory))
        times = f"{small:.3g} s to {large:.3g} s, or {large / small:.1f} times"
        print(f"From {size:,} to {10 * size:,} {name}: {times}, and {used[1] / used[0]:.1f} times the memory")
    print(f"The 1,000 groups without the wrapped scheduler: {seconds(by_groups, 1000, False):.3g} s")
