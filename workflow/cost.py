"""What a model costs: its parameters, its training, and the work and the time of a forecast."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from model import Forecaster
from support.hardware import seconds
from support.periods import STEP

TEN_DAYS = 240 // STEP


def blank_forecast(model: Forecaster) -> Tensor:
    """One pass from the mean state, to time or to count."""
    past = model.mean[: len(model.channels)].expand(1, model.history, -1, *model.grid.shape)
    return next(model.rollout(past, torch.zeros(1, dtype=torch.int64, device=model.device), 1))


def pass_flops(model: Forecaster, backward: bool = False) -> int:
    """The matrix products of one sample's pass, counted on tensors that have only shapes."""
    with torch.device("meta"):
        shell = Forecaster(model.design, model.grid, model.channels, model.statics).to("meta")
    shell.backbone.eval()  # no layer is dropped
    with FlopCounterMode(display=False) as counter:
        frame = blank_forecast(shell)
        if backward:
            frame.sum().backward()
    return counter.get_total_flops()


@torch.no_grad()
def pass_seconds(models: Sequence[Forecaster]) -> np.ndarray:
    """Each model's median time for one pass. After one to warm up, they take turns for about half a second."""

    def turn() -> list[float]:
        return [seconds(partial(blank_forecast, model), model.device) for model in models]

    turns = round(0.5 / max(sum(turn()), 0.025))
    return np.median([turn() for _ in range(max(1, turns))], 0)


def costs(models: dict[str, Forecaster]) -> xr.Dataset:
    """Of models that are in place, and not yet compiled: one forecast never is. An ensemble's is one member's."""
    passes = np.array([model.passes(TEN_DAYS) for model in models.values()])
    columns = dict(
        parameters=[model.size() for model in models.values()],
        training_hours=[model.record.all_seconds / 3600 for model in models.values()],
        forecast_tflop=passes * [pass_flops(model) / 1e12 for model in models.values()],
        forecast_seconds=passes * pass_seconds(list(models.values())),
    )
    table = xr.Dataset({name: ("model", np.array(values, float)) for name, values in columns.items()})
    return table.assign_coords(model=np.array(list(models), str))
