"""Whether a difference between models is more than noise."""

import numpy as np
import xarray as xr

from support.variables import BASELINES

BLOCKS = 8  # so that each is weeks long, as spells of weather are
STUDENT_T = 2.365  # its 97.5% point, for BLOCKS - 1 degrees of freedom
FEWEST_STARTS = 240  # with fewer, a block is too short for the interval to hold
RESAMPLES = 1000


def bootstrap_weights(starts: int) -> np.ndarray:
    """(RESAMPLES, starts): each row draws blocks of consecutive starts, which wrap round, and sums to 1."""
    firsts = np.random.default_rng(0).integers(starts, size=(RESAMPLES, BLOCKS, 1))
    drawn = ((firsts + np.arange(starts // BLOCKS)) % starts).reshape(RESAMPLES, -1)
    return np.stack([np.bincount(row, minlength=starts) for row in drawn]) / drawn.shape[1]


def differences(mse: xr.DataArray) -> dict[str, xr.DataArray]:
    """Each model's RMSE less the first's, from their mean squared errors by start; and the ends of its 95% interval.

    The bootstrap is paired: all models get the same resampled starts. NaN is a start that was not scored.
    """
    mse = mse.drop_sel(model=list(BASELINES), errors="ignore")
    if mse.sizes["model"] < 2:
        return {}

    def difference(mean: xr.DataArray) -> xr.DataArray:
        rmse = mean.where(mean < np.inf) ** 0.5
        return rmse[dict(model=slice(1, None))] - rmse.isel(model=0, drop=True)

    result, scored = difference(mse.mean("start")), mse.isel(model=0, drop=True).notnull()
    if mse.sizes["start"] < FEWEST_STARTS:
        return dict(difference=result)
    weights = xr.DataArray(bootstrap_weights(mse.sizes["start"]), dims=("resample", "start"))
    means = xr.dot(mse.fillna(0), weights, optimize=True) / xr.dot(scored, weights, optimize=True)
    margin = STUDENT_T * difference(means).std("resample", skipna=False).where(scored.sum("start") >= FEWEST_STARTS)
    return dict(difference=result, difference_low=result - margin, difference_high=result + margin)
