"""How a model came to be: the `info` of its checkpoint."""

from dataclasses import dataclass
from typing import Any

from support.periods import Period, Periods


@dataclass
class Record:
    store: str  # the path of the store that it trained on
    fingerprint: str  # of the training frames
    synthetic: bool
    periods: Periods
    trained_on: list[Period]  # its ancestors' training periods, then its own
    settings: dict[str, Any]  # this run's flags
    pretraining: dict[str, Any]  # its first ancestor's
    steps: int  # the run's length
    step: int = 0  # how far it has come
    skipped: int = 0  # steps that were not finite
    seconds: float = 0.0  # of all its devices together
    earlier_seconds: float = 0.0  # its ancestors'
    student: bool = False  # it, or an ancestor, was distilled
    teacher: list[float] | None = None  # the teacher's step and seconds, which tell if that has changed

    @property
    def finished(self) -> bool:
        return self.step == self.steps

    def to_plain(self) -> dict[str, Any]:
        """With periods as text, so that a checkpoint holds no class of ours."""
        periods = {name: period and str(period) for name, period in self.periods._asdict().items()}
        return vars(self) | dict(periods=periods, trained_on=[str(period) for period in self.trained_on])

    @staticmethod
    def from_plain(info: dict[str, Any]) -> "Record":
        periods = Periods(**{name: text and Period.parse(text) for name, text in info["periods"].items()})
        trained_on = [Period.parse(text) for text in info["trained_on"]]
        return Record(**{**info, "periods": periods, "trained_on": trained_on})
