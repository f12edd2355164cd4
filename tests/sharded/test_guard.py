"""All ranks go back together, each with its own shard."""

import math
from pathlib import Path

import pytest
import torch

from lightning_lrsched import LRGuardCallback, LRScheduleCallback, ValueScheduleCallback
from tests.guard.runs import Stream, mislabel
from tests.helpers import FIXTURES, our_warnings
from tests.measured import At
from tests.package import ModelCheckpoint, pl
from tests.range_test.scenarios import digest
from tests.sharded.engines import FIVE, Student, cases, on_two, rank, real_rates, train, zero
from tests.sharded.test_range_test import TWICE, compare
from tests.sharded.test_schedule import AUTOCAST, FP16, OPTIMIZER, PEAK, WARMUP


def held(trainer):
    """The weights on this rank, with ZeRO's master copies."""
    optimizer = trainer.optimizers[0]
    masters = getattr(optimizer, "fp32_partitioned_groups_flat", optimizer.param_groups[0]["params"])
    weights = [getattr(weight, "ds_tensor", weight) for weight in trainer.model.parameters()]
    weights = [] if hasattr(masters[0], "to_local") else weights  # FSDP2 may show gathered ones
    return list({id(each): each for each in (*weights, *masters)}.values())


def times(factor, ranks=(0, 1)):
    def action(trainer):
        for weight in held(trainer) if rank() in ranks else ():
            getattr(weight, "_local_tensor", weight).data.mul_(factor)

    return action


class Digests(pl.Callback):
    """This rank's weights, moments and DeepSpeed's loss scale, as each step finds them."""

    def __init__(self):
        self.by_step = {}

    def on_train_batch_start(self, trainer, *_):
        moments = list(trainer.optimizers[0].state.values())
        scales = [getattr(trainer.optimizers[0], name, None) for name in ("cur_scale", "loss_scale")]
        self.by_step.setdefault(trainer.global_step, (digest([held(trainer), moments]), scales))


class SameBatch(Student):
    """Each rank's own loss on one batch shows whether they compute with the same weights."""

    def validation_step(self, batch, batch_idx):
        self.seen = float(self.loss(batch))


def guarded(engine, *callbacks, guard=None, batches=140, **options):
    guard, digests, model = guard or LRGuardCallback(), Digests(), SameBatch(engine, is_noisy=False)
    with real_rates() as rates, our_warnings() as texts:
        train(engine, [*callbacks, guard, digests], batches, model, val=Stream(1), **options)
    steps = model.trainer.global_step
    assert getattr(model.trainer.strategy.model, "global_steps", steps) == steps, "DeepSpeed's count has gone back"
    is_exact = all(digests.by_step.get(event.step) == digests.by_step.get(event.to_step) for event in guard.rollbacks)
    return {"rollbacks": guard.rollbacks, "is_exact": is_exact, "rate": rates[-1], "loss": model.seen, "told": texts}


def _faults(engine):
    def run(step, action, **options):
        fault = At(step, action, "on_train_batch_end")
        return guarded(engine, fault, LRScheduleCallback("constant"), val_check_interval=35, **options)

    return [
        run(65, times(math.nan, ranks=[1])),
        run(65, times(-100), guard=LRGuardCallback(checkpoint_dir="scratch")),
        run(3, times(math.nan), accumulate_grad_batches=2, batches=210),
    ]


def loss_bound(engine):
    """Chance is at ln 4 = 1.39. With its first layer frozen at random weights, the net only gets to about 0.89."""
    return 1.0 if "frozen" in engine else 0.4


@cases(
    "DDP", *FIVE, "FSDP2", "FSDP1, flat", "ZeRO 2, bf16", "ZeRO 3, bf16", "ZeRO 2, offload", smoke=["FSDP2", "ZeRO 2"]
)
def test_a_rollback_is_exact_and_leaves_the_ranks_in_agreement(engine):
    first, second = on_two(_faults, engine)
    for found, other in zip(first, second, strict=True):
        assert other == found | {"told": []}
        assert len(found["rollbacks"]) == 1 and found["is_exact"] and found["rate"] == PEAK / 2, found
        assert found["loss"] < loss_bound(engine)


def _in_a_window(engine):
    fault = At(17, times(math.nan), "on_train_batch_end")  # validation finds it a batch later, in mid-window
    return guarded(engine, fault, accumulate_grad_batches=2, val_check_interval=35)


@cases("FSDP1", "ZeRO 1, bf16", "ZeRO 2, bf16", "ZeRO 3")
def test_the_gradients_of_an_open_window_go_too(engine):
    first, second = on_two(_in_a_window, engine)
    assert [event.step for event in first["rollbacks"]] == [17] and first["loss"] == second["loss"] < 0.5
    assert len(first["told"]) == 1


def _healthy(engine):
    def run(*guard):
        data = Stream(70, mislabel(lambda index: index >= 80), rank())
        return train(engine, guard, data=data, val=Stream(1), max_epochs=2)

    guard = LRGuardCallback()
    return run(guard) == run(), guard.rollbacks


@cases(*FIVE)
def test_trying_the_old_weights_on_harder_data_leaves_no_trace(engine):
    assert on_two(_healthy, engine) == [(True, [])] * 2


def spoil_on_the_last_rank(index, x, y):
    if rank() == torch.distributed.get_world_size() - 1:
        x.mul_({30: 1e4, 60: math.nan, 70: 1e4}.get(index, 1))


def bad_batches(engine, options=dict):
    """Return the count of spikes and the result of a run, and of its resumption from just before the last spike."""
    found = []
    for resume in ({}, {"ckpt_path": "ckpt/step=70.ckpt"}):
        guard, data = LRGuardCallback(), Stream(70, spoil_on_the_last_rank, rank())
        data.index, saver = 70 * bool(resume), ModelCheckpoint("ckpt", "{step}", save_top_k=-1)
        run = guarded(engine, saver, guard=guard, data=data, max_epochs=2, **resume, **options())
        found.append((guard.spikes, run["rollbacks"], run["rate"], run["told"], run["loss"]))
    return found


@cases("DDP", *FIVE, "FSDP2", "ZeRO 0", "ZeRO 2, offload", "ZeRO 3, bf16")
def test_one_ranks_bad_batches_are_spikes_on_all_ranks_also_after_a_resume(engine):
    first, second = on_two(bad_batches, engine)
    assert first == second and first[0][:4] == first[1][:4] == (3, [], PEAK, []), first
    assert max(run[4] for run in first) < loss_bound(engine)


def _overflow(engine):
    fault = At(65, times(3000), "on_train_batch_end")
    return guarded(engine, fault, strategy=zero(int(engine[5]), config={"fp16": FP16}))


@cases("ZeRO 0, fp16", "ZeRO 2, fp16", "ZeRO 3, fp16")
def test_it_acts_before_deepspeed_runs_out_of_loss_scale(engine):
    first, second = on_two(_overflow, engine)
    assert len(first["rollbacks"]) == 1 and first["is_exact"] and first["loss"] == second["loss"] < 0.4


class LosesItsGradient(SameBatch):
    """The loss stays finite, until the guard has acted."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss + (0 * loss).sqrt() if batch_idx >= 40 and not self.guard.rollbacks else loss


def _nan_gradients(engine):
    model = LosesItsGradient(engine, is_noisy=False)
    model.guard = LRGuardCallback()
    losses = train(engine, [model.guard], 100, model, zero(2, config={"fp16": FP16}))
    return [event.cause for event in model.guard.rollbacks], losses[-1] < 0.6


@cases("ZeRO 2, fp16")
def test_also_where_only_the_gradients_show_it(engine):
    assert on_two(_nan_gradients, engine) == [(["not finite"], True)] * 2


def _under_autocast(engine):
    def options():
        return {"strategy": zero(0, config=AUTOCAST)}

    return guarded(engine, At(65, times(math.nan), "on_train_batch_end"), **options()), compare(engine, TWICE, options)


@cases("ZeRO 0")
def test_torchs_scaler_inside_deepspeed_is_restored(engine):
    for found, (is_same, traces, _) in on_two(_under_autocast, engine):
        assert len(found["rollbacks"]) == 1 and found["loss"] < 0.4 and is_same and not traces


def _resumed(engine, config=None):
    def run(*callbacks, **options):
        strategy = {"strategy": zero(2, config=config)} if config else {}
        return guarded(engine, *callbacks, **strategy, **options)

    run(At(45, times(math.nan), "on_train_batch_end"), ModelCheckpoint("ckpt", "{step}", every_n_train_steps=80))
    return run(ckpt_path="ckpt/step=80.ckpt")


@cases("DDP", "FSDP1", "FSDP1, sharded files", "FSDP2", "ZeRO 2", "ZeRO 3")
def test_a_resume_has_the_lowered_rate(engine):
    for found in on_two(_resumed, engine):
        assert len(found["rollbacks"]) == 1 and found["rate"] == PEAK / 2


@cases("ZeRO 2")
def test_also_with_deepspeeds_own_scheduler(engine):
    for found in on_two(_resumed, engine, OPTIMIZER | WARMUP):
        assert len(found["rollbacks"]) == 1 and found["rate"] == pytest.approx(PEAK / 2)


def _resumed_without_the_guard(engine):
    def strategy():
        return zero(2, config=OPTIMIZER | WARMUP)

    saves = ModelCheckpoint("ckpt", "{step}", every_n_train_steps=80)
    guarded(engine, At(45, times(math.nan), "on_train_batch_end"), saves, strategy=strategy())
    found = []
    for callback in (
        LRScheduleCallback("constant", replace_scheduler=True),
        ValueScheduleCallback("optimizer.eps", 1e-8),
    ):
        note = At(90, lambda trainer: found.append(trainer.optimizers[0].param_groups[0]["lr"]))
        train(engine, [callback, note], 100, Student(engine, is_noisy=False), strategy(), ckpt_path="ckpt/step=80.ckpt")
    return found


@cases("ZeRO 2")
def test_any_of_our_callbacks_gives_the_cut_back_to_that_scheduler(engine):
    assert on_two(_resumed_without_the_guard, engine) == [pytest.approx([PEAK / 2] * 2)] * 2


def _in_the_decay(engine):
    params = {"warmup_max_lr": PEAK, "warmup_num_steps": 4, "total_num_steps": 150}
    strategy = zero(2, config=OPTIMIZER | {"scheduler": {"type": "WarmupDecayLR", "params": params}})
    return guarded(engine, At(65, times(math.nan), "on_train_batch_end"), strategy=strategy)["rollbacks"]


@cases("ZeRO 2")
def test_a_rollback_reports_the_peak_of_deepspeeds_scheduler(engine):
    for [event] in on_two(_in_the_decay, engine):
        assert event.lr == pytest.approx(PEAK / 2)


def _from_a_broken_checkpoint(engine, step):
    def stop(trainer):
        raise InterruptedError

    saves = ModelCheckpoint("ckpt", "{step}", every_n_train_steps=step + 1)
    with pytest.raises(InterruptedError):
        guarded(engine, At(step, times(-100), "on_train_batch_end"), At(step + 1, stop), saves)
    files = sorted(path.name for path in Path("ckpt").iterdir())
    return files, guarded(engine, LRScheduleCallback("constant"), ckpt_path=f"ckpt/step={step + 1}.ckpt")


@pytest.mark.parametrize("step", [3, 65])
@cases("DDP", "FSDP1", "FSDP1, sharded files", "FSDP2", "ZeRO 2", "ZeRO 3")
def test_a_resume_from_a_broken_checkpoint_goes_back_to_the_good_state_in_it(engine, step):
    (files, first), (_, second) = on_two(_from_a_broken_checkpoint, engine, step)
    assert files == [f"step={step + 1}.ckpt"] and len(first["told"]) == 1, first
    assert [event.to_step < step for event in first["rollbacks"]] == [True] and first["loss"] == second["loss"] < 0.4


def _from_a_stored_folder(engine):
    return guarded(engine, ckpt_path=FIXTURES / "v4/sharded_blow_up")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the sample")
@cases("FSDP1, sharded files")
def test_a_broken_checkpoint_folder_of_release_0_3_goes_back_to_its_good_state(engine):
    for found in on_two(_from_a_stored_folder, engine):
        assert [event.to_step < 65 for event in found["rollbacks"]] == [True] and found["loss"] < 0.4


def _saved_by_hand(engine):
    def save(trainer):
        times(math.nan, ranks=[1])(trainer)
        trainer.save_checkpoint("by_hand.ckpt")

    first = guarded(engine, At(65, save, "on_train_batch_end"))
    return first["loss"], train(engine, [], 70, Student(engine, is_noisy=False), ckpt_path="by_hand.ckpt")


@cases("FSDP1", "ZeRO 3")
def test_a_save_by_hand_has_good_weights_though_one_shard_is_broken(engine):
    for loss, resumed in on_two(_saved_by_hand, engine):
        assert loss < 0.4 and 0 < max(resumed) < 0.6 and not any(map(math.isnan, resumed))
