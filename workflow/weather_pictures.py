"""Pictures of a forecast: weather maps, an animation, and meteograms."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from formats.files import file_format
from formats.forecast_files import ForecastFiles
from formats.forecasts import LEAD
from formats.places import read_values
from support.errors import UserError, listed
from support.grids import Box
from support.periods import STEP, dates, list_times, parse_start
from support.record import public_name
from support.variables import RAIN, SYNTHETIC, Channel, labels, marked
from workflow import drawing

CREDIT = "\nBased on ECMWF's open data (CC BY 4.0)"
PRESSURE = "mean_sea_level_pressure"


class WeatherMaps:
    def __init__(self, path: Path, box: Box, lead: int | None, asked: Sequence[str] | None, when: str | None) -> None:
        files = ForecastFiles(path)
        start = parse_start(when) if when else int(files.starts[0])
        if start not in files.held:
            raise UserError(f"{files.path} has no forecast from {dates(start)}, only from {list_times(files.starts)}")
        if len(files.starts) > 1 and not when:
            print(f"drawing the first of {len(files.starts)} starts; the last is --start {dates(files.starts[-1])}")
        grid, leads, every = files.grid, sorted(files.held[start]), files.channels()
        first = next(files.run(start, 0, leads[:1], every, grid))  # a level that only other variables have is NaN
        every = [c for c, values in zip(every, first, strict=True) if not c.level or not np.isnan(values).all()]
        self.channels = {labels(every)[i]: every[i] for i in drawing.chosen(every, asked)}
        self.hours, self.box = [STEP * lead for lead in leads], box or grid.bounds(to_poles=True)
        if lead and lead not in self.hours:
            raise UserError(f"this forecast has {listed(self.hours[::-1])} h; change --lead-hours")
        self.steps = [self.hours.index(lead)] if lead else np.unique(np.linspace(0, len(self.hours) - 1, 3).astype(int))
        self.valid, self.members = dates(start + np.array(self.hours)), files.members if files.members > 1 else 0
        self.earth = files.attrs.get("synthetic") != "1"
        name = files.attrs.get("model", "Forecast") if files.ours else public_name(files.path.resolve(), "Forecast")
        self.heading = marked(f"{name}, from {drawing.title_time(dates(start))}", not self.earth)
        if "ECMWF" in files.attrs.get("attribution", ""):
            self.heading += CREDIT

        pressure = [channel for channel in every if channel.name == PRESSURE]
        self.read(files, start, leads, list(dict.fromkeys([*self.channels.values(), *pressure])))
        self.pressure = self.means[pressure[0]] if pressure else None
        self.events, self.event_members = dict[Channel, xr.DataArray](), 0
        for source in dict.fromkeys(field.source for field in files.by_start[start]):
            if files.ours and not self.events and Path(source).is_file() and file_format(Path(source)) == "hdf":
                self.read_events(source, start)

    def read(self, files: ForecastFiles, start: int, leads: Sequence[int], channels: Sequence[Channel]) -> None:
        """Keep the members' mean and spread in the box, as (lead, latitude, longitude) in forecasters' units."""
        coords, means, spreads = dict(latitude=files.grid.lat, longitude=files.grid.lon), [], []
        for (frame,) in files.read(np.array([start]), leads, channels, files.grid):
            members = drawing.crop(xr.DataArray(frame, coords, ("number", "channel", *coords)), self.box)
            means.append(members.mean("number", skipna=False))
            spreads += [members.std("number", ddof=1, skipna=False)] if self.members else []
        self.means, self.spreads = {}, {}
        for i, channel in enumerate(channels):
            own = drawing.look(channel.name, channel.units)
            self.means[channel] = own(xr.concat([maps[i] for maps in means], "lead"))
            if self.members:
                self.spreads[channel] = own.scale * xr.concat([maps[i] for maps in spreads], "lead")

    def read_events(self, file: str, start: int) -> None:
        """The probabilities that forecast.py wrote, if any. The file need not hold the events' own channels."""
        with xr.open_dataset(file, engine="netcdf4", decode_timedelta=True) as dataset:
            if "probability" in dataset:
                maps = dataset.probability.sel(time=dates(start)) if "time" in dataset.dims else dataset.probability
                maps = drawing.crop(maps.reindex({LEAD: np.array(self.hours, "timedelta64[h]")}), self.box)
                self.events = {Channel(x, None, "1"): 100 * maps.sel(event=x) for x in maps.event.values.tolist()}
                self.event_members = dataset.sizes.get("number", 1)

    def title(self, name: str, step: int) -> str:
        return f"{name}, +{self.hours[step]} h: {drawing.title_time(self.valid[step])}"

    def of_members(self, statistic: str) -> str:
        return f"\n{statistic} of {self.members} members" if self.members else ""

    def draw(self, axes: Any, name: str, field: xr.DataArray, step: int, scale: dict[str, Any]) -> list[Any]:
        """One map. Pressure, rain and probabilities get isobars."""
        axes.set_title(self.title(name, step))
        drawn = [drawing.fill(axes, field[step], self.box, scale)]
        if self.pressure is not None and (name not in self.channels or self.channels[name].name in (PRESSURE, RAIN)):
            drawn.append(drawing.isobars(axes, self.pressure[step], self.box))
        return drawn

    def maps(self, kind: str, channels: dict[str, Channel], fields: dict[Channel, xr.DataArray]) -> Any:
        count, columns = len(channels) * len(self.steps), len(self.steps) if len(self.steps) > 1 else 0
        size = drawing.map_size(self.box, 8 if count == 1 else 4.8)
        figure, axes = drawing.panels([""] * count, self.heading + kind, columns, size)
        for (name, channel), row in zip(channels.items(), np.reshape(axes, (-1, len(self.steps))), strict=True):
            own, field = drawing.look(channel.name, channel.units), fields[channel]
            colours = drawing.Look("", colours="YlOrBr") if fields is self.spreads else own
            scale = drawing.colour_scale(field[self.steps], colours)
            for ax, step in zip(row, self.steps, strict=True):
                filled, *_ = self.draw(ax, name, field, step, scale)
                drawing.frame_map(ax, self.box, self.earth)
            figure.colorbar(filled, ax=row, label=own.units, shrink=0.9, format="{x:g}")
        return figure

    def animation(self) -> Any:
        from matplotlib.animation import FuncAnimation

        heading = self.heading + self.of_members("Mean")
        figure, axes = drawing.panels([""] * len(self.channels), heading, size=drawing.map_size(self.box, 5))
        layers, drawn = [], []
        for ax, (name, channel) in zip(axes, self.channels.items(), strict=True):
            field, own = self.means[channel], drawing.look(channel.name, channel.units)
            layers.append((ax, name, field, scale := drawing.colour_scale(field, own)))
            first = self.draw(ax, name, field, 0, scale)
            drawing.frame_map(ax, self.box, self.earth)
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

    def __iter__(self) -> Iterator[drawing.Picture]:
        yield "forecast", self.maps(self.of_members("Mean"), self.channels, self.means)
        if self.members > 1:
            yield "spread", self.maps(self.of_members("Standard deviation"), self.channels, self.spreads)
        if self.events:
            kind = f"\nShare of {self.event_members} members" if self.event_members > 1 else "\nOne forecast: 0 or 100%"
            yield "probability", self.maps(kind, {event.name: event for event in self.events}, self.events)
        yield "forecast.gif", self.animation()


def meteograms(path: Path, asked: Sequence[str] | None) -> Iterator[drawing.Picture]:
    table, taken = read_values(path), set()

    def by_channel(rows: Any) -> dict[Channel, Any]:
        groups = rows.groupby(["variable", "level", "units"], sort=False, dropna=False)
        return {Channel(name, None if np.isnan(level) else level, units): own for (name, level, units), own in groups}

    every = list(by_channel(table))
    names = {every[i]: labels(every)[i] for i in drawing.chosen(every, asked)}
    for place, rows in table.groupby("place", sort=False):
        series = by_channel(rows.sort_values("valid_time"))
        picks = [c for c in names if c in series and series[c].value.notna().any()]  # the sea has no temperature inland
        if not picks:
            print(f"{place} has no {listed(list(names.values()))} to draw")
            continue
        heading = f"{place}" + (": the members' mean, middle half and middle 80%" if "q10" in rows else "")
        note = str(rows.note.iloc[0]) if "note" in rows else ""
        heading = marked(heading, note == SYNTHETIC) + (CREDIT if "ECMWF" in note else "")
        figure, axes = drawing.panels([names[channel] for channel in picks], heading, 1, (8, 1.6))
        for ax, channel in zip(axes, picks, strict=True):
            own, data = drawing.look(channel.name, channel.units), series[channel]
            for low, high in [("q10", "q90"), ("q25", "q75")] if "q10" in data else []:
                ax.fill_between(data.valid_time, own(data[low]), own(data[high]), color="C0", alpha=0.2, lw=0)
            if own.units.startswith("mm"):  # each bar covers the six hours before its time
                ax.bar(data.valid_time, own(data.value), -0.24, align="edge")
            else:
                ax.plot(data.valid_time, own(data.value), marker=".")
            ax.set(ylabel=own.units, ylim=(-5, 105) if own is drawing.PROBABILITY else None)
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
