"""Score forecasts as WeatherBench does, beside persistence and climatology.

    python evaluate.py                                 the newest run, on its test period
    python evaluate.py RUN... --reference FILE         several runs, and their skill against FILE
    python evaluate.py FORECAST... --data STORE        anyone's forecasts: files, or a folder for each model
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
import torch.nn.functional as F
import xarray as xr
from torch import Tensor
from tqdm import tqdm

from data import DEFAULT_STORE, Store
from formats.made import Made
from formats.scores import check_comparable, comparison, read_reference
from model import Forecaster
from support.cli import COUNT, Parser, command, inference_flags, lead_hours
from support.grids import REGIONS, Box, Grid
from support.hardware import pick_device, reuse_freed_memory
from support.periods import STEP, Period, dates
from support.variables import BASELINES, Channel, channel_coords, shown
from train import fair_crps
from workflow import results
from workflow.caveats import described
from workflow.climatology import Climatology, climatology_for
from workflow.contest import Contest, Entries, arrange, default_batch, load_entries, validation_contest
from workflow.cost import costs
from workflow.members import check_members, ensemble_size, run_members
from workflow.patterns import Patterns
from workflow.placing import place_from, speed_up
from workflow.runs import newest_run, store_of
from workflow.significance import differences

LESS_MEMORY = "ask for a smaller --batch-size, fewer --members or a shorter --lead-hours, or for one model at a time"


# ---- The scores


def terms(members: Tensor, truth: Tensor, climate: Tensor | None) -> dict[str, Tensor]:
    """The maps whose means make the scores, from (B, members, C, H, W) forecasts. The rest is (B, C, H, W)."""
    count = members.size(1)
    forecast = members.mean(1) if count > 1 else members[:, 0]
    error = forecast - truth
    maps = dict(error=error, absolute=error.abs(), square=error**2)
    if climate is not None:
        predicted, observed = forecast - climate, truth - climate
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
    """Running sums over starts. All channels get the scores; those `shown` also get their `Patterns`.

    NaN is a value that is lacking, in the truth or in any forecast, and it counts for none of them. Inf is a blow-up.
    """

    def __init__(
        self,
        grid: Grid,
        channels: list[Channel],
        names: list[str],
        leads: list[int],
        starts: np.ndarray,
        device: torch.device,
        regions: dict[str, Box] = REGIONS,
    ) -> None:
        self.grid, self.channels, self.names, self.leads, self.shown = grid, channels, names, leads, shown(channels)
        self.regions = {name: region for name, region in regions.items() if grid.inside(region).any()}
        inside = torch.tensor(np.stack([grid.inside(region) for region in self.regions.values()], -1), device=device)
        area = torch.tensor(grid.area(), device=device)
        self.rows, self.columns = inside.any(1) * area, inside.any(0).T.contiguous()  # (H, regions), (regions, W)

        def zeros(*shape: int) -> Tensor:  # for each lead
            return torch.zeros(len(leads), *shape, dtype=torch.float64, device=device)

        self.sums: dict[str, Tensor] = defaultdict(lambda: zeros(len(names), len(channels), len(self.regions)))
        self.counts: dict[str, Tensor] = defaultdict(lambda: zeros(len(names), len(channels), len(self.regions)))
        self.patterns = Patterns(grid, len(leads), len(names), len(self.shown), device)
        self.broken, self.starts, self.done = zeros(len(names)), starts, [0] * len(leads)
        # Each start's, in one array: a small one kept from each batch would stop the large ones' memory being reused.
        self.mse = np.empty((len(leads), len(names), len(starts), len(self.shown), len(self.regions)), np.float32)

    def total(self, maps: Tensor) -> Tensor:
        """(B, C, H, W) summed by area, as (B, C, regions). Only a row's sum is in the maps' own precision."""
        return (F.linear(maps, self.columns.to(maps.dtype)).double() * self.rows).sum(-2)

    def add(self, lead: int, forecasts: Sequence[Tensor], truth: Tensor, climate: Tensor | None) -> None:
        """Score a batch of starts at the lead with this index: each (B, members, C, H, W) against (B, C, H, W)."""
        first = self.done[lead]
        self.done[lead] += len(truth)
        whole = torch.stack([x.sum() for x in (truth, *forecasts)]).isfinite().all().item()  # then no mask is needed
        known = truth.new_ones(1, 1, *self.grid.shape, dtype=torch.bool)
        for maps in () if whole else (truth[:, None], *forecasts):
            known = known & ~maps.isnan().any(1)
        area = self.total(known.float()).expand(*truth.shape[:2], -1)  # (B, C, regions)
        scored, precise = area > 0, truth.double()
        shared = dict(truth=precise, truth_square=precise**2)
        for i, members in enumerate(forecasts):
            self.broken[lead, i] += 0 if whole else (members.isinf() & known[:, None]).flatten(1).any(1).sum()
            means = terms(members, truth, climate) | (shared if i == 0 else {})  # each (B, C, H, W)
            means = {name: self.total(x if whole else x.where(known, 0)) / area for name, x in means.items()}
            for name, mean in (means | dict(share=area / self.rows.sum(0) / self.columns.sum(1))).items():
                self.sums[name][lead, i] += mean.where(scored, 0).sum(0)  # (C, regions)
                self.counts[name][lead, i] += scored.sum(0)
            square = means["square"].nan_to_num(torch.inf, torch.inf).where(scored, torch.nan)
            self.mse[lead, i, first : self.done[lead]] = square[:, self.shown].float().cpu().numpy()
        known = known.expand_as(truth)[:, self.shown]
        self.patterns.add(lead, [x[:, :, self.shown].mean(1) for x in forecasts], truth[:, self.shown], known)

    @np.errstate(divide="ignore", invalid="ignore")  # a score that is not defined is NaN
    def dataset(self) -> xr.Dataset:
        mean: dict[str, np.ndarray] = defaultdict(lambda: np.array(np.nan))
        mean |= {name: (sums / self.counts[name]).cpu().numpy() for name, sums in self.sums.items()}
        metrics = {name: metric(mean) for name, metric in METRICS.items()}
        counts = self.counts["share"][:, 0].cpu().numpy().astype(int)
        truth, truth_square, share = (mean[name][:, 0] for name in ("truth", "truth_square", "share"))
        by_channel = "lead_hours", "channel", "region"
        variables: dict[str, tuple] = {
            name: (("lead_hours", "model", "channel", "region"), values)
            for name, values in metrics.items()
            if name == "rmse" or not np.isnan(values).all()  # some need an ensemble, or a climatology
        }
        variables |= dict(
            truth_mean=(by_channel, truth),
            truth_std=(by_channel, np.sqrt((truth_square - truth**2).clip(0))),
            starts_scored=(by_channel, counts),
            area_scored=(by_channel, share),
            non_finite_starts=(("lead_hours", "model"), self.broken.cpu().numpy().astype(int)),
            mse=(("lead_hours", "model", "start", "shown", "region"), self.mse),
        )
        coords = channel_coords(self.channels) | dict(
            model=self.names,
            region=list(self.regions),
            lead_hours=STEP * np.array(self.leads),
            start=dates(self.starts).astype("datetime64[ns]"),
        )
        scores = xr.Dataset(variables, coords).assign(self.patterns.dataset(counts.max(-1)[:, self.shown]))
        scores = scores.transpose("model", "channel", "shown", "region", "lead_hours", ...)
        scores["rmse_by_start"] = np.sqrt(scores.mse.isel(region=0, drop=True))
        return scores.assign(differences(scores.mse)).drop_vars("mse")


def forecasts(
    entry: Forecaster | Made, contest: Contest, past: Tensor, times: np.ndarray, args: argparse.Namespace
) -> Iterator[Tensor]:
    """A model's or a file's (B, members, C, H, W) at each of the contest's leads."""
    store, channels, leads = contest.store, contest.channels, contest.leads
    if isinstance(entry, Made):
        read = contest.findings[entry].watch(entry, times, leads, channels, store.grid)
        return (torch.from_numpy(frames).to(past.device) for frames in read)
    inputs = past[:, :, [store.channels.index(c) if c in entry.inputs else 0 for c in entry.channels]]
    frames = run_members(entry, inputs, times, leads[-1], args.members if entry.design.is_ensemble else 1, args.seed)
    scored = (frame for lead, frame in enumerate(frames, 1) if lead in leads)
    own = [entry.channels.index(channel) for channel in channels]
    return (entry.with_holes(x.where(x.isfinite(), torch.inf))[:, :, own] for x in scored)  # only a hole is NaN


@torch.no_grad()
def score(entries: Entries, contest: Contest, climatology: Climatology | None, args: argparse.Namespace) -> xr.Dataset:
    """Score the entries and the baselines."""
    store, leads, device = contest.store, contest.leads, pick_device(args.device)
    columns, baselines = store.columns(contest.channels), BASELINES if climatology else ["persistence"]
    names, size = [*entries, *baselines], args.batch_size
    scorer = Scorer(store.grid, contest.channels, names, leads, store.times[contest.starts], device, contest.regions)
    groups = [contest.starts[i : i + size] for i in range(0, len(contest.starts), size)]
    for entry in entries.values():
        if isinstance(entry, Forecaster):
            speed_up(entry, args.compile, len(groups) * entry.passes(leads[-1]), size * args.members)
    batches = store.batches((needed for rows in groups for needed in contest.rows_to_read(rows)), device)
    for rows in tqdm(groups, "score", unit="batch", disable=None):
        past, _ = next(batches)  # (B, T, C, H, W); then comes each lead's (B, C, H, W)
        rollouts = [forecasts(entry, contest, past, store.times[rows], args) for entry in entries.values()]
        latest, has_truth = past[:, -1:, columns], torch.tensor(contest.has_truth(rows), device=device)
        for i, (truth, _) in enumerate(itertools.islice(batches, len(leads))):
            truth[~has_truth[:, i]] = torch.nan
            made, climate = [*map(next, rollouts), latest], None
            if climatology:
                made.append(climatology.at(contest.valid_times(rows)[:, i]).to(device)[:, None, columns])
                climate = made[-1][:, 0] if climatology.gives_anomalies else None
            scorer.add(i, made, truth[:, columns], climate)
    return scorer.dataset()


def compare(teacher: Forecaster, student: Forecaster, store: Store) -> None:
    """Print two models that are in place: their errors on the student's validation period, and their costs."""
    models = dict(teacher=teacher, student=student)
    if contest := validation_contest(student, store):
        args = argparse.Namespace(device=student.device, compile=False, batch_size=4, members=1, seed=0)
        scores = score({**models}, contest, None, args).assign_attrs(synthetic=store.synthetic)
        print(f"\nvalidation: {student.record.periods.val}, {len(contest.starts)} starts")
        print(results.score_table(results.printed(scores), "rmse"))
    else:
        print("\nthere is no validation period; for their errors, give evaluate.py a --data and a --test")
    print(results.cost_table(costs(models)))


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
    add("--batch-size", type=COUNT, help="starts to roll out at once (4; 1 for an ensemble, or for large files)")
    inference_flags(parser)
    add("--out", type=Path, metavar="DIR", help="for scores.nc and scores.csv (RUN/scores for one model, else scores)")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    reuse_freed_memory()
    paths = [path for path in args.checkpoints or [newest_run()] if path not in BASELINES]
    paths = list({Path(path).resolve(): path for path in paths}.values())
    entries = load_entries(paths)
    models = {path: x for path, x in zip(paths, entries.values(), strict=True) if isinstance(x, Forecaster)}
    args.members = ensemble_size(models.values(), args.members)
    store = Store(args.data or next((store_of(model, path) for path, model in models.items()), DEFAULT_STORE))
    contest = arrange(entries, store, args)
    args.batch_size = args.batch_size or default_batch(entries, contest, args.members)
    run = Path(paths[0]) if len(paths) == len(models) == 1 else Path()
    out = args.out or (run if run.is_dir() else run.parent) / "scores"
    if args.reference:  # read now, so that a fault in it shows before the long work
        file = results.reference_file(args.reference, out)
        reference = read_reference(file, args.reference_model, contest.regions.get("box", ()))
        persistence = score({}, replace(contest, leads=[1]), None, args)
        check_comparable(reference, store.grid, store.times[contest.starts], persistence)
        reference_rmse = comparison(reference, contest.channels, [STEP * lead for lead in contest.leads])

    for path, model in models.items():
        place_from(path, model, args.device, args.precision)
    check_members(list(models.values()), args.members, min(args.batch_size, len(contest.starts)), LESS_MEMORY, True)
    given = args.train and Period.parse(args.train)
    climatology = climatology_for(store, contest.test, STEP * contest.leads[-1], given)
    cost = costs({name: entry for name, entry in entries.items() if isinstance(entry, Forecaster)})
    scores = described(score(entries, contest, climatology, args), entries, contest, climatology, args.members)
    scores.update(cost.reindex(model=scores.model))
    if args.reference:
        results.add_skill(scores, reference.name, results.on_same_starts(reference_rmse, reference, scores))
    results.save_scores(scores, out)
    results.report(scores, args.metric)
    print(f"\nwrote scores.nc and scores.csv to {out}")


if __name__ == "__main__":
    command(main, LESS_MEMORY)
