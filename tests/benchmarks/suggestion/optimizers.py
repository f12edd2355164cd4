"""The benchmark's optimizers, each a function of (parameters, lr)."""

from functools import partial

import torch
from torch import optim

SGD = partial(optim.SGD, fused=True)
MOMENTUM = partial(SGD, momentum=0.9)
NESTEROV = partial(MOMENTUM, nesterov=True, weight_decay=5e-4)
DECAYED_MOMENTUM = partial(MOMENTUM, weight_decay=2e-3)
ADAMW = partial(optim.AdamW, fused=True)
DECAYED_ADAMW = partial(ADAMW, weight_decay=0.5)
RMSPROP = partial(optim.RMSprop, foreach=True)
ADADELTA = partial(optim.Adadelta, foreach=True)
ADAGRAD = partial(optim.Adagrad, fused=True)


class Lion(optim.Optimizer):
    """Chen et al. (2023): every weight moves by the rate, along the sign of a running average of its gradient."""

    def __init__(self, parameters, lr, betas=(0.9, 0.99)):
        super().__init__(parameters, {"lr": lr, "betas": betas})

    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                average = state["average"] if state else state.setdefault("average", torch.zeros_like(weight))
                weight.data.sub_(average.lerp(weight.grad, 1 - group["betas"][0]).sign_(), alpha=group["lr"])
                average.lerp_(weight.grad, 1 - group["betas"][1])
        return loss


class Muon(optim.Optimizer):
    """Jordan et al. (2024), for matrices. torch's own works in bfloat16, which is slow on a CPU."""

    def __init__(self, parameters, lr, momentum=0.95):
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                average = state["average"] if state else state.setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = _orthogonalized(weight.grad.lerp(average, group["momentum"]))
                weight.data.sub_(update, alpha=group["lr"] * max(1, weight.shape[0] / weight.shape[1]) ** 0.5)
        return loss


def _orthogonalized(matrix):
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


# The rates that people write without looking: 0.1 for SGD, and otherwise the default of torch or of the paper.
HABITUAL_RATES = {ADAMW: 1e-3, DECAYED_ADAMW: 1e-3, RMSPROP: 0.01, ADADELTA: 1.0, ADAGRAD: 0.01, Lion: 1e-4, Muon: 0.02}
HABITUAL_RATES |= dict.fromkeys([SGD, MOMENTUM, NESTEROV, DECAYED_MOMENTUM], 0.1)
