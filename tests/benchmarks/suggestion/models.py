"""The benchmark's networks and losses."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from .datasets import CHARACTERS, PRETRAINED


def mlp(*widths, activation=nn.ReLU, norm=None, dropout=0.0, bias=True):
    layers = []
    for fan_in, fan_out in pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out, bias), *([norm(fan_out)] if norm else []), activation()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(*widths[-2:], bias))


def cnn(side, batch_norm=True, width=8):
    layers = [nn.Unflatten(1, (1, side, side))]
    for fan_in, fan_out in pairwise((1, width, 2 * width)):
        side = (side + 1) // 2
        layers += [nn.Conv2d(fan_in, fan_out, 3, 2, 1), *([nn.BatchNorm2d(fan_out)] if batch_norm else []), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * width * side * side, 10))


def character_mlp(width=64, **options):
    return nn.Sequential(nn.Embedding(CHARACTERS, 8), nn.Flatten(), mlp(64, width, CHARACTERS, **options))


class Factorization(nn.Embedding):
    def forward(self, x):
        return (0.1 * super().forward(x).prod(1)).sum(1, keepdim=True)


class Recurrent(nn.Module):
    """Reads a flat input `features` values at a time, and answers from its last state."""

    def __init__(self, cell, features, outputs, width=32):
        super().__init__()
        self.features = features
        self.cell, self.head = cell(features, width, batch_first=True), nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.cell(x.unflatten(1, (-1, self.features)))[0][:, -1])


class CharacterRecurrent(nn.Module):
    def __init__(self, cell, width=48):
        super().__init__()
        self.embed, self.head = nn.Embedding(CHARACTERS, 16), nn.Linear(width, CHARACTERS)
        self.cell = cell(16, width, batch_first=True)

    def forward(self, x):
        return self.head(self.cell(self.embed(x))[0]).transpose(1, 2)


def _encoder(width, depth, pre_norm):
    return nn.ModuleList(
        nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=pre_norm)
        for _ in range(depth)
    )


class CharacterTransformer(nn.Module):
    def __init__(self, pre_norm, width=32, depth=2):
        super().__init__()
        self.embed, self.places = nn.Embedding(CHARACTERS, width), nn.Parameter(0.1 * torch.randn(16, width))
        self.layers = _encoder(width, depth, pre_norm)
        self.head = nn.Sequential(nn.LayerNorm(width) if pre_norm else nn.Identity(), nn.Linear(width, CHARACTERS))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(16))

    def forward(self, x):
        x = self.embed(x) + self.places
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x).transpose(1, 2)


class RowTransformer(nn.Module):
    """Classifies a square image, with each row as a token."""

    def __init__(self, side, pre_norm, width=32, depth=2):
        super().__init__()
        self.embed, self.places = nn.Linear(side, width), nn.Parameter(0.1 * torch.randn(side, width))
        self.layers, self.head = nn.Sequential(*_encoder(width, depth, pre_norm)), nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.layers(self.embed(x.unflatten(1, (len(self.places), -1))) + self.places).mean(1))


class FineTuned(nn.Module):
    """A pretrained BERT with a new head. Its word table is frozen, which makes an update ten times cheaper."""

    def __init__(self, classes):
        super().__init__()
        from transformers import AutoModel

        self.bert = AutoModel.from_pretrained(PRETRAINED, add_pooling_layer=False).train()
        self.bert.embeddings.word_embeddings.requires_grad_(False)
        self.head = nn.Linear(self.bert.config.hidden_size, classes)

    def forward(self, x):
        return self.head(self.bert(x).last_hidden_state.mean(1))


def summed_cross_entropy(output, target):
    return functional.cross_entropy(output, target, reduction="sum")


def summed_pixel_entropy(output, target):
    return functional.binary_cross_entropy_with_logits(output, target, reduction="sum") / len(target)


def summed_squares(output, target):
    return functional.mse_loss(output, target, reduction="sum")


def gaussian_likelihood(output, target):
    mean, log_scale = output.chunk(2, 1)
    return (log_scale + 0.5 * ((target - mean) * torch.exp(-log_scale)) ** 2).mean()


def poisson_likelihood(output, target):
    return functional.poisson_nll_loss(output, target)


def contrastive(output, target):
    """InfoNCE: each view picks its twin from 32 rows."""
    first, second = functional.normalize(output[: len(output) // 32 * 32], dim=2).unflatten(0, (-1, 32)).unbind(2)
    return -(first @ second.mT / 0.2).log_softmax(2).diagonal(dim1=1, dim2=2).mean()
