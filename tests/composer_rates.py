"""Writes `fixtures/composer.json` with Composer's own Trainer, which needs an environment of its own:

pip install mosaicml==0.32.1 && python tests/composer_rates.py
"""

import json
import tempfile
from pathlib import Path

SHAPES = [[2, 3 + 5 * batch % 9] for batch in range(12)] + [[4, 4 + 3 * batch % 7] for batch in range(40)]
RESUMED_AT = 12
RUNS = {
    "cosine in tokens": ("CosineAnnealingWithWarmupScheduler", "600tok", {"t_warmup": "60tok", "alpha_f": 0.1}),
    "linear in samples": ("LinearWithWarmupScheduler", "100sp", {"t_warmup": "10sp"}),
    "a share of tokens": ("CosineAnnealingWithWarmupScheduler", "600tok", {"t_warmup": "0.25dur"}),
    "drops in tokens": ("MultiStepScheduler", "600tok", {"milestones": ["100tok", "400tok"], "gamma": 0.5}),
}


def rates_of(name, total, options):
    import composer
    import torch

    rates = []

    class Model(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, batch):
            return self.weight

        def loss(self, outputs, batch):
            return outputs * 0

    def fit(shapes, folder, **arguments):
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        batches = [{"input_ids": torch.ones(shape)} for shape in shapes]
        trainer = composer.Trainer(
            model=model,
            optimizers=optimizer,
            schedulers=getattr(composer.optim, name)(**options),
            train_dataloader=torch.utils.data.DataLoader(batches, batch_size=None),
            max_duration=total,
            save_folder=folder,
            save_interval="1ep",
            device="cpu",
            device_train_microbatch_size=2,
            progress_bar=False,
            **arguments,
        )
        # Only now, because loading a checkpoint makes a step at rate 0.
        optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
        trainer.fit()

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        fit(SHAPES[:RESUMED_AT], first)
        del rates[RESUMED_AT:]
        fit(SHAPES[RESUMED_AT:], second, load_path=f"{first}/ep1-ba{RESUMED_AT}-rank0.pt", spin_dataloaders=False)
    return rates


if __name__ == "__main__":
    lines = [f"  {json.dumps(key)}: {json.dumps(rates_of(*run))}" for key, run in RUNS.items()]
    Path(__file__).with_name("fixtures").joinpath("composer.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
