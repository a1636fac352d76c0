"""Other people's scores, as a reference for skill."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from formats.fields import unit_factors
from formats.tables import read_table, to_number
from formats.timing import duration
from support.errors import UserError
from support.grids import REGIONS, Box, Grid, scored_box
from support.periods import STEP, Period, hours
from support.scores import Reference, score_rows
from support.variables import BASELINES, VARIABLES, is_named


def read_reference(path: Path, choice: str | None, box: Box = ()) -> Reference:
    """Read a run's scores, a CSV of RMSEs, or a results file from WeatherBench 2: in a box, or else global."""
    path = path / "scores.nc" if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"there is no reference at {path}; name a results file, a CSV or a folder of scores")
    told: dict[str, Any] = {}
    region = next((name for name, bounds in REGIONS.items() if bounds == (box or REGIONS["global"])), "box")
    if match := re.search(r"_(\d+x\d+)_(\d{4})(?!\d)", path.name):  # WeatherBench's way of naming files
        told = dict(grid=match[1], period=Period.parse(match[2]))
    if path.suffix.lower() != ".nc":
        records = csv_records(path)
    else:
        with xr.open_dataset(path, engine="netcdf4", decode_timedelta=False) as file:
            if "test_period" in file.attrs:
                told = dict(grid=file.grid, period=Period.spanning(hours(file.start.values)))
                records = [row for row in score_rows(file) if row["metric"] == "rmse"]
                records = [row for row in records if row["region"] != "box" or scored_box(file.attrs) == box]
            else:
                records = list(weatherbench_records(file, path, region))

    ours = [r for r in records if (r["model"], r.get("metric")) == ("persistence", "rmse")]
    ours = [record for record in ours if record["region"] != "box" or region == "box"]
    told["persistence"] = {(r["variable"], r["level"], r["region"], r["lead_hours"]): r["value"] for r in ours}
    records = [record for record in records if record.get("region", "global") == region]
    models = list(dict.fromkeys(record["model"] for record in records))
    if not models and box:
        raise UserError(f"{path} holds no RMSE for this box; score it with the same --region, or leave --region out")
    if not models:
        raise UserError(f"{path} holds no global RMSE")
    runs = [name for name in models if name not in BASELINES]
    own_analysis = [name for name in models if name.lower().endswith(":hres_t0")]  # the paper's reference
    matches = [name for name in models if choice in (name, name.partition(":")[0])] if choice else own_analysis or runs
    if len(matches) != 1:
        raise UserError(f"choose one model in {path} with --reference-model: {', '.join(models)}")
    rmse: dict[tuple[str, float | None, int], float] = {}
    for record in records:
        key, value = (record["variable"], record["level"], record["lead_hours"]), record["value"]
        if record["model"] == matches[0] and 0 < value < np.inf and rmse.setdefault(key, value) != value:
            raise UserError(f"{path} has two RMSEs for {key[0]} at {key[2]} h; keep one")
    return Reference(matches[0], rmse, **told)


def in_si(value: float, name: str, units: str | None, where: object) -> float:
    """An error of a variable, in the units that nanoOtter uses."""
    if not units or name not in VARIABLES:
        return value
    if factors := unit_factors(units, VARIABLES[name].units):
        return value * factors[0]
    raise UserError(f"{where}: {name} is in {units!r}, which is not a kind of {VARIABLES[name].units}")


def weatherbench_records(file: xr.Dataset, path: Path, region: str) -> Iterator[dict[str, Any]]:
    if "lead_time" not in file.coords:
        raise UserError(f"{path} is neither scores.nc nor WeatherBench results with a lead_time")
    if region not in np.ravel(file.get("region", "global")):
        return
    file = file.sel(region=region) if "region" in file.dims else file
    lead = file.lead_time.assign_attrs(units=file.lead_time.attrs.get("units", "hours"))
    file = file.assign_coords(lead_time=duration(lead, str(path)).values / np.timedelta64(1, "h"))
    for name in map(str, file.data_vars):
        if name.startswith("rmse."):
            for row in file[name].to_dataframe("value").reset_index().to_dict("records"):
                level = row["level"] if "level" in file[name].dims else None
                key = dict(model=path.stem, variable=name[5:], level=level, lead_hours=round(row["lead_time"]))
                value = in_si(row["value"], name[5:], file[name].attrs.get("units"), path)
                yield key | dict(region=region, value=value)


def csv_records(path: Path) -> list[dict[str, Any]]:
    """The RMSEs in a scores.csv, or in a table of variable, level, lead_hours and rmse."""

    def is_header(names: list[str]) -> bool:
        return {"variable", "level", "lead_hours"} <= {*names} and ("rmse" in names or "metric" in names)

    records, spellings = [], dict[str, str]()
    for where, row, delimiter in read_table(path, is_header, "variable, level, lead_hours and rmse"):
        if row.get("metric", "rmse").lower() != "rmse":
            continue
        model = ":".join(row[key] for key in ("model", "truth") if key in row) or path.stem
        name = next((name for name in VARIABLES if is_named(name, row["variable"])), row["variable"])
        upper = row["level"] and (name not in VARIABLES or VARIABLES[name].kind == "upper")
        value = to_number(row.get("rmse", row.get("value", "")), where, delimiter == ";")
        record = dict(
            model=spellings.setdefault(model.lower(), model),
            variable=name,
            level=to_number(row["level"], where) if upper else None,
            lead_hours=to_number(row["lead_hours"], where),
            metric=row.get("metric"),
            region=row.get("region", "global").lower(),
            value=in_si(value, name, row.get("units") or row.get("unit"), where),
        )
        records.append(record)
    return records


def check_comparable(reference: Reference, grid: Grid, starts: np.ndarray, baselines: xr.Dataset) -> None:
    """Refuse a reference for another grid or other starts. `baselines` has the 6-hour scores on these."""
    advice = "score both on one store, with the same --test, --lead-hours and --region"
    if reference.grid not in (None, str(grid)):
        raise UserError(f"the reference is on a {reference.grid} grid and the store on {grid}; use one on {grid}")
    if period := reference.period:
        expected = (period.last - period.first) // 12 + 1
        if not period.holds(starts).all() or (len(starts) < 0.95 * expected and not reference.persistence):
            raise UserError(f"the reference covers {period}, and these starts {Period.spanning(starts)}; {advice}")
    for row in score_rows(baselines.sel(model=["persistence"])):  # so that a CSV, with no dates, is checked too
        theirs = reference.persistence.get((row["variable"], row["level"], row["region"], STEP))
        if row["metric"] == "rmse" and theirs and abs(row["value"] / theirs - 1) > 1e-4:
            other = "another --region" if row["region"] == "box" else "other starts or data"
            raise UserError(f"the reference is of {other}, as its persistence scores differently; {advice}")
