"""Score forecasts as WeatherBench does, beside persistence and climatology.

    python evaluate.py                                 the newest run, on its test period
    python evaluate.py RUN... --reference FILE         several runs, and their skill against FILE
    python evaluate.py persistence --data STORE        the two baselines alone

All forecasts roll out in step, and each lead is scored and dropped as it comes, so memory holds sums
and never a whole forecast. Unlike the training loss, an RMSE takes its root after the mean over
starts. docs/scores.md defines the scores and the files.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from tqdm import tqdm

from data import DEFAULT_STORE, Store
from formats.scores import check_comparable, comparison, read_reference
from model import BACKBONES, Forecaster, ensemble_size, load
from support.cli import COUNT, Parser, command, inference_flags, lead_hours
from support.climatology import Climatology, climatology_rows
from support.errors import UserError
from support.grids import REGIONS, Grid
from support.hardware import pick_device
from support.periods import STEP, Period, dates, split, within
from support.results import RESULTS, report, save_scores
from support.runs import newest_run
from support.stats import fair_crps
from support.variables import BASELINES, Channel, labels, shown

HISTORY = max(backbone.history for backbone in BACKBONES.values())  # so that all models' scores cover the same starts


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
    crps=lambda mean: mean["crps"],
    spread_skill=lambda mean: np.sqrt(mean["spread"] / mean["square"]),
)
ENSEMBLE_METRICS = "crps", "spread_skill"


class Scorer:
    """Running sums over starts. All channels get the scores; those `shown` also get maps and spectra."""

    def __init__(self, grid: Grid, channels: list[Channel], names: list[str], leads: int, device: torch.device) -> None:
        self.grid, self.channels, self.names, self.shown = grid, channels, names, shown(channels)
        masks = {name: grid.inside(box) for name, box in REGIONS.items() if grid.inside(box).any()}
        self.regions = list(masks)
        weights = np.stack([(mask * grid.area()).ravel() for mask in masks.values()], 1)
        self.weights = torch.tensor(weights / weights.sum(0), device=device)  # (points, regions)
        self.area = torch.tensor(grid.area(), device=device)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(leads, *shape, dtype=torch.float64, device=device)

        self.sums: dict[str, Tensor] = defaultdict(lambda: zeros(len(names), len(channels), len(masks)))
        self.counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((leads, len(names), 1, 1)))
        self.maps = zeros(len(names) + 1, len(self.shown), *grid.shape)  # the truth's come last
        self.spectra = zeros(len(names) + 1, len(self.shown), len(grid.lon) // 2 + 1)
        self.broken = zeros(len(names))
        self.by_start: list[list[Tensor]] = [[] for _ in range(leads)]

    def add(self, lead: int, forecasts: Sequence[Tensor], truth: Tensor, climate: Tensor) -> None:
        """Score one lead of a batch of starts: each model's (B, members, C, H, W) against (B, C, H, W)."""
        truth, by_start = truth.double(), []
        for i, members in enumerate(forecasts):
            finite = members.isfinite()
            self.broken[lead, i] += (~finite).flatten(1).any(1).sum()
            members = members.where(finite, torch.nan).double()
            means = {name: x.flatten(2) @ self.weights for name, x in terms(members, truth, climate).items()}
            for name, mean in means.items():  # (B, C, regions)
                self.sums[name][lead, i] += mean.sum(0)
                self.counts[name][lead, i] += len(mean)
            by_start.append(means["square"][:, self.shown, 0].sqrt())
            self.add_maps(lead, i, members[:, :, self.shown].mean(1))
        self.add_maps(lead, -1, truth[:, self.shown])
        self.by_start[lead].append(torch.stack(by_start).float().cpu())

    def add_maps(self, lead: int, i: int, maps: Tensor) -> None:
        self.maps[lead, i] += maps.sum(0)
        power = torch.fft.rfft(maps, norm="forward").abs().square()
        power[..., 1 : (maps.size(-1) + 1) // 2] *= 2  # so that it sums to the mean square
        self.spectra[lead, i] += (power * self.area).mean(2).sum(0)

    @np.errstate(divide="ignore", invalid="ignore")  # a score that is not defined is NaN
    def dataset(self, starts: np.ndarray) -> xr.Dataset:
        mean = {name: sums.cpu().numpy() / self.counts[name] for name, sums in self.sums.items()}
        maps, spectra = self.maps.cpu().numpy() / len(starts), self.spectra.cpu().numpy() / len(starts)
        truth, truth_square = mean["truth"][:, 0], mean["truth_square"][:, 0]
        place = "shown", "latitude", "longitude"
        variables = {
            name: (("lead_hours", "model", "channel", "region"), metric(mean))
            for name, metric in METRICS.items()
            if "crps" in self.sums or name not in ENSEMBLE_METRICS
        } | dict(
            truth_mean=(("lead_hours", "channel", "region"), truth),
            truth_std=(("lead_hours", "channel", "region"), np.sqrt((truth_square - truth**2).clip(0))),
            non_finite_starts=(("lead_hours", "model"), self.broken.cpu().numpy().astype(int)),
            rmse_by_start=(("lead_hours", "model", "start", "shown"), [np.hstack(x) for x in self.by_start]),
            bias_map=(("lead_hours", "model", *place), (maps[:, :-1] - maps[:, -1:]).astype(np.float32)),
            truth_map=(("lead_hours", *place), maps[:, -1].astype(np.float32)),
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
            region=self.regions,
            lead_hours=STEP * np.arange(1, len(maps) + 1),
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


def choose_starts(store: Store, test: Period, leads: int | None, seen: Sequence[Period]) -> tuple[np.ndarray, int]:
    """The rows at 00 and 12 UTC with all their history and truth, none of which is `seen`; and the number of leads."""
    rows = store.rows(test)
    rows = rows[store.times[rows] % 12 == 0]
    seen_so_far = np.cumsum(within(store.times, seen))

    def usable(leads: int) -> np.ndarray:
        starts = store.unbroken(rows, HISTORY - 1, min(leads, len(store.times)))
        return starts[seen_so_far[starts + leads] == seen_so_far[starts]] if len(starts) else starts

    leads = leads or next((n for n in range(40, 4, -4) if 2 * len(usable(n)) >= len(rows)), 4)
    if not len(starts := usable(leads)):
        raise UserError(
            f"no 00 or 12 UTC start in {test} has {STEP * (HISTORY - 1)} h of history and {STEP * leads} h of truth "
            "that no model trained on; give another --test or a shorter --lead-hours"
        )
    left_out = f"; {len(rows) - len(starts)} more lack history or unseen truth" if len(starts) < len(rows) else ""
    print(f"test: {test}, {len(starts)} starts, to {STEP * leads} h{left_out}")
    return starts, leads


def caveat(model: Forecaster, store: Store, truth: Period) -> str:
    """What a reader of a model's scores must know."""
    record, notes = model.record, []
    if any(truth.overlaps(period) for period in record.trained_on):
        notes.append("trained on these dates")
    if not record.finished:
        notes.append(f"unfinished, at step {record.step:,} of {record.steps:,}")
    if record.fingerprint and not store.holds(record.periods.train, record.fingerprint):
        notes.append("trained on other data than this store holds")
    return "; ".join(notes)


@torch.no_grad()
def score(
    models: dict[str, Forecaster],
    store: Store,
    channels: list[Channel],
    climatology: Climatology,
    starts: np.ndarray,
    leads: int,
    device: torch.device,
    args: argparse.Namespace,
) -> xr.Dataset:
    """Score the models and the baselines."""
    columns = store.columns(channels)
    scorer = Scorer(store.grid, channels, [*models, *BASELINES], leads, device)

    def rollout(model: Forecaster, past: Tensor, times: np.ndarray) -> Iterator[Tensor]:
        own = [model.channels.index(channel) for channel in channels]
        members = args.members if model.design.is_ensemble else 1
        frames = model.ensemble(past[:, :, store.columns(model.channels)], times, leads, members, args.seed)
        return (frame[:, :, own] for frame in frames)

    size = args.batch_size or max(1, 4 // args.members)
    groups = [starts[i : i + size] for i in range(0, len(starts), size)]
    for model in models.values():
        model.speed_up(args.compile, len(groups) * leads, size * args.members)
    offsets = [np.arange(1 - HISTORY, 1), *np.arange(1, leads + 1)]
    batches = store.batches((np.add.outer(rows, offset) for rows in groups for offset in offsets), device)
    for rows in tqdm(groups, "score", unit="batch", disable=None):
        past, _ = next(batches)
        rollouts = [rollout(model, past, store.times[rows]) for model in models.values()]
        persistence = past[:, -1:, columns]
        for lead, (truth, _) in enumerate(itertools.islice(batches, leads)):
            climate = climatology.at(store.times[rows + lead + 1]).to(device)[:, columns]
            scorer.add(lead, [*map(next, rollouts), persistence, climate[:, None]], truth[:, columns], climate)
    return scorer.dataset(store.times[starts])


def add_skill(scores: xr.Dataset, name: str, rmse: xr.DataArray) -> None:
    """The Otter paper's skill score: the mean over variables of 1 - RMSE / the reference's RMSE."""
    scores["reference_rmse"] = rmse
    ratio = scores.rmse.sel(region="global", drop=True) / rmse
    scores["skill"] = (1 - ratio).mean("channel", skipna=False)
    scores.attrs.update(reference=name, skill_channels=" ".join(rmse.channel.values))


# ---- The command


def load_models(paths: Sequence[str]) -> dict[str, Forecaster]:
    """Models by their folder's name; by their whole path where names would clash."""
    files = [Path(path).resolve() for path in paths]
    names = [(file if file.is_dir() else file.parent).name for file in files]
    names = [
        name if [*names, *BASELINES].count(name) == 1 else str(file) for name, file in zip(names, files, strict=True)
    ]
    return {name: load(path) for name, path in zip(names, paths, strict=True)}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("checkpoints", nargs="*", metavar="CHECKPOINT", help="run folders or model.pt files (the newest finished run)")
    add("--data", metavar="STORE", help="the store (the one that the first model was trained on)")
    add("--test", metavar="P", help="the period of the starts (the first model's test period)")
    add("--train", metavar="P", help="the climatology's period (1990:2019, or what precedes --test)")
    add("--lead-hours", type=lead_hours, metavar="H", help="the longest lead (240, or less to keep half the starts)")
    add("--reference", type=Path, metavar="FILE", help="WeatherBench 2 results, a CSV of RMSEs, or a run's scores")
    add("--reference-model", metavar="NAME", help="which model in FILE (HRES on its own analysis, or the only run)")
    metrics = [name for name in METRICS if name not in ENSEMBLE_METRICS]
    add("--metric", choices=metrics, help="the score to print (rmse, and an ensemble's own); the files hold all")
    add("--allow-seen", action="store_true", help="score dates that a model was trained on")
    add("--batch-size", type=COUNT, help="starts to roll out at once (4, or 1 for an ensemble)")
    inference_flags(parser)
    add("--out", type=Path, metavar="DIR", help="for scores.nc and scores.csv (RUN/scores for one model, else scores)")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    paths = [path for path in dict.fromkeys(args.checkpoints or [newest_run()]) if path not in BASELINES]
    models, device = load_models(paths), pick_device(args.device)
    args.members = ensemble_size(models.values(), args.members)
    first = next((model.record for model in models.values()), None)
    store = Store(args.data or (first.store if first else DEFAULT_STORE))
    periods = first.periods if first else split(store.times, args.train and store.period(args.train), validate=False)
    test = store.period(args.test) if args.test else periods.test and periods.test.part(store.times)
    if not test:
        raise UserError(f"no test period in {store.path} follows training and validation; give one with --test")
    for (name, model), path in zip(models.items(), paths, strict=True):
        if not model.grid.matches(store.grid):
            raise UserError(f"{name} is for the grid {model.grid.describe()}, not {store.grid.describe()}")
        store.columns(model.channels)
        for period in model.record.trained_on:
            if period.overlaps(test) and not args.allow_seen:
                raise UserError(
                    f"{name} was trained on {period}, which these forecasts reach; change --test, or add --allow-seen"
                )
        model.place(device, args.precision, path)
    seen = [] if args.allow_seen else [period for model in models.values() for period in model.record.trained_on]
    starts, leads = choose_starts(store, test, args.lead_hours and args.lead_hours // STEP, seen)
    channels = shared_channels(store, models.values())
    run = Path(paths[0]) if len(paths) == 1 else Path()
    out = args.out or (run if run.is_dir() else run.parent) / "scores"

    rows = climatology_rows(store, test, STEP * leads, args.train and Period.parse(args.train))
    if not len(rows):
        raise UserError(f"{store.path} has nothing outside the test period for a climatology; change --test or --train")
    climatology = Climatology(store, rows, test)
    if args.reference:  # read now, so that a fault in it shows before the long work
        file = args.reference / "scores.nc" if args.reference.is_dir() else args.reference
        if file.resolve() in [(out / name).resolve() for name in RESULTS]:
            raise UserError(f"the new scores would take the place of the reference, {file}; choose another --out")
        reference = read_reference(file, args.reference_model)
        baselines = score({}, store, channels, climatology, starts, 1, device, args)
        check_comparable(reference, store.grid, store.times[starts], baselines)
        reference_rmse = comparison(reference, channels, range(STEP, STEP * leads + 1, STEP))

    scores = score(models, store, channels, climatology, starts, leads, device, args)
    scores.attrs.update(grid=str(store.grid), store=store.path.resolve().name, synthetic=int(store.synthetic))
    scores.attrs.update(test_period=str(test), starts=len(starts), members=args.members)
    scores.attrs.update(climatology=climatology.kind, climatology_period=str(climatology.period))
    seconds = [model.record.all_seconds for model in models.values()]
    scores["training_hours"] = "model", np.array([*seconds, np.nan, np.nan]) / 3600
    truth = Period(store.times[starts[0] + 1], store.times[starts[-1] + leads])
    scores["caveat"] = "model", [*(caveat(model, store, truth) for model in models.values()), "", ""]
    for channel, field in zip(store.statics, store.static, strict=True):
        if channel.name == "land_sea_mask":
            scores[channel.name] = ("latitude", "longitude"), field
    if args.reference:
        add_skill(scores, reference.name, reference_rmse)
    save_scores(scores, out)
    report(scores, args.metric)
    print(f"\nwrote scores.nc and scores.csv to {out}")


if __name__ == "__main__":
    command(main)
