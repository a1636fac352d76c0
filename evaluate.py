"""Score forecasts as WeatherBench does, beside persistence and climatology.

    python evaluate.py                                 the newest run, on its test period
    python evaluate.py RUN... --reference FILE         several runs, and their skill against FILE
    python evaluate.py persistence --data STORE        the two baselines alone

All forecasts roll out in step, and each lead is scored and dropped as it comes, so memory holds sums
and never a whole forecast. Unlike the training loss, an RMSE takes its root after the mean over
starts. docs/scores.md defines the scores and the files.
"""

import argparse
import csv
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from tqdm import tqdm

from data import DEFAULT_STORE, STEP, SYNTHETIC, VARIABLES, Channel, Grid, Parser, Period, Store, UserError, atomic
from data import command, dates, hours, is_named, lead_hours, number, size_text, split
from hardware import device_flags, pick_device
from model import Forecaster, Otter, ensemble_size, load, member_flags, newest_run
from train import fair_crps

REGIONS = {  # south, north, west, east; bounds included
    "global": (-90, 90, 0, 360),
    "tropics": (-20, 20, 0, 360),
    "northern-hemisphere": (20, 90, 0, 360),
    "southern-hemisphere": (-90, -20, 0, 360),
    "europe": (35, 75, -12.5, 42.5),
}
HEADLINE = [
    ("geopotential", 500), ("specific_humidity", 700), ("temperature", 850),
    ("u_component_of_wind", 850), ("v_component_of_wind", 850), ("2m_temperature", None),
    ("mean_sea_level_pressure", None), ("10m_u_component_of_wind", None), ("10m_v_component_of_wind", None),
]  # fmt: skip
METRICS = "rmse", "mae", "bias", "acc", "crps", "spread_skill"
BASELINES = "persistence", "climatology"
CLIMATOLOGIES = Path("datasets/climatology")
PRINTED_LEADS = 6, 24, 72, 120, 240
FEW = 12  # with no more channels than this, all are shown


def inside(grid: Grid, box: Sequence[float]) -> np.ndarray:
    """Which grid points lie in a (south, north, west, east) box."""
    south, north, west, east = box
    rows = (south - 1e-4 <= grid.lat) & (grid.lat <= north + 1e-4)
    return np.outer(rows, (grid.lon - west + 1e-4) % 360 <= east - west + 2e-4)


def label(channel: Channel) -> str:
    short = VARIABLES[channel.name].short if channel.name in VARIABLES else channel.name
    return short if channel.level is None else f"{short}{channel.level:g}"


def shown(channels: Sequence[Channel]) -> list[int]:
    """Which channels to print and draw: all of a few, or else the Otter paper's headline variables."""
    headline = [i for key in HEADLINE for i, channel in enumerate(channels) if channel[:2] == key]
    return list(range(len(channels))) if len(channels) <= FEW else headline or list(range(FEW))


# ---- Climatology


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


# ---- Scoring


class Scorer:
    """Running sums over starts. All channels get the scores; those `shown` also get maps and spectra."""

    def __init__(self, grid: Grid, channels: list[Channel], names: list[str], leads: int, device: torch.device) -> None:
        self.grid, self.channels, self.names = grid, channels, names
        self.shown = shown(channels)
        masks = {name: mask for name, box in REGIONS.items() if (mask := inside(grid, box)).any()}
        self.regions = list(masks)
        weights = np.stack([(mask * grid.area()).ravel() for mask in masks.values()], 1)
        self.weights = torch.tensor(weights / weights.sum(0), device=device)  # (points, regions)
        self.area = torch.tensor(grid.area(), device=device)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(leads, *shape, dtype=torch.float64, device=device)

        self.sums = zeros(len(names), 8, len(channels), len(masks))
        self.truth_sums = zeros(2, len(channels), len(masks))
        self.maps = zeros(len(names) + 1, len(self.shown), *grid.shape)  # the truth's come last
        self.spectra = zeros(len(names) + 1, len(self.shown), len(grid.lon) // 2 + 1)
        self.broken = zeros(len(names))
        self.by_start: list[list[np.ndarray]] = [[] for _ in range(leads)]

    def means(self, *maps: Tensor) -> Tensor:
        """Area means of (B, C, H, W) maps, as (maps, B, C, regions)."""
        return torch.stack([x.flatten(2) @ self.weights for x in maps])

    def add(self, lead: int, forecasts: Sequence[Tensor], truth: Tensor, climate: Tensor) -> None:
        """Forecasts are (B, members, C, H, W); `truth` and `climate` are (B, C, H, W)."""
        truth = truth.double()
        observed = truth - climate
        self.truth_sums[lead] += self.means(truth, truth**2).sum(1)
        observed_square, by_start = self.means(observed**2), []
        for i, members in enumerate(forecasts):
            finite = members.isfinite()
            self.broken[lead, i] += (~finite).flatten(1).any(1).sum()
            members = members.where(finite, torch.nan).double()
            forecast, count = members.mean(1), members.size(1)
            # A calibrated ensemble's mean has a squared error of (1 + 1 / M) times the members' variance.
            variance = members.var(1) * (1 + 1 / count) if count > 1 else torch.full_like(truth, torch.nan)
            crps = fair_crps(members - truth[:, None]) if count > 1 else variance
            error, predicted = forecast - truth, forecast - climate
            means = self.means(error**2, error.abs(), error, crps, variance, predicted * observed, predicted**2)
            self.sums[lead, i] += torch.cat([means, observed_square]).sum(1)
            by_start.append(means[0, :, :, 0][:, self.shown].sqrt())
            self.add_maps(lead, i, forecast[:, self.shown])
        self.add_maps(lead, -1, truth[:, self.shown])
        self.by_start[lead].append(torch.stack(by_start).float().cpu().numpy())

    def add_maps(self, lead: int, i: int, maps: Tensor) -> None:
        self.maps[lead, i] += maps.sum(0)
        power = torch.fft.rfft(maps, norm="forward").abs().square()
        power[..., 1 : (maps.size(-1) + 1) // 2] *= 2  # so that it sums to the mean square
        self.spectra[lead, i] += (power * self.area).mean(2).sum(0)

    def dataset(self, starts: np.ndarray) -> xr.Dataset:
        sums, truth, maps, spectra = (
            x.cpu().numpy() / len(starts) for x in (self.sums, self.truth_sums, self.maps, self.spectra)
        )
        square, absolute, bias, crps, variance, product, predicted, observed = np.moveaxis(sums, 2, 0)
        norm = np.sqrt(predicted * observed)
        score, place = ("lead_hours", "model", "channel", "region"), ("shown", "latitude", "longitude")
        labels = np.array([label(channel) for channel in self.channels])
        variables = dict(
            rmse=(score, np.sqrt(square)),
            mae=(score, absolute),
            bias=(score, bias),
            acc=(score, product / np.where(norm > 0, norm, np.nan)),
            truth_mean=(("lead_hours", "channel", "region"), truth[:, 0]),
            truth_std=(("lead_hours", "channel", "region"), np.sqrt((truth[:, 1] - truth[:, 0] ** 2).clip(0))),
            non_finite_starts=(("lead_hours", "model"), self.broken.cpu().numpy().astype(int)),
            rmse_by_start=(("lead_hours", "model", "start", "shown"), [np.hstack(x) for x in self.by_start]),
            bias_map=(("lead_hours", "model", *place), (maps[:, :-1] - maps[:, -1:]).astype(np.float32)),
            truth_map=(("lead_hours", *place), maps[:, -1].astype(np.float32)),
            spectrum=(("lead_hours", "model", "shown", "wavenumber"), spectra[:, :-1]),
            truth_spectrum=(("lead_hours", "shown", "wavenumber"), spectra[:, -1]),
        )
        if not np.isnan(crps).all():
            variables |= dict(
                crps=(score, crps), spread_skill=(score, np.sqrt(variance / np.where(square > 0, square, np.nan)))
            )
        coords = dict(
            model=self.names,
            channel=labels,
            variable_name=("channel", [channel.name for channel in self.channels]),
            level=("channel", [channel.level or np.nan for channel in self.channels]),
            units=("channel", [channel.units for channel in self.channels]),
            shown=labels[self.shown],
            region=self.regions,
            lead_hours=STEP * np.arange(1, len(sums) + 1),
            start=dates(starts).astype("datetime64[ns]"),
            latitude=self.grid.lat,
            longitude=self.grid.lon,
            wavenumber=np.arange(spectra.shape[-1]),
        )
        return xr.Dataset(variables, coords).transpose("model", "channel", "shown", "region", "lead_hours", ...)


def shared_channels(store: Store, models: Collection[Forecaster]) -> list[Channel]:
    if channels := [c for c in store.channels if all(c in model.channels for model in models)]:
        return channels
    raise UserError("these models share no variable; score them one at a time")


def choose_starts(store: Store, test: Period, leads: int | None) -> tuple[np.ndarray, int]:
    """The rows at 00 and 12 UTC with all their history and truth, and the number of leads."""
    rows = store.rows(test)
    rows = rows[store.times[rows] % 12 == 0]
    history = Otter.history - 1  # for every model, so that all scores cover the same starts
    if leads is None:
        enough = (n for n in range(40, 4, -4) if 2 * len(store.unbroken(rows, history, n)) >= len(rows))
        leads = next(enough, 4)
    starts = store.unbroken(rows, history, leads)
    if not len(starts):
        raise UserError(
            f"no 00 or 12 UTC start in {test} has 18 h of history and {STEP * leads} h of truth; "
            "give another --test or a shorter --lead-hours"
        )
    left_out = f"; {len(rows) - len(starts)} more lack history or truth" * (len(starts) < len(rows))
    print(f"test: {test}, {len(starts)} starts, to {STEP * leads} h{left_out}")
    return starts, leads


@torch.no_grad()
def score(
    models: dict[str, Forecaster],
    store: Store,
    climatology: Climatology,
    starts: np.ndarray,
    leads: int,
    device: torch.device,
    args: argparse.Namespace,
) -> xr.Dataset:
    """Score the models and the baselines on the channels that they all have."""
    channels = shared_channels(store, models.values())
    columns = store.columns(channels)
    scorer = Scorer(store.grid, channels, [*models, *BASELINES], leads, device)

    def rollout(model: Forecaster, past: Tensor, times: np.ndarray) -> Iterator[Tensor]:
        own = [model.channels.index(channel) for channel in channels]
        members = args.members if model.design.noise else 1
        frames = model.ensemble(past[:, :, store.columns(model.channels)], times, leads, members, args.seed)
        return (frame[:, :, own] for frame in frames)

    size = args.batch_size or max(1, 4 // args.members)
    groups = [starts[i : i + size] for i in range(0, len(starts), size)]
    for model in models.values():
        model.speed_up(args.compile, len(groups) * leads, size * args.members)
    offsets = [np.arange(1 - Otter.history, 1), *np.arange(1, leads + 1)]
    batches = store.batches((np.add.outer(rows, offset) for rows in groups for offset in offsets), device)
    for rows in tqdm(groups, "score", unit="batch", disable=None):
        past, _ = next(batches)
        rollouts = [rollout(model, past, store.times[rows]) for model in models.values()]
        persistence = past[:, -1:, columns]
        for lead, (truth, _) in enumerate(itertools.islice(batches, leads)):
            climate = climatology.at(store.times[rows + lead + 1]).to(device)[:, columns]
            scorer.add(lead, [*map(next, rollouts), persistence, climate[:, None]], truth[:, columns], climate)
    return scorer.dataset(store.times[starts])


# ---- Skill against a reference


@dataclass
class Reference:
    name: str
    rmse: dict[tuple[str, float | None, int], float]  # global, by variable, level and lead in hours
    grid: str | None = None
    period: Period | None = None  # of its starts


def read_reference(path: Path, choice: str | None) -> Reference:
    """Read a run's scores, a CSV of RMSEs, or a results file from WeatherBench 2."""
    path = path / "scores.nc" if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"there is no reference at {path}; name a results file, a CSV or a folder of scores")
    told: dict[str, Any] = {}
    if match := re.search(r"_(\d+x\d+)_(\d{4})(?!\d)", path.name):  # WeatherBench's way of naming files
        told = dict(grid=match[1], period=Period.parse(match[2]))
    if path.suffix.lower() != ".nc":
        records = csv_records(path)
    else:
        with xr.open_dataset(path, engine="netcdf4", decode_timedelta=False) as file:
            if "test_period" in file.attrs:
                told = dict(grid=file.grid, period=Period.spanning(hours(file.start.values)))
                records = [row for row in score_rows(file) if row["metric"] == "rmse" and row["region"] == "global"]
            else:
                records = list(weatherbench_records(file, path))

    models = list(dict.fromkeys(record["model"] for record in records))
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


def weatherbench_records(file: xr.Dataset, path: Path) -> Iterator[dict[str, Any]]:
    if "lead_time" not in file.coords or "global" not in np.ravel(file.get("region", "global")):
        raise UserError(f"{path} is neither scores.nc nor WeatherBench results with lead_time and a global region")
    file = file.sel(region="global") if "region" in file.dims else file
    in_hours = dict(days=24, hours=1, minutes=1 / 60, seconds=1 / 3600, nanoseconds=1 / 3.6e12)
    if (units := file.lead_time.attrs.get("units", "hours")) not in in_hours:
        raise UserError(f"{path} gives lead_time in {units}; use hours")
    file = file.assign_coords(lead_time=file.lead_time * in_hours[units])
    for name in map(str, file.data_vars):
        if name.startswith("rmse."):
            for row in file[name].to_dataframe("value").reset_index().to_dict("records"):
                level = row["level"] if "level" in file[name].dims else None
                key = dict(model=path.stem, variable=name[5:], level=level, lead_hours=round(row["lead_time"]))
                yield key | dict(value=row["value"])


def csv_records(path: Path) -> list[dict[str, Any]]:
    """The global RMSEs in a scores.csv, or in a table of variable, level, lead_hours and rmse."""
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    for skipped, delimiter in itertools.product(range(min(len(lines), 20)), ",;\t"):  # a title may come first
        reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
        header = [re.sub(r"\W+", "_", cell.strip().lower()) for cell in next(reader)]
        if {"variable", "level", "lead_hours"} <= set(header) and ("rmse" in header or "metric" in header):
            break
    else:
        raise UserError(f"{path} needs to be a UTF-8 CSV with the columns variable, level, lead_hours and rmse")

    def to_number(text: str) -> float:
        return float(text.replace(",", ".") if delimiter == ";" else text)

    records, spellings = [], dict[str, str]()
    for cells in reader:
        row = dict(zip(header, (cell.strip().removeprefix("'") for cell in cells), strict=False))
        scope = row.get("metric", "rmse").lower(), row.get("region", "global").lower()
        if not any(row.values()) or scope != ("rmse", "global"):
            continue
        try:
            if any(cells[len(header) :]):
                raise ValueError
            model = ":".join(row[key] for key in ("model", "truth") if key in row) or path.stem
            name = next((name for name in VARIABLES if is_named(name, row["variable"])), row["variable"])
            upper = row["level"] and (name not in VARIABLES or VARIABLES[name].kind == "upper")
            record = dict(
                model=spellings.setdefault(model.lower(), model),
                variable=name,
                level=to_number(row["level"]) if upper else None,
                lead_hours=to_number(row["lead_hours"]),
                value=to_number(row["rmse" if "rmse" in header else "value"] or "nan"),
            )
        except (KeyError, ValueError):
            where = f"{path}, line {skipped + reader.line_num}"
            raise UserError(f"{where}: {cells} needs one cell for each column, with plain numbers") from None
        records.append(record)
    return records


def check_comparable(reference: Reference, grid: Grid, starts: Period) -> None:
    def years(period: Period) -> str:
        return ":".join(dict.fromkeys(str(dates(time))[:4] for time in period))

    if reference.grid not in (None, str(grid)):
        raise UserError(f"the reference is on a {reference.grid} grid and the store on {grid}; use one on {grid}")
    if reference.period and years(reference.period) != years(starts):
        raise UserError(f"the reference covers {years(reference.period)}, not {years(starts)}; match it with --test")
    if (
        reference.period
        and abs(reference.period.first - starts.first) + abs(reference.period.last - starts.last) >= STEP * 2
    ):
        print(f"note: the reference's starts span {reference.period}, and these span {starts}")


def comparison(reference: Reference, channels: Sequence[Channel], leads: Sequence[int]) -> xr.DataArray:
    """The reference's RMSE for the headline channels (or, with none, for all) at the leads that it has."""
    held = [c for c in channels if any((c.name, c.level, lead) in reference.rmse for lead in leads)]
    held = [channel for channel in held if channel[:2] in HEADLINE] or held
    leads = [lead for lead in leads if all((c.name, c.level, lead) in reference.rmse for c in held)]
    if not held or not leads:
        raise UserError(f"the reference {reference.name} has none of these variables at these leads")
    values = [[reference.rmse[c.name, c.level, lead] for lead in leads] for c in held]
    return xr.DataArray(values, dict(channel=[label(channel) for channel in held], lead_hours=leads))


def add_skill(scores: xr.Dataset, name: str, rmse: xr.DataArray) -> None:
    """The Otter paper's skill score: the mean over variables of 1 - RMSE / the reference's RMSE."""
    scores["reference_rmse"] = rmse
    ratio = scores.rmse.sel(region="global", drop=True) / rmse
    scores["skill"] = (1 - ratio).mean("channel", skipna=False)
    scores.attrs.update(reference=name, skill_channels=" ".join(rmse.channel.values))


# ---- Output


def score_rows(scores: xr.Dataset) -> Iterator[dict[str, Any]]:
    """One row for each score that is defined."""
    order = "model", "channel", "region", "lead_hours"
    values = scores[[metric for metric in METRICS if metric in scores]].to_dataarray("metric").transpose(*order, ...)
    channels = zip(scores.variable_name.values, scores.level.values, strict=True)
    keys = itertools.product(scores.model.values, channels, *(values[d].values for d in (*order[2:], "metric")))
    for (model, (name, level), region, lead, metric), value in zip(keys, values.values.ravel(), strict=True):
        if np.isfinite(value):
            row = dict(model=str(model), variable=str(name), level=None if np.isnan(level) else float(level))
            yield row | dict(region=region, lead_hours=int(lead), metric=metric, value=float(value))


def write(scores: xr.Dataset, out: Path) -> None:
    with atomic(out / "scores.nc") as partial:
        scores.to_netcdf(partial, engine="netcdf4")
    with atomic(out / "scores.csv") as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["model", "variable", "level", "region", "lead_hours", "metric", "value"])
        writer.writeheader()
        for row in score_rows(scores):
            for key in ("model", "variable"):  # a spreadsheet would run these as formulas
                row[key] = "'" * (row[key][:1] in "=+-@\t\r'") + row[key]
            writer.writerow(row | dict(level=row["level"] and f"{row['level']:g}"))


def table(title: str, columns: Iterable[str], rows: Iterable[tuple[str, Iterable[str]]], names: Iterable[str]) -> str:
    width = max(map(len, names)) + 4
    lines = (f"{head:{width}}" + "".join(f"{cell:>12}" for cell in cells) for head, cells in [("", columns), *rows])
    return "\n".join(["", title, *(line.rstrip() for line in lines)])


def score_table(scores: xr.Dataset, metric: str) -> str:
    """A global score for the shown channels at a few leads."""
    every = scores.lead_hours.values.tolist()
    leads = sorted({lead for lead in (*PRINTED_LEADS, every[-1]) if lead in every})
    names = [n for n in scores.model.values if metric == "rmse" or scores[metric].sel(model=n).notnull().any()]
    rows: list[tuple[str, Iterable[str]]] = []
    for channel in scores.shown.values:
        own = scores.sel(channel=channel, region="global", lead_hours=leads)
        truth = f"mean {own.truth_mean.values[0]:.6g}, standard deviation {own.truth_std.values[0]:.5g}"
        rows.append((f"{channel} in {own['units'].item()} (truth: {truth})", []))
        rows += [(f"  {name}", [f"{x:.5g}" for x in own[metric].sel(model=name).values]) for name in names]
    title = f"global {metric.upper()}" + f" ({SYNTHETIC})" * scores.synthetic
    return table(title, [f"{lead} h" for lead in leads], rows, scores.model.values)


def skill_table(scores: xr.Dataset) -> str:
    """The skill at a few leads, and its means over the Otter paper's two ranges where the reference spans them."""
    known = scores.reference_rmse.dropna("lead_hours", how="all").lead_hours.values.tolist()
    columns = {f"{lead} h": [lead] for lead in known if lead in PRINTED_LEADS or len(known) <= 6}
    title = f"skill against {scores.reference}, averaged over {scores.skill_channels}"
    for first, last in (6, 24), (24, 72):
        if first in known and last in known:
            columns[f"{first}-{last} h"] = within = [lead for lead in known if first <= lead <= last]
            title += f"\n{first}-{last} h is the mean over {', '.join(map(str, within))} h"
    rows = [
        (f"  {name}", [f"{skill.sel(lead_hours=within).values.mean():+.2%}" for within in columns.values()])
        for name, skill in zip(scores.model.values, scores.skill, strict=True)
    ]
    return table(title, columns, rows, scores.model.values)


def report(scores: xr.Dataset, metric: str | None) -> None:
    for name in [metric] if metric else [name for name in ("rmse", "crps", "spread_skill") if name in scores]:
        print(score_table(scores, name))
    if "skill" in scores:
        print(skill_table(scores))
    for name, broken in zip(scores.model.values, scores.non_finite_starts.values, strict=True):
        if broken.any():
            first = scores.lead_hours.values[np.argmax(broken > 0)]
            print(f"\nNOT FINITE: {broken.max()} of {scores.starts} forecasts by {name}, the first at {first} h")


# ---- The command


def load_models(paths: Sequence[str]) -> dict[str, Forecaster]:
    """Models by their folder's name; by their whole path where names would clash."""
    files = [Path(path).resolve() for path in paths]
    names = [(file if file.is_dir() else file.parent).name for file in files]
    names = [
        name if [*names, *BASELINES].count(name) == 1 else str(file) for name, file in zip(names, files, strict=True)
    ]
    return {name: load(path) for name, path in zip(names, paths, strict=True)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("checkpoints", nargs="*", metavar="CHECKPOINT", help="run folders or model.pt files (the newest finished run)")
    add("--data", metavar="STORE", help="the store (the one that the first model was trained on)")
    add("--test", metavar="P", help="the period of the starts (the first model's test period)")
    add("--train", metavar="P", help="the period of the climatology (the first model's training period)")
    add("--lead-hours", type=lead_hours, metavar="H", help="the longest lead (240, or less to keep half the starts)")
    add("--reference", type=Path, metavar="FILE", help="WeatherBench 2 results, a CSV of RMSEs, or a run's scores")
    add("--reference-model", metavar="NAME", help="which model in FILE (HRES on its own analysis, or the only run)")
    add("--metric", choices=METRICS[:4], help="the score to print (rmse, and an ensemble's own); the files hold all")
    add("--allow-seen", action="store_true", help="score dates that a model was trained on")
    add("--batch-size", type=number(int, 1), help="starts to roll out at once (4, or 1 for an ensemble)")
    member_flags(parser)
    device_flags(add)
    add("--out", type=Path, metavar="DIR", help="for scores.nc and scores.csv (RUN/scores for one model, else scores)")
    args = parser.parse_args(argv)

    paths = [path for path in args.checkpoints or [newest_run()] if path not in BASELINES]
    models, device = load_models(paths), pick_device(args.device)
    args.members = ensemble_size(models.values(), args.members)
    info = next(iter(models.values())).info if models else {}
    store = Store(args.data or info.get("store", DEFAULT_STORE))
    periods = info.get("periods") or {k: v and str(v) for k, v in split(store, args.train, validate=False).items()}
    if not (args.test or periods["test"]):
        raise UserError("no test period follows the training and validation periods; give one with --test")
    test = store.period(args.test or periods["test"])
    starts, leads = choose_starts(store, test, args.lead_hours and args.lead_hours // STEP)
    truth = np.unique(starts[:, None] + np.arange(1, leads + 1))
    for name, model in models.items():
        if not model.grid.matches(store.grid):
            raise UserError(f"{name} is for the grid {model.grid.describe()}, not {store.grid.describe()}")
        store.columns(model.channels)
        seen = [period for period in model.info["trained_on"] if Period.parse(period).holds(store.times[truth]).any()]
        if seen and not args.allow_seen:
            raise UserError(
                f"{name} was trained on {seen[0]}, which these forecasts reach; change --test, or add --allow-seen"
            )
        model.place(device, args.precision)

    if args.reference:  # read now, so that a fault in it shows before the long work
        reference = read_reference(args.reference, args.reference_model)
        check_comparable(reference, store.grid, Period.spanning(store.times[starts]))
        shared = shared_channels(store, models.values())
        reference_rmse = comparison(reference, shared, range(STEP, STEP * leads + 1, STEP))
    past = Period.parse(args.train or periods["train"])
    rows = np.setdiff1d(store.rows(past), np.union1d(store.rows(test), truth))
    if not len(rows):
        raise UserError(f"{store.path} has nothing of {past} outside the test period for a climatology; give --train")

    scores = score(models, store, Climatology(store, rows), starts, leads, device, args)
    scores.attrs.update(grid=str(store.grid), test_period=str(test), climatology_period=str(store.part(past)))
    scores.attrs.update(
        starts=len(starts), members=args.members, synthetic=int(store.synthetic), store=store.path.resolve().name
    )
    seconds = [model.info["earlier_seconds"] + model.info["seconds"] for model in models.values()]
    scores["training_hours"] = "model", np.array([*seconds, np.nan, np.nan]) / 3600
    for channel, field in zip(store.statics, store.static, strict=True):
        if channel.name == "land_sea_mask":
            scores[channel.name] = ("latitude", "longitude"), field
    if args.reference:
        add_skill(scores, reference.name, reference_rmse)

    run = Path(paths[0]) if len(paths) == 1 else Path()
    out = args.out or (run if run.is_dir() else run.parent) / "scores"
    report(scores, args.metric)
    write(scores, out)
    print(f"\nwrote scores.nc and scores.csv to {out}")


if __name__ == "__main__":
    command(main)
