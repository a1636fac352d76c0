"""Pictures of evaluate.py's scores."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from support.errors import UserError, listed
from support.grids import REGIONS, Box, scored_box
from support.tables import PRINTED_LEADS, caveats
from support.variables import BASELINES, SYNTHETIC, Channel
from workflow import drawing

BASELINE_STYLES = dict(persistence=dict(color="0.45", ls="--"), climatology=dict(color="0.45", ls=":"))


def mean_error(skill: xr.DataArray) -> xr.DataArray:
    """The RMSE in percent of the reference's, as the mean over channels, by model and lead."""
    return 100 - skill.mean("channel", skipna=False).dropna("lead_hours", how="all")


class ScorePictures:
    def __init__(self, scores: xr.Dataset, box: Box, lead: int | None, asked: Sequence[str] | None) -> None:
        self.lead = lead or int(scores.lead_hours[0])
        if self.lead not in scores.lead_hours:
            raise UserError(f"these scores are at {listed([*scores.lead_hours.values], 8)} h; change --lead-hours")
        regions = REGIONS | ({"box": scored} if (scored := scored_box(scores.attrs)) else {})
        self.box, widest = box or regions.get("box", REGIONS["global"]), scores.region.values[0]
        self.region = next((name for name in scores.region.values if regions[name] == self.box), widest)
        box_name = "{:g} to {:g} N, {:g} to {:g} E".format(*scored or self.box)
        self.where, self.whole = (box_name if name == "box" else name for name in (self.region, widest))
        skill_region = scores.attrs.get("skill_region", "global")
        self.has_reference = "skill" in scores and regions[skill_region] == regions[self.region]
        if regions[self.region] != self.box:
            self.where = f"{self.whole}, as this box was not scored"
            print(f"the curves are {self.whole}; for this box's, give evaluate.py the same --region")
        own = scores.sel(channel=scores.shown.values)
        channels = [
            Channel(name, None if np.isnan(level) else level, units)
            for name, level, units in zip(own.variable_name.values, own.level.values, own["units"].values, strict=True)
        ]
        self.looks = {x: drawing.look(c.name, c.units) for x, c in zip(scores.shown.values, channels, strict=True)}
        self.channels = scores.shown.values[drawing.chosen(channels, asked)].tolist()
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

    def panels(self, titles: Sequence[str], heading: str, *layout: Any, **options: Any) -> Any:
        return drawing.panels(titles, heading + self.data, *layout, **options)

    def lines(self, axes: Any, values: xr.DataArray, names: Sequence[str], **style: Any) -> None:
        for name in names:
            line = values.sel(model=name).dropna(values.dims[-1])
            own = BASELINE_STYLES.get(name, dict(color=f"C{self.names.index(name)}"))
            axes.plot(line[line.dims[0]], line, label=name, marker="." if line.size <= 12 else "", **own | style)

    def against_lead(self, metric: str) -> Any:
        figure, axes = self.panels(self.channels, f"{metric.upper()}, {self.where}")
        for channel, ax in zip(self.channels, axes, strict=True):
            values = self.scores[metric].sel(channel=channel, region=self.region)
            self.lines(ax, values, [name for name in self.names if values.sel(model=name).notnull().any()])
            if metric == "rmse" and self.has_reference:
                reference = self.scores.reference_rmse.sel(channel=channel).dropna("lead_hours")
                ax.plot(reference.lead_hours, reference, "k.-", label=f"{self.scores.reference} (reference)")
            drawing.lead_axis(ax, self.scores.lead_hours)
            ax.set(ylabel=f"{metric.upper()} ({self.units[channel]})", ylim=(0, None))
        return drawing.with_legend(figure)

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
        figure, axes = self.panels(list(parts), f"RMSE skill against {reference}, {self.where}")
        for values, ax in zip(parts.values(), axes, strict=True):
            ax.axhline(0, color="k", lw=0.8, gid="guide")
            self.lines(ax, values, self.models)
            drawing.lead_axis(ax, self.scores.lead_hours)
            ax.set(ylabel="skill (%)")
        return drawing.with_legend(figure)

    def is_known(self, cost: str) -> bool:
        """For several models."""
        return cost in self.scores and bool((self.scores[cost] > 0).sum() > 1)

    def cost(self) -> Any:
        reference, skill = self.skills()
        error = mean_error(skill).sel(lead_hours=24, method="nearest")
        heading = f"Error at {error.lead_hours.item()} h against cost, {self.where}"
        figure, (ax,) = self.panels([""], heading, size=(4, 3.5))
        for name in self.models:
            point = self.scores.forecast_tflop.sel(model=name), error.sel(model=name)
            ax.plot(*point, "o", color=f"C{self.names.index(name)}", label=name)
        ax.set(xlabel="a ten-day forecast (TFLOP)", ylabel=f"RMSE, % of {reference}'s")
        ax.set_xlim(0, 1.1 * self.scores.forecast_tflop.max().item())
        ax.locator_params("x", nbins=5)
        return drawing.with_legend(figure)

    def training_time(self) -> Any:
        """A dot for each run. A line joins the groups of seeds in a series that beat all of its shorter ones."""
        reference, skill = self.skills()
        error = mean_error(skill)
        runs = self.scores.sel(model=self.scores.training_hours > 0)
        unit, per_hour = ("hours", 1) if runs.training_hours.max() > 2 else ("minutes", 60)
        times = per_hour * runs.training_hours.values
        groups, series = (runs.get(name, runs.model).values for name in ("seed_group", "series"))
        leads = [lead for lead in PRINTED_LEADS[:3] if lead in error.lead_hours] or error.lead_hours.values[-1:]
        heading = f"Error against training time, as the mean over {skill.sizes['channel']} variables, {self.where}"
        figure, axes = self.panels([f"{lead} h" for lead in leads], heading, size=(3.2, 3))
        for lead, ax in zip(leads, axes, strict=True):
            points = np.stack([times, error.sel(model=runs.model, lead_hours=lead).values], 1)  # (runs, 2)
            for i, name in enumerate(dict.fromkeys(series)):
                means = np.array([points[groups == group].mean(0) for group in {*groups[series == name]}])
                means = means[means[:, 0].argsort()]
                best = means[:, 1] <= np.fmin.accumulate(means[:, 1])
                ax.plot(*points[series == name].T, ".", color=f"C{i}", gid="guide")
                ax.plot(*means[best].T, color=f"C{i}", label=name)
            ax.set(xlabel=f"training time (device-{unit})", ylabel=f"RMSE, % of {reference}'s")
            drawing.logarithmic(ax, "x")
        return drawing.with_legend(figure)

    def bias(self) -> Any:
        valid = self.scores.start.values[0] + np.timedelta64(self.lead, "h")
        when = f", {drawing.title_time(valid)}" if self.scores.starts == 1 else ""
        titles = [t + when for c in self.channels for t in (f"{c}: truth", *(f"{m} - truth" for m in self.models))]
        columns = 1 + len(self.models)
        figure, axes = self.panels(titles, f"Mean truth and bias at {self.lead} h", columns, drawing.map_size(self.box))
        for channel, (first, *others) in zip(self.channels, np.reshape(axes, (-1, columns)), strict=True):
            maps, own = self.at_lead.sel(shown=channel, model=self.models), self.looks[channel]
            truth, bias = own(maps.truth_map), own.scale * maps.bias_map
            scale = drawing.colour_scale(drawing.crop(truth, self.box), own)
            figure.colorbar(drawing.fill(first, truth, self.box, scale), label=own.units)
            scale = drawing.colour_scale(drawing.crop(bias, self.box), own, centred=True)
            filled = [drawing.fill(ax, field, self.box, scale) for ax, field in zip(others, bias, strict=True)]
            figure.colorbar(filled[0], ax=others, label=own.units)
        for ax in axes:
            drawing.frame_map(ax, self.box, earth=not self.scores.synthetic)
        return figure

    def scorecard(self) -> Any:
        """Variable against lead: each model's RMSE relative to the first's, with a dot where that is significant."""
        first, *others = self.models
        leads = [lead for lead in self.scores.lead_hours.values if lead <= 24 or lead % 24 == 0]
        own = self.scores.sel(region=self.region, shown=self.channels, lead_hours=leads)
        tested = "difference_low" in own
        key = "• is significant at 95%, for these seeds" if tested else "too few starts to say what is significant"
        size = max(7, 1.5 + 0.55 * len(leads)), 1 + 0.35 * len(self.channels)
        figure, axes = self.panels(others, f"RMSE against {first}'s, {self.where}\n{key}", 1, size)
        change = 100 * own.difference / own.rmse.sel(model=first, channel=own.shown, drop=True)
        change = change.sel(model=others).transpose("model", "shown", "lead_hours")
        limit = max(1.0, float(abs(change).quantile(0.95).fillna(1)))
        for name, ax in zip(others, axes, strict=True):
            one = own.sel(model=name).transpose("shown", "lead_hours", ...)
            dots = tested and (one.difference_low * one.difference_high > 0).values
            image = drawing.heat_map(ax, change.sel(model=name).values, limit, 1, dots, size=8)
            ax.set_xticks(range(len(leads)), leads)
            ax.set_yticks(range(len(self.channels)), self.channels)
            ax.set(xlabel="lead (h)")
        figure.colorbar(image, ax=axes, extend="both", label="% (blue is better)")
        return figure

    def daily_rmse(self) -> xr.DataArray:
        by_start = self.at_lead.rmse_by_start
        return by_start.groupby(by_start.start.dt.floor("D").rename("day")).mean()

    def daily(self) -> Any:
        figure, axes = self.panels(self.channels, f"Daily mean of the RMSE at {self.lead} h, {self.whole}")
        daily = self.daily_rmse()
        for channel, ax in zip(self.channels, axes, strict=True):
            self.lines(ax, daily.sel(shown=channel), self.models)
            ax.set(xlabel="day of the start", ylabel=f"RMSE ({self.units[channel]})")
        return drawing.with_legend(figure)

    def variability(self) -> Any:
        spread = self.daily_rmse().sel(model=self.models).std("day")
        change = 100 * (spread[1:] / spread.isel(model=0, drop=True) - 1)
        heading = f"Day-to-day variability of the {self.lead} h RMSE, relative to {self.models[0]}, {self.whole}"
        figure, (ax,) = self.panels([""], heading, size=(4 + 0.9 * len(self.channels), 2 + 0.4 * len(change)))
        change = change.sel(shown=self.channels)
        image = drawing.heat_map(ax, change.values, float(abs(change).max().fillna(1)), 0)
        figure.colorbar(image, label="change in standard deviation (%)")
        ax.set_xticks(range(len(self.channels)), self.channels, rotation=20, ha="right")
        ax.set_yticks(range(len(change)), self.models[1:])
        return figure

    def by_lead(self, rows: Sequence[str], heading: str) -> tuple[Any, Iterator[tuple[tuple[str, int], Any]]]:
        """A figure with a column for each of some leads; and each panel's row and lead, with its axes."""
        every = self.scores.lead_hours.values.tolist()
        leads = sorted({self.lead, every[-1], *(lead for lead in PRINTED_LEADS[1:3] if lead in every)})
        cells = list(itertools.product(rows, leads))
        figure, axes = self.panels([f"{row} at {lead} h" for row, lead in cells], heading, len(leads), (3.4, 2.6))
        return figure, zip(cells, axes, strict=True)

    def spectra(self) -> Any:
        """As a ratio to the truth's: under 1, a forecast is too smooth at that scale."""
        ratio = (self.scores.spectrum / self.scores.truth_spectrum).isel(wavenumber=slice(1, None))
        channels = [c for c in self.channels if (ratio.sel(shown=c, model=self.models) > 0).any()] or self.channels[:1]
        figure, panels = self.by_lead(channels, "Global zonal power, relative to the truth's")
        for (channel, lead), ax in panels:
            ax.plot(ratio.wavenumber[[0, -1]], [1, 1], color="k", lw=0.8, gid="guide")
            self.lines(ax, ratio.sel(shown=channel, lead_hours=lead), self.models)
            ax.set(xlabel="zonal wavenumber", ylabel="forecast / truth")
            drawing.logarithmic(ax, "x")
            drawing.logarithmic(ax, "y")
        return drawing.with_legend(figure)

    def reliability(self) -> Any:
        heading = f"Reliability, {self.where}\nOn the diagonal, a probability is right. Larger dots have more cases"
        figure, panels = self.by_lead(self.scores.event.values.tolist(), heading)
        for (event, lead), ax in panels:
            ax.plot([0, 1], [0, 1], color="k", lw=0.8, gid="guide")
            for name in self.models:
                own = self.scores.sel(model=name, event=event, region=self.region, lead_hours=lead)
                own = own[["bin_probability", "bin_frequency", "bin_share"]].dropna("bin")
                points, colour = (own.bin_probability, own.bin_frequency), f"C{self.names.index(name)}"
                ax.plot(*points, color=colour, label=name, lw=1)
                ax.scatter(*points, 4 + 150 * own.bin_share**0.5, colour, alpha=0.6, lw=0)
            ax.set(xlabel="forecast probability", ylabel="observed frequency")
        return drawing.with_legend(figure)

    def ranks(self) -> Any:
        """Ensembles of any size share the axes, on which a calibrated one is flat at 1."""
        heading = f"Rank histogram, {self.where}\nFlat is calibrated; a U is too little spread, and a slope is a bias"
        figure, panels = self.by_lead(self.channels, heading)
        sizes = {name: size for name, size in self.scores.ensemble_size.to_series().items() if size > 1}
        for (channel, lead), ax in panels:
            ax.axhline(1, color="k", lw=0.8, gid="guide")
            for name, size in sizes.items():
                own = self.scores.rank_histogram.sel(model=name, shown=channel, region=self.region, lead_hours=lead)
                edges, heights = np.linspace(0, 1, size + 2), (size + 1) * own.values[[0, *range(size + 1)]]
                ax.step(edges, heights, color=f"C{self.names.index(name)}", label=name)
            ax.set(xlabel="share of the members below the truth", ylabel="cases / expected")
            ax.set_ylim(0, max(2, ax.get_ylim()[1]))
        return drawing.with_legend(figure)

    def __iter__(self) -> Iterator[drawing.Picture]:
        yield from ((name, self.against_lead(name)) for name in ("rmse", "crps", "activity") if name in self.scores)
        draw = [self.skill, self.bias, self.daily]
        if self.whole == "global":
            draw.append(self.spectra)
        if "brier" in self.scores:
            draw.append(self.reliability)
        if "rank_histogram" in self.scores:
            draw.append(self.ranks)
        if "difference" in self.scores:
            draw.append(self.scorecard)
        if self.is_known("forecast_tflop"):
            draw.append(self.cost)
        if self.is_known("training_hours"):
            draw.append(self.training_time)
        if len(self.models) > 1 and self.daily_rmse().sizes["day"] > 2:
            draw.append(self.variability)
        yield from ((picture.__name__, picture()) for picture in draw)
