"""Runs that work, though their loss rises or leaps. Every third is set aside: nothing may be tuned on it."""

import copy
from functools import cache, partial
from itertools import pairwise

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional

from lightning_lrsched import ValueScheduleCallback
from lightning_lrsched.schedules import Piecewise
from tests.benchmarks.suggestion import datasets
from tests.guard.reinforcement import ActorCritic, Dqn, Reinforce


@cache
def digits():
    """(training, validation)."""
    x, y = datasets.digits()
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return (x[order[450:]], y[order[450:]]), (x[order[:450]], y[order[:450]])


def mlp(*widths, norm=nn.Identity):
    hidden = [(nn.Linear(*pair), norm(pair[1]), nn.ReLU()) for pair in pairwise(widths[:-1])]
    return nn.Sequential(*(layer for block in hidden for layer in block), nn.Linear(*widths[-2:]))


class Digits(pl.LightningModule):
    """A classifier, in epochs of 168 updates. Its score is the validation accuracy, in percent."""

    updates, lr, optimizer = 840, 3e-3, torch.optim.Adam

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.net, self.generator = mlp(64, 64, 64, 10), torch.Generator().manual_seed(seed)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), self.lr)

    def epoch(self):
        return torch.randint(1347, (168, 32), generator=self.generator)

    def train_dataloader(self):
        module = self

        class Batches:
            def __iter__(self):
                return ([part[rows] for part in digits()[0]] for rows in module.epoch())

        return Batches()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def layers(self):
        return [layer for layer in self.net if isinstance(layer, nn.Linear)]

    @torch.no_grad()
    def score(self):
        x, y = digits()[1]
        return 100 * float((self.eval()(x).argmax(1) == y).float().mean())


class Pruned(Digits):
    def configure_callbacks(self):
        return pl.callbacks.ModelPruning("l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False)


class Masked(Digits):
    def __init__(self, seed):
        super().__init__(seed)
        self.register_buffer("mask", torch.ones(64))

    def forward(self, x):
        return self.net[3:](self.net[:3](x) * self.mask)

    def on_train_batch_start(self, *_):
        if self.global_step == 300:
            self.mask[6:] = 0


class PrunedByHand(Digits):
    masks = ()

    def on_train_batch_end(self, *_):
        if self.global_step == 410:
            self.masks = [layer.weight.abs() > layer.weight.abs().quantile(0.93) for layer in self.layers()]
        for layer, mask in zip(self.layers(), self.masks, strict=False):
            layer.weight.data *= mask


class Reset(Digits):
    def on_train_batch_start(self, *_):
        for layer in self.layers() if self.global_step == 400 else ():
            layer.reset_parameters()


class ResetHead(Digits):
    lr, optimizer = 0.03, partial(torch.optim.SGD, momentum=0.9)

    def training_step(self, batch, batch_idx):
        if self.global_step % 213 == 0:
            self.net[-1].weight.data.normal_(0, 0.05)
        return super().training_step(batch, batch_idx)


class ShrunkAndPerturbed(Digits):
    def on_train_epoch_start(self):
        for weight in self.parameters() if self.current_epoch else ():
            weight.data = 0.2 * weight.data + 0.03 * torch.randn_like(weight)


class Sorted(Digits):
    updates, lr = 1680, 3e-4

    def epoch(self):
        return digits()[0][1].argsort()[:1344].view(168, 8)


class SortedUnderMomentum(Sorted):
    updates, lr, optimizer = 3360, 0.001, partial(torch.optim.SGD, momentum=0.9)


class NewClasses(Digits):
    def epoch(self):
        known = (digits()[0][1] < 2 * self.current_epoch + 2).nonzero()[:, 0]
        return known[torch.randint(len(known), (168, 32), generator=self.generator)]


class ShuffledPixels(Digits):
    def forward(self, x):
        return self.net(x[:, torch.randperm(64, generator=torch.Generator().manual_seed(self.global_step // 300))])


class RareClass(Digits):
    """Whether a digit is a 9, of which every 150th batch has some. The score is the AUC, in percent."""

    updates = 3000

    def training_step(self, batch, batch_idx):
        x, y = batch
        is_shown = (y != 9) | (self.global_step % 150 == 149)
        return functional.cross_entropy(self(x[is_shown]), (y[is_shown] == 9).long(), torch.tensor([1.0] + [30] * 9))

    @torch.no_grad()
    def score(self):
        x, y = digits()[1]
        evidence = self(x)[:, 1] - self(x)[:, 0]
        return 100 * float((evidence[y == 9, None] > evidence[y != 9]).float().mean())


class Rescaled(Digits):
    def forward(self, x):
        return self.net(x * 16 - 8 if self.global_step >= 350 else x)


class SecondTerm(Digits):
    """A reconstruction loss, which is far the larger, is switched on half way."""

    def __init__(self, seed):
        super().__init__(seed)
        self.decoder = nn.Linear(64, 64)
        self.register_buffer("weight", torch.tensor(0.0))

    def configure_callbacks(self):
        return ValueScheduleCallback("weight", Piecewise(at=[0, "50%"], levels=[0, 100]))

    def training_step(self, batch, batch_idx):
        error = functional.mse_loss(self.decoder(self.net[:3](batch[0])), batch[0])
        return super().training_step(batch, batch_idx) + self.weight * error


class Adversary(Digits):
    """A gradient reversal, switched on by hand, hides from a second head whether the image was inverted."""

    def __init__(self, seed):
        super().__init__(seed)
        self.adversary = mlp(64, 32, 2)
        self.register_buffer("weight", torch.tensor(0.0))

    def training_step(self, batch, batch_idx):
        self.weight.fill_(self.global_step >= 250)
        features = self.net[:-1](torch.cat([batch[0], 1 - batch[0]]))
        reversed_ = features.detach() - self.weight * (features - features.detach())
        domain = functional.cross_entropy(self.adversary(reversed_), torch.arange(2).repeat_interleave(32))
        return functional.cross_entropy(self.net[-1](features[:32]), batch[1]) + domain


class LazyPenalty(Digits):
    """From update 300 on, every 16th update has a penalty on the input's gradient, 16 times as strong."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step([batch[0].requires_grad_(), batch[1]], batch_idx)
        if self.global_step < 300 or self.global_step % 16:
            return loss
        (slope,) = torch.autograd.grad(self(batch[0]).amax(1).sum(), batch[0], create_graph=True)
        return loss + 16 * 0.01 * slope.square().sum(1).mean()


class Siamese(Digits):
    """SimSiam, or BYOL with a `pull` below 1. The score is the accuracy of the nearest neighbour."""

    def __init__(self, seed, pull=1.0):
        super().__init__(seed)
        self.net, self.predictor = mlp(64, 128, 32, norm=nn.BatchNorm1d), mlp(32, 16, 32, norm=nn.BatchNorm1d)
        self.teacher, self.pull = copy.deepcopy(self.net).requires_grad_(False), pull

    def training_step(self, batch, batch_idx):
        first, second = (functional.dropout(batch[0], 0.2) + 0.1 * torch.randn_like(batch[0]) for _ in range(2))
        target = (self.net if self.pull == 1 else self.teacher)(second).detach()
        return 1 - functional.cosine_similarity(self.predictor(self.net(first)), target).mean()

    def on_train_batch_end(self, *_):
        for old, new in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            old.lerp_(new.detach(), self.pull)

    @torch.no_grad()
    def score(self):
        (known, labels), (x, y) = digits()
        nearest = torch.cdist(self.eval()(x), self(known)).argmin(1)
        return 100 * float((labels[nearest] == y).float().mean())


JOBS = {
    "DQN, target copied every 50 updates": Dqn,
    "REINFORCE, raw returns": Reinforce,
    "PPO": partial(ActorCritic, acts_in_the_step=False, reused=8),
    "REINFORCE, acting in the step": partial(Reinforce, acts_in_the_step=True, count=1, reduce=torch.sum),
    "A2C, acting in the step": ActorCritic,
    "DQN, Huber loss": partial(Dqn, period=100, error=nn.HuberLoss),
    "DQN, averaged target": partial(Dqn, period=1, pull=0.02),
    "REINFORCE, sparse rewards": partial(Reinforce, lr=0.01, count=1, updates=500, least_length=60),
    "PPO, acting in the step": partial(ActorCritic, lr=0.01, reused=4),
    "`ModelPruning`": Pruned,
    "A mask in a buffer": Masked,
    "Pruning through `.data`": PrunedByHand,
    "A reset of all layers": Reset,
    "Resets of the head": ResetHead,
    "Shrink and perturb": ShrunkAndPerturbed,
    "Data sorted by class": Sorted,
    "New classes in each epoch": NewClasses,
    "Sorted data under momentum": SortedUnderMomentum,
    "Pixels shuffled anew": ShuffledPixels,
    "A rare class": RareClass,
    "Inputs on another scale": Rescaled,
    "A term switched on by a schedule": SecondTerm,
    "An adversary switched on": Adversary,
    "A penalty on every 16th update": LazyPenalty,
    "SimSiam": Siamese,
    "BYOL": partial(Siamese, pull=0.01),
    "BYOL, slow teacher": partial(Siamese, pull=0.002),
}
SET_ASIDE = list(JOBS)[2::3]
