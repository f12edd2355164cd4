"""LightningCLI, apart from the other names because importing it loads jsonargparse."""

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

__all__ = ["LightningArgumentParser", "LightningCLI"]
