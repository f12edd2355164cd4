"""Fine-tune a pretrained BERT with layer-wise rates. The test finds the head's rate, and the layers keep their ratios.

The task needs no data set: it is to tell which chapter of Python's own help a sentence comes from.
"""

import argparse
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_lrsched import LRRangeTestCallback, LRScheduleCallback

CHAPTERS = ["compound", "specialnames", "string-methods", "debugger"]


class FineTuner(pl.LightningModule):
    def __init__(self, name: str, lr: float = 1e-5, layer_decay: float = 0.7):
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(CHAPTERS)).train()

    def training_step(self, batch, batch_idx):
        loss = self.model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        bert = self.model.bert
        from_the_top = [
            torch.nn.ModuleList([self.model.classifier, bert.pooler]),
            *bert.encoder.layer[::-1],
            bert.embeddings,
        ]
        groups = [
            {"params": part.parameters(), "lr": self.hparams.lr * self.hparams.layer_decay**depth}
            for depth, part in enumerate(from_the_top)
        ]
        return torch.optim.AdamW(groups)


def sentences(name: str) -> TensorDataset:
    texts, labels = zip(
        *((text, label) for label, key in enumerate(CHAPTERS) for text in topics[key].split(". ")), strict=True
    )
    tokens = AutoTokenizer.from_pretrained(name)(
        list(texts), max_length=24, truncation=True, padding=True, return_tensors="pt"
    )
    return TensorDataset(tokens["input_ids"], tokens["attention_mask"], torch.tensor(labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a BERT's name or folder")
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    pl.seed_everything(0)
    range_test = LRRangeTestCallback(min_lr=1e-6, max_lr=0.1, num_steps=60, apply=True)
    trainer = pl.Trainer(
        max_steps=arguments.steps, devices=1, callbacks=[range_test, LRScheduleCallback("linear", warmup="10%")]
    )
    trainer.fit(FineTuner(arguments.model), DataLoader(sentences(arguments.model), 16, shuffle=True))
    print(f"Suggested rate for the head: {range_test.result.suggestion}")
