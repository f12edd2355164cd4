"""Training set-ups of every kind, and a digest of all that a fit leaves behind."""

import copy
import hashlib
import random
import shutil
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler as sched
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback, Plateau
from tests.helpers import X, Y, fit, loader
from tests.package import CombinedLoader, CSVLogger, MixedPrecision, pl
from tests.package import callbacks as cb

CALLS = []  # out of a restore's reach, so it shows that a test ran
SHORT = {"min_lr": 1e-4, "max_lr": 1.0, "num_steps": 20, "trials": 2, "trial_steps": 4}


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lr = 0.01
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def step(self, batch, batch_idx):
        return self.loss(batch)

    def training_step(self, batch, batch_idx):
        self.count_call()
        return self.step(batch, batch_idx)

    @torch.compiler.disable
    def count_call(self):
        CALLS.append(self.trainer.optimizers[0].param_groups[0]["lr"])

    def validation_step(self, batch, batch_idx):
        self.record("val_loss", self.loss(batch), sync_dist=True)

    @torch.compiler.disable
    def record(self, *args, **kwargs):
        self.log(*args, batch_size=8, **kwargs)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)

    def extra(self):
        """State outside `state_dict`."""


@dataclass(slots=True)
class Tally:
    count: int = 0


class Untidy(Net):
    """Keeps state in every sort of place."""

    def __init__(self):
        super().__init__()
        self.tally, self.recent, self.by_label = Tally(), deque(maxlen=5), defaultdict(list)
        self.ordered, self.seen, self.array, self.bank = OrderedDict(a=0, b=0), set(), np.zeros(3), torch.zeros(4)
        self.generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator()]
        self.teacher = [copy.deepcopy(self.net).requires_grad_(False)]
        self.register_buffer("positions", torch.arange(4.0).expand(3, 4), persistent=False)
        self.register_buffer("links", torch.eye(3).to_sparse(), persistent=False)
        self.mean, self.all_losses = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.records = [(index, "text") for index in range(50_000)]
        self.alias = self.bank

    def on_train_epoch_start(self):
        self.outputs = []

    def step(self, batch, batch_idx):
        python, numpy, legacy, generator = self.generators
        noise = python.random() + numpy.random() + legacy.rand() + random.random() + np.random.rand()
        loss = self.loss(batch) * (1 + (noise + torch.rand((), generator=generator) + self.tally.count) / 1000)
        loss = loss + 0.01 * self.trainer.callback_metrics.get("loss", 0) * self.net[0].bias.sum()
        self.tally.count += 1
        self.recent.append(loss.item())
        self.by_label[int(batch[1][0])].append(self.global_step)
        self.ordered.move_to_end(next(iter(self.ordered)))
        self.seen.add(len(self.seen))
        self.array += 1
        self.alias += 1
        self.links.mul_(1.01)
        self.outputs.append(batch_idx)
        self.mean(loss.detach())
        self.all_losses.update(loss.detach())
        self.log("mean", self.mean, on_epoch=True)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.logger.log_metrics({"direct": batch_idx}, self.global_step)
        if not hasattr(self, "born"):
            self.born = self.net[0].weight.register_hook(lambda grad: grad / 2)
        self.net[3].train(self.tally.count % 2 == 0)
        self.net[4].bias.requires_grad_(self.tally.count < 10)
        return loss

    def on_train_batch_end(self, *_):
        for mine, theirs in zip(self.teacher[0].parameters(), self.net.parameters(), strict=True):
            mine.data = 0.9 * mine.data + 0.1 * theirs.data

    def extra(self):
        containers = [self.tally, list(self.recent), self.by_label, list(self.ordered), sorted(self.seen), self.outputs]
        return [containers, self.array, self.bank, self.links, self.teacher[0].state_dict(), self.all_losses.compute()]


class ChangesItsBatch(Net):
    def step(self, batch, batch_idx):
        return self.loss((batch[0].mul_(1.1), batch[1]))


class Gan(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.generator = False, nn.Linear(4, 8)

    def step(self, batch, batch_idx):
        for optimizer, label, name in zip(self.optimizers(), (0, 1), ("d_loss", "g_loss"), strict=True):
            self.toggle_optimizer(optimizer)
            mixed = torch.cat([batch[0] + 2, self.generator(torch.randn(8, 4))])
            loss = self.loss((mixed, torch.tensor([1] * 8 + [label] * 8)))
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.log(name, loss, on_step=label == 0, on_epoch=label == 1)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), self.lr) for part in (self.net, self.generator)]
        return optimizers, [sched.OneCycleLR(optimizers[1], self.lr, 24)]


class Lbfgs(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), self.lr, max_iter=2)


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.net[0], self.net[1] = nn.LazyLinear(16), nn.LazyBatchNorm1d()


class OwnPlateau(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": sched.ReduceLROnPlateau(optimizer, threshold=0.9, patience=0), "monitor": "val_loss"}
        ]


class SkipsSome(Net):
    def step(self, batch, batch_idx):
        return None if batch_idx % 3 == 0 else {"loss": self.loss(batch)}


class TakesIterator(Net):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        return super().training_step(batch, batch_idx)


class TwoLoaders(Net):
    def step(self, batch, batch_idx):
        return self.loss(batch["a"]) + self.loss(batch["b"])


class OddHparams(Net):
    def __init__(self, where=Path("data"), activation=nn.Tanh()):  # noqa: B008
        super().__init__()
        self.save_hyperparameters(logger=False)


class StepsTheSchedule(Net):
    def on_train_batch_end(self, *_):
        next(callback for callback in self.trainer.callbacks if isinstance(callback, LRScheduleCallback)).step()


class Augmented(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return X[index] + 0.1 * (torch.randn(8) + self.generator.random() + random.random()), Y[index]


class Shuffled(IterableDataset):
    def __iter__(self):
        return ((X[index] + 0.1 * torch.randn(8), Y[index]) for index in torch.randperm(64))


def once(batches=16):
    return (batch for batch in list(loader(batches)))


class HoldsAGenerator(IterableDataset):
    def __init__(self):
        self.rows = ((X[index], Y[index]) for index in range(128))

    def __iter__(self):
        yield from self.rows


def closes_over_a_generator():
    batches = once()

    class Stream:
        def __iter__(self):
            yield from batches

    return Stream()


class WrapsALoader:
    def __init__(self):
        self.inner, self.served = DataLoader(Augmented(), 8, True, num_workers=1, persistent_workers=True), 0

    def __len__(self):
        return 8

    def __iter__(self):
        for batch in self.inner:
            self.served += 1
            yield batch

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        vars(self).update(state)


class KeepsItsIterator(DataLoader):
    """As timm's `MultiEpochsDataLoader` does."""

    def __iter__(self):
        vars(self).setdefault("stream", (batch for _ in range(9) for batch in DataLoader.__iter__(self)))
        for _ in range(len(self)):
            yield next(self.stream)


class ShufflesInPlace(torch.utils.data.Sampler):
    def __init__(self):
        self.indices = [index % 64 for index in range(140_000)]

    def __len__(self):
        return 64

    def __iter__(self):
        np.random.shuffle(self.indices)
        return iter(self.indices[:64])


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x - self.mean


class HidesItsState(Net):
    def __init__(self):
        super().__init__()
        script = getattr(torch.jit, "script", lambda module: module)  # which torch 2.16 lacks
        self.centre, self.bits, self.flags = script(RunningMean()), np.random.PCG64(0), bytearray(1)
        self.net[0].bias.average = torch.zeros(16)

    def step(self, batch, batch_idx):
        assert any(isinstance(logger, CSVLogger) and logger.root_dir for logger in self.loggers)
        self.net[0].bias.average.lerp_(self.net[0].bias.detach(), 0.1)
        self.flags[0] += 1
        return self.loss((self.centre(batch[0]), batch[1])) * (1 + self.bits.random_raw() % 2)

    def extra(self):
        return self.net[0].bias.average, self.flags


class CountsHooks(pl.Callback):
    def __init__(self):
        self.counts = defaultdict(int)

    def on_fit_start(self, trainer, module):
        trainer.optimizers[0].register_step_post_hook(lambda *_: self.note("torch"))

    def on_after_backward(self, *_):
        self.note("backward")

    def on_train_batch_end(self, *_):
        self.note("batch")

    def on_validation_batch_end(self, *_):
        self.note("validation")

    def note(self, name):
        self.counts[name] += 1

    def state_dict(self):
        return dict(self.counts)


@dataclass
class Scenario:
    model: object = Net
    data: object = lambda: loader(8, shuffle=True)
    callbacks: object = list
    trainer: object = dict
    test: dict = field(default_factory=dict)


def options(**values):
    return lambda: dict(values)


def scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=3))]}


def workers(**values):
    return lambda: DataLoader(Augmented(), 8, True, **values)


SCENARIOS = {
    "plain": Scenario(),
    "state of every sort": Scenario(Untidy),
    "state of every sort, in a folder": Scenario(Untidy, test={"checkpoint_dir": "scratch"}),
    "state of every sort, in a later epoch": Scenario(Untidy, test={"at_epochs": [0, 1]}),
    "state on tensors and in TorchScript": Scenario(HidesItsState),
    "a loader that keeps its iterator": Scenario(data=lambda: KeepsItsIterator(loader(8).dataset, 8)),
    "a large sampler": Scenario(data=lambda: DataLoader(loader(8).dataset, 8, sampler=ShufflesInPlace())),
    "a loader's own generator": Scenario(data=lambda: loader(8, shuffle=True, generator=torch.Generator())),
    "augmentation": Scenario(data=workers()),
    "workers": Scenario(data=workers(num_workers=1)),
    "persistent workers": Scenario(data=workers(num_workers=1, persistent_workers=True), test={"at_epochs": [0, 1]}),
    "a stateful wrapper of persistent workers": Scenario(data=WrapsALoader),
    "no length": Scenario(data=lambda: DataLoader(Shuffled(), 8)),
    "a generator": Scenario(data=once, trainer=options(max_epochs=1)),
    "a generator that lasts for several epochs": Scenario(data=once, trainer=options(limit_train_batches=8)),
    "a dataset that holds a generator": Scenario(data=lambda: DataLoader(HoldsAGenerator(), 8)),
    "a closure over a generator": Scenario(data=closes_over_a_generator, trainer=options(max_epochs=1)),
    "a list of batches that the step changes": Scenario(ChangesItsBatch, lambda: DataLoader(list(loader(8)), None)),
    "two loaders, one of them one-shot": Scenario(
        TwoLoaders, lambda: CombinedLoader({"a": workers()(), "b": once()}, "min_size")
    ),
    "another loader": Scenario(test={"dataloader": loader(4, 16, shuffle=True), "momentum": 0}),
    "validation loss": Scenario(callbacks=lambda: [CountsHooks()], test={"loss_source": "validation"}),
    "accumulation and clipping": Scenario(trainer=options(accumulate_grad_batches=3, gradient_clip_val=0.1)),
    "changing accumulation": Scenario(callbacks=lambda: [cb.GradientAccumulationScheduler({0: 2, 1: 1})]),
    "bf16": Scenario(trainer=options(precision="bf16-mixed")),
    "double": Scenario(trainer=options(precision="64-true"), test={"checkpoint_dir": "scratch"}),
    "a scaler": Scenario(trainer=scaler),
    "a GAN": Scenario(Gan, test={"monitor": "d_loss"}),
    "a GAN's generator": Scenario(Gan, test={"monitor": "g_loss", "optimizer_idx": 1}),
    "LBFGS": Scenario(Lbfgs),
    "lazy modules": Scenario(Lazy),
    "compiled": Scenario(lambda: torch.compile(Net(), backend="eager")),
    "the module's scheduler": Scenario(OwnPlateau),
    "steps that return None": Scenario(SkipsSome),
    "dataloader_iter": Scenario(TakesIterator),
    "hparams with a path and a module": Scenario(OddHparams),
    "callbacks with state": Scenario(
        callbacks=lambda: [CountsHooks(), cb.EarlyStopping("val_loss", 9, 1), cb.LearningRateMonitor("step")],
        trainer=options(max_epochs=4, num_sanity_val_steps=2),
    ),
    "SWA": Scenario(callbacks=lambda: [cb.StochasticWeightAveraging(0.01, 1, device=None)]),
    "a profiler and a progress bar": Scenario(trainer=options(profiler="simple", enable_progress_bar=True)),
    "our schedule": Scenario(
        callbacks=lambda: [LRScheduleCallback(warmup=3, momentum=(0.9, 0.8), plateau=Plateau("val_loss", patience=0))]
    ),
    "our schedule, stepped by hand": Scenario(
        StepsTheSchedule,
        callbacks=lambda: [LRScheduleCallback(lr_scheduler=sched.OneCycleLR, interval="manual", total=16)],
    ),
}


def digest(value):
    if isinstance(value, torch.Tensor):
        value = value.to_local() if hasattr(value, "to_local") else value
        return hashlib.sha1(value.detach().cpu().to_dense().double().numpy().tobytes()).hexdigest()
    if isinstance(value, dict):
        return {str(key): digest(item) for key, item in value.items() if "RangeTest" not in str(key)}
    if isinstance(value, (list, tuple, np.ndarray)):
        return [digest(item) for item in value]
    return repr(value)


class Digest(pl.Callback):
    def on_train_end(self, trainer, module):
        self.value = digest(
            {
                "weights": module.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
                "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
                "scaler": trainer.precision_plugin.state_dict(),
                "metrics": [trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics],
                "callbacks": {callback.state_key: callback.state_dict() for callback in trainer.callbacks},
                "attributes": [module.extra(), [(part.training, type(part).__name__) for part in module.modules()]],
                "progress": trainer.fit_loop.state_dict(),
                "generators": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
                "cuda": torch.cuda.get_rng_state_all() if module.device.type == "cuda" else None,
            }
        )


class Rows(CSVLogger):
    def __init__(self):
        super().__init__("logs", version=0)
        self._rows = []

    def log_metrics(self, metrics, step=None):
        self._rows += [(step, metrics)] * (not any("lr_range_test" in name for name in metrics))
        super().log_metrics(metrics, step)


def trace(scenario, test=None, order=1):
    """All that a seeded fit leaves behind, and the training steps that it took."""
    pl.seed_everything(0)
    CALLS.clear()
    recorder, logger = Digest(), Rows()
    callbacks = [*scenario.callbacks(), *([test] if test else [])][::order]
    callbacks += [recorder, cb.ModelCheckpoint("ckpt", monitor="val_loss")]
    values = {"max_epochs": 2, "logger": logger, "log_every_n_steps": 1, **scenario.trainer()}
    trainer = fit(scenario.model(), callbacks, scenario.data(), loader(3), **values)
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        shutil.rmtree("ckpt")
    return recorder.value | {"rows": repr(logger._rows)}, len(CALLS)


def differences(scenario, order=1):
    """The parts of the state in which a fit with a range test differs from one without."""
    test = LRRangeTestCallback(**SHORT | scenario.test)
    (without, steps), (found, steps_with_test) = trace(scenario), trace(scenario, test, order)
    assert steps_with_test >= steps + len(test.result.lrs) and len(test.result.lrs) >= 10
    return [name for name in without if without[name] != found[name]], test.result
