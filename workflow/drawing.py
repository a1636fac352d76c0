"""What plot.py's pictures share: the choice of channels, panels, axes and legends."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from support.variables import RAIN, Channel, picked, shown

Picture = tuple[str, Any]  # a name, and a figure or an animation


def chosen(channels: Sequence[Channel], asked: Sequence[str] | None) -> list[int]:
    """The channels that --vars names, by variable or as in z500; by default, the usual ones and any rain."""
    rain = [i for i, channel in enumerate(channels) if channel.name == RAIN]
    return picked(channels, asked, "draw") if asked else list(dict.fromkeys(shown(channels) + rain))


def title_time(time: Any) -> str:
    return f"{np.asarray(time).astype('datetime64[h]').item():%a %Y-%m-%d %H} UTC"


def panels(titles: Sequence[str], heading: str, columns: int = 0, size: tuple[float, float] = (4, 3)) -> Any:
    """A figure and one pair of axes for each title."""
    from matplotlib.figure import Figure

    columns = columns or (2 if len(titles) == 4 else min(len(titles), 3))
    rows, heading_height = math.ceil(len(titles) / columns), 0.5 + 0.2 * heading.count("\n")
    figure = Figure((max(size[0] * columns, 7), size[1] * rows + heading_height), layout="constrained")
    figure.suptitle(heading)
    return figure, [figure.add_subplot(rows, columns, i + 1, title=title) for i, title in enumerate(titles)]


def logarithmic(axes: Any, which: str) -> None:
    """Make an axis logarithmic, with plain numbers: matplotlib's own labels need the math parser."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_formatter("{x:g}")
    digits = "23456789" if high < 4 * low else "25" if high < 50 * low else ""  # the ticks that have room for a label
    axis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in digits else "")


def lead_axis(axes: Any, leads: xr.DataArray) -> None:
    longest = int(leads[-1])
    axes.set(xlabel="lead (h)", xticks=range(0, longest + 1, 6 if longest <= 48 else 24 * math.ceil(longest / 144)))


def legend(figure: Any) -> None:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines if line.get_gid() != "guide"}
    figure.legend(
        list(lines.values()), list(lines), loc="outside lower center", ncols=min(len(lines), 4), frameon=False
    )


def heat_map(axes: Any, values: np.ndarray, limit: float, digits: int, dots: Any = False, **font: Any) -> Any:
    """Cells from blue at -limit to red at +limit. Each shows its value, and a dot where `dots` is true."""
    for (row, column), dot in np.ndenumerate(np.broadcast_to(dots, values.shape)):
        text, ink = f"{values[row, column]:+.{digits}f}", "w" if abs(values[row, column]) > 0.6 * limit else "k"
        axes.text(column, row, text + "•" * bool(dot), ha="center", va="center", color=ink, **font)
    return axes.imshow(values, aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit)
