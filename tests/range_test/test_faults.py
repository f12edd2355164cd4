"""Errors, Ctrl-C and kills at each stage of a test."""

import os
import signal
from functools import partialmethod

import pytest
import torch
from tqdm import tqdm

from lightning_lrsched import LRRangeTestCallback
from tests.helpers import QUIET, Model, fit, loader, on_ranks, python
from tests.package import Callback, CSVLogger, Trainer
from tests.range_test.scenarios import CALLS, SHORT, Net, digest

STAGES = ["checkpoint", "sweep", "trial", "rule", "report"]


class Fault:
    def __init__(self, stage, error, rank=0):
        self.stage, self.error, self.rank = stage, error, rank

    def strike(self, stage):
        if stage == self.stage and int(os.environ.get("LOCAL_RANK", 0)) == self.rank:
            if self.error is KeyboardInterrupt:
                signal.raise_signal(signal.SIGINT)
            raise self.error("injected")


class Unsaveable(torch.Generator):
    def get_state(self):
        self.fault.strike("checkpoint")
        return super().get_state()


class Struck(Net):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.generator = fault, Unsaveable()
        self.generator.fault = fault

    def step(self, batch, batch_idx):
        self.fault.strike({5: "sweep", SHORT["num_steps"] + 3: "trial"}.get(len(CALLS)))
        return self.loss(batch)


class StruckLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.fault.strike("report")


class Witness(Callback):
    def state(self, trainer):
        module = trainer.lightning_module
        return digest(
            [module.state_dict(), trainer.optimizers[0].state_dict(), torch.get_rng_state(), trainer.global_step]
        )

    def on_train_batch_start(self, trainer, *_):
        self.before = vars(self).get("before") or self.state(trainer)

    def on_exception(self, trainer, module, exception):
        self.outcome = self.state(trainer) == self.before, type(exception).__name__, str(exception)


def struck_fit(stage, error, rank=0, **options):
    """(whether the state is as before, the error's type, its text)."""
    CALLS.clear()
    torch.manual_seed(0)
    fault, witness, logger = Fault(stage, error, rank), Witness(), StruckLogger("logs")
    logger.fault = fault
    rule = {"method": lambda *_: fault.strike("rule")} if stage == "rule" else {}
    test = LRRangeTestCallback(**SHORT, **rule, early_stop_threshold=None, checkpoint_dir="scratch")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        fit(Struck(fault), [witness, test], loader(16, 32), logger=logger, max_epochs=3, **options)
    except (Exception, SystemExit):
        return witness.outcome
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning switches Ctrl-C off once it has caught one
    return getattr(witness, "outcome", None)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_state_is_restored_and_the_error_reaches_the_user(stage, error):
    if (stage, error) == ("report", ZeroDivisionError):
        with pytest.warns(UserWarning, match="Could not write.*injected"):
            assert struck_fit(stage, error, log_every_n_steps=1000) is None
    else:
        assert struck_fit(stage, error)[:2] == (True, error.__name__)
    assert os.listdir("scratch") == []


def _struck_on_two_ranks(stage, error):
    return struck_fit(stage, error, rank=int(stage != "report"), strategy="ddp", devices=2)


@pytest.mark.parametrize(
    ("stage", "error"),
    [*((stage, KeyboardInterrupt) for stage in STAGES), *((stage, OSError) for stage in STAGES[:-1])],
)
def test_a_fault_on_one_of_two_ranks_ends_both(stage, error):
    first, second = on_ranks(2, _struck_on_two_ranks, stage, error)
    if stage == "report":
        assert first[:2] == (True, "KeyboardInterrupt") and second[1] == "RuntimeError"
    else:
        assert first[:2] == (True, "PeerError") and second[:2] == (True, error.__name__)


@pytest.mark.slow
def test_kill_9_leaves_no_file(tmp_path):
    script = """
import os, sys
from lightning_lrsched import LRRangeTestCallback
from tests.helpers import Model, fit

class Killed(Model):
    def training_step(self, batch, batch_idx):
        if batch_idx == 5:
            print("in mid-sweep", flush=True)
            os.kill(os.getpid(), 9)
        return self.loss(batch)

fit(Killed(), LRRangeTestCallback(checkpoint_dir="scratch"))
"""
    torchs_own = "_remote_module_non_scriptable.py"  # older versions write it on import
    os.environ["TMPDIR"] = str(tmp_path)
    assert "in mid-sweep" in python("-c", script, check=False)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.name != torchs_own] == []


def test_a_folder_that_cannot_be_written_fails_before_the_first_update(tmp_path):
    (tmp_path / "file").touch()
    CALLS.clear()
    with pytest.raises(OSError, match="checkpoint_dir"):
        fit(Net(), LRRangeTestCallback(checkpoint_dir="file/folder"))
    assert not CALLS


def test_a_full_folder_fails_before_the_first_update():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillsTheDisk(Callback):
        def on_train_batch_start(self, *_):
            resource.setrlimit(resource.RLIMIT_FSIZE, (600, limits[1]))

        def on_exception(self, *_):
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    CALLS.clear()
    try:
        with pytest.raises(OSError, match="checkpoint_dir"):
            fit(Net(), [FillsTheDisk(), LRRangeTestCallback(checkpoint_dir="scratch")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not CALLS and os.listdir("scratch") == []


def test_the_other_ranks_show_the_real_error():
    first, _ = on_ranks(2, _struck_on_two_ranks, "sweep", ZeroDivisionError)
    assert first[1] == "PeerError" and "On rank 1" in first[2] and "ZeroDivisionError: injected" in first[2]


@pytest.mark.slow
def test_under_ddp_fork_the_real_error_shows_whichever_rank_ends_first():
    script = """
import time
from lightning_lrsched import LRRangeTestCallback
from tests.helpers import Model, fit

class Breaks(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 / (batch_idx - 2) if self.global_rank else 1)

class LingersOnRankOne(LRRangeTestCallback):
    def on_train_batch_start(self, trainer, *arguments):
        try:
            super().on_train_batch_start(trainer, *arguments)
        finally:
            time.sleep(60 * trainer.global_rank)

fit(Breaks(), LingersOnRankOne(), strategy="ddp_fork", devices=2)
"""
    output = python("-c", script, check=False)
    assert "Process 0 terminated" in output and "ZeroDivisionError" in output


def test_it_runs_where_tqdm_is_switched_off(monkeypatch):
    monkeypatch.setattr(tqdm, "__init__", partialmethod(tqdm.__init__, disable=True))  # as `TQDM_DISABLE=1` does
    test = LRRangeTestCallback(num_steps=5, trials=0)
    fit(Model(), test, enable_progress_bar=True)
    assert len(test.result.lrs) == 5


@pytest.mark.parametrize("as_dict", [property(lambda self: {}), lambda self: {"trainer": "ddp"}])
def test_another_callbacks_config_is_not_taken_for_that_of_lightning_cli(as_dict):
    class HasAConfig(Callback):
        config = type("Config", (), {"as_dict": as_dict})()

    model = Model()
    fit(model, [HasAConfig(), LRRangeTestCallback(num_steps=3, method=lambda *_: 0.3, apply=True)])
    assert set(model.lrs) == {0.3}


@pytest.mark.parametrize("apply", [False, True])
def test_a_scheduler_that_counts_its_calls_on_the_module_hears_nothing_of_the_test(apply):
    class Counts(Model):
        def __init__(self):
            super().__init__(lr=0.3)
            self.calls, self.seen = 0, []
            self.register_buffer("count", torch.tensor(0))

        def factor(self, step):
            self.calls += 1
            self.count += 1
            self.seen.append(step)
            return 1 / self.calls if step else 1

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.factor(step))
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    plain, tested = Counts(), Counts()
    fit(plain, [])
    fit(tested, LRRangeTestCallback(num_steps=3, method=lambda *_: 0.3, apply=apply))
    assert (tested.lrs, tested.seen, tested.count) == (plain.lrs, plain.seen, plain.count)


def test_stop_after_puts_the_fit_loop_back_if_the_sanity_validation_raises():
    class Breaks(Model):
        def validation_step(self, batch, batch_idx):
            raise ZeroDivisionError

    trainer = Trainer(**QUIET | {"num_sanity_val_steps": 1}, callbacks=[LRRangeTestCallback(stop_after=True)])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Breaks(), loader(), loader())
    assert "run" not in vars(trainer.fit_loop)
