"""Distil a trained forecaster, the teacher, into a student with fewer blocks.

    python distill.py --student-blocks 6                    from the newest run, by the best method here
    python distill.py --student-blocks 6 --recipe paper     block-wise distillation, as published
    python distill.py --student-blocks 6 --ensemble 2       an ensemble, even from a deterministic teacher
    By default the student has 0.6 of the samples and of the learning rate of the teacher's pretraining, a linear decay,
    a weight decay of 0.01 and no dropout. Other flags are as in that pretraining: see `student_defaults` in distill.py.

The student has the teacher's architecture and statistics. Each of its blocks is anchored to one of the teacher's, and
sits in the same stage, where their features have one shape. train.py's loop does the training.

By default the student starts as a copy of the teacher's anchor blocks, and then needs no feature loss. It gives two
frames from one forward pass, and ends on rollouts. If the store is short, it also learns from forecasts that the
teacher generates. docs/results.md has the measurements.

An ensemble student gives three frames a pass, and its members come from noise. It has as many samples as the teacher
had. It first learns the mean forecast, with one member and no noise, which is both cheaper and more accurate. Its last
steps learn the spread, on the CRPS.
"""

import json
import math
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import evaluate
import train
from data import Store, append, create_store
from model import Forecaster, forecast_members, load, save
from support import cli, hardware, processes, runs, tables
from support.cli import AUTO, CHANCE, COUNT, REAL, SHARE, WHOLE, Flags
from support.errors import UserError, size_text
from support.files import check_disk
from support.periods import STEP, Period, spread
from support.processes import HIDE_BARS, RANK
from support.record import read_record
from train import LESS_MEMORY, Loss

# ---- The flags, and their defaults

flag = cli.flag_group("distillation")
SPREAD_STEPS = 100  # enough for an ensemble to learn its spread, and too few to learn a fortnight by heart


@dataclass(frozen=True, kw_only=True)
class Settings(train.Settings):
    teacher: str = flag(AUTO, "a model (default: the newest finished run that is not a student)", metavar="CHECKPOINT")
    student_blocks: int = flag(AUTO, "how many blocks the student has", type=COUNT, metavar="N")
    recipe: str = flag("tuned", "scratch trains as the teacher did", choices=("tuned", "paper", "scratch"))
    start: str = flag("teacher", "the student's first weights", choices=("teacher", "random", "regression"))
    frames: int = flag(AUTO, "frames a pass (default: the teacher's, at least 2; ensembles 3)", type=cli.FRAMES)
    ensemble: int = flag(AUTO, "members to train, 2 or more (default: as the teacher)", type=cli.number(int, 2))
    made_frames: int | None = flag(
        None, "frames that the teacher generates; 0 turns this off (default: automatic, for a short store)", type=WHOLE
    )
    real_share: float = flag(0.25, "beside generated frames, the least share of real samples", type=CHANCE, metavar="X")
    rollout: tuple[int, int] = flag(AUTO, "rollouts to end on (default: the teacher's, or two passes)", **cli.ROLLOUT)
    rollout_share: float = flag(AUTO, "the run's last share, on rollouts (default: 0.1; ensembles 0.2)", type=SHARE)
    anchors: tuple[int, ...] = flag(AUTO, "the teacher's block for each block (default: evenly spaced)", type=COUNT)
    block_weights: tuple[float, ...] = flag(AUTO, "in the feature loss (default: the paper's, or all 1)", type=REAL)
    feature_weight: float = flag(0.0, "of the feature loss at the first step; the paper's is 0.01", type=REAL)
    feature_decay: float = flag(1.0, "multiplies that weight each step; the paper's is 0.995", type=SHARE)


def student_defaults(teacher: Forecaster, store: Store, typed: Flags) -> Flags:
    """In `a | b`, b wins. `samples` is the length of the run."""
    recipe, blocks = typed.get("recipe", Settings.recipe), typed["student_blocks"]
    start = typed.get("start", Settings.start if recipe == "tuned" else "random")
    pretraining, samples = teacher.record.pretraining, train.pretraining_samples(teacher)
    members = typed.get("ensemble", teacher.record.settings["ensemble"])

    defaults = train.inherited_flags(teacher, store) | dict(recipe=recipe, start=start, dropout=0.0)
    defaults |= dict(ensemble=members, rollout_share=0.1)
    defaults |= dict(anchors=default_anchors(blocks, len(teacher.blocks)))
    defaults |= dict(block_weights=[1.0, 0.8, 0.6, 0.4, 1.0, 1.0] if blocks == 6 else [1.0] * blocks)
    if start == "teacher":  # it has less to learn than the teacher had, unless it is an ensemble
        defaults |= dict(lr=0.6 * pretraining["lr"], samples=samples if members > 1 else 0.6 * samples)
    else:
        defaults |= dict(lr=pretraining["lr"], samples=samples, warmup=pretraining["warmup"])
    if members > 1:
        defaults |= dict(noise=train.ENSEMBLE["noise"], drop_path=0.0, rollout_share=0.2)
        defaults |= dict(ensemble_steps=SPREAD_STEPS)  # until `with_ensemble_stage` knows the run's length
    if recipe == "tuned":
        frames = typed.get("frames", max(3 if members > 1 else 2, teacher.design.frames))
        defaults |= dict(frames=frames, rollout=train.final_rollout(teacher, frames), cooldown=1.0, weight_decay=0.01)
    else:
        defaults |= dict(rollout=(1, 1), made_frames=0)
    if recipe == "paper":
        defaults |= dict(frames=1, loss="mse", feature_weight=1e-2, feature_decay=0.995)
        defaults |= dict(optimizer="adamw", lr=5e-6, cooldown=0.0, weight_decay=0.1, loss_units="std")
    return defaults


def student_settings(teacher: Forecaster, store: Store, typed: Flags) -> Settings:
    count, most = typed.get("student_blocks", 0), len(teacher.blocks)
    if not 1 <= count <= most:
        raise UserError(f"give --student-blocks, from 1 to the teacher's {most}")
    defaults = student_defaults(teacher, store, typed)
    samples = defaults.pop("samples")
    settings = Settings.resolve(defaults, typed)
    if not typed.keys() & {"steps", "epochs"}:
        settings = replace(settings, steps=math.ceil(samples / settings.samples_per_step))
    anchors = list(settings.anchors)
    if len(anchors) != count or anchors != sorted(set(anchors)) or anchors[-1] > most:
        raise UserError(f"--anchors takes {count} rising block numbers, from 1 to {most}")
    if len(settings.block_weights) != count:
        raise UserError(f"--block-weights takes {count} weights, one for each student block")
    if settings.ensemble > 1 and (settings.dropout or settings.drop_path):
        raise UserError("an ensemble student's spread must come from its noise; leave out --dropout and --drop-path")
    return settings


def with_ensemble_stage(settings: Settings, teacher: Forecaster, student: Forecaster, store: Store) -> Settings:
    """An ensemble learns its spread in the last tenth of its run, from real frames or from its teacher's members.

    Generated frames are easier to forecast than real ones, and a deterministic teacher's hold no uncertainty at all.
    So after those, some more steps calibrate the spread on the real frames. The fewer those are, the lower the rate:
    a student that learns them by heart sees too small an error, and gets too little spread.
    """
    steps = student.record.steps
    fewest = min(SPREAD_STEPS, math.ceil(steps / 4))
    if settings.made_frames:
        real = store.samples(student.record.periods.train, student.history, settings.real_horizon)
        epochs = fewest * settings.samples_per_step / len(real)
        settings = replace(settings, real_steps=fewest, real_lr=0.3 * settings.lr / max(2, epochs))
    has_uncertainty = teacher.design.is_ensemble or not settings.made_frames
    before = max(fewest, steps // 10) if has_uncertainty else 0
    return replace(settings, ensemble_steps=min(steps, before + settings.real_steps))


# ---- The student


@contextmanager
def watching(modules: Sequence[nn.Module], inputs: bool = False) -> Iterator[list[Tensor]]:
    """A list that collects these modules' outputs, or their inputs, in the order that they run."""
    seen: list[Tensor] = []
    hooks = [m.register_forward_hook(lambda _, x, y: seen.append(x[0] if inputs else y)) for m in modules]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def one_step(model: Forecaster, frames: Tensor, times: Tensor) -> Tensor:
    """The forecast of the first of these frames after the model's history."""
    return next(model.rollout(frames[:, : model.history], times[:, model.history - 1], 1))


def default_anchors(student_blocks: int, teacher_blocks: int) -> list[int]:
    """Teacher blocks, counted from 1: every eighth of FuXi's 48, for six."""
    return [math.ceil(i * teacher_blocks / student_blocks) for i in range(1, student_blocks + 1)]


def least_squares(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The (inputs, outputs) matrix that best maps each pair's (N, inputs) to its (N, outputs)."""
    gram = cross = torch.zeros((), dtype=torch.float64)
    for x, y in pairs:
        gram, cross = gram + x.double().T @ x.double(), cross + x.double().T @ y.double()
    ridge = 1e-6 * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)  # static fields come repeated
    return torch.linalg.solve(gram + ridge, cross).float()


@torch.no_grad()
def regression_start(student: Forecaster, teacher: Forecaster, store: Store) -> None:
    """Make the student the best linear imitation, patch by patch, of the teacher's 6-hour change.

    One fit puts that imitation into the first channels of the input projection. The blocks start as the identity,
    and a second fit has the head read it out again. The time features start with zero weights, as a fit to the slow
    ones is far off after the training period.
    """
    net, device = student.backbone, student.device
    rows = spread(store.samples(student.record.periods.train, student.history, 1), 64)
    fields = net.embed.in_channels - student.clock.size
    patch: dict = dict(kernel_size=net.embed.kernel_size, stride=net.embed.stride)
    last_layers = [layer for layer in (teacher.backbone.head, teacher.backbone.bypass) if layer]

    def pairs(module: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """What the student's embedding or head takes in, and the teacher's change, with a row for each token."""
        for batch in store.batches(rows[:, None, None] + np.arange(1 - student.history, 2), device):
            with watching(last_layers) as changes, watching([module], inputs=True) as maps:
                one_step(teacher, *batch)
                one_step(student, *batch)
            first_frame = torch.stack(changes).sum(0)[:, : len(student.channels)].float()
            change = first_frame.repeat(1, student.design.frames, 1, 1)
            ones = torch.ones_like(change[:, :1])
            overlap = F.fold(F.unfold(ones, **patch), change.shape[2:], **patch)  # there, each patch gives its share
            x = maps[0].flatten(2) if module is net.head else F.unfold(maps[0][:, :fields], **patch)
            yield x[0].T, F.unfold(change / overlap, **patch)[0].T  # (tokens, inputs), (tokens, a patch's outputs)

    student.eval()
    net.clear_path()
    imitation = least_squares(pairs(net.embed))
    moments = torch.stack([(x @ imitation).T @ (x @ imitation) / len(x) for x, _ in pairs(net.embed)]).mean(0)
    powers, directions = torch.linalg.eigh(moments)  # in rising order
    keep = min(int((powers > 1e-6 * powers[-1]).sum()), student.design.dim)
    projection = (imitation @ directions / powers.sqrt())[:, len(powers) - keep :]  # channels of unit size
    net.embed.weight[:keep, :fields] = projection.T.reshape(keep, fields, *net.embed.kernel_size)
    net.embed.weight[:, fields:] = 0
    net.get_parameter("embed.bias")[:keep] = 0
    readout = least_squares(pairs(net.head)).reshape(*net.head.weight.shape[:2], *net.embed.kernel_size)
    margin = (net.head.kernel_size[0] - net.embed.kernel_size[0]) // 2  # of a head whose patches overlap
    net.head.weight.copy_(F.pad(readout, [margin] * 4))  # each token writes only its own patch
    net.get_parameter("head.bias").zero_()


def new_student(teacher: Forecaster, store: Store, settings: Settings) -> Forecaster:
    variables = store.channels, list(train.static_fields(store, teacher))
    if variables != (teacher.channels, teacher.statics) or not store.grid.matches(teacher.grid):
        raise UserError(f"{store.path} differs from the teacher's grid or variables; fine-tune the teacher on it first")
    stage_of_block = [stage for stage, depth in enumerate(teacher.design.depths) for _ in range(depth)]
    stages = [stage_of_block[anchor - 1] for anchor in settings.anchors]
    depths = tuple(stages.count(stage) for stage in range(len(teacher.design.depths)))
    design = replace(settings.design(teacher.design), depths=depths, dropout_ensemble=False)
    student = train.build(design, store, settings, teacher, relearns=True)
    student.record.student, student.record.teacher = True, identity(teacher)
    if student.design.unchanging == teacher.design.unchanging:  # or the teacher lacks some channel's statistics
        for name in ("mean", "std", "change"):
            own, taught = student.get_buffer(name), teacher.get_buffer(name)
            own[: len(taught)] = taught[: len(own)]  # they may differ in frames
    if settings.start == "teacher":
        train.copy_weights(teacher, student, settings.anchors)
    elif settings.start == "regression":
        device = hardware.float64_device(hardware.pick_device(settings.device))
        regression_start(student.to(device), teacher.shallow_copy().place(device, settings.precision), store)
    return student


def identity(teacher: Forecaster) -> list[float | str]:
    """What tells whether a teacher has changed."""
    return [teacher.record.step, teacher.record.seconds, teacher.identity]


# ---- The data that a teacher generates

SAMPLES_PER_FRAME = 4  # by default the teacher generates one frame for every four samples of the run,
MOST_BYTES = 100e9  # up to this much,
WORTHWHILE = 2  # and only if that is this many times what the store has
LONG_STORE = 180 * 24 // STEP  # samples. With more, real frames alone teach better,
MOST_EPOCHS = 64  # unless the run would see each of them more often than this
SEASON = 14 * 24  # hours: states further apart are not mixed
BLOWN_UP = 20  # standard deviations: a trajectory is dropped if a channel's largest anomaly grows by more
ATTEMPTS = 10  # at a trajectory that does not blow up


class Trajectories(Store):
    """What a student of a short store trains on: `count` trajectories of `length` frames, and then the real frames.

    A trajectory is a start's input frames, which lie in the training period, and the teacher's forecast from them.
    """

    generated = True

    def __init__(self, path: Path, count: int, length: int, real: Store, real_share: float) -> None:
        super().__init__(path)
        self.trajectories = np.arange(count * length).reshape(count, length)  # their rows
        self.real, self.first_real, self.real_share, self.holes = real, len(self.times), real_share, real.holes
        self.index, self.times = np.concatenate([self.index, real.index]), np.concatenate([self.times, real.times])

    def samples(self, period: Period, history: int, ahead: int, inside: bool = True) -> np.ndarray:
        """Those within one trajectory; and all of the real ones, repeated until they have their share."""
        generated = self.trajectories[:, history - 1 : -ahead].ravel()
        real = self.first_real + self.real.find_samples(period, history, ahead)
        wanted = len(generated) * self.real_share / (1 - self.real_share)
        return np.concatenate([generated, real.repeat(math.ceil(wanted / max(1, len(real))))])

    def real_samples(self, period: Period, history: int, ahead: int) -> np.ndarray:
        return self.first_real + self.real.samples(period, history, ahead)

    def read_frame(self, row: int, packed: np.ndarray) -> None:
        if row < self.first_real:
            super().read_frame(row, packed)
        else:
            self.real.read_frame(row - self.first_real, packed)


def trajectory_steps(settings: Settings) -> int:
    """Three days, or a day more than the run's longest sample."""
    return max(72 // STEP, settings.longest + 24 // STEP)


def default_generated_frames(student: Forecaster, store: Store, settings: Settings) -> int:
    real = len(store.find_samples(student.record.periods.train, student.history, settings.longest))
    steps = trajectory_steps(settings)
    room = MOST_BYTES / store.frames[0].nbytes * steps / (student.history + steps)
    samples = student.record.steps * settings.samples_per_step
    per_frame = 1 if settings.ensemble > 1 else SAMPLES_PER_FRAME  # an ensemble needs more
    frames = math.ceil(min(samples / per_frame, room))
    is_short = real < LONG_STORE or samples > MOST_EPOCHS * real
    return frames if is_short and frames > WORTHWHILE * real else 0


def daily_cycle(store: Store, period: Period) -> Tensor:
    """The mean state at each time of day, as (4, C, H, W), from up to 64 frames of each."""
    rows, means = store.rows(period), torch.zeros(24 // STEP, *store.frames.shape[1:])
    for i, mean in enumerate(means):
        own = spread(rows[store.times[rows] % 24 == STEP * i], 64)
        for row in own[:, None]:
            mean += store.read(row)[0] / len(own)
    return means


def varied_start(
    store: Store, starts: np.ndarray, history: int, usual: Tensor, rng: np.random.Generator
) -> tuple[Tensor, int]:
    """A new but realistic start, as (history, C, H, W), and its time.

    One of the `starts` is mixed with two others of its season and its hour of day. The three shares sum
    to 1, and so do their squares, so the mix keeps both the mean and the variance of real weather.
    Then its departure from the `usual` daily cycle moves east by a random angle, so that any weather comes anywhere.
    """
    row = rng.choice(starts)
    apart = np.abs(store.times[starts] - store.times[row])
    others = rng.permutation(starts[(apart > 0) & (apart <= SEASON) & (apart % 24 == 0)])
    states = store.read(np.array([row, *others, row, row])[:3, None] + np.arange(1 - history, 1))  # (3, T, C, H, W)
    angle = rng.uniform(-math.pi / 3, math.pi / 3)  # at 0 it is the first state alone
    shares = (1 + 2 * torch.cos(angle + 2 * math.pi / 3 * torch.arange(3))) / 3
    state, start = torch.tensordot(shares, states, 1), int(store.times[row])
    usual = usual[(start // STEP + torch.arange(1 - history, 1)) % len(usual)]
    moved = usual + (state - usual).roll(int(rng.integers(state.size(-1))), -1)
    has_holes = state.isnan().any((2, 3), keepdim=True)  # such a channel, as the sea's temperature, stays in its place
    return state.where(has_holes, moved), start


@torch.no_grad()
def trajectory(
    teacher: Forecaster, past: Tensor, start: int, steps: int, seed: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The times and frames of a start and the teacher's forecast from it, or of one member; None if that blows up."""
    past = teacher.with_holes(past.to(teacher.device)).clamp(*teacher.bounds())
    forecast = forecast_members(teacher, past[None], np.array([start]), steps, members=1, seed=seed)
    frames = torch.cat([past, *(frame[0] for frame in forecast)])
    anomaly = ((frames - teacher.mean[: len(teacher.channels)]) / teacher.scale).abs()
    largest = anomaly.where(past[-1].isfinite(), 0).amax((2, 3))  # (T, C), not counting holes
    if not (largest <= largest[: len(past)].amax(0) + BLOWN_UP).all():  # NaN fails this too
        return None
    return start + STEP * np.arange(1 - len(past), steps + 1), frames.cpu().numpy()


def prepare_store(path: Path, teacher: Forecaster, student: Forecaster, store: Store, count: int, steps: int) -> int:
    """Start the store of `count` trajectories if need be, and say what the rest will cost. Returns how many it has."""
    meta, length = path / "meta.json", student.history + steps
    done = json.loads(meta.read_text())["frames"] // length if meta.exists() else 0
    left = max(0, count - done)
    size = left * length * store.frames[0].nbytes
    fits = shutil.disk_usage(path.parent).free * steps / (length * store.frames[0].nbytes)
    check_disk("the teacher's data", size, path, f"make room, or start a run with --made-frames under {fits:.0f}")
    if left:
        wait = tqdm.format_interval(left * teacher.passes(steps) * evaluate.pass_seconds([teacher])[0])
        frames = f"{left * steps:,} more frames" if done else f"{left * steps:,} frames"
        print(f"the teacher generates {frames}: about {wait}, and {size_text(size)} in {path}", flush=True)
    if not student.record.step:
        save(student, path.parent / "resume.pt", private=True)  # so that --resume finds the run
    if not done:
        create_store(path, store.grid, store.channels, {}, store.synthetic, generated=True)
    return done


def generate(teacher: Forecaster, student: Forecaster, store: Store, settings: Settings, frames: int) -> Trajectories:
    """Write or finish the trajectories. Each follows from the seed and its number, so a stop changes nothing."""
    path, steps = Path(settings.out, runs.GENERATED), trajectory_steps(settings)
    count, length = math.ceil(frames / steps), student.history + steps
    starts = store.samples(student.record.periods.train, student.history, 0)
    usual = daily_cycle(store, student.record.periods.train)
    done = processes.agreed(prepare_store(path, teacher, student, store, count, steps) if RANK == 0 else None)
    began, dropped = time.monotonic(), 0
    for i in tqdm(range(done, count), "generate", count, initial=done, unit="trajectory", disable=HIDE_BARS):
        if RANK == 0:
            rng = np.random.default_rng([settings.seed, i])
            for _ in range(ATTEMPTS):
                past, start = varied_start(store, starts, teacher.history, usual, rng)
                if result := trajectory(teacher, past, start, steps, seed=int(rng.integers(2**32))):
                    break
                dropped += 1
            if not result:
                raise UserError(
                    f"the teacher blew up within {STEP * steps} h from {ATTEMPTS} starts in a row; "
                    f"score it on {store.path} with evaluate.py, or start a run with --made-frames 0"
                )
            append(path, [result], i * length)
        processes.wait_for_all()  # one long wait would time out
    if dropped:
        print(f"trajectories that blew up, and were replaced: {dropped:,}")
    if done < count and not student.record.step:
        student.record.seconds = (time.monotonic() - began) * count / (count - done)  # it counts as training time
    real_share = 0 if settings.real_steps else settings.real_share  # it must not learn the calibration's frames
    return Trajectories(path, count, length, store, real_share)


def reuse_frames(student: Forecaster, settings: Settings) -> None:
    """An earlier command in this folder may have generated frames, and saved no step. They must be this run's too."""
    if not Path(settings.out, runs.GENERATED).exists():
        return
    old, new = read_record(Path(settings.out, "resume.pt")), student.record
    then = replace(settings, **{flag: old.settings[flag] for flag in ("seed", "frames", "rollout")})
    same_starts = (old.teacher, old.fingerprint, then.seed) == (new.teacher, new.fingerprint, settings.seed)
    if not same_starts or trajectory_steps(then) != trajectory_steps(settings):
        raise UserError(
            f"{settings.out} holds frames for another teacher, store, --seed or --rollout; "
            "continue it with --resume, or choose another --out"
        )
    new.seconds = old.seconds


# ---- The loss


def feature_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The weighted mean over anchors of the squared distance between layer-normed features."""
    losses = []
    for ours, theirs, weight in zip(student, teacher, weights, strict=True):
        ours, theirs = (F.layer_norm(x.float(), x.shape[-1:]) for x in (ours, theirs))
        losses.append(weight * F.mse_loss(ours, theirs))
    return torch.stack(losses).mean()


def distillation_loss(
    teacher: Forecaster, settings: Settings, student: Forecaster, loss: Loss, frames: Tensor, times: Tensor, step: int
) -> Tensor:
    """The forecast's loss, plus the feature loss of the first forward pass.

    Hooks on the blocks take the features. A block is called even when drop path skips its layers, so they line up.
    """
    with watching(student.blocks) as features:
        total = train.rollout_loss(student, loss, frames, times)
    with torch.no_grad(), watching([teacher.blocks[anchor - 1] for anchor in settings.anchors]) as targets:
        one_step(teacher, frames, times)
    weight = settings.feature_weight * settings.feature_decay**step
    return total + weight * feature_loss(features[: len(targets)], targets, settings.block_weights)


# ---- The command


def teach(teacher: Forecaster, student: Forecaster, store: Store, settings: Settings) -> None:
    """Generate the data if need be, and train. The teacher is on the device only while it is needed."""

    def on_device() -> Forecaster:
        return teacher.shallow_copy().place(hardware.pick_device(settings.device), settings.precision, from_file=True)

    generated, objective = None, None
    if settings.made_frames and not student.record.finished:
        generated = generate(on_device(), student, store, settings, settings.made_frames)
    if settings.feature_weight:
        placed = on_device()
        placed.maybe_compile(settings.compile, student.record.steps * settings.micro_batches, settings.batch_size)
        objective = partial(distillation_loss, placed, settings)
    train.fit(student, store, settings, objective, generated)
    if RANK == 0:
        shutil.rmtree(Path(settings.out, runs.GENERATED), ignore_errors=True)


def compare(teacher: Forecaster, student: Forecaster, store: Store) -> None:
    """Print the two models' costs, and their errors from 32 starts whose truth is in the validation period."""
    models, period = dict(teacher=teacher, student=student), student.record.periods.val
    batch = 1 if student.design.is_ensemble else 4
    for leads in [[1, 4, 12], [1, 4], [1]]:  # to 72 h, or as far as the period has room for
        if period and len(starts := store.find_samples(period, student.history, leads[-1], inside=False)):
            evalset = evaluate.EvalSet(store, period, store.channels, spread(starts, 32), leads, student.history)
            candidates = [evaluate.ModelForecasts(model, name) for name, model in models.items()]
            scores = evaluate.run_forecasts(candidates, evalset, None, batch, student.device)
            print(f"\nvalidation: {period}, {len(evalset.starts)} starts")
            print(*tables.score_tables(scores), sep="\n")
            break
    else:
        print("\nthere is no validation period; for their errors, give evaluate.py a --data and a --test")
    print(tables.cost_table(evaluate.costs(models)))
    if student.record.lost_seasons:
        print(f"\nNOTE: the student {train.out_of_season(student.record, 24 * np.arange(365))}")


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse_flags(Settings, __doc__, argv, ("fine-tuning", "model"), inherited=("one step", "schedule"))
    if "teacher" in typed:
        typed["teacher"] = str(Path(typed["teacher"]).resolve())
    with runs.run_folder(typed, student=True) as (out, resuming):
        typed["out"] = out
        if resuming:
            student, store, settings = train.resume(Settings, typed)
            teacher = load(settings.teacher)
            if student.record.teacher not in (identity(teacher), identity(teacher)[:2]):  # runs of 0.2.0 have two
                raise UserError(f"{settings.teacher} has changed since {out} began; put it back, or start a new run")
        else:
            typed["teacher"] = typed.get("teacher") or str(Path(runs.newest_run(students=False)).resolve())
            teacher = load(typed["teacher"])
            store = Store(typed.get("data") or runs.store_of(teacher.record, teacher.path))
            settings = student_settings(teacher, store, typed)
            student = new_student(teacher, store, settings)
            if settings.made_frames is None:
                settings = replace(settings, made_frames=default_generated_frames(student, store, settings))
            if settings.ensemble > 1:
                settings = with_ensemble_stage(settings, teacher, student, store)
            student.record.settings = settings.recorded()
            reuse_frames(student, settings)

        teach(teacher, student, store, settings)
        del student
        if RANK == 0:
            where = hardware.pick_device(settings.device), settings.precision
            compare(teacher.place(*where, from_file=True), load(out).place(*where, from_file=True), store)


if __name__ == "__main__":
    cli.command(main, LESS_MEMORY)
