"""The files of scores, which never destroy earlier ones; and a reference, as it is read from such a file."""

import csv
import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from support.files import as_text, atomic, in_turn, scratch, sweep
from support.periods import Period

RESULTS = "plots", "scores.csv", "scores.nc"
SCORE_AXES = "model", "channel", "region", "lead_hours"


@dataclass
class Reference:
    """Another model's scores, to measure skill against."""

    name: str
    rmse: dict[tuple[str, float | None, int], float]  # in one region, by variable, level and lead in hours
    grid: str | None = None
    period: Period | None = None  # of its starts
    persistence: dict[tuple, float] = field(default_factory=dict)  # its RMSEs, if evaluate.py wrote them


def score_rows(scores: xr.Dataset) -> Iterator[dict[str, Any]]:
    """One row for each score that is defined."""
    metrics = [name for name, values in scores.data_vars.items() if values.dims == SCORE_AXES]
    table = scores[metrics].to_dataarray("metric").transpose(*SCORE_AXES, "metric").to_dataframe("value")
    for row in table[np.isfinite(table.value)].reset_index().itertuples():
        level = None if np.isnan(row.level) else row.level
        key = dict(model=row.model, variable=row.variable_name, level=level, region=row.region)
        yield key | dict(lead_hours=row.lead_hours, metric=row.metric, value=row.value)
    if "brier" in scores:
        for (model, event, region, lead), value in scores.brier.to_series().dropna().items():
            key = dict(model=model, variable=event, level=None, region=region)
            yield key | dict(lead_hours=lead, metric="brier", value=value)


def write_csv(scores: xr.Dataset, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["model", "variable", "level", "region", "lead_hours", "metric", "value"])
        writer.writeheader()
        for row in score_rows(scores):
            level = row["level"] and f"{row['level']:g}"
            writer.writerow(row | dict(model=as_text(row["model"]), variable=as_text(row["variable"]), level=level))


def set_aside(out: Path) -> None:
    """Move a folder's results into a new one under earlier/. scores.nc is copied, so that a reader always finds one."""
    sweep(out / "plots")
    held = [path for name in RESULTS if (path := out / name).exists()]
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(held[-1].stat().st_mtime))
    aside = next(new for i in itertools.count(1) if not (new := out / "earlier" / f"{stamp}-{i}").exists())
    with scratch(out) as folder:
        aside.mkdir(parents=True)
        for path in held:
            (Path(shutil.copy2(path, folder)) if path.suffix == ".nc" else path).rename(aside / path.name)
    print(f"moved the earlier results to {aside}")


def save_scores(scores: xr.Dataset, out: Path) -> None:
    """Write both files. Different scores in that folder are set aside first, so even a kill leaves no mixed pair."""
    with in_turn(out), atomic(out / "scores.csv") as csv, atomic(out / "scores.nc") as netcdf:
        scores.to_netcdf(netcdf, engine="netcdf4")
        write_csv(scores, csv)
        with suppress(OSError):
            old, new = (xr.load_dataset(file, engine="netcdf4") for file in (out / "scores.nc", netcdf))
            old, new = (x.drop_vars("forecast_seconds", errors="ignore") for x in (old, new))  # no two timings agree
            if old.identical(new) and csv.read_bytes() == (out / "scores.csv").read_bytes():
                return
        if (out / "scores.nc").exists() or (out / "scores.csv").exists():
            set_aside(out)
