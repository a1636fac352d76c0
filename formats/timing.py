"""When a dataset's maps are for: each one's start, valid time and member, by CF's attributes or a table of names."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from support.errors import UserError
from support.periods import hours

STARTS = "forecast_reference_time init_time initial_time initialization_time initialisation_time"  # as attributes too
ROLES = dict(
    start=f"{STARTS} reftime reference_time base_time issue_time init",
    lead="forecast_period prediction_timedelta step lead_time leadtime lead lead_hours forecast_hour",
    member="realization number member member_id ensemble ensemble_member ens sample",
    valid="valid_time datetime",
)
ROLE_OF = {name: role for role, names in ROLES.items() for name in names.split()}
DURATION = r"d|days?|h|hrs?|hours?|min(utes?)?|s|(milli|micro|nano)?seconds?"
NO_MEMBER = ""  # the label of a single forecast, and of an ensemble's mean or spread
STATISTIC = r"mean|avg|average|median|spread|std|standard_deviation"
FORECAST = "holds forecast steps, so it is a forecast; use analyses here, and give forecasts to evaluate.py"


@dataclass(eq=False)
class Timing:
    """Arrays that broadcast over `dims`. A run lies along the last of them."""

    dims: tuple[Hashable, ...]
    starts: np.ndarray
    times: np.ndarray
    members: np.ndarray
    spans: np.ndarray | None  # the hours between CF's bounds
    plain: str  # "start" or "valid": how a time is read that is not named as either


def roles(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """The variables that have one of ROLES; as "time", one that does not say which it has; and a "stated" start."""
    found: dict[str, xr.DataArray] = {}
    for name in dict.fromkeys([*dataset.coords, *dataset.dims, *dataset.data_vars]):
        x = dataset[name]
        role = ROLE_OF.get(str(x.attrs.get("standard_name"))) or ROLE_OF.get(str(name).lower())
        if not role and name in dataset.coords and x.dtype.kind == "M":
            role = "valid" if "valid" in str(x.attrs.get("long_name")).lower() else "time"
        is_duration = x.dtype.kind == "m" or re.fullmatch(DURATION, str(x.attrs.get("units")).lower())
        role = role or ("lead" if is_duration and (name in dataset.dims or name == "time") else None)
        if role in ("start", "valid") and x.dtype.kind != "M":
            continue
        if role and (role not in found or name in dataset.dims):
            found[role] = x
    for key in STARTS.split():
        if isinstance(text := dataset.attrs.get(key), str):
            text = re.sub(r"^(\d{8})(\d\d)$", r"\1T\2", text.removesuffix(" UTC"))
            start = pd.to_datetime(text, errors="coerce", utc=True, format="ISO8601")
            found |= {} if pd.isna(start) else {"stated": xr.DataArray(start.tz_localize(None))}
    return found


def not_an_analysis(dataset: xr.Dataset) -> str | None:
    found = roles(dataset)
    if "member" in found and len(np.unique(found["member"])) > 1:
        return "holds several ensemble members; keep one, or use the reanalysis"
    start, valid = found.get("start", found.get("stated")), found.get("valid", found.get("time"))
    later = start is not None and valid is not None and (valid.variable != start.variable).any()
    if found["lead"].values.astype(float).any() if "lead" in found else later:
        return FORECAST
    return None


def whole_hours(coord: Any, source: str) -> np.ndarray:
    times = coord.values
    if times.dtype.kind != "M" or np.isnat(times).any():
        raise UserError(f"{source} has times that are not dates of the standard calendar; check their units attribute")
    minutes = (np.atleast_1d(times) + np.timedelta64(30, "s")).astype("datetime64[m]")
    return np.where(minutes.astype(np.int64) % 60 == 0, hours(minutes), -1)


def duration(lead: xr.DataArray, source: str) -> xr.Variable:
    if lead.dtype.kind == "m":
        return lead.variable
    units = str(lead.attrs.get("units", "h" if "hour" in str(lead.name) else "")).lower()
    try:
        unit = pd.Timedelta(1, "D" if units == "d" else units or "none").to_timedelta64().astype("timedelta64[ns]")
    except ValueError:
        raise UserError(f"{source} does not say how long its {lead.name} is; set its units, such as to hours") from None
    return lead.variable.astype(float) * unit


def spans(dataset: xr.Dataset, time: xr.DataArray, source: str) -> xr.Variable | None:
    """The hours between CF's bounds of a valid time or a lead; NaN where they do not end at it."""
    name = time.attrs.get("bounds")
    if name not in dataset.variables or (dataset[name].dtype.kind == "M") != (time.dtype.kind == "M"):
        return None
    bounds = dataset[name].assign_attrs(time.attrs | dataset[name].attrs).rename(time.name)
    edges, end = (x.variable if x.dtype.kind == "M" else duration(x, source) for x in (bounds, time))
    pair = [dim for dim in edges.dims if dim not in end.dims]
    return ((end - edges.min(pair)) / np.timedelta64(1, "h")).where(edges.max(pair) == end)


def member_labels(dataset: xr.Dataset, member: xr.DataArray | None) -> xr.Variable:
    """Two jobs number their members alike, so a file's `seed` is a part of each label."""
    methods = " ".join(str(x.attrs.get("cell_methods")) for x in dataset.data_vars.values())
    if member is None or re.search(rf"({member.name}|realization): *({STATISTIC})", methods):
        return xr.Variable((), NO_MEMBER)
    seed = f" of seed {dataset.attrs['seed']}" if "seed" in dataset.attrs else ""
    names = member.values.astype(str)
    labels = [NO_MEMBER if re.search(rf"^$|{STATISTIC}", name.lower()) else name + seed for name in names.flat]
    return xr.Variable(member.dims, np.reshape(labels, names.shape))


def timing(dataset: xr.Dataset, source: str) -> Timing:
    """Any two of the start, the lead and the valid time give the third."""
    found, plain = roles(dataset), ""
    known: dict[str, xr.Variable] = {role: found[role].variable for role in ("start", "valid") if role in found}
    if "lead" in found and (len(known) < 2 or "units" in found["lead"].attrs or found["lead"].dtype.kind == "m"):
        known["lead"] = duration(found["lead"], source)
    if len(known) < 2 and "time" in found:
        time, role = found["time"].variable, "start" if "valid" in known else "valid"
        if (lead := known.get("lead")) is not None:
            from_stated = "stated" in found and (time - lead == found["stated"].variable).all()
            one_run = from_stated or len(np.unique(lead)) > len(np.unique(time - lead)) == 1
            if not one_run:  # CF's plain "time" is the valid time, and WeatherBench's is the start
                role = plain = "valid" if time.attrs.get("standard_name") == "time" else "start"
        known[role], found[role] = time, found["time"]
    if len(known) < 2 and "stated" in found:
        known.setdefault("start", found["stated"].variable)
    if len(known) < 2:
        raise UserError(
            f"{source} is not a forecast, or does not say when it began: it needs two of a start "
            "(forecast_reference_time), a lead (forecast_period) and a valid_time"
        )
    start = known["start"] if "start" in known else known["valid"] - known["lead"]
    lead = known["lead"] if "lead" in known else known["valid"] - start
    member = member_labels(dataset, found.get("member"))
    dims = [dim for dim in dict.fromkeys([*member.dims, *start.dims, *lead.dims]) if dataset.sizes[dim] > 1]
    if dataset.sizes.get("time", 1) > 1 and "time" not in dims:
        raise UserError(f"{source} has a time axis that its start and its lead do not follow; mend or drop those")
    if "valid" in known and (abs(start + lead - known["valid"]) >= np.timedelta64(30, "m")).any():
        raise UserError(f"{source} has valid times that are not its start plus its lead; mend or drop one of the three")
    dims.sort(key=lambda dim: (dim in lead.dims, dim not in start.dims))
    starts, times, members = (x.squeeze().set_dims(dims) for x in (start, start + lead, member))
    bounded = (spans(dataset, found[role], source) for role in ("valid", "lead") if role in known)
    lengths = next((x.squeeze().set_dims(dims).values for x in bounded if x is not None), None)
    whole = whole_hours(starts, source), whole_hours(times, source)
    return Timing(tuple(dims), *whole, np.atleast_1d(members), lengths, plain)
