"""Whether a model may forecast in fewer bits: one check, for int8 and for imported weights in bfloat16."""

import torch
from torch import Tensor

from model import Forecaster, roll_members
from support import hardware, int8
from support.hardware import Device, Precision
from workflow.analysis import Initial

TOLERANCE = 0.03  # of a field's change. A good model errs by a tenth of that change or more
NARROWEST, FEWEST_PASSES = 1536, 12  # the check costs about three passes in floats, and int8 saves a third of each


@torch.no_grad()
def last_frame(model: Forecaster, initial: Initial, steps: int) -> Tensor:
    """(C, H, W), by a model on the CPU. An ensemble gives the same member each time."""
    past = model.with_holes(torch.from_numpy(initial.frames))
    *_, last = roll_members(model, past[None], torch.tensor([initial.time]), steps, seeds=[0])
    return last[0]


def check_rounding(model: Forecaster, initial: Initial, exact: Tensor, rounded: Tensor) -> tuple[bool, str]:
    """Whether `rounded` is near `exact`, and how near. Each field must be, as a mean would hide the harm to one."""
    start = torch.from_numpy(initial.frames[-1]).where(model.is_input, model.mean[: len(model.channels)])
    squares = torch.stack([rounded - exact, exact - start]).double().square() * torch.from_numpy(model.grid.area())
    if model.holes is not None:
        squares.masked_fill_(model.holes, 0)
    moved, change = squares.sum((2, 3)).sqrt()  # each (C,)
    share, worst = (moved / change).where(moved != 0, 0).max(0)  # NaN, if there is one
    return bool(share <= TOLERANCE), f"{model.channels[worst]} moves most, by {share:.1%} of its change"


def int8_pays(model: Forecaster, device: torch.device, passes: int) -> bool:
    """Whether so many forward passes repay the check. With AMX, floats are so fast that rounding may eat the gain."""
    gains = device.type == "cpu" and "cpu" in int8.NATIVE and not torch.cpu._is_amx_tile_supported()
    return gains and model.design.dim >= NARROWEST and passes >= FEWEST_PASSES


def streamed(model: Forecaster) -> Forecaster:
    """A copy in the CPU's default floats, which holds each large weight in memory only while it is used."""
    copy = model.shallow_copy()
    copy.precision = model.design.precision_on(model.device)
    for name, layer in copy.named_modules():
        if isinstance(layer, hardware.PRODUCTS):
            layer.register_forward_pre_hook(lambda *_, name=name: copy.reread(f"{name}.weight"))
            layer.register_forward_hook(lambda done, *_, unread=layer.weight.data: setattr(done.weight, "data", unread))
    return copy


def place_for(model: Forecaster, initial: Initial, passes: int, device: Device, precision: Precision) -> Forecaster:
    """A model from `load`, placed for one forecast. By default it is in int8, if that pays and passes the check."""
    device = hardware.pick_device(device)
    if not precision and int8_pays(model, device, passes):
        exact = last_frame(streamed(model), initial, 1)
        rounded = model.shallow_copy().place(device, "int8", from_file=True)
        passed, result = check_rounding(model, initial, exact, last_frame(rounded, initial, 1))
        if passed:
            return rounded
        print(f"in int8, {result}, where {TOLERANCE:.0%} is allowed; so this forecast uses floats", flush=True)
        del rounded
    return model.place(device, precision, from_file=True)
