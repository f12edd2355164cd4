"""A small language model on a budget of tokens and time, with Muon beside AdamW. It needs torch 2.9 or newer.

The trunk holds its rate, and doubles its batch size at a restart. Two cooldowns then branch from its last checkpoint.
The text is Python's own help, which needs no download, and a token is a byte.
"""

import argparse
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_lrsched import LRScheduleCallback

CONTEXT, WIDTH = 64, 96


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False  # as Lightning asks for two optimizers
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layers = [
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True) for _ in range(2)
        ]
        self.layers, self.head = nn.ModuleList(layers), nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def loss(self, batch):
        hidden = self.tokens(batch["input_ids"]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, self.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch["labels"].flatten())

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        self.log("train_loss", loss, prog_bar=True)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        matrices = {weight for weight in self.layers.parameters() if weight.ndim == 2}
        return [
            torch.optim.Muon([weight for weight in self.parameters() if weight in matrices], lr=0.02),
            torch.optim.AdamW([weight for weight in self.parameters() if weight not in matrices], lr=0.005),
        ]


def passages() -> list[torch.utils.data.Dataset]:
    """(training, validation). Some chapters repeat others, so each paragraph is kept once."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    rows = torch.tensor(list("\n\n".join(paragraphs).encode())).unfold(0, CONTEXT + 1, CONTEXT)
    data = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
    return torch.utils.data.random_split(data, [0.95, 0.05], torch.Generator().manual_seed(0))


def train(name: str, batch_size: int, start: str | None, minutes: float, **schedule) -> None:
    """One job. It ends with its schedule or with its time, and leaves a checkpoint for the next."""
    callback = LRScheduleCallback("constant", optimizer_idx="all", **schedule)
    trainer = pl.Trainer(
        max_time={"minutes": minutes}, devices=1, callbacks=[callback], enable_checkpointing=False, log_every_n_steps=10
    )
    training, validation = passages()
    loaders = DataLoader(training, batch_size, shuffle=True), DataLoader(validation, 256)
    trainer.fit(LanguageModel(), *loaders, ckpt_path=start)
    trainer.save_checkpoint(f"{name}.ckpt")
    print(f"{name}: validation loss {trainer.callback_metrics['val_loss']:.3f}, final rates {callback.last_lr}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=600_000, help="of the trunk")
    parser.add_argument("--minutes", type=float, default=10, help="for the trunk and one branch together")
    arguments = parser.parse_args()
    tokens, minutes = arguments.tokens, arguments.minutes
    pl.seed_everything(0)
    trunk = {"warmup": f"{tokens // 20} tokens", "stop_at_total": True}
    train("first_half", 16, None, minutes, total=f"{tokens // 2} tokens", **trunk)
    # The schedule warns that its total has grown, which is meant.
    train("trunk", 32, "first_half.ckpt", minutes, total=f"{tokens} tokens", **trunk)
    for name, share in {"short_cooldown": "5%", "long_cooldown": "25%"}.items():
        train(name, 32, "trunk.ckpt", minutes, total=f"{tokens} tokens", cool_down_for=share, **trunk)
