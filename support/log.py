"""A run's log.csv and its progress bar."""

import csv
import math
import os
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from support.errors import UserError
from support.files import atomic
from support.processes import HIDE_BARS, RANK
from support.record import Record

LOG_COLUMNS = "step,samples,seconds,lr,horizon,loss,grad_norm,skipped,val_loss,val_persistence"
MOST_SKIPPED = 10  # steps in a row, before the run stops


class Log:
    def __init__(self, run: Path, record: Record, samples_per_step: int) -> None:
        """Continue log.csv after the record's step. Rows that were written since the last save are dropped."""
        self.record, self.samples_per_step, self.first, self.in_a_row = record, samples_per_step, record.step, 0
        path = run / "log.csv" if RANK == 0 else Path(os.devnull)
        self.first_loss = math.nan  # of the run's first step
        if RANK == 0:
            kept = path.read_text().splitlines()[1 : record.step + 1] if path.exists() else []
            for row in csv.DictReader([LOG_COLUMNS, *kept[:1]]):
                self.first_loss = float(row["loss"])
            with atomic(path) as partial:
                partial.write_text("\n".join([LOG_COLUMNS, *kept, ""]))
        self.file = path.open("a", buffering=1)
        self.table = csv.DictWriter(self.file, LOG_COLUMNS.split(","), lineterminator="\n")
        self.bar = tqdm(desc="train", initial=record.step, total=record.steps, unit="step", disable=HIDE_BARS)

    def skip(self) -> None:
        """Count a step whose loss or gradient was not finite. Too many in a row stop the run."""
        record = self.record
        record.skipped += 1
        self.bar.write(f"step {record.step}: skipped, as its loss or gradient is not finite ({record.skipped} so far)")
        self.in_a_row += 1
        if self.in_a_row >= min(MOST_SKIPPED, record.steps):
            raise UserError(f"{self.in_a_row} steps in a row were not finite; start again with a lower --lr")

    def write(self, row: dict[str, float], seconds: float, waited: float) -> None:
        """Log and show the step just made, which took `seconds`, and `waited` some of them for the disk."""
        record, step = self.record, self.record.step
        if not math.isfinite(self.first_loss):
            self.first_loss = row["loss"]
        if math.isfinite(row["loss"] + row["grad_norm"]):
            self.in_a_row = 0
        totals = dict(samples=step * self.samples_per_step, seconds=round(record.seconds, 3), skipped=record.skipped)
        self.table.writerow(row | totals | dict(step=step))
        with suppress(OSError):  # a terminal that has closed must not cost the run its save
            self.show(row, seconds, waited)

    def show(self, row: dict[str, float], seconds: float, waited: float) -> None:
        record, step = self.record, self.record.step
        disk = f", {waited / seconds:.0%} waiting for the disk" if waited > 0.1 * seconds else ""
        speed = f"{self.samples_per_step / seconds:.1f} samples/s{disk}"
        self.bar.set_postfix_str(f"loss {row['loss']:.4f}, {speed}", refresh=False)
        self.bar.update()
        if step == self.first + 3 and RANK == 0:  # the first steps include compiling
            self.bar.write(f"at this speed, the run ends in {tqdm.format_interval((record.steps - step) * seconds)}")
        if "val_loss" in row:
            loss, persistence = row["val_loss"], row["val_persistence"]
            self.bar.write(f"step {step}: validation loss {loss:.4f}, persistence {persistence:.4f}")

    def close(self) -> None:
        self.bar.close()
        self.file.close()
