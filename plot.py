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
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from formats.files import file_format, is_zarr
from formats.forecast_files import holds_forecasts
from support.cli import COUNT, Parser, command
from support.errors import UserError, needs_extra
from support.files import atomic, in_turn, is_writable
from support.grids import REGIONS, parse_region
from support.record import read_record
from support.runs import distinct_names, run_name
from support.variables import marked
from workflow.drawing import Picture, logarithmic, panels, with_legend
from workflow.score_pictures import ScorePictures
from workflow.weather_pictures import WeatherMaps, meteograms

LESS_MEMORY = "draw fewer --vars"


def training(runs: Sequence[Path]) -> Any:
    names = distinct_names([run_name(run) for run in runs], runs)
    synthetic = any((run / "model.pt").exists() and read_record(run).synthetic for run in runs)
    heading = marked("Training (thin) and validation (dots)", synthetic)
    figure, (losses, rates) = panels(["loss", "learning rate"], heading)
    every, first = [], []  # the losses that set the picture's bottom, and its top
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
        every += [*curve["loss"][1], *curve["val_loss"][1], *curve["val_persistence"][1]]
        first += [*curve["loss"][1, :1], *curve["val_persistence"][1, :1]]  # a run that diverges leaves the picture
    every, first = ([x for x in values if 0 < x < np.inf] for values in (every, first))
    losses.set(xlabel="step", ylabel="weighted error", ylim=(0.9 * min(every), 1.5 * max(first)) if first else None)
    logarithmic(losses, "y")
    rates.set(xlabel="step", ylabel="rate")
    return with_legend(figure)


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
    if not path.exists() or not holds_forecasts(path):
        raise UserError(f"{path} is not a run folder, a folder of scores, or a forecast")
    yield from WeatherMaps(path, box, args.lead_hours, args.vars, args.start)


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
    add("--lead-hours", type=COUNT, metavar="H", help="of maps and daily RMSE (scores: 6; a forecast: three)")
    add("--vars", nargs="+", metavar="NAME", help="variables or channels, such as msl z500 (the headline ones, rain)")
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
            out = args.out or (runs[0] if len(runs) == 1 and is_writable(runs[0]) else Path()) / "plots"
            save(training(runs), out / "training", args.format)
        for i, path in enumerate(args.paths, 1):
            out = path / "plots" if path.is_dir() and not is_zarr(path) else path.with_suffix("")
            out = out.with_name(f"{out.name}-plots") if out == path or out.is_file() else out
            if args.out or not is_writable(out):  # several inputs get a folder each
                out = (args.out or Path("plots")) / (f"{i}-{path.resolve().stem}" if len(args.paths) > 1 else "")
            if path in runs or (path / "model.pt").exists():
                if len(runs) > 1 or (path in runs and not (path / "scores").exists()):
                    continue
                path = path / "scores"
            with in_turn(path) if out == path / "plots" else nullcontext():  # or new scores would get these pictures
                for name, picture in pictures(path, args):
                    save(picture, out / name, args.format)


if __name__ == "__main__":
    command(main, LESS_MEMORY)
