"""Pretrained networks from the Hugging Face Hub, each cut to what one core can fine-tune thirty times."""

import copy
from collections import OrderedDict
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

from . import datasets

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
RESNETS = {18: "timm/resnet18.a1_in1k", 50: "timm/resnet50.a1_in1k"}


@cache
def _chapter_words():
    """(the words that occur, the rows as indices into them, the chapters). MiniLM has BERT's vocabulary."""
    rows, chapters = datasets.chapters()
    return *rows[:, :8].unique(return_inverse=True), chapters


def chapters():
    """Which chapter of Python's language reference eight words come from."""
    return _chapter_words()[1:]


def word_order():
    """Whether two pairs of neighbours among eight words were swapped."""
    rows = _chapter_words()[1]
    return torch.cat([rows, rows[:, [0, 2, 1, 3, 4, 6, 5, 7]]]), torch.arange(2).repeat_interleave(len(rows))


@cache
def _encoder(name):
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(name, add_pooling_layer=False).train()
    words = encoder.embeddings.word_embeddings.weight[_chapter_words()[0]]
    encoder.embeddings.word_embeddings = nn.Embedding.from_pretrained(words.detach(), freeze=False)
    return encoder


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter beside it (LoRA)."""

    def __init__(self, layer, rank):
        super().__init__()
        self.layer = layer
        self.down, self.up = nn.Linear(layer.in_features, rank, False), nn.Linear(rank, layer.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + 2 * self.up(self.down(x))


class SentenceClassifier(nn.Module):
    """An encoder with a new head. With a `rank`, only adapters on its queries and values train beside the head."""

    def __init__(self, name, rank=None, depth=None):
        super().__init__()
        with torch.random.fork_rng():  # the first call draws numbers, and later ones do not
            self.encoder = copy.deepcopy(_encoder(name)).requires_grad_(rank is None)
        self.encoder.encoder.layer = self.encoder.encoder.layer[:depth]
        for layer in self.encoder.encoder.layer if rank else ():
            attention = layer.attention.self
            attention.query, attention.value = Adapted(attention.query, rank), Adapted(attention.value, rank)
        self.head = nn.Linear(self.encoder.config.hidden_size, 6)

    def forward(self, x):
        return self.head(self.encoder(x).last_hidden_state.mean(1))


class _Block(nn.Module):
    def __init__(self, fan_in, width):
        super().__init__()
        stride = width // fan_in
        self.conv1, self.bn1 = nn.Conv2d(fan_in, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(fan_in, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class _Bottleneck(nn.Module):
    def __init__(self, fan_in, width):
        super().__init__()
        stride, inner = 2 if width == 2 * fan_in else 1, width // 4
        self.conv1, self.bn1 = nn.Conv2d(fan_in, inner, 1, bias=False), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = nn.Conv2d(inner, inner, 3, stride, 1, bias=False), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = nn.Conv2d(inner, width, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(fan_in, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if fan_in != width else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(inner)) + self.downsample(x)).relu()


@cache
def _resnet(depth, stages):
    """(the body, its width). timm's weights without timm, which needs a torchvision built for the same torch."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    block, first_width, counts = {18: (_Block, 64, (2, 2, 2, 2)), 50: (_Bottleneck, 256, (3, 4, 6, 3))}[depth]
    layers, fan_in = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64)), 64
    layers |= {"act1": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for stage, count in enumerate(counts[:stages]):
        width = first_width * 2**stage
        layers[f"layer{stage + 1}"] = nn.Sequential(*(block(width if at else fan_in, width) for at in range(count)))
        fan_in = width
    body, weights = nn.Sequential(layers), load_file(hf_hub_download(RESNETS[depth], "model.safetensors"))
    body.load_state_dict({name: weights[name] for name in body.state_dict()})
    return body, fan_in


class ResNet(nn.Module):
    """A ResNet's first `stages` stages and a new head, all of it trained, on digits at 28 x 28."""

    def __init__(self, stages, depth=18):
        super().__init__()
        with torch.random.fork_rng():
            self.body, width = copy.deepcopy(_resnet(depth, stages))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        images = functional.interpolate(x.view(-1, 1, 14, 14), scale_factor=2, mode="bilinear")
        return self.head(self.body((images.expand(-1, 3, -1, -1) - 0.45) / 0.23).mean((2, 3)))


@cache
def _language_model():
    """(its last block with a head for the tokens that occur, what the frozen blocks give it, the next tokens)."""
    from transformers import AutoModel, AutoTokenizer

    text = " ".join(topics["specialnames"].split() + topics["compound"].split())
    rows = torch.tensor(AutoTokenizer.from_pretrained(GPT)(text, verbose=False).input_ids).unfold(0, 13, 12)
    tokens, targets = rows[:, 1:].unique(return_inverse=True)
    model = AutoModel.from_pretrained(GPT)
    with torch.no_grad():
        inputs = model(rows[:, :-1], output_hidden_states=True, use_cache=False).hidden_states[-2]
    head = nn.Linear(model.config.n_embd, len(tokens), False)
    head.weight = nn.Parameter(model.wte.weight[tokens].detach(), requires_grad=False)
    return nn.ModuleList([model.h[-1], model.ln_f, head]).train(), inputs, targets


def next_tokens():
    return _language_model()[1:]


class LastBlock(nn.Module):
    """DistilGPT-2, with only its last block trained."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            self.block, self.norm, self.head = copy.deepcopy(_language_model()[0])

    def forward(self, x):
        return self.head(self.norm(self.block(x))).transpose(1, 2)
