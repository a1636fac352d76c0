"""Making a model ready to run on a device: placing it with little memory, and compiling it."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from model import Forecaster, Windows, read_checkpoint
from support import hardware


def place_from(source: str | Path, model: Forecaster, device: Any, precision: Any) -> Forecaster:
    """`model.place`, with each large weight mapped alone from the model's checkpoint, and let go once it is rounded."""
    precision = model.design.precision_on(device := hardware.pick_device(device), precision)
    for name, module in model.named_modules():
        if precision != torch.float32 and isinstance(module, hardware.PRODUCTS) and module.weight.numel() > 2**22:
            saved = read_checkpoint(source, verify=False)
            if saved["identity"] == model.identity:  # a live run may have saved since
                module.weight.data = saved["weights"][f"{name}.weight"]
                module.to(device, precision)
    return model.place(device, precision)


def twin(model: Forecaster) -> Forecaster:
    """Another on the same weights' memory, which can be placed without changing this one."""
    return copy.deepcopy(model, {id(w): nn.Parameter(w.data, w.requires_grad) for w in model.parameters()})


def tokens(model: Forecaster) -> list[int]:
    """The number of tokens in each layer."""
    return [math.prod(module.shape) for module in model.modules() if isinstance(module, Windows)]


def speed_up(model: Forecaster, asked: bool | None, passes: float, batch: int) -> bool:
    """Compile if asked or, by default, if so many passes on a GPU repay a minute of that. Returns whether it did."""
    sizes = [batch * count * model.design.dim for count in tokens(model)]
    saving = sum(max(4e-11 * size, 2e-4) for size in sizes)  # seconds: of memory traffic, or else of launches
    repays = model.device.type == "cuda" and passes * saving > 60
    compiled = (repays if asked is None else asked) and hardware.can_compile(model.device)
    if compiled:
        compile_layers(model)
    return compiled


def compile_layers(model: Forecaster, **options: Any) -> None:
    """Layers of one shape share their code, and drop path stays outside it."""
    torch._dynamo.config.recompile_limit = 64  # stages x shifts x training or not x batch sizes
    for block in model.blocks:
        for layer in block.layers:
            layer.compile(dynamic=False, **options)
