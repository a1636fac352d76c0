"""Where forecasts err, and at which scales: the maps of bias and the spectra in scores.nc, for the pictures."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from support.grids import GRID_AXES, Grid


class Patterns:
    """Running sums by lead: for each model, and then for the truth."""

    def __init__(self, grid: Grid, leads: int, models: int, channels: int, device: torch.device) -> None:
        self.grid, self.area = grid, torch.tensor(grid.area(), device=device)
        self.maps = torch.zeros(leads, models + 2, channels, *grid.shape, device=device)  # the last are the counts
        self.spectra = self.area.new_zeros(leads, models + 1, channels, len(grid.lon) // 2 + 1)

    def add(self, lead: int, forecasts: list[Tensor], truth: Tensor, known: Tensor) -> None:
        """All are (B, C, H, W)."""
        self.maps[lead, -1] += known.sum(0)
        blank = torch.where(known.any(-1, keepdim=True), torch.nan, 0)  # a row with holes has no spectrum
        for i, maps in enumerate([*forecasts, truth]):
            self.maps[lead, i] += (maps if maps is truth else maps - truth).where(known, 0).sum(0)
            waves = torch.fft.rfft(maps.where(known, blank).double(), norm="forward")
            power = waves.real**2 + waves.imag**2
            power[..., 1 : (maps.size(-1) + 1) // 2] *= 2  # so that it sums to the mean square
            self.spectra[lead, i] += (power * self.area).mean(2).sum(0)

    def dataset(self, starts: np.ndarray) -> xr.Dataset:
        """The means, given how many `starts` each lead and channel had."""
        maps = (self.maps[:, :-1] / self.maps[:, -1:]).cpu().numpy()
        spectra = self.spectra.cpu().numpy() / starts[:, None, :, None]
        variables = dict(
            bias_map=(("lead_hours", "model", "shown", *GRID_AXES), maps[:, :-1]),
            truth_map=(("lead_hours", "shown", *GRID_AXES), maps[:, -1]),
            spectrum=(("lead_hours", "model", "shown", "wavenumber"), spectra[:, :-1]),
            truth_spectrum=(("lead_hours", "shown", "wavenumber"), spectra[:, -1]),
        )
        coords = dict(latitude=self.grid.lat, longitude=self.grid.lon, wavenumber=np.arange(spectra.shape[-1]))
        return xr.Dataset(variables, coords)
