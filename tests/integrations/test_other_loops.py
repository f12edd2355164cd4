"""`make_scheduler` under Fabric, Accelerate and transformers' Trainer, and the optimizers of other libraries."""

import copy
import os
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, find_lr, make_scheduler
from tests.helpers import Model, cosine, fit, loader, no_warning, on_ranks, our_warnings
from tests.package import CSVLogger
from tests.range_test.scenarios import digest
from tests.test_loggers import column

pytestmark = pytest.mark.integrations

WARMED_COSINE = [0, 0.05, *(0.1 * cosine(t, 8) for t in range(8))]


def tiny_bert():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    rows = [{"input_ids": [index % 5, 1], "labels": index % 2} for index in range(64)]
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=5, **sizes)), rows


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize("before_setup", [False, True])
def test_fabric_trains_saves_and_resumes(package, before_setup):
    def train(updates, checkpoint=None):
        fabric, model = import_module(package).Fabric(accelerator="cpu"), Model(lr=0.1)
        bare = model.configure_optimizers()
        scheduler = before_setup and make_scheduler(bare, total=10, warmup=2)
        net, optimizer = fabric.setup(model.net, bare)
        scheduler = scheduler or make_scheduler(optimizer, total=10, warmup=2)
        state = {"net": net, "optimizer": optimizer, "scheduler": scheduler}
        if checkpoint:
            fabric.load(checkpoint, state)
        for inputs, _ in loader(updates):
            fabric.backward(net(inputs).mean())
            optimizer.step()
            scheduler.step()
        fabric.save("fabric.ckpt", state)
        return model.lrs

    with no_warning():
        assert train(4) + train(6, "fabric.ckpt") == pytest.approx(WARMED_COSINE)


def test_transformers_trainer_trains_logs_and_resumes(used):
    from transformers import Trainer, TrainingArguments

    def train(checkpoint=None):
        bert, rows = tiny_bert()
        optimizer = torch.optim.AdamW(bert.parameters(), lr=0.1)
        options = {"max_steps": 10, "save_steps": 4, "logging_steps": 1, "gradient_accumulation_steps": 2}
        arguments = TrainingArguments("output", use_cpu=True, report_to=[], **options)
        pair = optimizer, make_scheduler(optimizer, total=10, warmup=2)
        trainer = Trainer(bert, arguments, train_dataset=rows, optimizers=pair)
        trainer.train(checkpoint)
        return [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]

    with no_warning():
        assert train() == train("output/checkpoint-4") == pytest.approx(WARMED_COSINE)
    assert used == pytest.approx(WARMED_COSINE + WARMED_COSINE[4:])


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_find_lr_with_a_schedule_free_class(name):
    torch.manual_seed(0)
    kind = getattr(import_module("schedulefree"), name)
    result = find_lr(nn.Linear(8, 2), loader(16, 32), optimizer=kind, device="cpu")
    assert result.error is None and result.suggestion > 1e-2


def test_a_used_schedule_free_optimizer_comes_back_in_its_mode_with_its_weights():
    from schedulefree import AdamWScheduleFree

    net = nn.Linear(8, 2)
    optimizer = AdamWScheduleFree(net.parameters(), 0.1)
    optimizer.train()
    for inputs, _ in loader(3):
        net(inputs).square().mean().backward()
        optimizer.step()
    optimizer.eval()
    before = digest([net.state_dict(), optimizer.state_dict()])
    result = find_lr(net, loader(16, 32), optimizer=optimizer, device="cpu")
    assert min(result.losses) < result.losses[0] / 2  # the test has really trained
    assert digest([net.state_dict(), optimizer.state_dict()]) == before


def test_validation_sees_a_schedule_free_optimizers_averaged_weights():
    from schedulefree import SGDScheduleFree

    class Validates(Model):
        def validation_step(self, batch, batch_idx):
            return self.loss(batch)

    model = Validates(SGDScheduleFree)
    twin, test = (
        copy.deepcopy(model),
        LRRangeTestCallback(0.1, 1, 4, trials=0, loss_source="validation", stop_after=True),
    )
    fit(model, test, loader(4), loader(1))
    optimizer, expected = twin.configure_optimizers(), []
    for rate, batch in zip(test.result.lrs, loader(4), strict=True):
        optimizer.train()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        twin.loss(batch).backward()
        optimizer.step()
        optimizer.eval()
        expected.append(twin.loss(next(iter(loader(1)))).item())
    assert test.result.losses == pytest.approx(expected, rel=1e-5)


def _prepared():
    from accelerate import Accelerator

    os.environ["RANK"] = os.environ["LOCAL_RANK"]
    model, accelerator = Model(), Accelerator(cpu=True)
    optimizer = model.configure_optimizers()
    net, optimizer, scheduler = accelerator.prepare(model.net, optimizer, make_scheduler(optimizer, total=10))
    with our_warnings() as texts:
        for inputs, _ in loader(4):
            accelerator.backward(net(inputs).mean())
            optimizer.step()
            scheduler.step()
    return [text.partition(",")[0] for text in texts]


def test_a_scheduler_that_accelerate_steps_for_each_process_is_told():
    assert on_ranks(2, _prepared) == [["The scheduler is stepped 2 times for each update"]] * 2


def test_prodigys_real_rate_is_logged():
    from prodigyopt import Prodigy

    class Notes(Model):
        def on_before_optimizer_step(self, optimizer):
            expected.append(optimizer.param_groups[0]["d"] * cosine(self.global_step, 10))

    expected, logger, other = [], CSVLogger("prodigy"), CSVLogger("adafactor")
    fit(Notes(Prodigy), LRScheduleCallback(), logger=logger, log_every_n_steps=1)
    fit(Model(torch.optim.Adafactor), LRScheduleCallback(), logger=other, log_every_n_steps=1)
    assert [value for _, value in column(logger, "lr_schedule/effective_lr")] == pytest.approx(
        expected, rel=1e-6, abs=0
    )
    assert "effective_lr" not in Path(other.log_dir, "metrics.csv").read_text()
