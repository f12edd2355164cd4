"""The benchmark's tasks. Nothing in `method="auto"` may be tuned on those that are set aside."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, l1_loss, mse_loss

from . import datasets as data
from . import models as net
from . import pretrained
from .models import cnn, mlp
from .optimizers import (
    ADADELTA,
    ADAGRAD,
    ADAMW,
    DECAYED_ADAMW,
    DECAYED_MOMENTUM,
    HABITUAL_RATES,
    MOMENTUM,
    NESTEROV,
    RMSPROP,
    SGD,
    Lion,
    Muon,
)


@dataclass
class Task:
    name: str
    data: Callable
    model: Callable
    optimizer: Callable
    batch_size: int
    updates: int
    loss: Callable = cross_entropy
    most_held: int = 1500

    @property
    def can_go_negative(self):
        return self.loss in (net.gaussian_likelihood, net.poisson_likelihood)

    @property
    def habitual_lr(self):
        return HABITUAL_RATES[self.optimizer]

    @cached_property
    def split(self):
        """(training, validation), the same for every seed."""
        x, y = self.data()
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        held = min(len(x) // 4, self.most_held)
        return (x[order[held:]], y[order[held:]]), (x[order[:held]], y[order[:held]])

    def build(self, seed):
        torch.manual_seed(seed)
        return self.model()


def new(maker, *args, **kwargs):
    return partial(maker, *args, **kwargs)


# fmt: off
TUNING = [
    Task("digits-mlp-adamw", data.digits, new(mlp, 64, 64, 10), ADAMW, 32, 600),
    Task("digits-mlp-sgd", data.digits, new(mlp, 64, 64, 64, 10), SGD, 32, 800),
    Task("mnist-mlp-momentum", data.mnist, new(mlp, 196, 64, 10), MOMENTUM, 64, 600),
    Task("mnist-mlp-momentum-long", data.mnist, new(mlp, 196, 32, 32, 10, dropout=0.1), MOMENTUM, 8, 3000),
    Task("mnist-mlp-adadelta", data.mnist, new(mlp, 196, 48, 10), ADADELTA, 32, 600),
    Task("mnist-mlp-adamw-long", data.mnist, new(mlp, 196, 48, 10, dropout=0.2), ADAMW, 16, 3000),
    Task("digits-raw-tanh-rmsprop", data.raw_digits, new(mlp, 64, 48, 48, 10, activation=nn.Tanh), RMSPROP, 16, 600),
    Task("cancer-mlp-adamw", data.cancer, new(mlp, 30, 32, 2), ADAMW, 16, 400),
    Task("affairs-mlp-sgd", data.affairs, new(mlp, 8, 32, 32, 2), SGD, 8, 2500),
    Task("mnist-cnn-bn-nesterov", data.mnist, new(cnn, 14), NESTEROV, 32, 600),
    Task("digits-cnn-bn-adamw", data.digits, new(cnn, 8), ADAMW, 16, 500),
    Task("mnist-cnn-bn-sgd", data.mnist, new(cnn, 14), SGD, 16, 800),
    Task("mnist-cnn-adamw", data.mnist, new(cnn, 14, batch_norm=False), ADAMW, 32, 500),
    Task("digits-cnn-momentum", data.digits, new(cnn, 8, batch_norm=False), MOMENTUM, 32, 600),
    Task("digits-cnn-bn-adadelta", data.digits, new(cnn, 8), ADADELTA, 32, 400),
    Task("chars-lstm-adamw-long", data.characters, new(net.CharacterRecurrent, nn.LSTM), ADAMW, 8, 2000),
    Task("digits-rnn-momentum", data.digits, new(net.Recurrent, nn.RNN, 8, 10), MOMENTUM, 32, 800),
    Task("mnist-gru-rmsprop", data.mnist, new(net.Recurrent, nn.GRU, 28, 10), RMSPROP, 32, 500),
    Task("membrane-lstm-sgd", data.membrane, new(net.Recurrent, nn.LSTM, 2, 4), SGD, 32, 600, mse_loss),
    Task("chars-postnorm-adamw", data.characters, new(net.CharacterTransformer, False), ADAMW, 16, 500),
    Task("chars-prenorm-adamw", data.characters, new(net.CharacterTransformer, True), ADAMW, 16, 500),
    Task("digits-prenorm-momentum", data.digits, new(net.RowTransformer, 8, True), MOMENTUM, 16, 500),
    Task("digits-postnorm-deep-adamw", data.digits, new(net.RowTransformer, 8, False, depth=4), ADAMW, 16, 400),
    Task("mnist-postnorm-adamw", data.mnist, new(net.RowTransformer, 14, False), ADAMW, 16, 500),
    Task("patches-autoencoder-adamw-long", data.patches, new(mlp, 108, 48, 12, 48, 108, activation=nn.GELU), ADAMW,
         32, 2500, mse_loss),
    Task("digits-autoencoder-momentum", data.digit_pixels, new(mlp, 64, 32, 8, 32, 64, activation=nn.Tanh), MOMENTUM,
         32, 1000, mse_loss),
    Task("mnist-autoencoder-summed-rmsprop", data.mnist_pixels, new(mlp, 196, 48, 16, 48, 196), RMSPROP, 32, 700,
         net.summed_pixel_entropy),
    Task("diabetes-unscaled-sgd", data.diabetes, new(mlp, 10, 32, 1), SGD, 16, 500, mse_loss),
    Task("elevation-unscaled-adamw", data.elevation, new(mlp, 2, 64, 64, 1), ADAMW, 64, 2000, mse_loss),
    Task("elevation-unscaled-momentum", data.elevation, new(mlp, 2, 48, 48, 1), MOMENTUM, 64, 1000, mse_loss),
    Task("mnist-summed-momentum", data.mnist, new(mlp, 196, 64, 10), MOMENTUM, 128, 400, net.summed_cross_entropy),
    Task("centres-likelihood-adamw", data.patch_centres, new(mlp, 105, 48, 6), ADAMW, 64, 1000,
         net.gaussian_likelihood),
    Task("membrane-likelihood-adamw", data.membrane, new(mlp, 16, 48, 48, 8), ADAMW, 32, 800, net.gaussian_likelihood),
    Task("visits-poisson-momentum", data.doctor_visits, new(mlp, 9, 32, 1), MOMENTUM, 64, 800, net.poisson_likelihood),
    Task("chapters-bert-adamw", data.chapters, new(net.FineTuned, 6), ADAMW, 16, 300),
    Task("order-bert-adamw", data.word_order, new(net.FineTuned, 2), ADAMW, 16, 300),
    Task("diabetes-summed-momentum", data.diabetes, new(mlp, 10, 32, 32, 1), MOMENTUM, 32, 400, net.summed_squares),
    Task("elevation-l1-rmsprop-long", data.scaled_elevation, new(mlp, 2, 48, 48, 1, norm=nn.LayerNorm), RMSPROP, 32,
         2000, l1_loss),
    Task("digits-mlp-bn-nesterov-long", data.digits, new(mlp, 64, 48, 10, norm=nn.BatchNorm1d), NESTEROV, 32, 2500),
    Task("digits-mlp-sgd-long", data.digits, new(mlp, 64, 48, 10, activation=nn.Tanh), SGD, 8, 4000),
    Task("digits-mlp-adamw-long", data.digits, new(mlp, 64, 64, 64, 10), ADAMW, 64, 2500),
    Task("mnist-softmax-sgd", data.mnist, new(nn.Linear, 196, 10), SGD, 128, 500),
    Task("digits-wide-momentum", data.digits, new(mlp, 64, 128, 128, 10), MOMENTUM, 64, 600),
    Task("digits-cnn-bn-momentum", data.digits, new(cnn, 8, width=16), MOMENTUM, 64, 400),
    Task("digits-dropout-momentum", data.digits, new(mlp, 64, 128, 10, dropout=0.2), MOMENTUM, 16, 1500),
    Task("digits-raw-momentum", data.raw_digits, new(mlp, 64, 64, 10), MOMENTUM, 32, 600),
    Task("digits-gru-adamw", data.digits, new(net.Recurrent, nn.GRU, 8, 10), ADAMW, 32, 600),
    Task("digits-lstm-adamw", data.digits, new(net.Recurrent, nn.LSTM, 8, 10), ADAMW, 32, 600),
    Task("digits-small-batch-adamw", data.digits, new(mlp, 64, 128, 128, 10), ADAMW, 8, 1200),
    Task("mnist-deep-bn-momentum", data.mnist, new(mlp, 196, 64, 64, 64, 10, norm=nn.BatchNorm1d), MOMENTUM, 64, 800),
    Task("mnist-deep-sgd", data.mnist, new(mlp, 196, 64, 64, 64, 10), SGD, 64, 1500),
    Task("digits-wide-rmsprop", data.digits, new(mlp, 64, 128, 128, 10), RMSPROP, 64, 600),
    Task("digits-summed-sgd", data.digits, new(mlp, 64, 128, 10), SGD, 64, 600, net.summed_cross_entropy),
    Task("digits-wide-adadelta", data.digits, new(mlp, 64, 128, 128, 10), ADADELTA, 64, 600),
    Task("digits-autoencoder-adamw", data.digit_pixels, new(mlp, 64, 64, 8, 64, 64), ADAMW, 64, 800, mse_loss),
    Task("diabetes-unscaled-adamw", data.diabetes, new(mlp, 10, 64, 64, 1), ADAMW, 32, 500, mse_loss),
    Task("cancer-mlp-momentum", data.cancer, new(mlp, 30, 64, 2), MOMENTUM, 32, 400),
    Task("chars-gru-momentum", data.characters, new(net.CharacterRecurrent, nn.GRU), MOMENTUM, 16, 600),
    Task("membrane-mlp-momentum-long", data.membrane, new(mlp, 16, 64, 64, 4), MOMENTUM, 32, 3000, mse_loss),
    Task("mnist-autoencoder-adamw", data.mnist_pixels, new(mlp, 196, 64, 16, 64, 196), ADAMW, 64, 800, mse_loss),
    Task("elevation-tanh-adamw-long", data.scaled_elevation, new(mlp, 2, 64, 64, 1, activation=nn.Tanh), ADAMW, 64,
         3000, mse_loss),
    Task("mnist-layernorm-momentum-long", data.mnist, new(mlp, 196, 64, 64, 10, norm=nn.LayerNorm), MOMENTUM, 32, 2500),
    Task("digits-prenorm-adamw", data.digits, new(net.RowTransformer, 8, True), ADAMW, 32, 500),
    Task("mnist-wide-adamw", data.mnist, new(mlp, 196, 256, 10, activation=nn.GELU), ADAMW, 128, 500),
    Task("mnist-mlp-bn-sgd-long", data.mnist, new(mlp, 196, 64, 10, norm=nn.BatchNorm1d), SGD, 32, 2500),
    Task("mnist-tanh-nesterov", data.mnist, new(mlp, 196, 64, 64, 10, activation=nn.Tanh), NESTEROV, 32, 1000),
    Task("minilm-adapters-adamw", pretrained.chapters, new(pretrained.SentenceClassifier, pretrained.MINILM, rank=4),
         ADAMW, 8, 400, most_held=256),
    Task("resnet-momentum", data.mnist, new(pretrained.ResNet, 3), MOMENTUM, 8, 400, most_held=512),
    Task("minilm-full-adamw", pretrained.chapters, new(pretrained.SentenceClassifier, pretrained.MINILM, depth=3),
         ADAMW, 8, 300, most_held=256),
    Task("distilgpt2-adamw", pretrained.next_tokens, pretrained.LastBlock, ADAMW, 4, 240, most_held=128),
    Task("bert-adapters-adamw", pretrained.chapters, new(pretrained.SentenceClassifier, data.PRETRAINED, rank=4),
         ADAMW, 8, 600),
    Task("resnet-half-adamw", data.mnist, new(pretrained.ResNet, 2), ADAMW, 8, 400, most_held=512),
    Task("elevation-lion", data.scaled_elevation, new(mlp, 2, 64, 64, 1), Lion, 64, 5000, mse_loss),
    Task("mnist-lion", data.mnist, new(mlp, 196, 64, 10), Lion, 32, 3000),
    Task("chars-mlp-lion", data.next_character, net.character_mlp, Lion, 32, 4000),
    Task("chars-mlp-adagrad", data.next_character, net.character_mlp, ADAGRAD, 32, 6000),
    Task("chars-mlp-muon", data.next_character, new(net.character_mlp, 32, bias=False), Muon, 64, 3000),
    Task("mnist-autoencoder-adagrad", data.mnist_pixels, new(mlp, 196, 48, 16, 48, 196), ADAGRAD, 16, 4000, mse_loss),
    Task("mnist-decayed-adamw", data.mnist, new(mlp, 196, 64, 10), DECAYED_ADAMW, 32, 5000),
    Task("digits-denoiser-adamw", data.noised_digits, new(mlp, 68, 96, 96, 64, activation=nn.SiLU), ADAMW, 32, 6000,
         mse_loss),
    Task("membrane-muon", data.membrane, new(mlp, 16, 32, 32, 4, bias=False), Muon, 64, 3000, mse_loss),
    Task("digits-contrastive-adamw", data.digit_views, new(mlp, 64, 64, 16), ADAMW, 32, 4000, net.contrastive),
    Task("chars-mlp-decayed-momentum", data.next_character, net.character_mlp, DECAYED_MOMENTUM, 32, 8000),
    Task("membrane-denoiser-adamw", data.noised_membrane, new(mlp, 20, 64, 64, 64, 16), ADAMW, 32, 8000, mse_loss),
    Task("affairs-overfit-adamw", data.few_affairs, new(mlp, 8, 64, 64, 2), ADAMW, 32, 3000),
    Task("elevation-factors-adamw", data.map_cells, new(net.Factorization, 374, 16), ADAMW, 64, 6000, mse_loss),
    Task("mnist-contrastive-momentum", data.mnist_views, new(mlp, 196, 48, 16), MOMENTUM, 32, 3000, net.contrastive),
    Task("chars-mlp-adamw-longest", data.next_character, net.character_mlp, ADAMW, 16, 16000),
    Task("elevation-sgd-longest", data.scaled_elevation, new(mlp, 2, 48, 48, 1), SGD, 16, 20000, mse_loss),
    Task("mnist-overfit-momentum", data.few_mnist, new(mlp, 196, 64, 10), MOMENTUM, 32, 3000),
    Task("patches-autoencoder-lion", data.patches, new(mlp, 108, 32, 108, activation=nn.GELU), Lion, 32, 4000,
         mse_loss),
    Task("chars-transformer-adamw-long", data.characters, new(net.CharacterTransformer, True, depth=1), ADAMW, 4, 3000),
    Task("visits-poisson-adamw-longest", data.doctor_visits, new(mlp, 9, 48, 48, 1), ADAMW, 32, 12000,
         net.poisson_likelihood),
    Task("resnet50-momentum", data.mnist, new(pretrained.ResNet, 2, 50), MOMENTUM, 8, 400, most_held=512),
    Task("mnist-plain-deep-momentum", data.mnist, new(mlp, 196, *[48] * 6, 10), MOMENTUM, 32, 1500),
    Task("seasons-unscaled-l1-adamw", data.seasons, new(mlp, 24, 16, 1), ADAMW, 32, 1000, l1_loss),
]

SET_ASIDE = [
    Task("shifted-mlp-adamw", data.shifted_digits, new(mlp, 100, 96, 48, 10, activation=nn.GELU), ADAMW, 64, 800),
    Task("shifted-cnn-bn-momentum", data.shifted_digits, new(cnn, 10, width=12), MOMENTUM, 32, 500),
    Task("shifted-cnn-rmsprop", data.shifted_digits, new(cnn, 10, batch_norm=False), RMSPROP, 32, 500),
    Task("shifted-gru-adamw", data.shifted_digits, new(net.Recurrent, nn.GRU, 20, 10), ADAMW, 32, 500),
    Task("shifted-postnorm-adamw", data.shifted_digits, new(net.RowTransformer, 10, False, depth=1), ADAMW, 16, 600),
    Task("shifted-plain-deep-nesterov", data.shifted_digits, new(mlp, 100, *[48] * 5, 10), NESTEROV, 32, 1200),
    Task("clusters-mlp-sgd", data.clusters, new(mlp, 32, 64, 64, 8), SGD, 32, 1000),
    Task("clusters-mlp-bn-adamw", data.clusters, new(mlp, 32, 64, 64, 8, norm=nn.BatchNorm1d), ADAMW, 64, 700),
    Task("clusters-mlp-adadelta", data.clusters, new(mlp, 32, 96, 8), ADADELTA, 32, 700),
    Task("voters-mlp-adamw", data.voters, new(mlp, 10, 32, 7, dropout=0.1), ADAMW, 32, 400),
    Task("coast-mlp-momentum", data.coast, new(mlp, 2, 48, 48, 2), MOMENTUM, 64, 1000),
    Task("source-lstm-adamw", data.source_code, new(net.CharacterRecurrent, nn.LSTM), ADAMW, 16, 600),
    Task("source-prenorm-adamw", data.source_code, new(net.CharacterTransformer, True, depth=1), ADAMW, 16, 500),
    Task("temperatures-rnn-sgd", data.sea_temperatures, new(net.Recurrent, nn.RNN, 3, 1), SGD, 16, 600, mse_loss),
    Task("friedman-unscaled-momentum", data.friedman, new(mlp, 10, 48, 48, 1), MOMENTUM, 32, 800, mse_loss),
    Task("friedman-likelihood-adamw", data.friedman, new(mlp, 10, 48, 2), ADAMW, 64, 1000, net.gaussian_likelihood),
    Task("co2-unscaled-l1-adamw", data.carbon_dioxide, new(mlp, 12, 16, 1), ADAMW, 32, 800, l1_loss),
    Task("portrait-autoencoder-adamw", data.portrait_patches, new(mlp, 75, 48, 8, 48, 75), ADAMW, 32, 1000, mse_loss),
    Task("resnet50-nesterov", data.enlarged_digits, new(pretrained.ResNet, 2, 50), NESTEROV, 8, 300, most_held=256),
    Task("bert-order-adapters-adamw", pretrained.word_order, new(pretrained.SentenceClassifier, data.PRETRAINED, 8),
         ADAMW, 16, 300, most_held=512),
    Task("clusters-mlp-adamw-long", data.clusters, new(mlp, 32, 64, 64, 8, dropout=0.1), ADAMW, 32, 4000),
    Task("clusters-mlp-momentum-long", data.clusters, new(mlp, 32, 64, 8, norm=nn.LayerNorm), MOMENTUM, 16, 5000),
    Task("shifted-mlp-sgd-long", data.shifted_digits, new(mlp, 100, 64, 10), SGD, 16, 4000),
    Task("shifted-mlp-lion", data.shifted_digits, new(mlp, 100, 48, 10, dropout=0.1), Lion, 64, 3000),
    Task("source-mlp-adamw-long", data.next_in_source_code, new(net.character_mlp, 48), ADAMW, 32, 6000),
    Task("floor-mlp-nesterov-long", data.sea_floor, new(mlp, 2, 48, 48, 1), NESTEROV, 32, 5000, mse_loss),
    Task("portrait-colours-adamw-long", data.portrait_colours, new(mlp, 20, 64, 64, 3), ADAMW, 64, 4000, mse_loss),
    Task("portrait-denoiser-rmsprop", data.noised_portrait, new(mlp, 29, 64, 64, 25, activation=nn.SiLU), RMSPROP, 32,
         4000, mse_loss),
    Task("portrait-contrastive-adamw", data.portrait_views, new(mlp, 75, 64, 16), ADAMW, 32, 3000, net.contrastive),
    Task("friedman-mlp-adagrad", data.friedman, new(mlp, 10, 64, 1, activation=nn.Tanh), ADAGRAD, 16, 8000, mse_loss),
]
# fmt: on

TASKS = TUNING + SET_ASIDE
BY_NAME = {task.name: task for task in TASKS}
