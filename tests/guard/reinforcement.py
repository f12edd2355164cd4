"""Reinforcement learning on a cart pole. Each module works, though its loss is no measure of its progress."""

import copy
import itertools

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

from tests.package import pl

LONGEST_EPISODE, DISCOUNT = 200, 0.99


class CartPoles:
    """Several cart poles at once, with the equations of Barto, Sutton and Anderson (1983)."""

    def __init__(self, count, seed):
        self.random = np.random.default_rng(seed)
        self.state, self.age = self.random.uniform(-0.05, 0.05, (count, 4)), np.zeros(count)

    def observe(self):
        return torch.tensor(self.state, dtype=torch.float32)

    def step(self, actions):
        """(the next observations, which poles fell, which episodes ended). An episode that ended starts again."""
        _, speed, angle, spin = self.state.T
        push = (20 * actions.numpy() - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (2 / 3 - np.cos(angle) ** 2 / 22)
        self.state = self.state + 0.02 * np.column_stack([speed, push - turn * np.cos(angle) / 22, spin, turn])
        self.age += 1
        following, fell = self.observe(), (abs(self.state[:, 0]) > 2.4) | (abs(self.state[:, 2]) > 0.2095)
        ended = fell | (self.age >= LONGEST_EPISODE)
        self.state[ended], self.age[ended] = self.random.uniform(-0.05, 0.05, (ended.sum(), 4)), 0
        return following, torch.tensor(fell), torch.tensor(ended)


def mlp(outputs, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(4, 64), activation(), nn.Linear(64, outputs))


@torch.no_grad()
def episodes(choose, count, seed):
    """(observations, actions, whether the episode is still on) of whole episodes, each by time and episode."""
    poles, is_on, steps = CartPoles(count, seed), torch.ones(count, dtype=torch.bool), []
    while is_on.any():
        seen = poles.observe()
        steps.append((seen, actions := choose(seen), is_on))
        is_on = is_on & ~poles.step(actions)[2]
    return [torch.stack(part) for part in zip(*steps, strict=True)]


def discounted(rewards, goes_on, last):
    returns = []
    for reward, continues in zip(rewards.flip(0), goes_on.flip(0), strict=True):
        returns.append(last := reward + DISCOUNT * continues * last)
    return torch.stack(returns[::-1])


class Agent(pl.LightningModule):
    """`collect` runs in the loader, or with `acts_in_the_step` in `training_step`, as in Lightning's own examples."""

    def __init__(self, seed, lr, updates, acts_in_the_step):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.lr, self.updates, self.acts_in_the_step = seed, lr, updates, acts_in_the_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def train_dataloader(self):
        return (torch.zeros(1) if self.acts_in_the_step else self.collect() for _ in itertools.count())

    def training_step(self, batch, batch_idx):
        return self.loss(*(self.collect() if self.acts_in_the_step else batch))

    def act(self, seen):
        return torch.multinomial(self.net(seen).softmax(-1), 1)[:, 0]

    def score(self):
        """The mean length of an episode."""
        torch.manual_seed(0)
        return float(episodes(self.act, 32, 999)[2].sum() / 32)


class Reinforce(Agent):
    """With raw returns, so the loss grows as the policy improves. With `least_length`, most episodes get no reward."""

    def __init__(self, seed, lr=3e-3, updates=300, acts_in_the_step=False, count=4, reduce=torch.mean, least_length=0):
        super().__init__(seed, lr, updates, acts_in_the_step)
        self.net, self.count, self.reduce, self.least_length = mlp(2), count, reduce, least_length

    def collect(self):
        seen, actions, is_on = episodes(self.act, self.count, int(torch.randint(2**31, ())))
        returns = discounted(is_on.float() * (is_on.sum(0) >= self.least_length), is_on, 0)
        return seen[is_on], actions[is_on], returns[is_on]

    def loss(self, seen, actions, returns):
        return self.reduce(functional.cross_entropy(self.net(seen), actions, reduction="none") * returns)


class ActorCritic(Agent):
    """A2C, or PPO if each rollout is `reused`. The critic's loss grows with the returns."""

    def __init__(self, seed, lr=3e-3, updates=800, acts_in_the_step=True, reused=1):
        super().__init__(seed, lr, updates, acts_in_the_step)
        self.net, self.critic = mlp(2, nn.Tanh), mlp(1, nn.Tanh)
        self.poles, self.reused, self.calls = CartPoles(16, seed), reused, 0

    @torch.no_grad()
    def collect(self):
        if self.calls % self.reused == 0:
            steps = []
            for _ in range(8 * self.reused):
                seen = self.poles.observe()
                steps.append((seen, actions := self.act(seen), self.poles.step(actions)[1]))
            seen, actions, fell = (torch.stack(part) for part in zip(*steps, strict=True))
            returns = discounted(torch.ones(fell.shape), ~fell, self.critic(self.poles.observe())[:, 0])
            chosen = Categorical(logits=self.net(seen)).log_prob(actions)
            self.rollout = seen, actions, returns, chosen, returns - self.critic(seen)[..., 0]
        self.calls += 1
        return self.rollout

    def loss(self, seen, actions, returns, chosen, advantages):
        ratio = (Categorical(logits=self.net(seen)).log_prob(actions) - chosen).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        return functional.mse_loss(self.critic(seen)[..., 0], returns) / 2 - gain


class Dqn(Agent):
    """Every `period` updates, the target network moves by the share `pull` towards the trained one."""

    def __init__(self, seed, lr=1e-3, updates=2000, acts_in_the_step=True, period=50, pull=1.0, error=nn.MSELoss):
        super().__init__(seed, lr, updates, acts_in_the_step)
        self.net = nn.Sequential(mlp(64), nn.ReLU(), nn.Linear(64, 2))
        self.target, self.period, self.pull, self.error = copy.deepcopy(self.net), period, pull, error()
        self.poles, self.replay, self.filled = CartPoles(4, seed), torch.zeros(4 * updates + 400, 10), 0

    def act(self, seen):
        return self.net(seen).argmax(-1)

    @torch.no_grad()
    def collect(self):
        seen, explores = self.poles.observe(), torch.rand(4) < max(0.05, 1 - self.filled / 3000)
        actions = torch.where(explores, torch.randint(2, (4,)), self.act(seen))
        following, fell, _ = self.poles.step(actions)
        self.replay[self.filled : self.filled + 4] = torch.column_stack([seen, following, actions, fell])
        self.filled += 4
        rows = self.replay[torch.randint(self.filled, (64,))]
        return rows[:, :4], rows[:, 4:8], rows[:, 8].long(), rows[:, 9]

    def loss(self, seen, following, actions, fell):
        with torch.no_grad():
            wanted = 1 + DISCOUNT * (1 - fell) * self.target(following).amax(1)
        return self.error(self.net(seen).gather(1, actions[:, None])[:, 0], wanted)

    def on_train_batch_end(self, *_):
        if self.global_step % self.period == 0:
            for old, new in zip(self.target.parameters(), self.net.parameters(), strict=True):
                old.data.lerp_(new.data, self.pull)
