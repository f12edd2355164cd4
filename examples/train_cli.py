"""A stock LightningCLI, with no glue: python examples/train_cli.py fit --config examples/train_cli.yaml"""

from digits import Classifier
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(Classifier)
