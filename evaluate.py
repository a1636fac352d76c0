"""Score forecasts as WeatherBench does, beside persistence and climatology.

    python evaluate.py                                 the newest run, on its test period
    python evaluate.py RUN... --reference FILE         several runs, and their skill against FILE
    python evaluate.py FORECAST.nc --data STORE        a forecast that was already made
    python evaluate.py persistence --data STORE        the two baselines alone

All forecasts roll out in step, and each lead is scored and dropped as it comes, so memory holds sums
and never a whole forecast. Unlike the training loss, an RMSE takes its root after the mean over
starts. docs/scores.md defines the scores and the files.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from tqdm import tqdm

from data import DEFAULT_STORE, Store
from formats.made import Made
from formats.scores import check_comparable, comparison, read_reference
from model import Forecaster, ensemble_size
from support.cli import COUNT, Parser, command, inference_flags, lead_hours
from support.climatology import Climatology, climatology_for
from support.contest import Contest, Entries, arrange, caveat, choose_period, load_entries
from support.cost import check_members, costs
from support.errors import UserError
from support.grids import REGIONS, Box, Grid, parse_region, weights_in
from support.hardware import pick_device
from support.periods import STEP, Period, dates
from support.results import RESULTS, report, reported_region, save_scores
from support.runs import newest_run, store_of
from support.stats import differences, fair_crps
from support.variables import BASELINES, Channel, labels, shown

LESS_MEMORY = "ask for a smaller --batch-size, fewer --members or a shorter --lead-hours, or for one model at a time"


# ---- The scores


def terms(members: Tensor, truth: Tensor, climate: Tensor) -> dict[str, Tensor]:
    """The maps whose means make the scores, from (B, members, C, H, W) forecasts. The rest is (B, C, H, W)."""
    forecast, count = members.mean(1), members.size(1)
    error, predicted, observed = forecast - truth, forecast - climate, truth - climate
    maps = dict(error=error, absolute=error.abs(), square=error**2, truth=truth, truth_square=truth**2)
    maps |= dict(covariance=predicted * observed, predicted=predicted**2, observed=observed**2)
    if count > 1:  # a calibrated ensemble's mean has a squared error of (1 + 1 / M) times the members' variance
        maps |= dict(crps=fair_crps(members - truth[:, None]), spread=members.var(1) * (1 + 1 / count))
    return maps


METRICS: dict[str, Callable[[dict[str, np.ndarray]], np.ndarray]] = dict(  # from the terms' means over area and starts
    rmse=lambda mean: np.sqrt(mean["square"]),
    mae=lambda mean: mean["absolute"],
    bias=lambda mean: mean["error"],
    acc=lambda mean: mean["covariance"] / np.sqrt(mean["predicted"] * mean["observed"]),
    activity=lambda mean: np.sqrt(mean["predicted"]),
    relative_activity=lambda mean: np.sqrt(mean["predicted"] / mean["observed"]),  # under 1, it is blurred
    crps=lambda mean: mean["crps"],
    spread_skill=lambda mean: np.sqrt(mean["spread"] / mean["square"]),
)


class Scorer:
    """Running sums over starts. All channels get the scores; those `shown` also get maps and spectra."""

    def __init__(
        self,
        grid: Grid,
        channels: list[Channel],
        names: list[str],
        leads: list[int],
        starts: np.ndarray,
        device: torch.device,
        box: Box = (),
    ) -> None:
        self.grid, self.channels, self.names, self.leads, self.shown = grid, channels, names, leads, shown(channels)
        self.regions = {name: region for name, region in REGIONS.items() if grid.inside(region).any()}
        self.regions |= {"box": box} if box else {}
        weights = np.stack([weights_in(grid, region).ravel() for region in self.regions.values()], 1)
        self.weights = torch.tensor(weights, device=device)  # (points, regions)
        self.area = torch.tensor(grid.area(), device=device)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(len(leads), *shape, dtype=torch.float64, device=device)

        self.sums: dict[str, Tensor] = defaultdict(lambda: zeros(len(names), len(channels), len(self.regions)))
        self.counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(leads), len(names), 1, 1)))
        self.maps = torch.zeros(len(leads), len(names) + 1, len(self.shown), *grid.shape, device=device)
        self.spectra = zeros(len(names) + 1, len(self.shown), len(grid.lon) // 2 + 1)
        self.broken = zeros(len(names))
        self.starts, self.done = starts, [0] * len(leads)
        # Each start's, in one array: a small one kept from each batch would stop the large ones' memory being reused.
        self.mse = np.empty((len(leads), len(names), len(starts), len(self.shown), len(self.regions)), np.float32)

    def add(self, lead: int, forecasts: Sequence[Tensor], truth: Tensor, climate: Tensor) -> None:
        """Score a batch of starts at the lead with this index: each (B, members, C, H, W) against (B, C, H, W)."""
        truth, known, first = truth.double(), truth.isfinite(), self.done[lead]
        self.done[lead] += len(truth)
        area = known.double().flatten(2) @ self.weights  # holes do not count
        for i, members in enumerate(forecasts):
            finite = members.isfinite()
            self.broken[lead, i] += (known[:, None] & ~finite).flatten(1).any(1).sum()
            members = members.where(finite, torch.nan).double()
            maps = terms(members, truth, climate)
            means = {name: x.where(known, 0).flatten(2) @ self.weights / area for name, x in maps.items()}
            for name, mean in means.items():  # (B, C, regions)
                self.sums[name][lead, i] += mean.sum(0)
                self.counts[name][lead, i] += len(mean)
            self.mse[lead, i, first : self.done[lead]] = means["square"][:, self.shown].float().cpu().numpy()
            self.add_maps(lead, i, members[:, :, self.shown].mean(1), truth[:, self.shown])
        self.add_maps(lead, -1, truth[:, self.shown])

    def add_maps(self, lead: int, i: int, maps: Tensor, truth: Tensor | float = 0) -> None:
        """To the mean of each forecast's error, and its spectrum. The truth's own mean and spectrum come last."""
        self.maps[lead, i] += (maps - truth).sum(0) / len(self.starts)
        power = torch.fft.rfft(maps, norm="forward").abs().square()
        power[..., 1 : (maps.size(-1) + 1) // 2] *= 2  # so that it sums to the mean square
        self.spectra[lead, i] += (power * self.area).mean(2).sum(0)

    @np.errstate(divide="ignore", invalid="ignore")  # a score that is not defined is NaN
    def dataset(self) -> xr.Dataset:
        mean: dict[str, np.ndarray] = defaultdict(lambda: np.array(np.nan))
        mean |= {name: sums.cpu().numpy() / self.counts[name] for name, sums in self.sums.items()}
        metrics = {name: metric(mean) for name, metric in METRICS.items()}
        maps, spectra = self.maps.cpu().numpy(), self.spectra.cpu().numpy() / len(self.starts)
        truth, truth_square = mean["truth"][:, 0], mean["truth_square"][:, 0]
        place = "shown", "latitude", "longitude"
        variables: dict[str, tuple] = {
            name: (("lead_hours", "model", "channel", "region"), values)
            for name, values in metrics.items()
            if name == "rmse" or not np.isnan(values).all()  # some need an ensemble, or a climatology
        }
        variables |= dict(
            truth_mean=(("lead_hours", "channel", "region"), truth),
            truth_std=(("lead_hours", "channel", "region"), np.sqrt((truth_square - truth**2).clip(0))),
            non_finite_starts=(("lead_hours", "model"), self.broken.cpu().numpy().astype(int)),
            mse=(("lead_hours", "model", "start", "shown", "region"), self.mse),
            bias_map=(("lead_hours", "model", *place), maps[:, :-1]),
            truth_map=(("lead_hours", *place), maps[:, -1]),
            spectrum=(("lead_hours", "model", "shown", "wavenumber"), spectra[:, :-1]),
            truth_spectrum=(("lead_hours", "shown", "wavenumber"), spectra[:, -1]),
        )
        names = np.array(labels(self.channels))
        coords = dict(
            model=self.names,
            channel=names,
            variable_name=("channel", [channel.name for channel in self.channels]),
            level=("channel", [channel.level or np.nan for channel in self.channels]),
            units=("channel", [channel.units for channel in self.channels]),
            shown=names[self.shown],
            region=list(self.regions),
            lead_hours=STEP * np.array(self.leads),
            start=dates(self.starts).astype("datetime64[ns]"),
            latitude=self.grid.lat,
            longitude=self.grid.lon,
            wavenumber=np.arange(spectra.shape[-1]),
        )
        scores = xr.Dataset(variables, coords).transpose("model", "channel", "shown", "region", "lead_hours", ...)
        scores["rmse_by_start"] = np.sqrt(scores.mse.sel(region="global", drop=True))
        return scores.assign(differences(scores.mse)).drop_vars("mse")


def forecasts(
    entry: Forecaster | Made, contest: Contest, past: Tensor, times: np.ndarray, args: argparse.Namespace
) -> Iterator[Tensor]:
    """A model's or a file's (B, members, C, H, W) at each of the contest's leads."""
    store, channels, leads = contest.store, contest.channels, contest.leads
    if isinstance(entry, Made):
        return (torch.from_numpy(x).to(past.device) for x in entry.read(times, leads, channels, store.grid))
    inputs = past[:, :, [store.channels.index(c) if c in entry.inputs else 0 for c in entry.channels]]
    frames = entry.ensemble(inputs, times, leads[-1], args.members if entry.design.is_ensemble else 1, args.seed)
    own = [entry.channels.index(channel) for channel in channels]
    return (frame[:, :, own] for lead, frame in enumerate(frames, 1) if lead in leads)


@torch.no_grad()
def score(entries: Entries, contest: Contest, climatology: Climatology | None, args: argparse.Namespace) -> xr.Dataset:
    """Score the entries and the baselines."""
    store, leads, device = contest.store, contest.leads, pick_device(args.device)
    columns, baselines = store.columns(contest.channels), BASELINES if climatology else ["persistence"]
    names, size = [*entries, *baselines], args.batch_size
    scorer = Scorer(store.grid, contest.channels, names, leads, store.times[contest.starts], device, args.region)
    groups = [contest.starts[i : i + size] for i in range(0, len(contest.starts), size)]
    for entry in entries.values():
        if isinstance(entry, Forecaster):
            entry.speed_up(args.compile, len(groups) * entry.passes(leads[-1]), size * args.members)
    offsets: list = [np.arange(1 - contest.history, 1), *leads]
    batches = store.batches((np.add.outer(rows, offset) for rows in groups for offset in offsets), device)
    for rows in tqdm(groups, "score", unit="batch", disable=None):
        past, _ = next(batches)
        rollouts = [forecasts(entry, contest, past, store.times[rows], args) for entry in entries.values()]
        for i, (truth, _) in enumerate(itertools.islice(batches, len(leads))):
            made, climate = [*map(next, rollouts), past[:, -1:, columns]], truth[:, columns] * torch.nan
            if climatology:
                made.append(climatology.at(store.times[rows + leads[i]]).to(device)[:, None, columns])
                climate = made[-1][:, 0] if climatology.gives_anomalies else climate
            scorer.add(i, made, truth[:, columns], climate)
    return scorer.dataset()


def add_skill(scores: xr.Dataset, name: str, rmse: xr.DataArray) -> None:
    """The Otter paper's skill score: the mean over variables of 1 - RMSE / the reference's RMSE."""
    scores["reference_rmse"], region = rmse, reported_region(scores)
    ratio = scores.rmse.sel(region=region, drop=True) / rmse
    scores["skill"] = (1 - ratio).mean("channel", skipna=False)
    scores.attrs.update(reference=name, skill_region=region, skill_channels=" ".join(rmse.channel.values))


# ---- The command


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("checkpoints", nargs="*", metavar="RUN_OR_FORECAST", help="runs, model.pt or forecast files (the newest run)")
    add("--data", metavar="STORE", help="the store (the one that the first model was trained on)")
    add("--test", metavar="P", help="the period of the starts, or `val` (the first model's test period)")
    add("--train", metavar="P", help="the climatology's period (1990:2019, or what precedes --test)")
    add("--lead-hours", type=lead_hours, metavar="H", help="the longest lead (240, or less to keep half the starts)")
    add("--reference", type=Path, metavar="FILE", help="WeatherBench 2 results, a CSV of RMSEs, or a run's scores")
    add("--reference-model", metavar="NAME", help="which model in FILE (HRES on its own analysis, or the only run)")
    add("--metric", choices=METRICS, help="the score to print (rmse, and an ensemble's own); the files hold all")
    add("--region", nargs="+", default=(), metavar="X", help="S N W E; also score this box, and print its scores")
    add("--allow-seen", action="store_true", help="score dates that a model was trained on")
    add("--batch-size", type=COUNT, help="starts to roll out at once (4, or 1 for an ensemble)")
    inference_flags(parser)
    add("--out", type=Path, metavar="DIR", help="for scores.nc and scores.csv (RUN/scores for one model, else scores)")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    paths = [path for path in args.checkpoints or [newest_run()] if path not in BASELINES]
    paths = list({Path(path).resolve(): path for path in paths}.values())
    entries = load_entries(paths)
    models = {path: x for path, x in zip(paths, entries.values(), strict=True) if isinstance(x, Forecaster)}
    args.members, args.region = ensemble_size(models.values(), args.members), args.region and parse_region(args.region)
    args.batch_size = args.batch_size or max(1, 4 // args.members)
    store = Store(args.data or next((store_of(model, path) for path, model in models.items()), DEFAULT_STORE))
    test = choose_period(entries, store, args.test, args.train)
    contest = arrange(entries, store, test, args.lead_hours, args.allow_seen)
    run = Path(paths[0]) if len(paths) == len(models) == 1 else Path()
    out = args.out or (run if run.is_dir() else run.parent) / "scores"
    if args.reference:  # read now, so that a fault in it shows before the long work
        file = args.reference / "scores.nc" if args.reference.is_dir() else args.reference
        if file.resolve() in [(out / name).resolve() for name in RESULTS]:
            raise UserError(f"the new scores would take the place of the reference, {file}; choose another --out")
        reference = read_reference(file, args.reference_model, args.region)
        persistence = score({}, replace(contest, leads=[1]), None, args)
        check_comparable(reference, store.grid, store.times[contest.starts], persistence)
        reference_rmse = comparison(reference, contest.channels, [STEP * lead for lead in contest.leads])

    for path, model in models.items():
        model.place(pick_device(args.device), args.precision, path)
    check_members(list(models.values()), args.members, min(args.batch_size, len(contest.starts)), LESS_MEMORY, True)
    climatology = climatology_for(store, test, STEP * contest.leads[-1], args.train and Period.parse(args.train))
    cost = costs({name: entry for name, entry in entries.items() if isinstance(entry, Forecaster)})
    scores = score(entries, contest, climatology, args)
    scores.attrs.update(grid=str(store.grid), store=store.path.resolve().name, synthetic=int(store.synthetic))
    scores.attrs.update(test_period=str(test), starts=len(contest.starts), members=args.members)
    scores.attrs.update(box=" ".join(map(str, args.region)))
    scores.attrs.update(climatology.attributes() if climatology else dict(climatology="none"))
    scores.update(cost.reindex(model=scores.model))
    scores["caveat"] = (
        "model",
        [caveat(entries[name], contest) if name in entries else "" for name in scores.model.values],
    )
    for channel, field in zip(store.statics, store.static, strict=True):
        if channel.name == "land_sea_mask":
            scores[channel.name] = ("latitude", "longitude"), field
    if args.reference:
        add_skill(scores, reference.name, reference_rmse)
    save_scores(scores, out)
    report(scores, args.metric)
    print(f"\nwrote scores.nc and scores.csv to {out}")


if __name__ == "__main__":
    command(main, LESS_MEMORY)
