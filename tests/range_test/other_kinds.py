"""Jobs whose loss is a poor guide to the rate. Each is configured at a rate that works, and has a score of its own.

A higher score is better. Nothing in the range test may be tuned on the jobs that are set aside.
"""

import copy
import itertools
from functools import cache, partial
from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from tests.guard.reinforcement import ActorCritic, Dqn, Reinforce
from tests.package import pl

MOMENTUM = partial(torch.optim.SGD, momentum=0.9)


def mlp(*widths, norm=nn.Identity):
    hidden = [(nn.Linear(*pair), norm(pair[1]), nn.ReLU()) for pair in pairwise(widths[:-1])]
    return nn.Sequential(*(layer for block in hidden for layer in block), nn.Linear(*widths[-2:]))


@cache
def digits():
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return x[order].float() / 16, y[order]


class Job(pl.LightningModule):
    updates = 1000

    def __init__(self, seed, lr, optimizer):
        super().__init__()
        torch.manual_seed(seed)
        self.lr, self.optimizer = lr, optimizer

    def configure_optimizers(self):
        return self.optimizer([weight for weight in self.parameters() if weight.requires_grad], self.lr)


class RandomRows:
    def __init__(self, *tensors, batch_size=64):
        self.tensors, self.batch_size = tensors, batch_size

    def __iter__(self):
        for _ in itertools.count():
            rows = torch.randint(len(self.tensors[0]), (self.batch_size,))
            yield [tensor[rows] for tensor in self.tensors]


class Byol(Job):
    """With `pull=1` it is SimSiam. The score is the accuracy of the nearest neighbour, in percent."""

    def __init__(self, seed, lr=1e-3, optimizer=torch.optim.AdamW, pull=0.01):
        super().__init__(seed, lr, optimizer)
        self.encoder = nn.Sequential(mlp(64, 128, 64, norm=nn.BatchNorm1d), nn.BatchNorm1d(64), nn.ReLU())
        self.student = nn.Sequential(self.encoder, mlp(64, 64, 32, norm=nn.BatchNorm1d))
        self.predictor = mlp(32, 64, 32, norm=nn.BatchNorm1d)
        self.teacher, self.pull = copy.deepcopy(self.student).requires_grad_(False), pull

    def train_dataloader(self):
        return RandomRows(digits()[0][450:])

    def training_step(self, batch, batch_idx):
        return self.loss(*(functional.dropout(batch[0], 0.2) + 0.1 * torch.randn_like(batch[0]) for _ in range(2)))

    def loss(self, first, second):
        return 2 - 2 * functional.cosine_similarity(self.predictor(self.student(first)), self.teacher(second)).mean()

    def on_train_batch_end(self, *_):
        for old, new in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            old.lerp_(new.detach(), self.pull)

    @torch.no_grad()
    def score(self):
        x, y = digits()
        features = functional.normalize(self.encoder.eval()(x))
        return 100 * float((y[450:][(features[:450] @ features[450:].T).argmax(1)] == y[:450]).float().mean())


class SimSiam(Byol):
    def __init__(self, seed, lr=0.01, optimizer=MOMENTUM):
        super().__init__(seed, lr, optimizer)
        self.teacher = None

    def loss(self, first, second):
        return -functional.cosine_similarity(self.predictor(self.student(first)), self.student(second).detach()).mean()

    def on_train_batch_end(self, *_):
        pass


class Dino(Byol):
    """The student predicts the teacher's centred and sharpened classes."""

    def __init__(self, seed, lr=1e-3):
        super().__init__(seed, lr)
        self.predictor = None
        self.register_buffer("centre", torch.zeros(32))

    def loss(self, first, second):
        logits = self.teacher(second)
        target = ((logits - self.centre) / 0.04).softmax(1)
        self.centre.lerp_(logits.mean(0), 0.1)
        return functional.cross_entropy(self.student(first) / 0.1, target)


class Forecast(Job):
    """The next of 24 readings that swing around `level`. The score is minus the error on later readings."""

    def __init__(self, seed, lr=0.01, optimizer=torch.optim.Adam, error=functional.l1_loss, level=300, raw=True):
        super().__init__(seed, lr, optimizer)
        self.net, self.error, hours = mlp(24, 16, 1), error, torch.arange(2000.0)
        noise = torch.randn(2000, generator=torch.Generator().manual_seed(0))
        swing = 40 * torch.sin(hours * torch.pi / 12) + 15 * torch.sin(hours * torch.pi / 84) + 3 * noise
        windows = (level + swing).unfold(0, 25, 1)
        self.x, self.y = windows[:, :-1] if raw else (windows[:, :-1] - level) / 30, windows[:, -1:]

    def train_dataloader(self):
        return RandomRows(self.x[:1500], self.y[:1500], batch_size=32)

    def training_step(self, batch, batch_idx):
        return self.error(self.net(batch[0]), batch[1])

    @torch.no_grad()
    def score(self):
        return -float(functional.l1_loss(self.net(self.x[1500:]), self.y[1500:]))


TUNING = {
    "BYOL, AdamW": Byol,
    "SimSiam, momentum": SimSiam,
    "REINFORCE": Reinforce,
    "A2C, acting in the step": ActorCritic,
    "DQN, target copied every 50 updates": Dqn,
    "DQN, acting in the loader": partial(Dqn, acts_in_the_step=False, period=200),
    "Unscaled inputs and targets, L1": Forecast,
    "Unscaled targets, L1": partial(Forecast, raw=False),
}
SET_ASIDE = {
    "BYOL, momentum": partial(Byol, lr=0.03, optimizer=MOMENTUM),
    "SimSiam, Adam": partial(SimSiam, lr=1e-3, optimizer=torch.optim.Adam),
    "DINO": Dino,
    "REINFORCE, acting in the step": partial(Reinforce, acts_in_the_step=True, count=1, reduce=torch.sum),
    "PPO": partial(ActorCritic, acts_in_the_step=False, reused=8),
    "PPO, acting in the step": partial(ActorCritic, lr=0.01, reused=4),
    "DQN, averaged target": partial(Dqn, period=1, pull=0.02),
    "DQN, Huber loss": partial(Dqn, period=100, error=nn.HuberLoss),
    "Unscaled inputs and targets, squared error": partial(Forecast, lr=1e-3, error=functional.mse_loss, level=1000),
    "Unscaled targets, squared error": partial(Forecast, error=functional.mse_loss, raw=False),
}
