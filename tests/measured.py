"""Batches of uneven length, a clock in the test's hands, and a module that records what each update had before it."""

import time
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from tests.helpers import Model
from tests.package import pl


def texts(batches, rows=2, seed=0):
    """Each batch is padded to a length of its own. The labels come first, so that `input_ids` has to be looked for."""
    lengths = torch.randint(3, 12, (batches,), generator=torch.Generator().manual_seed(seed)).tolist()
    return Batches({"labels": torch.zeros(rows, 1), "input_ids": torch.ones(rows, n).long()} for n in lengths)


class Batches:
    """Lightning would take a list for several loaders, and would give a `DataLoader` its own sampler."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (dict(batch) for batch in self.batches)


class Time:
    now = 1000.0

    @classmethod
    @contextmanager
    def stopped(cls):
        """Only a `Reader` moves it."""
        with mock.patch.object(time, "monotonic", lambda: cls.now):
            yield


class Reader(Model):
    """`before` has the samples, tokens and seconds of this rank that came before each update."""

    def __init__(self, *args, seconds=lambda batch_idx: 1.0, **options):
        super().__init__(*args, **options)
        self.seconds, self.before = seconds, []
        self.total, self.at_last_update = dict.fromkeys(("samples", "tokens", "s"), 0), None

    def training_step(self, batch, batch_idx):
        ids, seconds = batch.pop("input_ids"), self.seconds(batch_idx)
        self.at_last_update = self.at_last_update or dict(self.total)
        Time.now += seconds
        for unit, amount in {"samples": len(ids), "tokens": ids.numel(), "s": seconds}.items():
            self.total[unit] += amount
        return self.net(torch.ones(8)).square().mean() * 1e-3

    def note(self, optimizer, *_):
        super().note(optimizer)
        self.before.append(self.at_last_update)
        self.at_last_update = None

    def used_before(self, unit, earlier=0):
        return [earlier + counts[unit] for counts in self.before]


class Pair(pl.LightningModule):
    """A matrix optimizer beside AdamW, on one loss. `used` has both rates of each batch."""

    def __init__(self, lr=0.02, other_lr=0.002):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        self.rates, self.used = (lr, other_lr), []

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.zero_grad()
        self.manual_backward(loss)
        self.record([float(optimizer.param_groups[0]["lr"]) for optimizer in self.optimizers()])
        for optimizer in self.optimizers():
            optimizer.step()
        return loss

    def record(self, rates):
        self.used.append(rates)

    def configure_optimizers(self):
        muon = getattr(torch.optim, "Muon", torch.optim.SGD)  # it came with torch 2.9
        others = [self.net[0].bias, *self.net[2].parameters()]
        return muon([self.net[0].weight], lr=self.rates[0]), torch.optim.AdamW(others, lr=self.rates[1])

    def lrs(self, index):
        return [rates[index] for rates in self.used]


class At(pl.Callback):
    """Calls `action(trainer)` once, in `hook`, when that many updates have been made."""

    def __init__(self, updates, action, hook="on_train_batch_start"):
        def once(trainer, *_):
            if trainer.global_step == updates and not self.has_acted:
                self.has_acted = True
                action(trainer)

        self.has_acted = False
        setattr(self, hook, once)
