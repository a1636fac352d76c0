"""Turn the Otter authors' published weights into an ordinary finished run.

    python pretrained.py                  jonasscholz/otter from Hugging Face, as runs/otter
    python pretrained.py otter-xl-crps    another of their four models, any OWNER/NAME[@REVISION], or a folder

Their network is ours but for some conventions. The order of frames and channels is absorbed into the
weights, and `Design.published` has the rest. Sizes come from the files. The config is read as plain data,
so nothing that it names is run. Before it saves, the import has to repeat the authors' own forecast.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

import train
from data import DEFAULT_STORE, Store, is_store
from formats import downloads
from formats.files import open_zarr
from formats.frames import Reader
from model import Design, Forecaster, save
from support import runs
from support.cli import Parser, command
from support.errors import UserError, attempt, first_line, listed, needs_extra
from support.files import locked
from support.grids import Grid
from support.hardware import SkipInit, pick_precision
from support.periods import STEP, Period, Periods, dates, hours
from support.record import Record
from support.variables import OTTER_STATICS, Channel, named_channels
from workflow.analysis import Initial, initial_frames
from workflow.choosing import usable
from workflow.rounding import check_rounding, last_frame

NAMES = "otter", "otter-xl", "otter-xl-crps", "otter-xl-0.25deg"  # of jonasscholz's repositories, under the MIT licence
IN_THOUSANDS = "geopotential", "geopotential_at_surface", "mean_sea_level_pressure"  # in their statistics
TOLERANCE, MEMBER_TOLERANCE = 0.05, 0.7  # of the 24 h change
LESS_MEMORY = "an import holds the weights in float32; import on a larger machine, and copy the run"
CHANNELS, STATICS = named_channels(), OTTER_STATICS
THEIR_STAGES = "down_swin_stages.0", "down_swin_stages.1", "bottom_swin_stage", "up_swin_stages.0", "up_swin_stages.1"
THEIR_NAMES = {
    "embed": "tokeniser.conv", "position": "embedding.linear", "head": "final_conv", "fuse": "fusion_conv_layers",
    "down": "patch_downsampling_layers", "up": "patch_upsampling_layers",
    "layers.0": "first_block", "layers.1": "second_block", "norm1": "ln1", "norm2": "ln2",
    "attention.qkv": "efficient_mha_layer.U{}", "attention.out": "efficient_mha_layer.proj",
    "ffn.up": "ffn.w1_w2_proj", "ffn.out": "ffn.w3_proj",
}  # fmt: skip


# ---- Their files


class Repository:
    def __init__(self, folder: Path) -> None:
        with needs_extra("hub"):
            import safetensors
            import yaml

        self.folder, self.open = folder, lambda: safetensors.safe_open(folder / "model.safetensors", "pt")
        try:
            self.config = yaml.safe_load((folder / "config.yaml").read_bytes())
            with self.open() as file:
                self.shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (OSError, yaml.YAMLError, safetensors.SafetensorError) as error:
            needs = "a plain config.yaml and a whole model.safetensors"
            raise UserError(f"{folder} needs {needs}: {first_line(error)}") from None

    def setting(self, path: str, default: Any = None) -> Any:
        """A literal value of the config. One that refers to another, or to code, counts as absent."""
        value = self.config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None or "${" in str(value) else value

    def shape(self, name: str) -> list[int]:
        if f"backbone_network.{name}" not in self.shapes:
            raise UserError(f"{self.folder / 'model.safetensors'} lacks the tensor {name}")
        return self.shapes[f"backbone_network.{name}"]

    def take(self, name: str) -> Tensor:
        """A tensor, which is then struck off. The file is opened for each, or all of it would stay in memory."""
        self.shape(name)
        del self.shapes[f"backbone_network.{name}"]
        with self.open() as file:
            return file.get_tensor(f"backbone_network.{name}").to(torch.float32, copy=True)


def read_design(repository: Repository) -> Design:
    def network(key: str, default: Any = None) -> Any:
        return repository.setting(f"model.backbone_network.{key}", default)

    unbuilt = {
        "use_simple_skip": network("use_simple_skip"),
        "unequal token_dimensions": len(np.unique(network("token_dimensions", 0))) > 1,
        "noise_dim": network("noise_dim") or repository.setting("model.noise_dim"),
        "experts": any("expert" in name for name in repository.shapes),
    }
    if used := [name for name, is_used in unbuilt.items() if is_used]:
        raise UserError(f"{repository.folder} uses {listed(used)}, which nanoOtter does not build")
    dim, _, _, patch = repository.shape("tokeniser.conv.weight")
    blocks = {name.partition(".first_block")[0] for name in repository.shapes if ".first_block." in name}
    ensemble = any(repository.setting(f"constants.{key}") for key in ("validation.mc_dropout", "ensemble.enabled"))
    rates = [repository.setting(f"constants.training.{x}", network(x)) for x in ("dropout_rate", "drop_path_rate")]
    if ensemble and (None in rates or not any(rates)):
        raise UserError(f"{repository.folder} is an ensemble, but its config gives no dropout_rate and drop_path_rate")
    return Design(
        dim=dim,
        depths=tuple(sum(f".{stage}." in block for block in blocks) for stage in THEIR_STAGES),
        heads=network("num_heads") or dim // (2 * repository.shape("freq_cis")[1]),
        window=network("window_size") or round(repository.shape("freq_cis")[0] ** 0.5),
        patch=patch,
        position="harmonics" if repository.shape("embedding.linear.weight")[1] == 441 else "fourier",
        rope=network("use_rope", True),
        mask_poles=network("use_attention_mask", False),
        dropout=Design.dropout if rates[0] is None else rates[0],
        drop_path=Design.drop_path if rates[1] is None else rates[1],
        published=True,
        dropout_ensemble=ensemble,
    )


def their_name(name: str, depths: Sequence[int]) -> str:
    """Of one of our backbone's weights."""
    first, *rest = name.split(".")
    if first != "blocks":
        return ".".join([THEIR_NAMES[first], *rest])
    blocks = [f"{stage}.{i}" for stage, depth in zip(THEIR_STAGES, depths, strict=True) for i in range(depth)]
    layer, part = ".".join(rest[1:3]), ".".join(rest[3:-1])
    return ".".join([blocks[int(rest[0])], THEIR_NAMES[layer], THEIR_NAMES[part], rest[-1]])


def their_order(channels: Sequence[Channel]) -> list[int]:
    """Where they have each channel: sorted as text, so level 1000 follows 100."""
    names = [name if level is None else f"{name}/level_{level:g}" for name, level, _ in channels]
    return [sorted(names).index(name) for name in names]


def read_weights(repository: Repository, model: Forecaster) -> dict[str, Tensor]:
    weights = {}
    for name in model.backbone.state_dict():
        theirs = their_name(name, model.design.depths)
        parts = [repository.take(theirs.format(x)) for x in "qkv"] if "qkv" in name else []
        weights[name] = torch.cat(parts) if parts else repository.take(theirs)
    if extra := [name for name in repository.shapes if not name.endswith("freq_cis")]:  # that is RoPE's table, as ours
        raise UserError(f"{repository.folder} has tensors that nanoOtter has no place for: {listed(extra)}")

    order, outputs = their_order(CHANNELS + STATICS), their_order(CHANNELS)
    inputs = [frame * len(order) + i for frame in reversed(range(model.history)) for i in order]  # newest first
    width = weights["embed.weight"].size(1)
    if width - len(inputs) - model.clock.size not in (0, len(CHANNELS)) or len(weights["head.bias"]) != len(CHANNELS):
        raise UserError(f"{repository.folder} has {width} inputs and {len(weights['head.bias'])} outputs, not Otter's")
    inputs += range(width - model.clock.size, width)  # any inputs between the frames and the time are always zero
    weights["embed.weight"] = weights["embed.weight"][:, inputs]
    weights["head.weight"], weights["head.bias"] = weights["head.weight"][:, outputs], weights["head.bias"][outputs]
    for name, ours in model.backbone.state_dict().items():
        if weights[name].shape != ours.shape:
            raise UserError(f"{their_name(name, model.design.depths)} is {[*weights[name].shape]}, not {[*ours.shape]}")
    return weights


def read_statistic(file: xr.Dataset) -> Tensor:
    values = []
    for name, level, _ in CHANNELS + STATICS:
        value = file[name].sel(level=level) if level else file[name]
        values.append(value.item() * (1000 if name in IN_THOUSANDS else 1))
    return torch.tensor(values).view(-1, 1, 1)


def read_static(era5: Sequence[str], grid: Grid) -> Tensor:
    if is_store(era5[0]):
        store = Store(era5[0])
        maps = store.static_fields() if store.grid.matches(grid) else {}
    else:
        with downloads.open_source(era5, grid) as found:
            fields = [field for field in usable(found, [c.name for c in STATICS]) if field.channels()[0] in STATICS]
            maps = Reader(fields, STATICS, grid).static() if fields else {}
    if missing := [channel for channel in STATICS if channel not in maps]:
        raise UserError(f"{listed(era5)} lacks {listed(missing, 5)} on the {grid} grid; give another --era5")
    return torch.from_numpy(np.stack([maps[channel] for channel in STATICS]))


def new_record(repository: Repository, design: Design, store: str, source: dict[str, str]) -> Record:
    """That of a finished run of the paper's recipe."""
    keys = "constants.data.train_start_date", "constants.data.train_end_date"
    start, end = (str(repository.setting(key, "2019-12-31"))[:10] for key in keys)
    years = Period.parse(f"{min(start, '1979-01-01')}:{end}")  # a fine-tuned model's config gives only its last stage
    val, test = (None if years.overlaps(year) else year for year in map(Period.parse, ("2021", "2020")))
    flags = {name: value for name, value in vars(design).items() if hasattr(train.Settings, name)}
    settings = train.Settings(**flags, ensemble=2 if design.dropout_ensemble else 1).recorded()
    return Record(store, "", False, Periods(years, val, test), [years], settings, settings, steps=0, source=source)


# ---- The proof


class Check(NamedTuple):
    initial: Initial
    steps: int
    judge: Callable[[np.ndarray], tuple[bool, str]]  # whether a forecast passes, and how it did


def rms(model: Forecaster, difference: np.ndarray, columns: Any = slice(None)) -> float:
    """Of (C, H, W) values, in standard deviations."""
    error = torch.from_numpy(difference) / model.scale[columns]
    return (error.square() * torch.from_numpy(model.grid.area())).mean().sqrt().item()


def repeat_reference(model: Forecaster, file: Path, era5: Sequence[str]) -> Check:
    def read() -> xr.Dataset:
        reference = xr.decode_cf(open_zarr(str(file)), decode_timedelta=True)
        reference = reference.isel(time=0, realization=0, missing_dims="ignore")
        reference = reference.sel(prediction_timedelta=np.timedelta64(24, "h"))
        return reference.sortby(["latitude", "longitude"]).transpose(..., "latitude", "longitude").load()

    reference, maps = attempt(str(file), read), {}
    for i, (name, level, _) in enumerate(model.channels):
        if name in reference and (level is None or level in reference[name].level):
            values = (reference[name].sel(level=level) if level else reference[name]).values
            if values.shape == model.grid.shape and np.isfinite(values).all():
                maps[i] = values
    if not maps:
        raise UserError(f"{file} has none of the model's fields at 24 h on its grid")
    initial = initial_frames(model, era5, str(dates(hours(reference.time.values))))
    columns, theirs = list(maps), np.stack(list(maps.values()))
    change = rms(model, theirs - initial.frames[-1, columns], columns)
    limit = MEMBER_TOLERANCE if model.design.dropout_ensemble else TOLERANCE

    def judge(ours: np.ndarray) -> tuple[bool, str]:
        error = rms(model, ours[columns] - theirs, columns)
        result = f"differs from the reference by {error:.2g} deviations, {error / change:.1%} of the change"
        return error <= limit * change, f"{result}, where {limit:.0%} is allowed"

    return Check(initial, 24 // STEP, judge)


def beat_persistence(model: Forecaster, era5: Sequence[str]) -> Check:
    initial = initial_frames(model, era5, "2020-07-01T00")
    truth = initial_frames(model, era5, "2020-07-01T06").frames[-1]

    def judge(ours: np.ndarray) -> tuple[bool, str]:
        ratio = rms(model, ours - truth) / rms(model, initial.frames[-1] - truth)
        return ratio < 1, f"has no reference, and {ratio:.2f} times the error of persistence"

    return Check(initial, 1, judge)


def prove(model: Forecaster, check: Check) -> None:
    """It must pass in float32. If this CPU would rather run it in bfloat16, also find out whether it may."""
    changes = torch.from_numpy(check.initial.frames).diff(dim=0)
    model.change[:, 0, 0] = changes.square().mean((0, 2, 3)).sqrt()  # the size of a 6-hour change is not published
    exact = last_frame(model, check.initial, check.steps)
    passed, result = check.judge(exact.numpy())
    result = f"the {STEP * check.steps} h forecast from {dates(check.initial.time)} {result}"
    if not passed:
        raise UserError(f"{result}; nothing was saved. Is --era5 their ERA5?")
    print(result, flush=True)
    if pick_precision(None, model.device, model.design.dim) == torch.bfloat16:
        model.precision = torch.bfloat16
        rounded = last_frame(model, check.initial, check.steps)
        near, result = check_rounding(model, check.initial, exact, rounded)
        safe = near and bool(check.judge(rounded.numpy())[0])
        model.design, model.precision = replace(model.design, bfloat16_checked=safe), torch.float32
        verdict = "passes, so a CPU will use that" if safe else "fails, so a CPU will use float32"
        print(f"in bfloat16, {result}; the check {verdict}")


# ---- The command


def locate(name: str) -> tuple[Path, dict[str, str]]:
    """The folder of a model's files, downloaded if need be, and where they are from."""
    full_name = f"jonasscholz/{name}" if name.split("@")[0] in NAMES else name
    if name not in NAMES and Path(name).is_dir():
        folder, source = Path(name), dict(repository=str(Path(name).resolve()), revision="", licence="unknown")
    elif match := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@(.+))?", full_name):
        folder = downloads.from_hub(match[1], match[2], ["*.safetensors", "config.yaml", "README.md", "*.zarr/*"])
        licence = "mit" if match[1].removeprefix("jonasscholz/") in NAMES else "unknown"
        source = dict(repository=match[1], revision=folder.name, licence=licence)
    else:
        raise UserError(f"{name} is not a folder, an OWNER/NAME on Hugging Face, or one of {', '.join(NAMES)}")
    card = folder / "README.md"
    if card.exists() and (stated := re.search(r"^license: *(\S+)", card.read_text("utf-8", "replace"), re.MULTILINE)):
        source["licence"] = stated[1]
    return folder, source


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("name", nargs="?", default="otter", help=f"{', '.join(NAMES)}, OWNER/NAME[@REVISION] or a folder (otter)")
    add("--era5", nargs="+", default=["weatherbench2"], help="files, a store or a Zarr URL (WeatherBench 2's)")
    add("--stats", metavar="FOLDER_OR_URL", help="holds the authors' mean and std files (their GitHub repository)")
    add("--out", type=Path, metavar="RUN", help="the run's folder (runs/NAME)")
    args = parser.parse_args(argv)

    out = args.out or runs.RUNS / Path(args.name.split("@")[0]).resolve().name
    with locked(out):
        if {*out.glob("[!.]*")} - {out / "settings.json", *runs.code_copies(out)}:  # a killed import leaves those
            raise UserError(f"{out} already holds a run; use it, or choose another --out")
        folder, source = locate(args.name)
        repository = Repository(folder)
        design = read_design(repository)
        columns = repository.setting("model.data_grid_num_lon", 240)
        grid = Grid.regular(columns, repository.setting("model.data_grid_num_lat", 121))
        with SkipInit():
            model = Forecaster(design, grid, CHANNELS, STATICS).eval()
        stats = repository.setting("model.stats_name", "era5_240x121")
        state = {x: read_statistic(downloads.statistics(f"{stats}_{x}.nc", args.stats)) for x in ("mean", "std")}
        state |= dict(static=read_static(args.era5, grid), change=torch.ones(len(CHANNELS), 1, 1))
        state |= {f"backbone.{name}": weight for name, weight in read_weights(repository, model).items()}
        model.load_state_dict(state, assign=True)
        store = str(Path(args.era5[0]).resolve()) if is_store(args.era5[0]) else DEFAULT_STORE
        model.record = new_record(repository, design, store, source)
        print(f"{source['repository']}: {model.size():,} parameters on {grid}; checking them, in float32", flush=True)

        if (reference := folder / "reference_forecast.zarr").exists():
            prove(model, repeat_reference(model, reference, args.era5))
        else:
            prove(model, beat_persistence(model, args.era5))
        runs.describe(out, model.record, vars(model.design), model.size())
        save(model, out / "model.pt")
    print(f"saved {out / 'model.pt'}")


if __name__ == "__main__":
    command(main, LESS_MEMORY)
