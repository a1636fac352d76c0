"""A teacher's trajectories as a store in its student's folder: how many, writing them, and reading them back."""

import json
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data import Store, append, create_store
from model import Forecaster, save
from support import processes
from support.errors import UserError, size_text
from support.periods import STEP, Period
from support.processes import HIDE_BARS, RANK
from workflow.cost import pass_seconds
from workflow.runs import MADE

SAMPLES_PER_FRAME = 4  # by default the teacher makes a frame for every four samples of the run,
MOST_BYTES = 100e9  # up to this much,
WORTHWHILE = 2  # and only if that is this many times what the store has
ATTEMPTS = 10  # at a trajectory that does not blow up

Maker = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray] | None]  # of so many steps: times and frames


class Trajectories(Store):
    """Trajectories of `length` frames, a start's history among them, one after another and each with its own dates."""

    made = True

    def __init__(self, path: Path, length: int, holes: np.ndarray | None) -> None:
        super().__init__(path)
        self.length, self.holes = length, holes

    def samples(self, period: Period, history: int, ahead: int, inside: bool = True) -> np.ndarray:
        """Those that lie within one trajectory. All began in the training period."""
        return np.arange(len(self.times)).reshape(-1, self.length)[:, history - 1 : self.length - ahead].ravel()


def trajectory_steps(longest: int) -> int:
    """Three days, or a day more than the run's longest sample."""
    return max(72 // STEP, longest + 24 // STEP)


def default_frames(student: Forecaster, store: Store, settings: Any) -> int:
    """How many frames to make for a run: none, unless the store is too short for it."""
    have = len(store.find_samples(student.record.periods.train, student.history, settings.longest))
    steps = trajectory_steps(settings.longest)
    room = MOST_BYTES / store.frames[0].nbytes * steps / (student.history + steps)
    frames = math.ceil(min(student.record.steps * settings.samples_per_step / SAMPLES_PER_FRAME, room))
    return frames if frames > WORTHWHILE * have else 0


def begin(path: Path, teacher: Forecaster, student: Forecaster, store: Store, count: int, steps: int) -> int:
    """Say what is left of `count` trajectories, and start their store if need be. Returns how many it has."""
    meta, length = path / "meta.json", student.history + steps
    done = json.loads(meta.read_text())["frames"] // length if meta.exists() else 0
    size, free = (count - done) * length * store.frames[0].nbytes, shutil.disk_usage(path.parent).free
    if size > free:
        raise UserError(
            f"the teacher's frames need {size_text(size)}, and {path.parent} has {size_text(free)} free; "
            f"make room, or start a run with --made-frames under {(count - done) * steps * free / size:.0f}"
        )
    if done < count:
        wait = tqdm.format_interval((count - done) * teacher.passes(steps) * pass_seconds([teacher])[0])
        more = f"{(count - done) * steps:,} more" if done else f"{count * steps:,}"
        print(
            f"the teacher makes {more} frames to learn from: about {wait}, and {size_text(size)} in {path}", flush=True
        )
    if not done:
        if not student.record.step:
            save(student, path.parent / "resume.pt", private=True)  # so that --resume finds the run
        create_store(path, store.grid, store.channels, {}, store.synthetic, made=True)
    return done


def write(make: Maker, teacher: Forecaster, student: Forecaster, store: Store, settings: Any) -> Trajectories:
    """Write or finish the store. A trajectory follows from the seed and its number, so a stop changes nothing."""
    path, steps = Path(settings.out, MADE), trajectory_steps(settings.longest)
    count, length = math.ceil(settings.made_frames / steps), student.history + steps
    done = processes.agreed(begin(path, teacher, student, store, count, steps) if RANK == 0 else None)
    began, dropped = time.monotonic(), 0
    for i in tqdm(range(done, count), "make", count, initial=done, unit="trajectory", disable=HIDE_BARS):
        if RANK == 0:
            rng, failed = np.random.default_rng([settings.seed, i]), 0
            while not (trajectory := make(rng, steps)):
                if (failed := failed + 1) == ATTEMPTS:
                    raise UserError(
                        f"the teacher blew up within {STEP * steps} h from {ATTEMPTS} starts in a row; "
                        f"score it on {store.path} with evaluate.py, or start a run with --made-frames 0"
                    )
            append(path, [trajectory], i * length)
            dropped += failed
        processes.wait_for_all()  # one long wait would time out
    if dropped:
        print(f"trajectories that blew up, and were replaced: {dropped:,}")
    if done < count and not student.record.step:
        student.record.seconds = (time.monotonic() - began) * count / (count - done)  # it is part of the training
    return Trajectories(path, length, store.holes)
