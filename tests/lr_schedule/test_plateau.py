import pytest
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lrsched import LRScheduleCallback, Plateau
from tests.helpers import Model, cosine, loader, on_ranks, rates
from tests.package import ModelCheckpoint


class Stuck(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0)


def halving(curve="constant", monitor="val_loss", warmup=0, **options):
    return LRScheduleCallback(
        curve, warmup=warmup, plateau=Plateau(monitor, **{"patience": 0, "factor": 0.5} | options)
    )


def stuck_rates(callback, batches=1, model=None, **options):
    return rates(callback, loader(batches), model or Stuck(), val=loader(1), **options)


def test_no_check_during_warmup_or_the_sanity_check():
    used = stuck_rates(halving(warmup=5, patience=1), model=Stuck(lr=0.1), max_epochs=8, num_sanity_val_steps=2)
    assert used == pytest.approx([0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.1, 0.05])


def test_one_check_for_each_real_validation():
    callback = halving()
    assert stuck_rates(callback, max_epochs=6, check_val_every_n_epoch=2) == [1, 1, 1, 1, 0.5, 0.5]
    assert callback.last_lr == [0.25]


def test_a_drop_in_mid_window_waits_for_the_update():
    used = stuck_rates(halving(), 6, val_check_interval=1, accumulate_grad_batches=3)
    assert used == [1, 0.25]


def test_drops_multiply_the_curve_down_to_the_floor():
    used = stuck_rates(halving("cosine", min_lr=0.2), max_epochs=8)
    expected = [max(cosine(t, 8) * 0.5 ** max(t - 1, 0), min(0.2, cosine(t, 8))) for t in range(8)]
    assert used == pytest.approx(expected)


class LogsAtEpochEnd(Stuck):
    def on_train_epoch_end(self):
        self.log("score", [3.0, 2.0, 2.0, 1.0, 1.0, 0.0][self.current_epoch])


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 1}])
def test_each_epochs_check_sees_that_epochs_value(options):
    used = stuck_rates(halving(monitor="score"), 2, LogsAtEpochEnd(), max_epochs=6, **options)
    assert used[::2] == used[1::2] == [1, 1, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("monitor", ["score", "val_loss"])
@pytest.mark.parametrize("at_epoch_end", [True, False])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_resumed_plateau_drops_at_the_same_updates(monitor, at_epoch_end, wrapped):
    def callback():
        scheduler = {"lr_scheduler": ReduceLROnPlateau, "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}}
        return LRScheduleCallback(**scheduler, monitor=monitor) if wrapped else halving(monitor=monitor)

    saver = ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1, save_on_train_epoch_end=at_epoch_end)
    whole = stuck_rates([callback(), saver], 2, LogsAtEpochEnd(), max_epochs=6)
    assert whole[-1] == (0.25 if monitor == "score" else 0.0625)
    for epoch in range(5):
        resumed = stuck_rates(callback(), 2, LogsAtEpochEnd(), max_epochs=6, ckpt_path=f"ckpt/epoch={epoch}.ckpt")
        assert resumed == whole[2 * epoch + 2 :]


def test_a_missing_metric_lists_the_logged_ones():
    with pytest.raises(ValueError, match=r"'val_los'.*\['val_loss'\]"):
        stuck_rates(halving(monitor="val_los"), max_epochs=2)


class RanksDisagree(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0 - self.global_rank * self.current_epoch)


def _plateau_on_two_ranks():
    return stuck_rates(halving(), 2, RanksDisagree(), max_epochs=4, strategy="ddp", devices=2)


def test_one_decision_for_all_ranks():
    assert on_ranks(2, _plateau_on_two_ranks) == [[1, 1, 0.5, 0.25]] * 2


def test_a_missing_metric_is_found_although_no_epoch_ends():
    with pytest.raises(ValueError, match="'val_los'"):
        stuck_rates(halving(monitor="val_los"), 50, max_steps=12, val_check_interval=3)


def test_a_resume_with_another_mode_keeps_the_drops_but_not_the_best():
    class Rises(Model):
        def validation_step(self, batch, batch_idx):
            self.log("accuracy", self.current_epoch / 10)

    stuck_rates([halving(), ModelCheckpoint("ckpt", "{epoch}")], max_epochs=2)
    callback = halving(monitor="accuracy", mode="max")
    assert stuck_rates(callback, model=Rises(), max_epochs=5, ckpt_path="ckpt/epoch=1.ckpt") == [0.5] * 3
