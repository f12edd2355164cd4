"""What the package's figures share. matplotlib loads on first use, and pyplot never, so no backend is chosen."""

import io
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#8C8C8C"


def new_axes(height: float = 4.0) -> "Axes":
    """Axes on a figure of their own. Margins are fixed, because automatic layout draws everything twice."""
    from matplotlib.figure import Figure

    return styled(Figure(figsize=(6.4, height), dpi=150).add_axes((0.125, 0.52 / height, 0.77, 1 - 0.88 / height)))


def styled(axes: "Axes") -> "Axes":
    """Give the axes a light grid and an open frame, and return them."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#EBEBEB", linewidth=0.6)
    axes.set_axisbelow(True)
    return axes


def figure_of(axes: "Axes") -> "Figure":
    """The whole figure, also for axes in a subfigure."""
    figure: Any = axes.figure
    root: Figure = figure.figure
    return root


class Picture:
    """A figure, drawn once for all who want it."""

    def __init__(self, figure: "Figure") -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        self._rgba = np.array(canvas.buffer_rgba())
        self.pixels = self._rgba[..., :3]

    @cached_property
    def png(self) -> bytes:
        """The picture as a PNG file."""
        from matplotlib.image import imsave

        file = io.BytesIO()
        imsave(file, self._rgba, format="png", dpi=150, pil_kwargs={"compress_level": 1})
        return file.getvalue()
