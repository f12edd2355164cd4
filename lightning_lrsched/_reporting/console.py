"""Lines and warnings on the console."""

from tqdm import tqdm

from lightning_lrsched._lightning.flavour import rank_zero_info


def say(line: str) -> None:
    """Print on rank zero, clear of the progress bar."""
    with tqdm.external_write_mode():
        rank_zero_info(line)
