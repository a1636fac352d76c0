"""Draw runs, their scores or a forecast.

    python plot.py RUN...                                       training curves, overlaid, and a run's scores
    python plot.py SCORES [--region europe] [--lead-hours 6]    errors, skill, a scorecard, maps and spectra
    python plot.py FORECAST [--vars msl tp]                     anyone's forecast, as weather maps and a GIF
    python plot.py PLACES.csv                                   a meteogram for each place

Maps have north up and Greenwich in the middle, and are in forecasters' units: hPa, mm and degrees
Celsius. The maps of one date come from scores of that date: evaluate.py --test 2021-01-01T00.
"""

import argparse
import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from formats.files import file_format, is_zarr
from formats.made import Made, is_made
from formats.places import read_values
from model import read_record
from support.cli import Parser, command, lead_hours
from support.drawing import (
    Look,
    colour_scale,
    crop,
    fill,
    frame_map,
    isobars,
    lead_axis,
    legend,
    logarithmic,
    look,
    map_size,
    panels,
)
from support.errors import UserError, listed, needs_extra
from support.files import atomic, in_turn
from support.grids import REGIONS, Box, parse_region, scored_box
from support.periods import STEP, dates, list_times, parse_start
from support.results import PRINTED_LEADS, caveats
from support.variables import BASELINES, RAIN, SYNTHETIC, Channel, labels, marked, picked, shown

Picture = tuple[str, Any]  # a name, and a figure or an animation
BASELINE_STYLES = dict(persistence=dict(color="0.45", ls="--"), climatology=dict(color="0.45", ls=":"))
COSTS = dict(
    forecast_tflop="a ten-day forecast (TFLOP)",
    training_hours="training, with any parent's or teacher's\n(device-hours)",
)
CREDIT = "\nBased on ECMWF's open data (CC BY 4.0)"
LESS_MEMORY = "draw fewer --vars"
PRESSURE = "mean_sea_level_pressure"


def chosen(channels: Sequence[Channel], asked: Sequence[str] | None) -> list[int]:
    """The channels that --vars names, by variable or as in z500; by default, the usual ones and any rain."""
    rain = [i for i, channel in enumerate(channels) if channel.name == RAIN]
    return picked(channels, asked, "draw") if asked else list(dict.fromkeys(shown(channels) + rain))


def title_time(time: Any) -> str:
    return f"{np.asarray(time).astype('datetime64[h]').item():%a %Y-%m-%d %H} UTC"


# ---- Runs


def training(runs: Sequence[Path]) -> Any:
    names = [run.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run) for run in runs]
    synthetic = any((run / "model.pt").exists() and read_record(run).synthetic for run in runs)
    heading = marked("Training (thin) and validation (dots)", synthetic)
    figure, (losses, rates) = panels(["loss", "learning rate"], heading)
    for i, (name, run) in enumerate(zip(names, runs, strict=True)):
        with (run / "log.csv").open() as file:
            rows = list(csv.DictReader(file, restval=""))
        if not rows or "val_loss" not in rows[0]:
            raise UserError(f"{run / 'log.csv'} has no training steps to draw")
        curves = {key: [(row["step"], row[key]) for row in rows if row[key]] for key in rows[0]}
        curve = {key: np.array(points, float).reshape(-1, 2).T for key, points in curves.items()}
        losses.plot(*curve["loss"], color=f"C{i}", lw=0.6, alpha=0.5, gid="guide")
        losses.plot(*curve["val_loss"], "o-", color=f"C{i}", label=name)
        losses.plot(*curve["val_persistence"], "_--", color="0.45", label="persistence, on validation")
        rates.plot(*curve["lr"], color=f"C{i}", gid="guide")
    losses.set(xlabel="step", ylabel="weighted error (standard deviations)")
    logarithmic(losses, "y")
    rates.set(xlabel="step", ylabel="rate")
    legend(figure)
    return figure


# ---- Scores


class ScorePictures:
    def __init__(self, scores: xr.Dataset, box: Box, lead: int | None, asked: Sequence[str] | None) -> None:
        self.lead = lead or int(scores.lead_hours[0])
        if self.lead not in scores.lead_hours:
            raise UserError(
                f"these scores are at {listed(scores.lead_hours.values.tolist(), 8)} h; change --lead-hours"
            )
        regions = REGIONS | ({"box": scored} if (scored := scored_box(scores.attrs)) else {})
        self.box, widest = box or regions.get("box", REGIONS["global"]), scores.region.values[0]
        self.region = next((name for name in scores.region.values if regions[name] == self.box), widest)
        places = {name: name for name in REGIONS} | dict(
            box="{:g} to {:g} N, {:g} to {:g} E".format(*scored or self.box)
        )
        self.place, self.whole = places[self.region], places[widest]
        self.has_reference = "skill" in scores and (
            regions[scores.attrs.get("skill_region", "global")] == regions[self.region]
        )
        if regions[self.region] != self.box:
            self.place = f"{self.whole}, as this box was not scored"
            print(f"the curves are {self.whole}; for this box's, give evaluate.py the same --region")
        own = scores.sel(channel=scores.shown.values)
        channels = [
            Channel(name, None if np.isnan(level) else level, units)
            for name, level, units in zip(own.variable_name.values, own.level.values, own["units"].values, strict=True)
        ]
        self.looks = {str(name): look(c.name, c.units) for name, c in zip(scores.shown.values, channels, strict=True)}
        self.channels = scores.shown.values[chosen(channels, asked)].tolist()
        self.scores, self.names = scores, scores.model.values.tolist()
        self.models = [name for name in self.names if name not in BASELINES] or ["persistence"]
        self.units = dict(zip(scores.channel.values, scores["units"].values, strict=True))
        self.at_lead = scores.sel(lead_hours=self.lead)
        first, last = scores.start.values[[0, -1]].astype("datetime64[h]")
        starts = f"{scores.starts} starts, {first} to {last}" if first < last else f"start {first}"
        if "starts_scored" in scores and (counts := scores.starts_scored.max("region")).min() < scores.starts:
            starts += f", and as few as {counts.min().item()} at some leads"
        self.data = f"\n{scores.store}, {scores.grid}, {starts}" + (f"\n{SYNTHETIC}" if scores.synthetic else "")
        self.data += "".join(f"\n{line}" for line in caveats(scores))

    def lines(self, axes: Any, values: xr.DataArray, names: Sequence[str], **style: Any) -> None:
        for name in names:
            line = values.sel(model=name).dropna(values.dims[-1])
            own = BASELINE_STYLES.get(name, dict(color=f"C{self.names.index(name)}"))
            axes.plot(line[line.dims[0]], line, label=name, marker="." if line.size <= 12 else "", **own | style)

    def against_lead(self, metric: str) -> Any:
        figure, axes = panels(self.channels, f"{metric.upper()}, {self.place}{self.data}")
        for channel, ax in zip(self.channels, axes, strict=True):
            values = self.scores[metric].sel(channel=channel, region=self.region)
            self.lines(ax, values, [name for name in self.names if values.sel(model=name).notnull().any()])
            if metric == "rmse" and self.has_reference:
                reference = self.scores.reference_rmse.sel(channel=channel).dropna("lead_hours")
                ax.plot(reference.lead_hours, reference, "k.-", label=f"{self.scores.reference} (reference)")
            lead_axis(ax, self.scores.lead_hours)
            ax.set(ylabel=f"{metric.upper()} ({self.units[channel]})", ylim=(0, None))
        legend(figure)
        return figure

    def skills(self) -> tuple[str, xr.DataArray]:
        """The reference's name, and the skill in percent by model, channel and lead. Without one here, persistence."""
        rmse = self.scores.rmse.sel(region=self.region, drop=True)
        if self.has_reference:
            return self.scores.reference, 100 * (1 - rmse / self.scores.reference_rmse.dropna("channel", how="all"))
        rmse = rmse.sel(channel=self.channels)
        return "persistence", 100 * (1 - rmse / rmse.sel(model="persistence", drop=True))

    def skill(self) -> Any:
        reference, skill = self.skills()
        parts = {str(part.channel.item()): part for part in skill.transpose("channel", ...)[:12]}
        parts |= {"mean": skill.mean("channel", skipna=False)} if len(parts) > 1 else {}
        figure, axes = panels(list(parts), f"RMSE skill against {reference}, {self.place}{self.data}")
        for values, ax in zip(parts.values(), axes, strict=True):
            ax.axhline(0, color="k", lw=0.8, gid="guide")
            self.lines(ax, values, self.models)
            lead_axis(ax, self.scores.lead_hours)
            ax.set(ylabel="skill (%)")
        legend(figure)
        return figure

    def costs(self) -> list[str]:
        """Those that are known for several models."""
        return [name for name in COSTS if name in self.scores and self.scores[name].count() > 1]

    def cost(self) -> Any:
        reference, skill = self.skills()
        skill = skill.mean("channel", skipna=False).dropna("lead_hours", how="all").sel(lead_hours=24, method="nearest")
        heading = f"Error at {skill.lead_hours.item()} h against cost, {self.place}{self.data}"
        figure, axes = panels([""] * len(self.costs()), heading, size=(4, 3.5))
        for cost, ax in zip(self.costs(), axes, strict=True):
            for name in self.models:
                point = self.scores[cost].sel(model=name), 100 - skill.sel(model=name)
                ax.plot(*point, "o", color=f"C{self.names.index(name)}", label=name)
            ax.set(
                xlabel=COSTS[cost], xlim=(0, 1.1 * self.scores[cost].max().item()), ylabel=f"RMSE, % of {reference}'s"
            )
            ax.locator_params("x", nbins=5)
        legend(figure)
        return figure

    def bias(self) -> Any:
        valid = self.scores.start.values[0] + np.timedelta64(self.lead, "h")
        when = f", {title_time(valid)}" if self.scores.starts == 1 else ""
        titles = [t + when for c in self.channels for t in (f"{c}: truth", *(f"{m} - truth" for m in self.models))]
        columns = 1 + len(self.models)
        figure, axes = panels(titles, f"Mean truth and bias at {self.lead} h{self.data}", columns, map_size(self.box))
        for channel, (first, *others) in zip(self.channels, np.reshape(axes, (-1, columns)), strict=True):
            maps, own = self.at_lead.sel(shown=channel, model=self.models), self.looks[channel]
            truth, bias = own(maps.truth_map), own.scale * maps.bias_map
            figure.colorbar(fill(first, truth, self.box, colour_scale(crop(truth, self.box), own)), label=own.units)
            scale = colour_scale(crop(bias, self.box), own, centred=True)
            filled = [fill(ax, field, self.box, scale) for ax, field in zip(others, bias, strict=True)]
            figure.colorbar(filled[0], ax=others, label=own.units)
        for ax in axes:
            frame_map(ax, self.box, earth=not self.scores.synthetic)
        return figure

    def scorecard(self) -> Any:
        """Variable against lead: each model's RMSE relative to the first's, with a dot where that is significant."""
        first, *others = self.models
        leads = [lead for lead in self.scores.lead_hours.values if lead <= 24 or lead % 24 == 0]
        own = self.scores.sel(region=self.region, shown=self.channels, lead_hours=leads)
        tested = "difference_low" in own
        key = "• is significant at 95%, for these seeds" if tested else "too few starts to say what is significant"
        size = max(7, 1.5 + 0.55 * len(leads)), 1 + 0.35 * len(self.channels)
        figure, axes = panels(others, f"RMSE against {first}'s, {self.place}\n{key}{self.data}", 1, size)
        change = 100 * own.difference / own.rmse.sel(model=first, channel=own.shown, drop=True)
        change = change.sel(model=others).transpose("model", "shown", "lead_hours")
        limit = max(1.0, float(abs(change).quantile(0.95).fillna(1)))
        for name, ax in zip(others, axes, strict=True):
            image = ax.imshow(change.sel(model=name), aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit)
            for (row, column), value in np.ndenumerate(change.sel(model=name).values):
                cell = own.sel(model=name, shown=self.channels[row], lead_hours=leads[column])
                dot = "•" if tested and cell.difference_low * cell.difference_high > 0 else ""
                ink = "w" if abs(value) > 0.6 * limit else "k"
                ax.text(column, row, f"{value:+.1f}{dot}", ha="center", va="center", color=ink, size=8)
            ax.set_xticks(range(len(leads)), leads)
            ax.set_yticks(range(len(self.channels)), self.channels)
            ax.set(xlabel="lead (h)")
        figure.colorbar(image, ax=axes, extend="both", label="% (blue is better)")
        return figure

    def daily_rmse(self) -> xr.DataArray:
        by_start = self.at_lead.rmse_by_start
        return by_start.groupby(by_start.start.dt.floor("D").rename("day")).mean()

    def daily(self) -> Any:
        figure, axes = panels(self.channels, f"Daily mean of the RMSE at {self.lead} h, {self.whole}{self.data}")
        daily = self.daily_rmse()
        for channel, ax in zip(self.channels, axes, strict=True):
            self.lines(ax, daily.sel(shown=channel), self.models)
            ax.set(xlabel="day of the start", ylabel=f"RMSE ({self.units[channel]})")
        legend(figure)
        return figure

    def variability(self) -> Any:
        spread = self.daily_rmse().sel(model=self.models).std("day")
        change = 100 * (spread[1:] / spread.isel(model=0, drop=True) - 1)
        heading = (
            f"Day-to-day variability of the {self.lead} h RMSE, relative to {self.models[0]}, {self.whole}{self.data}"
        )
        figure, (ax,) = panels([""], heading, size=(4 + 0.9 * len(self.channels), 2 + 0.4 * len(change)))
        change = change.sel(shown=self.channels)
        limit = float(abs(change).max().fillna(1))
        style = dict(cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.colorbar(ax.imshow(change, aspect="auto", **style), label="change in standard deviation (%)")
        for (row, column), value in np.ndenumerate(change.values):
            ink = "w" if abs(value) > 0.6 * limit else "k"
            ax.text(column, row, f"{value:+.0f}", ha="center", va="center", color=ink)
        ax.set_xticks(range(len(self.channels)), self.channels, rotation=20, ha="right")
        ax.set_yticks(range(len(change)), self.models[1:])
        return figure

    def spectra(self) -> Any:
        """As a ratio to the truth's: under 1, a forecast is too smooth at that scale."""
        every = self.scores.lead_hours.values.tolist()
        leads = sorted({self.lead, every[-1], *(lead for lead in PRINTED_LEADS[1:3] if lead in every)})
        ratio = (self.scores.spectrum / self.scores.truth_spectrum).isel(wavenumber=slice(1, None))
        channels = [c for c in self.channels if (ratio.sel(shown=c, model=self.models) > 0).any()] or self.channels[:1]
        titles = [f"{channel} at {lead} h" for channel in channels for lead in leads]
        figure, axes = panels(titles, f"Global zonal power, relative to the truth's{self.data}", len(leads), (3.4, 2.6))
        for channel, row in zip(channels, np.reshape(axes, (-1, len(leads))), strict=True):
            for lead, ax in zip(leads, row, strict=True):
                ax.plot(ratio.wavenumber[[0, -1]], [1, 1], color="k", lw=0.8, gid="guide")
                self.lines(ax, ratio.sel(shown=channel, lead_hours=lead), self.models)
                ax.set(xlabel="zonal wavenumber", ylabel="forecast / truth")
                logarithmic(ax, "x")
                logarithmic(ax, "y")
        legend(figure)
        return figure

    def __iter__(self) -> Iterator[Picture]:
        yield from (
            (metric, self.against_lead(metric)) for metric in ("rmse", "crps", "activity") if metric in self.scores
        )
        draw = [self.skill, self.bias, self.daily]
        if self.whole == "global":
            draw.append(self.spectra)
        if "difference" in self.scores:
            draw.append(self.scorecard)
        if self.costs():
            draw.append(self.cost)
        if len(self.models) > 1 and self.daily_rmse().sizes["day"] > 2:
            draw.append(self.variability)
        yield from ((picture.__name__, picture()) for picture in draw)


# ---- A forecast


class WeatherMaps:
    def __init__(self, made: Made, box: Box, lead: int | None, asked: Sequence[str] | None, when: str | None) -> None:
        start = parse_start(when) if when else int(made.starts[0])
        if start not in made.held:
            raise UserError(f"{made.path} has no forecast from {dates(start)}, only from {list_times(made.starts)}")
        if len(made.starts) > 1 and not when:
            print(f"drawing the first of {len(made.starts)} starts; the last is --start {dates(made.starts[-1])}")
        grid, leads, every = made.grid, sorted(made.held[start]), made.channels()
        first = next(made.run(start, 0, leads[:1], every, grid))  # a level that only other variables have is NaN
        every = [c for c, values in zip(every, first, strict=True) if not c.level or not np.isnan(values).all()]
        self.channels = {labels(every)[i]: every[i] for i in chosen(every, asked)}
        self.hours, self.box = [STEP * lead for lead in leads], box or grid.bounds(to_poles=True)
        if lead and lead not in self.hours:
            raise UserError(f"this forecast has {listed(self.hours[::-1])} h; change --lead-hours")
        self.steps = [self.hours.index(lead)] if lead else np.unique(np.linspace(0, len(self.hours) - 1, 3).astype(int))
        self.valid, self.members = dates(start + np.array(self.hours)), made.members if made.members > 1 else 0
        self.earth = made.attrs.get("synthetic") != "1"
        name = made.attrs.get("model", "Forecast") if made.ours else made.path.resolve().name
        self.heading = marked(f"{name}, from {title_time(dates(start))}", not self.earth)
        if "ECMWF" in made.attrs.get("attribution", ""):
            self.heading += CREDIT

        pressure = [channel for channel in every if channel.name == PRESSURE]
        self.read(made, start, leads, list(dict.fromkeys([*self.channels.values(), *pressure])))
        self.pressure = self.means[pressure[0]] if pressure else None

    def read(self, made: Made, start: int, leads: Sequence[int], channels: Sequence[Channel]) -> None:
        """Keep the members' mean and spread in the box, as (lead, latitude, longitude) in forecasters' units."""
        coords, means, spreads = dict(latitude=made.grid.lat, longitude=made.grid.lon), [], []
        for (frame,) in made.read(np.array([start]), leads, channels, made.grid):
            members = crop(xr.DataArray(frame, coords, ("number", "channel", *coords)), self.box)
            means.append(members.mean("number", skipna=False))
            spreads += [members.std("number", ddof=1, skipna=False)] if self.members else []
        self.means, self.spreads = {}, {}
        for i, channel in enumerate(channels):
            own = look(channel.name, channel.units)
            self.means[channel] = own(xr.concat([maps[i] for maps in means], "lead"))
            if self.members:
                self.spreads[channel] = own.scale * xr.concat([maps[i] for maps in spreads], "lead")

    def title(self, name: str, step: int) -> str:
        return f"{name}, +{self.hours[step]} h: {title_time(self.valid[step])}"

    def draw(self, axes: Any, name: str, field: xr.DataArray, step: int, scale: dict[str, Any]) -> list[Any]:
        """One map. Pressure and rain get isobars."""
        axes.set_title(self.title(name, step))
        drawn = [fill(axes, field[step], self.box, scale)]
        if self.pressure is not None and self.channels[name].name in (PRESSURE, RAIN):
            drawn.append(isobars(axes, self.pressure[step], self.box))
        return drawn

    def maps(self, spread: bool) -> Any:
        kind = f"\n{'Standard deviation' if spread else 'Mean'} of {self.members} members" if self.members else ""
        count, columns = len(self.channels) * len(self.steps), len(self.steps) if len(self.steps) > 1 else 0
        figure, axes = panels([""] * count, self.heading + kind, columns, map_size(self.box, 8 if count == 1 else 4.8))
        for (name, channel), row in zip(self.channels.items(), np.reshape(axes, (-1, len(self.steps))), strict=True):
            own = look(channel.name, channel.units)
            field = (self.spreads if spread else self.means)[channel]
            scale = colour_scale(field[self.steps], Look("", colours="YlOrBr") if spread else own)
            for ax, step in zip(row, self.steps, strict=True):
                filled, *_ = self.draw(ax, name, field, step, scale)
                frame_map(ax, self.box, self.earth)
            figure.colorbar(filled, ax=row, label=own.units, shrink=0.9, format="{x:g}")
        return figure

    def animation(self) -> Any:
        from matplotlib.animation import FuncAnimation

        heading = self.heading + (f"\nMean of {self.members} members" if self.members else "")
        figure, axes = panels([""] * len(self.channels), heading, size=map_size(self.box, 5))
        layers, drawn = [], []
        for ax, (name, channel) in zip(axes, self.channels.items(), strict=True):
            field, own = self.means[channel], look(channel.name, channel.units)
            layers.append((ax, name, field, scale := colour_scale(field, own)))
            first = self.draw(ax, name, field, 0, scale)
            frame_map(ax, self.box, self.earth)
            figure.colorbar(first[0], label=own.units, shrink=0.9, format="{x:g}")
            drawn += first

        def show(step: int) -> list[Any]:
            while drawn:
                drawn.pop().remove()
            drawn.extend(x for ax, name, field, scale in layers for x in self.draw(ax, name, field, step, scale))
            return drawn

        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # lay it out once, so that the frames hold still
        return FuncAnimation(figure, show, len(self.hours), interval=250)

    def __iter__(self) -> Iterator[Picture]:
        yield "forecast", self.maps(spread=False)
        if self.members > 1:
            yield "spread", self.maps(spread=True)
        yield "forecast.gif", self.animation()


def meteograms(path: Path, asked: Sequence[str] | None) -> Iterator[Picture]:
    table, taken = read_values(path), set()

    def by_channel(rows: Any) -> dict[Channel, Any]:
        groups = rows.groupby(["variable", "level", "units"], sort=False, dropna=False)
        return {Channel(name, None if np.isnan(level) else level, units): own for (name, level, units), own in groups}

    every = list(by_channel(table))
    names = {every[i]: labels(every)[i] for i in chosen(every, asked)}
    for place, rows in table.groupby("place", sort=False):
        series = by_channel(rows.sort_values("valid_time"))
        picks = [c for c in names if c in series and series[c].value.notna().any()]  # the sea has no temperature inland
        if not picks:
            print(f"{place} has no {listed(list(names.values()))} to draw")
            continue
        heading = f"{place}" + (": the members' mean, middle half and middle 80%" if "q10" in rows else "")
        note = str(rows.note.iloc[0]) if "note" in rows else ""
        heading = marked(heading, note == SYNTHETIC) + (CREDIT if "ECMWF" in note else "")
        figure, axes = panels([names[channel] for channel in picks], heading, 1, (8, 1.6))
        for ax, channel in zip(axes, picks, strict=True):
            own, data = look(channel.name, channel.units), series[channel]
            for low, high in [("q10", "q90"), ("q25", "q75")] if "q10" in data else []:
                ax.fill_between(data.valid_time, own(data[low]), own(data[high]), color="C0", alpha=0.2, lw=0)
            if own.units.startswith("mm"):  # each bar covers the six hours before its time
                ax.bar(data.valid_time, own(data.value), -0.24, align="edge")
            else:
                ax.plot(data.valid_time, own(data.value), marker=".")
            ax.set(ylabel=own.units)
            ax.grid(alpha=0.3)
            ax.label_outer()
        for ax in axes[1:]:
            ax.sharex(axes[0])
        axes[-1].set(xlabel="valid time (UTC)")
        name = "meteogram-" + re.sub(r"\W+", "-", place).strip("-")
        while name.lower() in taken:
            name += "_"
        taken.add(name.lower())
        yield name, figure


# ---- The command


def pictures(path: Path, args: argparse.Namespace) -> Iterator[Picture]:
    """Those of some scores, or of a forecast."""
    if path.suffix.lower() == ".csv" and path.name != "scores.csv" and path.is_file():
        yield from meteograms(path, args.vars)
        return
    file = path / "scores.nc" if path.is_dir() else path.with_suffix(".nc") if path.name == "scores.csv" else path
    box = parse_region(args.region) if args.region else ()
    if file.is_file() and file_format(file) == "hdf":
        with xr.open_dataset(file, engine="netcdf4", decode_timedelta=False, decode_times=False) as dataset:
            if "rmse_by_start" in dataset:
                yield from ScorePictures(xr.decode_cf(dataset), box, args.lead_hours, args.vars)
                return
    if not path.exists() or not is_made(path):
        raise UserError(f"{path} is not a run folder, a folder of scores, or a forecast")
    yield from WeatherMaps(Made(path), box, args.lead_hours, args.vars, args.start)


def save(picture: Any, path: Path, suffix: str) -> None:
    animated = path.suffix == ".gif"
    with atomic(path := path if animated else path.with_name(f"{path.name}.{suffix}")) as partial:
        if animated:
            picture.save(partial, writer="pillow", dpi=80)
        else:
            picture.savefig(partial)
    print(f"wrote {path}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="DIR_OR_FILE", help="run folders, folders of scores or forecasts")
    add("--region", nargs="+", help=f"{', '.join(REGIONS)}, or SOUTH NORTH WEST EAST (the box that was scored)")
    add(
        "--lead-hours",
        type=lead_hours,
        metavar="H",
        help="the lead of maps and daily RMSE (scores: 6; a forecast: three)",
    )
    add(
        "--vars", nargs="+", metavar="NAME", help="variables or channels, such as msl z500 (the headline ones and rain)"
    )
    add("--start", metavar="TIME", help="which of a forecast's starts to draw (the first)")
    add("--format", choices=("png", "pdf"), default="png", help="of the still pictures (%(default)s)")
    add("--out", type=Path, metavar="DIR", help="for the pictures (DIR/plots, or FILE's path without its suffix)")
    args = parser.parse_args(argv)
    with needs_extra("plot"):
        import matplotlib

    runs = [path for path in args.paths if (path / "log.csv").is_file()]
    style: Any = {"font.size": 9, "date.converter": "concise", "text.parse_math": False, "savefig.dpi": 110}
    style["axes.formatter.useoffset"] = False
    with matplotlib.rc_context(style):  # without parse_math, a $ in a run's name is just a $
        if runs:
            out = args.out or (runs[0] if len(runs) == 1 else Path()) / "plots"
            save(training(runs), out / "training", args.format)
        for i, path in enumerate(args.paths, 1):
            out = path / "plots" if path.is_dir() and not is_zarr(path) else path.with_suffix("")
            out = out.with_name(f"{out.name}-plots") if out == path or out.is_file() else out
            if args.out:  # several inputs get a folder each
                out = args.out / f"{i}-{path.resolve().stem}" if len(args.paths) > 1 else args.out
            if path in runs or (path / "model.pt").exists():
                if len(runs) > 1 or (path in runs and not (path / "scores").exists()):
                    continue
                path = path / "scores"
            with in_turn(path) if out == path / "plots" else nullcontext():  # or new scores would get these pictures
                for name, picture in pictures(path, args):
                    save(picture, out / name, args.format)


if __name__ == "__main__":
    command(main, LESS_MEMORY)
