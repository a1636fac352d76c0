"""The climatology: a baseline, and what anomalies are measured from."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data import Store
from support.errors import size_text
from support.files import atomic
from support.periods import STEP, dates

CLIMATOLOGIES = Path("datasets/climatology")


class Climatology:
    """The mean of some frames by hour and day of the year, smoothed over 61 days and cached on disk.

    With under two years of frames it is their plain mean.
    """

    def __init__(self, store: Store, rows: np.ndarray) -> None:
        self.seasonal = len(rows) >= 2 * 365 * 24 // STEP
        if not self.seasonal:
            print("climatology: the training period's plain mean, because it holds under two years")
            total = torch.zeros(store.frames.shape[1:], dtype=torch.float64)
            for row in rows[:, None]:
                total += store.read(row)[0]
            self.maps = (total / len(rows)).float().numpy()
            return
        file = CLIMATOLOGIES / f"{store.fingerprint(rows)}.npy"
        shape = len(store.channels), 24 // STEP, 366, *store.grid.shape
        if not file.exists():
            print(f"climatology: writing {size_text(4 * math.prod(shape))} to {file}, once for this training period")
            with atomic(file) as partial, partial.open("wb") as stream:
                np.lib.format.write_array_header_1_0(stream, dict(descr="<f4", fortran_order=False, shape=shape))
                for channel, hour in tqdm(list(np.ndindex(shape[:2])), "climatology", disable=None):
                    stream.write(self.smoothed(store, rows, channel, hour).astype("<f4").data)
        self.maps = np.load(file, mmap_mode="r")

    @staticmethod
    def slots(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each time's frame of the day and day of the year, from 0."""
        return times % 24 // STEP, (dates(times) - dates(times).astype("datetime64[Y]")).astype(int) // 24

    def smoothed(self, store: Store, rows: np.ndarray, channel: int, hour: int) -> np.ndarray:
        hours, days = self.slots(store.times[rows])
        rows, days = rows[hours == hour], days[hours == hour]
        sums = np.zeros((366, store.frames[0, 0].size))
        for row, day in zip(rows, days, strict=True):
            record = store.index[row]
            sums[day] += store.frames[row, channel].ravel() * record["scale"][channel] + record["offset"][channel]
        apart = np.abs(np.arange(366)[:, None] - np.arange(366))
        window = (30.0 - np.minimum(apart, 366 - apart)).clip(0)  # a triangle that is 0 at 30 days, and wraps
        counts = np.bincount(days, minlength=366)
        window[window @ counts == 0] = 1  # a season with no data gets the mean of all
        return window @ sums / (window @ counts)[:, None]

    def at(self, times: np.ndarray) -> Tensor:
        if not self.seasonal:
            return torch.from_numpy(self.maps).expand(len(times), -1, -1, -1)
        return torch.from_numpy(
            np.stack([self.maps[:, hour, day] for hour, day in zip(*self.slots(times), strict=True)])
        )
