"""Draw a run, its scores or a forecast.

    python plot.py RUN                                      training curves, and its scores if it has any
    python plot.py SCORES [--region europe] [--lead-hours 6]    errors, skill, maps and spectra
    python plot.py FORECAST.nc                              maps and an animated GIF

Maps have north up and Greenwich in the middle, with coasts from the land-sea mask where there is
one. The maps of one date come from scores of that date: evaluate.py --test 2021-01-01T00.
"""

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from model import read_record
from support.cli import Parser, command, lead_hours
from support.errors import UserError, needs_extra
from support.grids import REGIONS, Box
from support.results import caveats
from support.variables import BASELINES, SYNTHETIC, Channel, labels, marked, shown

Picture = tuple[str, Any]  # a file name and a figure or an animation
BASELINE_STYLES = dict(persistence=dict(color="0.45", ls="--"), climatology=dict(color="0.45", ls=":"))


def panels(titles: Sequence[str], heading: str, columns: int = 0, size: tuple[float, float] = (4, 3)) -> Any:
    """A figure and one pair of axes for each title."""
    from matplotlib.figure import Figure

    columns = columns or (2 if len(titles) == 4 else min(len(titles), 3))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(
        (max(size[0] * columns, 7), size[1] * rows + 0.7), layout="compressed" if size[1] < 3 else "constrained"
    )  # maps are wide
    figure.suptitle(heading)
    return figure, [figure.add_subplot(rows, columns, i + 1, title=title) for i, title in enumerate(titles)]


def logarithmic(axes: Any, which: str) -> None:
    """Make an axis logarithmic, with plain numbers: matplotlib's own labels need the math parser."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("{x:g}" if high < 20 * low else "")


def lead_axis(axes: Any, leads: xr.DataArray) -> None:
    longest = int(leads[-1])
    axes.set(xlabel="lead (h)", xticks=range(0, longest + 1, 6 if longest <= 48 else 24 * math.ceil(longest / 144)))


def legend(figure: Any) -> None:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines if line.get_gid() != "guide"}
    figure.legend(
        list(lines.values()), list(lines), loc="outside lower center", ncols=min(len(lines), 4), frameon=False
    )


def draw_map(axes: Any, field: xr.DataArray, box: Box, coast: xr.DataArray | None, **style: Any) -> Any:
    field = crop(field, box)
    mesh = axes.pcolormesh(field.longitude, field.latitude, field, **style)
    if coast is not None and (coast := crop(coast, box)).min() < 0.5 < coast.max() and min(coast.shape) > 1:
        axes.contour(coast.longitude, coast.latitude, coast, [0.5], colors="k", linewidths=0.5)
    axes.set(aspect="equal", ylim=box[:2])
    axes.xaxis.set_major_formatter(lambda x, _: f"{abs((x + 180) % 360 - 180):g}°{'E' if x % 360 < 180 else 'W'}")
    axes.yaxis.set_major_formatter(lambda y, _: f"{abs(y):g}°{'S' if y < 0 else 'N'}")
    axes.locator_params(nbins=5, steps=[1, 2, 3, 6, 9, 10])
    return mesh


def crop(field: xr.DataArray, box: Box) -> xr.DataArray:
    south, north, west, east = box
    west, east = (-180, 180) if east - west >= 360 else (west, east)
    field = field.assign_coords(longitude=(field.longitude - west) % 360 + west).sortby("longitude")
    field = field.sel(latitude=slice(south, north), longitude=slice(west, east))
    if not field.size:
        raise UserError("--region holds no grid point; choose a larger one")
    return field


def colours(values: xr.DataArray, centred: bool = False) -> dict[str, Any]:
    """A colour scale that leaves out the extremes; diverging if the values have both signs."""
    finite = values.values[np.isfinite(values.values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (-1, 1)
    if centred or (low < -0.2 * high and high > -0.2 * low):
        return dict(cmap="RdBu_r", vmin=-max(-low, high), vmax=max(-low, high))
    return dict(cmap="viridis", vmin=low, vmax=high)


# ---- A run


def training_pictures(run: Path) -> Iterator[Picture]:
    with (run / "log.csv").open() as file:
        rows = list(csv.DictReader(file, restval=""))
    if not rows or "val_loss" not in rows[0]:
        raise UserError(f"{run / 'log.csv'} has no training steps to draw")
    synthetic = (run / "model.pt").exists() and read_record(run).synthetic
    figure, (losses, rates) = panels(["loss", "learning rate"], marked(run.resolve().name, synthetic))

    def curve(column: str) -> np.ndarray:
        return np.array([(row["step"], row[column]) for row in rows if row[column]], float).reshape(-1, 2).T

    losses.plot(*curve("loss"), lw=0.7, label="training")
    losses.plot(*curve("val_loss"), "o-", label="validation")
    losses.plot(*curve("val_persistence"), label="persistence, on validation", **BASELINE_STYLES["persistence"])
    losses.set(xlabel="step", ylabel="weighted error (standard deviations)")
    logarithmic(losses, "y")
    rates.plot(*curve("lr"), color="k", gid="guide")
    rates.set(xlabel="step", ylabel="rate")
    legend(figure)
    yield "training.png", figure


# ---- Scores


class ScorePictures:
    def __init__(self, scores: xr.Dataset, region: str, box: Box, lead: int | None) -> None:
        self.lead = lead or int(scores.lead_hours[0])
        if self.lead not in scores.lead_hours:
            raise UserError(f"these scores reach {int(scores.lead_hours[-1])} h; give a shorter --lead-hours")
        self.scores, self.box, self.region = scores, box, region if region in scores.region else "global"
        self.channels, self.names = scores.shown.values.tolist(), scores.model.values.tolist()
        self.models = [name for name in self.names if name not in BASELINES] or ["persistence"]
        self.units = dict(zip(scores.channel.values, scores["units"].values, strict=True))
        self.at_lead = scores.sel(lead_hours=self.lead)
        first, last = scores.start.values[[0, -1]].astype("datetime64[h]")
        starts = f"{scores.starts} starts, {first} to {last}" if first < last else f"start {first}"
        self.data = f"\n{scores.store}, {scores.grid}, {starts}" + (f"\n{SYNTHETIC}" if scores.synthetic else "")
        self.data += "".join(f"\n{line}" for line in caveats(scores))

    def lines(self, axes: Any, values: xr.DataArray, names: Sequence[str], **style: Any) -> None:
        for name in names:
            line = values.sel(model=name).dropna(values.dims[-1])
            own = BASELINE_STYLES.get(name, dict(color=f"C{self.names.index(name)}"))
            axes.plot(line[line.dims[0]], line, label=name, marker="." if line.size <= 12 else "", **own | style)

    def against_lead(self, metric: str) -> Any:
        figure, axes = panels(self.channels, f"{metric.upper()}, {self.region}{self.data}")
        for channel, ax in zip(self.channels, axes, strict=True):
            values = self.scores[metric].sel(channel=channel, region=self.region)
            self.lines(ax, values, [name for name in self.names if values.sel(model=name).notnull().any()])
            if metric == "rmse" and "reference_rmse" in self.scores and self.region == "global":
                reference = self.scores.reference_rmse.sel(channel=channel).dropna("lead_hours")
                ax.plot(reference.lead_hours, reference, "k.-", label=f"{self.scores.reference} (reference)")
            lead_axis(ax, self.scores.lead_hours)
            ax.set(ylabel=f"{metric.upper()} ({self.units[channel]})", ylim=(0, None))
        legend(figure)
        return figure

    def skills(self) -> tuple[str, xr.DataArray]:
        """The reference's name, and the skill in percent by model, channel and lead. Without one, persistence is."""
        rmse = self.scores.rmse.sel(region="global", drop=True)
        if "reference_rmse" in self.scores:
            return self.scores.reference, 100 * (1 - rmse / self.scores.reference_rmse.dropna("channel", how="all"))
        rmse = rmse.sel(channel=self.channels)
        return "persistence", 100 * (1 - rmse / rmse.sel(model="persistence", drop=True))

    def skill(self) -> Any:
        reference, skill = self.skills()
        parts = {str(part.channel.item()): part for part in skill.transpose("channel", ...)[:12]}
        parts |= {"mean": skill.mean("channel", skipna=False)} if len(parts) > 1 else {}
        figure, axes = panels(list(parts), f"Global RMSE skill against {reference}{self.data}")
        for values, ax in zip(parts.values(), axes, strict=True):
            ax.axhline(0, color="k", lw=0.8, gid="guide")
            self.lines(ax, values, self.models)
            lead_axis(ax, self.scores.lead_hours)
            ax.set(ylabel="skill (%)")
        legend(figure)
        return figure

    def cost(self) -> Any:
        reference, skill = self.skills()
        skill = skill.mean("channel", skipna=False).dropna("lead_hours", how="all").sel(lead_hours=24, method="nearest")
        figure, (ax,) = panels(
            [""], f"Skill at {skill.lead_hours.item()} h against training cost{self.data}", size=(6, 4)
        )
        for name in self.models:
            point = self.scores.training_hours.sel(model=name), skill.sel(model=name)
            ax.plot(*point, "o", color=f"C{self.names.index(name)}", label=name)
        ax.set(xlabel="training time, with any parent's or teacher's (device-hours)")
        ax.set_xlim(0, 1.1 * self.scores.training_hours.max().item())
        ax.set(ylabel=f"RMSE skill against {reference} (%)")
        legend(figure)
        return figure

    def bias(self) -> Any:
        titles = [title for c in self.channels for title in (f"{c}: truth", *(f"{m} - truth" for m in self.models))]
        columns, coast = 1 + len(self.models), self.scores.get("land_sea_mask")
        figure, axes = panels(titles, f"Mean truth and bias at {self.lead} h{self.data}", columns, (4.4, 2.4))
        for channel, (first, *others) in zip(self.channels, np.reshape(axes, (-1, columns)), strict=True):
            truth, bias = (
                self.at_lead.truth_map.sel(shown=channel),
                self.at_lead.bias_map.sel(shown=channel, model=self.models),
            )
            mesh = draw_map(first, truth, self.box, coast, **colours(crop(truth, self.box)))
            figure.colorbar(mesh, ax=first, label=self.units[channel], shrink=0.8)
            for ax, field in zip(others, bias, strict=True):
                mesh = draw_map(ax, field, self.box, coast, **colours(crop(bias, self.box), centred=True))
            figure.colorbar(mesh, ax=others, label=self.units[channel], shrink=0.8)
        return figure

    def daily_rmse(self) -> xr.DataArray:
        by_start = self.at_lead.rmse_by_start
        return by_start.groupby(by_start.start.dt.floor("D").rename("day")).mean(skipna=False)

    def daily(self) -> Any:
        figure, axes = panels(self.channels, f"Daily mean of the global RMSE at {self.lead} h{self.data}")
        daily = self.daily_rmse()
        for channel, ax in zip(self.channels, axes, strict=True):
            self.lines(ax, daily.sel(shown=channel), self.models)
            ax.set(xlabel="day of the start", ylabel=f"RMSE ({self.units[channel]})")
        legend(figure)
        return figure

    def variability(self) -> Any:
        spread = self.daily_rmse().sel(model=self.models).std("day", skipna=False)
        change = 100 * (spread[1:] / spread.isel(model=0, drop=True) - 1)
        heading = f"Day-to-day variability of the {self.lead} h RMSE, relative to {self.models[0]}{self.data}"
        figure, (ax,) = panels([""], heading, size=(4 + 0.9 * len(self.channels), 2 + 0.4 * len(change)))
        style = colours(change, centred=True)
        figure.colorbar(ax.imshow(change, aspect="auto", **style), label="change in standard deviation (%)")
        for (row, column), value in np.ndenumerate(change.values):
            ink = "w" if abs(value) > 0.6 * style["vmax"] else "k"
            ax.text(column, row, f"{value:+.0f}", ha="center", va="center", color=ink)
        ax.set_xticks(range(len(self.channels)), self.channels, rotation=20, ha="right")
        ax.set_yticks(range(len(change)), self.models[1:])
        return figure

    def spectra(self) -> Any:
        figure, axes = panels(self.channels, f"Zonal power spectra at {self.lead} h{self.data}")
        waves = self.at_lead.isel(wavenumber=slice(1, None))
        for channel, ax in zip(self.channels, axes, strict=True):
            self.lines(ax, waves.spectrum.sel(shown=channel), self.models)
            ax.plot(waves.wavenumber, waves.truth_spectrum.sel(shown=channel), "k", lw=1, label="truth")
            ax.set(xlabel="zonal wavenumber", ylabel=f"power (({self.units[channel]})²)")
            logarithmic(ax, "x")
            logarithmic(ax, "y")
        legend(figure)
        return figure

    def __iter__(self) -> Iterator[Picture]:
        yield from ((f"{m}.png", self.against_lead(m)) for m in ("rmse", "crps") if m in self.scores)
        draw = [self.skill, self.bias, self.daily, self.spectra]
        if len(self.models) > 1:
            draw += [self.cost, self.variability] if self.daily_rmse().sizes["day"] > 2 else [self.cost]
        yield from ((f"{picture.__name__}.png", picture()) for picture in draw)


# ---- A forecast


def forecast_pictures(forecast: xr.Dataset, box: Box) -> Iterator[Picture]:
    from matplotlib.animation import FuncAnimation

    forecast, fields = forecast.isel(time=0), {}
    for name, variable in forecast.data_vars.items():
        for level in variable.level.values.tolist() if "level" in variable.dims else [None]:
            field = variable.sel(level=level) if level else variable
            if field.isel(prediction_timedelta=0).notnull().any():
                fields[Channel(str(name), level, variable.attrs.get("units", ""))] = field
    channels = [list(fields)[i] for i in shown(list(fields))]
    maps = [fields[c].mean("number") if "number" in forecast.dims else fields[c].load() for c in channels]
    hours, coast = forecast.prediction_timedelta.values // np.timedelta64(1, "h"), forecast.get("land_sea_mask")
    heading = f"Mean of {forecast.sizes['number']} members" if "number" in forecast.dims else "Forecast"
    heading += f" from {forecast.time.values.astype('datetime64[h]')} UTC"
    note = f"\n{SYNTHETIC}" if forecast.attrs.get("synthetic") else ""

    steps = np.unique(np.linspace(0, len(hours) - 1, 3).astype(int))
    titles = [f"{name}, +{hours[step]} h" for name in labels(channels) for step in steps]
    figure, axes = panels(titles, heading + note, len(steps), (4.2, 2.3))
    for channel, field, row in zip(channels, maps, np.reshape(axes, (-1, len(steps))), strict=True):
        style = colours(crop(field, box))
        meshes = [draw_map(ax, field[step], box, coast, **style) for ax, step in zip(row, steps, strict=True)]
        figure.colorbar(meshes[0], ax=row, label=channel.units, shrink=0.8)
    yield "forecast.png", figure

    figure, axes = panels(labels(channels), heading + note, size=(4.6, 2.3))
    meshes = [draw_map(ax, x[0], box, coast, **colours(crop(x, box))) for ax, x in zip(axes, maps, strict=True)]
    for channel, mesh in zip(channels, meshes, strict=True):
        figure.colorbar(mesh, label=channel.units, shrink=0.8)

    def show(step: int) -> list[Any]:
        figure.suptitle(f"{heading}, +{hours[step]} h{note}")
        for mesh, field in zip(meshes, maps, strict=True):
            mesh.set_array(crop(field[step], box))
        return meshes

    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # lay it out once, so that the frames hold still
    yield "forecast.gif", FuncAnimation(figure, show, len(hours), interval=200)


# ---- The command


def pictures(path: Path, region: str, box: Box, lead: int | None) -> Iterator[Picture]:
    if (path / "log.csv").is_file():
        yield from training_pictures(path)
        if not (path := path / "scores").exists():
            return
    file = path / "scores.nc" if path.is_dir() or not path.suffix else path.with_suffix(".nc")
    if not file.is_file():
        raise UserError(f"{path} is not a run folder, a folder of scores or a forecast file")
    with xr.open_dataset(file, engine="netcdf4", decode_timedelta=True) as dataset:
        if "rmse_by_start" in dataset:
            yield from ScorePictures(dataset, region, box, lead)
        elif "prediction_timedelta" in dataset.dims and "time" in dataset.dims:
            yield from forecast_pictures(dataset, box)
        else:
            raise UserError(f"{file} is neither evaluate.py's scores nor forecast.py's forecast")


def parse_region(words: Sequence[str]) -> Box:
    try:
        south, north, west, east = REGIONS.get(" ".join(words)) or map(float, words)
    except ValueError:
        raise UserError(f"--region takes SOUTH NORTH WEST EAST in degrees, or one of {', '.join(REGIONS)}") from None
    return south, north, west, east if east > west else east + 360


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="DIR_OR_FILE", help="a run folder, a folder of scores or a forecast file")
    add("--region", nargs="+", default=["global"], help=f"{', '.join(REGIONS)}, or SOUTH NORTH WEST EAST (global)")
    add("--lead-hours", type=lead_hours, metavar="H", help="the lead of bias maps, daily RMSE and spectra (6)")
    add("--out", type=Path, metavar="DIR", help="for the pictures (DIR/plots, or FILE's path without its suffix)")
    args = parser.parse_args(argv)
    box = parse_region(args.region)
    with needs_extra("plot"):
        import matplotlib

    out = args.out or (args.path / "plots" if args.path.is_dir() else args.path.with_suffix(""))
    style: Any = {"font.size": 9, "date.converter": "concise", "text.parse_math": False, "savefig.dpi": 100}
    with matplotlib.rc_context(style):  # without parse_math, a $ in a run's name is just a $
        for name, picture in pictures(args.path, " ".join(args.region), box, args.lead_hours):
            out.mkdir(parents=True, exist_ok=True)
            if name.endswith(".gif"):
                picture.save(out / name, writer="pillow")
            else:
                picture.savefig(out / name)
            print(f"wrote {out / name}")


if __name__ == "__main__":
    command(main)
