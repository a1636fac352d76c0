"""All that train.py's loop does but train: showing and logging its steps, validating, saving and stopping.

`trainer` is train.py's `Trainer`.
"""

import csv
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data import Store
from model import Forecaster, read_checkpoint, save
from support import processes
from support.errors import UserError
from support.files import atomic
from support.hardware import precision_name
from support.periods import spread
from support.processes import HIDE_BARS, RANK, WORLD
from support.record import Record
from support.variables import marked
from workflow.runs import LOG_COLUMNS, describe

SAVE_SECONDS = 25 * 60
VALIDATION_SAMPLES = 64
MOST_SKIPPED = 10  # non-finite steps in a row


class Progress:
    log: csv.DictWriter
    bar: tqdm
    stops: list[int]  # the signals that have come

    def __init__(self, trainer: Any, store: Store, source: Store) -> None:
        self.trainer, self.settings, self.store, self.source = trainer, trainer.settings, store, source
        self.record: Record = trainer.model.record
        self.out, self.first, self.in_a_row = Path(self.settings.out), self.record.step, 0
        self.val_rows = validation_rows(trainer.model, store, self.settings.ahead)
        self.val_every = self.settings.val_every or min(math.ceil(self.record.steps / 5), 1000)
        self.stopping = self.overdue = False

    def begin_step(self) -> None:
        self.began, self.waited = time.monotonic(), self.source.waited

    def wait_for(self, loss: Tensor, norm: Tensor) -> list[float]:
        """A step's one wait for the device. In it, the processes also agree on whether to stop or to save."""
        overdue = time.monotonic() - self.saved_at > SAVE_SECONDS
        *means, stopping, late = processes.mean(loss, norm, len(self.stops), float(overdue))
        self.stopping, self.overdue = bool(stopping), bool(late)
        return means

    def report(self, loss: float, norm: float, overflowed: bool, **row: float) -> None:
        """Count, show and log a step; and validate or save, if it is time."""
        record, every = self.record, self.settings.save_every
        if math.isfinite(loss + norm):
            self.in_a_row = 0
        elif not overflowed:
            self.skip()
        seconds = time.monotonic() - self.began
        record.step, record.seconds = record.step + 1, record.seconds + seconds * WORLD
        self.show(loss, seconds)
        row |= dict(step=record.step, samples=record.step * self.settings.samples_per_step, skipped=record.skipped)
        self.log.writerow(row | dict(seconds=round(record.seconds, 3), loss=loss, grad_norm=norm) | self.validate())
        if not (self.stopping or record.finished) and (self.overdue or (every and record.step % every == 0)):
            self.save()
        self.begin_step()

    def skip(self) -> None:
        self.in_a_row += 1
        self.record.skipped += 1
        why = f"its loss or gradient is not finite ({self.record.skipped} so far)"
        self.bar.write(f"step {self.record.step + 1}: skipped, as {why}")
        if self.in_a_row >= min(MOST_SKIPPED, self.record.steps):
            raise UserError(f"{self.in_a_row} steps in a row were not finite; start again with a lower --lr")

    def show(self, loss: float, seconds: float) -> None:
        waiting, rate = (self.source.waited - self.waited) / seconds, self.settings.samples_per_step / seconds
        disk = f", {waiting:.0%} waiting for the disk" if waiting > 0.1 else ""
        self.bar.set_postfix_str(f"loss {loss:.4f}, {rate:.1f} samples/s{disk}", refresh=False)
        self.bar.update()
        if self.record.step == self.first + 3 and RANK == 0:  # the first steps include compiling
            left = tqdm.format_interval((self.record.steps - self.record.step) * seconds)
            self.bar.write(f"at this speed, the run ends in {left}")

    def validate(self) -> dict[str, float]:
        if self.val_rows is None or RANK > 0 or (self.record.step % self.val_every and not self.record.finished):
            return {}
        loss, persistence = self.trainer.validate(self.store, self.val_rows)
        self.bar.write(f"step {self.record.step}: validation loss {loss:.4f}, persistence {persistence:.4f}")
        return dict(val_loss=loss, val_persistence=persistence)

    def save(self) -> None:
        model, optimisers = self.trainer.model, self.trainer.optimisers
        if RANK == 0:
            if not all(weight.isfinite().all() for weight in model.parameters()):
                raise UserError("the weights are no longer finite, and were not saved; start again with a lower --lr")
            states = [optimiser.state_dict() for optimiser in optimisers]
            save(model, self.out / "resume.pt", private=True, optimisers=states, loss_scale=self.trainer.loss_scale)
            if self.record.step:
                save(model, self.out / "model.pt")
        processes.wait_for_all()  # torchrun kills them all soon after one has exited
        self.saved_at = time.monotonic()

    def restore(self) -> None:
        saved = read_checkpoint(self.out / "resume.pt", verify=False)  # loading its weights did that
        for optimiser, state in zip(self.trainer.optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        if self.trainer.working.precision == torch.float16 and saved.get("loss_scale", 1) > 1:
            self.trainer.loss_scale = saved["loss_scale"]
        self.saved_at = time.monotonic()


@contextmanager
def reporting(trainer: Any, store: Store, source: Store, compiled: bool) -> Iterator[Progress]:
    """Begin or resume a run whose batches come from `source`, and save it when its loop ends."""
    progress = Progress(trainer, store, source)
    record, out = progress.record, progress.out
    announce(trainer.working, store, trainer.settings, compiled)
    if record.step:
        progress.restore()
    else:
        progress.save()  # so that --resume finds the run, however early it is killed
    describe(trainer.model, out)
    with (
        open_log(out / "log.csv", record.step) as progress.log,
        processes.stop_requests() as progress.stops,
        tqdm(desc="train", initial=record.step, total=record.steps, unit="step", disable=HIDE_BARS) as progress.bar,
    ):
        progress.begin_step()
        yield progress
        progress.save()
    if not record.finished:
        raise SystemExit(f"stopped and saved at step {record.step}; continue with --resume --out {out}")
    print(f"saved {out / 'model.pt'}")


def announce(model: Forecaster, store: Store, settings: Any, compiled: bool) -> None:
    contents = f"{store.grid}, {len(model.channels)} channels and {len(model.statics)} static"
    device = f"{model.device} x {WORLD}" if WORLD > 1 else model.device
    print(marked(f"data: {store.path}, {contents}", store.synthetic))
    print("periods:", ", ".join(f"{name} {part or 'none'}" for name, part in model.record.periods._asdict().items()))
    print(f"device: {device}, {precision_name(model.precision)}" + (", compiled" if compiled else ""))
    print(f"model: {model.design.arch}, {model.size():,} parameters")
    print(f"run: {settings.out}, {model.record.steps:,} steps of {settings.samples_per_step} samples", flush=True)


def validation_rows(model: Forecaster, store: Store, ahead: int) -> np.ndarray | None:
    """The (N, T) rows of samples from all over the validation period, if there is one; the same ones every time."""
    if not model.record.periods.val:
        return None
    rows = store.samples(model.record.periods.val, model.history, ahead, inside=False)
    return spread(rows, VALIDATION_SAMPLES)[:, None] + np.arange(1 - model.history, ahead + 1)


@contextmanager
def open_log(path: Path, step: int) -> Iterator[csv.DictWriter]:
    """Open log.csv for the rows after `step`, dropping any that were written since the last save."""
    if RANK == 0:
        kept = path.read_text().splitlines()[1 : step + 1] if path.exists() else []
        with atomic(path) as partial:
            partial.write_text("\n".join([LOG_COLUMNS, *kept, ""]))
    with open(path if RANK == 0 else os.devnull, "a", buffering=1) as file:
        yield csv.DictWriter(file, LOG_COLUMNS.split(","), lineterminator="\n")
