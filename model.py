"""The Otter and FuXi backbones, the forecaster around them, and its checkpoint.

The forecaster takes and gives frames in physical units, as float32. It subtracts each channel's mean, divides by its
standard deviation, and stacks the last few frames with the static fields and the time features. A backbone maps those
(B, inputs, H, W) to the change to each of the next K frames, (B, K x C, H, W). That is one forward pass.

Inside a backbone, tokens are (B, h, w, D). Only the backbone runs in half precision, in which a normalised geopotential
would lose most of its 6-hour change. Tables that follow from the grid (positions, rotations, masks) are not saved.
"""

import copy
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from os.path import abspath
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support import hardware, int8, runs
from support.cli import Flags
from support.errors import UserError, first_line
from support.files import atomic
from support.grids import Grid, harmonics
from support.hardware import Dropout, Precision, seed_from
from support.periods import STEP, hours
from support.record import CHECKPOINT_FORMAT, Record, at_default, known_fields, read_checkpoint
from support.variables import Channel, natural_bounds

YEAR = 365.2422 * 24  # hours
MEMBERS_AT_ONCE, BYTES_AT_ONCE = 8, 2**31  # the limits of one batch of an ensemble's members
Shape = tuple[int, int]


@dataclass(frozen=True)
class Design:
    """The architecture: what train.py's model flags choose, then what follows from the data. By default, Otter Base."""

    arch: str = "otter"
    dim: int = 2304
    depths: tuple[int, ...] = (1, 4, 1, 4, 1)  # blocks in each stage, in the order that they run
    heads: int = 16
    window: int = 0  # 0 picks it from the grid
    patch: int = 2
    ffn: str = "swiglu"
    position: str = "fourier"
    rope: bool = True
    mask_poles: bool = False
    dropout: float = 0.1
    drop_path: float = 0.1
    clock: str = "fourier"
    scaled_head: bool = False
    tendencies: bool = False
    qk_norm: bool = False
    mix: bool = False
    overlap: bool = False
    bypass: bool = False
    frames: int = 1  # K, how many one forward pass gives
    noise: int = 0  # the length of an ensemble model's noise vector
    longest_wave: float = math.inf  # hours. Time features with a longer period are constant,
    held_at: int = 0  # at their values of this time
    published: bool = False  # the Otter authors' conventions, which their weights need: see pretrained.py
    bfloat16_checked: bool = False  # pretrained.py found that those weights are as good in bfloat16
    dropout_ensemble: bool = False  # dropout and drop path stay on, and make the members
    output_only: tuple[str, ...] = ()  # variables, such as rain, that are predicted but are not inputs
    masked: bool = False  # some variable has holes, such as the land in sea temperature, which are NaN
    unchanging: tuple[str, ...] = ()  # channels that never changed in training; a forecast keeps them as they are
    bounds: tuple[tuple[str, float, float], ...] = ()  # variables that stay between two values, such as cloud cover
    wrap: bool = False  # FuXi's convolutions join the first and last longitudes; before 0.4.0 they did not

    @property
    def is_ensemble(self) -> bool:
        return self.noise > 0 or self.dropout_ensemble

    def precision_on(self, device: torch.device, asked: Precision = None) -> torch.dtype:
        """The floats of its forecasts."""
        if self.published and (not asked or hardware.precision_name(asked) == "int8"):
            if device.type == "cuda":
                asked = "float16"  # the only one that the authors use
            elif not self.bfloat16_checked:
                asked = "float32"  # as a CPU is slow in float16
        return hardware.pick_precision(asked, device, self.dim)


class Backbone(nn.Module):
    """What the rest of nanoOtter asks of a network. A new one subclasses this, and joins BACKBONES."""

    history: ClassVar[int]  # the frames that it sees
    defaults: ClassVar[Flags] = {}  # its own values of train.py's flags
    demo: ClassVar[Flags] = {}  # and those for the demo
    ignores: ClassVar[tuple[str, ...]] = ()  # flags that mean nothing to it
    equal_weights: ClassVar[bool] = False  # whether its loss weighs all channels alike
    sees_totals: ClassVar[bool] = False  # whether accumulations, such as rain, are among its inputs
    embed: nn.Conv2d  # the first and last layers, which fine-tuning matches to other variables
    head: nn.ConvTranspose2d

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        self.bypass: nn.Conv2d | None = None  # a linear map from each grid point's inputs straight to its outputs

    @staticmethod
    def stages(depths: tuple[int, ...]) -> tuple[int, ...]:
        """The blocks in each of its stages, from --depths."""
        return depths

    def clear_path(self) -> None:
        """Have a new network pass its embedding to its head unchanged, for distillation's regression start."""


def constant(values: np.ndarray) -> nn.Buffer:
    """A table that moves with the model, is left out of checkpoints, and is real even on `meta`."""
    tensor = torch.from_numpy(values)
    return nn.Buffer(tensor.float() if tensor.is_floating_point() else tensor, persistent=False)


def on_tokens(convolution: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a convolution to (B, h, w, D) tokens. Both permutations are views of channels-last memory."""
    return convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def wrapped(x: Tensor, axis: int) -> Tensor:
    """With one more longitude at each end, taken from the other end."""
    return torch.cat([x.narrow(axis, -1, 1), x, x.narrow(axis, 0, 1)], axis)


# ---- Windows and blocks, which both backbones share


def natural_window(shapes: Sequence[Shape]) -> int:
    """The window of 4 to 16 tokens that pads these token grids least; the largest, if several tie."""

    def padded(window: int) -> int:
        return sum(math.prod(n + -n % min(window, n) for n in shape) for shape in shapes)

    shortest_side = min(shapes[-1])
    candidates = [window for window in range(16, 4, -1) if window <= shortest_side]
    return min([*candidates, 4], key=padded)


class Windows(nn.Module):
    """Cuts a token grid into windows, and joins them again. Shifts and padding wrap round, as on a torus."""

    def __init__(self, shape: Shape, window: int, shifted: int, mask_poles: bool) -> None:
        super().__init__()
        self.shape = shape
        self.size = rows, cols = min(window, shape[0]), min(window, shape[1])
        self.count = math.ceil(shape[0] / rows), math.ceil(shape[1] / cols)
        self.shift = shifted * (rows // 2), shifted * (cols // 2)  # `shifted` is 0, 1 or, for the other way, -1
        self.coords = np.indices(self.size).reshape(2, -1).T  # (N, 2): row and column within a window
        by_row = (np.arange(self.count[0] * rows) + self.shift[0]) // shape[0]  # rises on crossing the poles
        lap = by_row.reshape(-1, rows).repeat(cols, axis=1).repeat(self.count[1], axis=0)  # (windows, N)
        self.allowed = constant(lap[:, None, :, None] == lap[:, None, None, :]) if mask_poles and lap.any() else None

    def split(self, x: Tensor) -> Tensor:
        """(B, h, w, D) to (B x windows, N, D)."""
        if any(self.shift):
            x = x.roll((-self.shift[0], -self.shift[1]), (1, 2))
        for axis in (0, 1):
            if padding := -self.shape[axis] % self.size[axis]:
                x = torch.cat([x, x.narrow(axis + 1, 0, padding)], axis + 1)
        x = x.reshape(len(x), self.count[0], self.size[0], self.count[1], self.size[1], -1)
        return x.transpose(2, 3).flatten(3, 4).flatten(0, 2)

    def join(self, x: Tensor) -> Tensor:
        """(B x windows, N, D) to (B, h, w, D)."""
        x = x.reshape(-1, *self.count, *self.size, x.size(-1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        x = x[:, : self.shape[0], : self.shape[1]]
        return x.roll(self.shift, (1, 2)) if any(self.shift) else x

    def mask(self, batch: int) -> Tensor | None:
        """Which pairs of tokens may attend, as (B x windows, 1, N, N); None if all may."""
        return None if self.allowed is None else self.allowed.repeat(batch, 1, 1, 1)


class Norm(nn.LayerNorm):
    """A layer norm. In an ensemble model, each member's noise vector moves its gain and bias."""

    def __init__(self, design: Design) -> None:
        super().__init__(design.dim)
        self.modulation = None
        if design.noise:
            self.modulation = nn.Linear(design.noise, 2 * design.dim, bias=False)
            nn.init.normal_(self.modulation.weight, std=3e-3)  # from zero, the members would never come to differ

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:  # type: ignore[override]
        x = super().forward(x)
        if self.modulation is None or noise is None:
            return x
        gain, bias = self.modulation(noise).float()[:, None, None].chunk(2, -1)  # each (B, 1, 1, D)
        return torch.addcmul(bias, x, 1 + gain)


class Block(nn.Module):
    """Layers with batch-wise drop path: a dropped layer is not computed at all."""

    def __init__(self, layers: Sequence[nn.Module], drop_path: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.drop_path = drop_path
        self.recompute = False  # keep only each layer's input, and run it again in the backward pass
        self.gains = constant(np.array([1, 1 / (1 - drop_path)]))  # a tensor, so that compiled layers can share code

    def forward(self, x: Tensor, noise: Tensor | None) -> Tensor:
        gain = self.gains[int(self.training)]
        for layer in self.layers:
            if self.training and torch.rand((), device="cpu") < self.drop_path:
                continue
            x = checkpoint(layer, x, gain, noise, use_reentrant=False) if self.recompute else layer(x, gain, noise)
        return x


# ---- Otter


def fourier(x: Tensor, periods: Tensor) -> Tensor:
    """Sines and cosines of (..., 1) or (..., periods) values. The phase needs float64: hours reach 4e5."""
    phase = 2 * math.pi * x.double() / periods
    return torch.cat([phase.sin(), phase.cos()], -1).float()


def log_spaced(first: float, last: float, count: int, published: bool) -> Tensor:
    """Periods for `fourier`. The published weights were trained with frequencies that were rounded to float32."""
    if published:
        return 1 / torch.linspace(math.log(first), math.log(last), count, device="cpu").exp().reciprocal().double()
    return torch.logspace(math.log10(first), math.log10(last), count, dtype=torch.float64, device="cpu")


def position_features(design: Design, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """(latitude, longitude, features): 256 Fourier features, or the 441 real harmonics to degree 20."""
    if design.published:  # evenly spaced in float32, rather than at the patches' centres
        lat = torch.linspace(-90, 90, len(lat), device="cpu").double().numpy()
        lon = torch.linspace(0, 360 - 360 / len(lon), len(lon), device="cpu").double().numpy()
    if design.position == "harmonics":
        return harmonics(lat, lon)
    periods = log_spaced(0.1, 720, 64, design.published)
    north, east = (fourier(torch.from_numpy(x)[:, None], periods).numpy() for x in (lat, lon))
    return np.concatenate(np.broadcast_arrays(north[:, None], east[None]), -1)


class Rope(nn.Module):
    """2-D rotary positions: half of a head's pairs turn with the row, half with the column."""

    def __init__(self, coords: np.ndarray, head_dim: int) -> None:
        super().__init__()
        rates = 10000.0 ** -(np.arange(head_dim // 4) / (head_dim // 4))
        angles = (coords[:, :, None] * rates).reshape(len(coords), 1, -1)
        self.turns = constant(np.stack([np.cos(angles), np.sin(angles)], -1))  # (N, 1, pairs, 2)

    def forward(self, x: Tensor) -> Tensor:  # (..., N, heads, head_dim)
        pairs = x.float().unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # the real form fuses; uncompiled, the complex one is a single pass
            (a, b), (cos, sin) = pairs.unbind(-1), self.turns.unbind(-1)
            pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
        else:
            pairs = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(self.turns))
        return pairs.flatten(-2).type_as(x)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attention on (B x windows, heads, N, head_dim). A CPU's fused kernel is slow going backward in bfloat16."""
    if q.is_cpu and q.dtype == torch.bfloat16 and q.requires_grad and mask is None:
        return (q / math.sqrt(q.size(-1)) @ k.mT).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v, mask)


class Attention(nn.Module):
    def __init__(self, design: Design, windows: Windows) -> None:
        super().__init__()
        self.heads, self.windows = design.heads, windows
        head_dim = design.dim // design.heads
        self.qkv = int8.Linear(design.dim, 3 * design.dim, bias=False)
        self.norm = nn.RMSNorm(head_dim, 1e-6, elementwise_affine=False) if design.qk_norm else nn.Identity()
        self.rope = Rope(windows.coords, head_dim) if design.rope else nn.Identity()
        self.out = int8.Linear(design.dim, design.dim)
        self.dropout = Dropout(design.dropout)

    def forward(self, x: Tensor) -> Tensor:  # (B, h, w, D)
        qkv = self.qkv(self.windows.split(x))  # (B x windows, N, 3 D)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)  # each (B x windows, N, heads, head_dim)
        q, k = self.rope(self.norm(q)), self.rope(self.norm(k))
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), self.windows.mask(len(x)))
        y = self.out(y.transpose(1, 2).flatten(2))  # (B x windows, N, D)
        return self.dropout(self.windows.join(y))  # (B, h, w, D)


class FeedForward(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.gated = design.ffn == "swiglu"
        hidden = 128 * math.ceil(8 * design.dim / 3 / 128) if self.gated else 4 * design.dim
        self.up = int8.Linear(design.dim, 2 * hidden if self.gated else hidden)
        self.dropout = Dropout(design.dropout)
        self.out = int8.Linear(hidden, design.dim)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, -1)  # each (B, h, w, hidden)
            return self.out(self.dropout(F.silu(gate) * value))
        return self.out(self.dropout(F.gelu(self.up(x))))


class Mix(nn.Conv2d):
    """Adds to each token a depthwise convolution of its 3 x 3 neighbours. Attention learns such differences slowly."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, dim, 3, padding=(1, 0), groups=dim, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:  # (B, h, w, D)
        return input + on_tokens(super().forward, wrapped(input, 2))


class OverlappingHead(nn.ConvTranspose2d):
    """Each token writes its patch and one more grid point on every side, so that the patches join smoothly."""

    def __init__(self, dim: int, outputs: int, patch: Shape, stride: int) -> None:
        super().__init__(dim, outputs, (patch[0] + 2, patch[1] + 2), stride, padding=(1, 0))

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        maps = super().forward(input)  # (B, outputs, H, 1 + W + 1)
        before, first, middle, last, after = maps.split([1, 1, maps.size(-1) - 4, 1, 1], -1)
        bias = self.get_parameter("bias").to(maps.dtype)[:, None, None]  # it must count only once
        return torch.cat([first + after - bias, middle, last + before - bias], -1)  # the two outer columns wrap round


class OtterLayer(nn.Module):
    def __init__(self, design: Design, shape: Shape, shifted: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = Norm(design), Norm(design)
        direction = -1 if design.published else 1
        one_row = design.published and shape[0] <= design.window  # of windows; there the authors' code has no mask
        windows = Windows(shape, design.window, direction * shifted, design.mask_poles and not one_row)
        self.attention = Attention(design, windows)
        self.mix = Mix(design.dim) if design.mix else nn.Identity()
        self.ffn = FeedForward(design)

    def forward(self, x: Tensor, gain: Tensor, noise: Tensor | None) -> Tensor:
        x = x + gain * self.attention(self.norm1(x, noise))
        return x + gain * self.ffn(self.mix(self.norm2(x, noise)))


class Otter(Backbone):
    """A Swin U-Net of constant width. Five stages run at full, half, quarter, half and full size."""

    history = 4

    @staticmethod
    def stages(depths: tuple[int, ...]) -> tuple[int, ...]:
        if len(depths) not in (3, 5) or not any(depths):
            raise UserError("--depths takes 3 or 5 counts for otter, not all 0")
        first, second, bottom = depths[:3]
        return (first, second, bottom, second, first) if len(depths) == 3 else depths

    def __init__(self, design: Design, grid: Grid, inputs: int, outputs: int) -> None:
        dim, patch = design.dim, design.patch
        if dim % (design.heads * (4 if design.rope else 1)):
            raise UserError(f"--dim {dim} must be a multiple of --heads {design.heads}, and with RoPE of 4 x --heads")
        rows, cols = (patch + n % max(patch, 2) for n in grid.shape)  # the kernel takes up the grid's remainder
        lat = np.convolve(grid.lat, np.ones(rows) / rows, "valid")[::patch]  # the patches' centres
        lon = np.convolve(grid.lon, np.ones(cols) / cols, "valid")[::patch]
        shapes = [(math.ceil(len(lat) / k), math.ceil(len(lon) / k)) for k in (1, 2, 4)]
        design = replace(design, window=design.window or natural_window(shapes))
        super().__init__(design)

        self.embed = nn.Conv2d(inputs, dim, (rows, cols), patch)
        self.features = constant(position_features(design, lat, lon))
        self.position = nn.Linear(self.features.size(-1), dim)
        self.blocks = nn.ModuleList(
            Block([OtterLayer(design, shapes[level], shifted) for shifted in (False, True)], design.drop_path)
            for level, depth in zip((0, 1, 2, 1, 0), design.depths, strict=True)
            for _ in range(depth)
        )
        self.down = nn.ModuleList(nn.Conv2d(dim, dim, 2, 2) for _ in range(2))
        self.up = nn.ModuleList(nn.ConvTranspose2d(dim, dim, 2, 2) for _ in range(2))
        self.fuse = nn.ModuleList(nn.Conv2d(2 * dim, dim, 1) for _ in range(2))
        self.head = (OverlappingHead if design.overlap else nn.ConvTranspose2d)(dim, outputs, (rows, cols), patch)
        if design.bypass:
            self.bypass = nn.Conv2d(inputs, outputs, 1)
            for weight in self.bypass.parameters():
                nn.init.zeros_(weight)

    def forward(self, maps: Tensor, noise: Tensor | None = None) -> Tensor:  # (B, inputs, H, W)
        x = self.embed(maps).permute(0, 2, 3, 1).contiguous() + self.position(self.features)  # (B, h, w, D)
        full = self.stage(0, x, noise)
        half = self.stage(1, self.shrink(0, full), noise)  # (B, h/2, w/2, D)
        x = self.stage(2, self.shrink(1, half), noise)  # (B, h/4, w/4, D)
        x = self.stage(3, self.grow(0, x, half), noise)  # (B, h/2, w/2, D)
        x = self.stage(4, self.grow(1, x, full), noise)  # (B, h, w, D)
        change = self.head(x.permute(0, 3, 1, 2))  # (B, outputs, H, W)
        return change + self.bypass(maps) if self.bypass else change

    def stage(self, i: int, x: Tensor, noise: Tensor | None) -> Tensor:
        first = sum(self.design.depths[:i])
        for block in itertools.islice(self.blocks, first, first + self.design.depths[i]):
            x = block(x, noise)
        return x

    def shrink(self, i: int, x: Tensor) -> Tensor:
        if x.size(1) % 2 or x.size(2) % 2:
            x = F.pad(x, (0, 0, 0, x.size(2) % 2, 0, x.size(1) % 2))
        return on_tokens(self.down[i], x)

    def grow(self, i: int, x: Tensor, skip: Tensor) -> Tensor:
        x = on_tokens(self.up[i], x)[:, : skip.size(1), : skip.size(2)]
        return on_tokens(self.fuse[i], torch.cat([x, skip], -1))

    def clear_path(self) -> None:
        for name, weight in self.named_parameters():
            if name.startswith(("position.", "fuse.1.")) or ".out." in name:
                weight.zero_()
        self.get_parameter("fuse.1.weight")[:, self.design.dim :, 0, 0].fill_diagonal_(1)  # the skip alone


# ---- FuXi


class CosineAttention(nn.Module):
    """SwinV2's attention: cosines with a learned scale, plus a bias that an MLP makes from the offsets."""

    def __init__(self, design: Design, windows: Windows) -> None:
        super().__init__()
        self.heads, self.windows = design.heads, windows
        self.qkv = int8.Linear(design.dim, 3 * design.dim)
        self.log_scale = nn.Parameter(torch.full((design.heads, 1, 1), math.log(10)))
        self.bias = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, design.heads, bias=False))
        self.out = int8.Linear(design.dim, design.dim)
        pairs = (windows.coords[:, None] - windows.coords[None]).reshape(-1, 2)
        offsets, which = np.unique(pairs, axis=0, return_inverse=True)
        offsets = 8 * offsets / np.maximum(np.array(windows.size) - 1, 1)
        self.offsets = constant(np.sign(offsets) * np.log2(1 + np.abs(offsets)) / math.log2(8))
        self.which = constant(which.reshape(len(windows.coords), -1))

    def forward(self, x: Tensor) -> Tensor:  # (B, h, w, D)
        qkv = self.qkv(self.windows.split(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B x windows, heads, N, head_dim)
        q = F.normalize(q, dim=-1) * self.log_scale.clamp(max=math.log(100)).exp()
        bias = (16 * self.bias(self.offsets).float().sigmoid()).T[None, :, self.which]  # (1, heads, N, N)
        bias = bias - bias.amax(-1, keepdim=True).detach()  # softmax is the same; bfloat16 is finer near 0
        if (mask := self.windows.mask(len(x))) is not None:
            bias = bias.where(mask, -math.inf)
        y = F.scaled_dot_product_attention(q, F.normalize(k, dim=-1), v, bias, scale=1.0)
        return self.windows.join(self.out(y.transpose(1, 2).flatten(2)))  # (B, h, w, D)


class SwinV2Layer(nn.Module):
    def __init__(self, design: Design, shape: Shape, shifted: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = Norm(design), Norm(design)
        self.attention = CosineAttention(design, Windows(shape, design.window, shifted, design.mask_poles))
        self.ffn = FeedForward(design)
        for norm in (self.norm1, self.norm2):
            nn.init.zeros_(norm.weight)  # a new layer is the identity, or 96 unit-sized branches bury the input

    def forward(self, x: Tensor, gain: Tensor, noise: Tensor | None) -> Tensor:
        x = x + gain * self.norm1(self.attention(x), noise)
        return x + gain * self.norm2(self.ffn(x), noise)


class GlobeConv(nn.Conv2d):
    """A 3 x 3 convolution with zeros beyond the poles. With `wrap`, the first and last longitudes are neighbours."""

    def __init__(self, dim: int, wrap: bool, stride: int = 1) -> None:
        super().__init__(dim, dim, 3, stride, padding=(1, 0 if wrap else 1))
        self.wrap = wrap

    def forward(self, input: Tensor) -> Tensor:  # (B, D, h, w)
        return super().forward(wrapped(input, 3) if self.wrap else input)


class Residual(nn.Module):
    def __init__(self, dim: int, wrap: bool = True) -> None:
        super().__init__()
        pairs = [(GlobeConv(dim, wrap), nn.GroupNorm(math.gcd(dim, 32), dim), nn.SiLU()) for _ in range(2)]
        self.branch = nn.Sequential(*pairs[0], *pairs[1])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class FuXi(Backbone):
    """FuXi's U-Transformer: one stage of SwinV2 blocks between a down block and an up block."""

    history = 2
    defaults: ClassVar = dict(
        dim=1536, depths=(48,), heads=8, patch=4, ffn="gelu", mask_poles=True, dropout=0.0, drop_path=0.2,
        optimizer="adamw", lr=2.5e-4, loss="l1", clock="none", wrap=True,
    )  # fmt: skip
    demo: ClassVar = dict(depths=(12,), patch=2, lr=5e-3)
    ignores = "position", "rope", "qk_norm", "mix", "overlap", "bypass"
    equal_weights = sees_totals = True

    def __init__(self, design: Design, grid: Grid, inputs: int, outputs: int) -> None:
        if len(design.depths) != 1 or not design.depths[0]:
            raise UserError("--depths takes 1 count for fuxi, not 0")
        dim, patch, (depth,) = design.dim, design.patch, design.depths
        if dim % design.heads:
            raise UserError(f"--dim {dim} must be a multiple of --heads {design.heads}")
        padding = -grid.shape[1] % patch if design.wrap else 0  # the first columns again, to fill the last patch
        shape = math.ceil(grid.shape[0] // patch / 2), math.ceil((grid.shape[1] + padding) // patch / 2)
        design = replace(design, window=design.window or natural_window([shape]))
        super().__init__(design)

        self.padding = padding
        self.embed = nn.Conv2d(inputs, dim, patch, patch)  # the 2 x 4 x 4 cube, with its two frames as channels
        self.norm = nn.LayerNorm(dim)
        self.down = nn.Sequential(GlobeConv(dim, design.wrap, stride=2), Residual(dim, design.wrap))
        self.blocks = nn.ModuleList(
            Block([SwinV2Layer(design, shape, shifted=i % 2 == 1)], drop_path)
            for i, drop_path in enumerate(np.linspace(0, design.drop_path, depth).tolist())
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(2 * dim, dim, 2, 2), Residual(dim, design.wrap))
        self.head = nn.ConvTranspose2d(dim, outputs, patch, patch)  # a linear map from a token to its patch

    def forward(self, maps: Tensor, noise: Tensor | None = None) -> Tensor:  # (B, inputs, H, W)
        padded = torch.cat([maps, maps[..., : self.padding]], -1) if self.padding else maps
        tokens = self.norm(self.embed(padded).permute(0, 2, 3, 1))  # (B, h, w, D)
        x = skip = on_tokens(self.down, tokens).float()  # (B, h/2, w/2, D); half precision would not last 96 additions
        for block in self.blocks:
            x = block(x, noise)
        x = on_tokens(self.up, torch.cat([x, skip], -1))[:, : tokens.size(1), : tokens.size(2)]  # (B, h, w, D)
        change = self.head(x.permute(0, 3, 1, 2))[..., : maps.size(-1)]
        return F.interpolate(change.float(), maps.shape[2:], mode="bilinear")


BACKBONES: dict[str, Any] = {"otter": Otter, "fuxi": FuXi}


# ---- The forecaster


class Clock(nn.Module):
    """The time features, as `size` maps.

    "fourier" is the Otter paper's: sines and cosines with 16 periods from 3 hours to a year, none of which is a
    day. "solar" is the local solar time at 24 and 12 hours, the season, and the height of the sun.
    With less than a year of training data, slow features such as the season cannot be learnt, so they are constant.
    """

    def __init__(self, design: Design, grid: Grid) -> None:
        super().__init__()
        self.design, self.size, self.shape = design, dict(fourier=32, solar=7, none=0)[design.clock], grid.shape
        self.lat, self.lon = constant(np.deg2rad(grid.lat)[:, None]), constant(np.deg2rad(grid.lon))
        self.periods = log_spaced(3, 8760, self.size // 2, design.published)  # float64, so it stays on the CPU

    def forward(self, time: Tensor) -> Tensor:  # (B,) to (B, size, H, W)
        device, time = time.device, time.to(hardware.float64_device(time.device))
        held, longest = torch.full_like(time, self.design.held_at), self.design.longest_wave
        if self.design.clock != "solar":
            periods = hardware.upload(self.periods, time.device)
            elapsed = torch.where(periods > longest, held[:, None], time[:, None]) - int(hours("1979"))
            return fourier(elapsed, periods).to(device)[..., None, None].expand(-1, -1, *self.shape)
        day = 2 * math.pi * (time.double() / 24 % 1).float().to(device)[:, None, None]
        date = held if longest < YEAR else time
        year = 2 * math.pi * (date.double() / YEAR % 1).float().to(device)[:, None, None]
        local, tilt = day + self.lon, -0.409 * torch.cos(year + 0.172)  # from midnight; the solstice is 10 days early
        daily = [self.lat.cos() * wave(k * local) for k in (1, 2) for wave in (torch.sin, torch.cos)]
        sun = self.lat.sin() * tilt.sin() - self.lat.cos() * tilt.cos() * local.cos()  # cosine of the zenith angle
        return torch.stack(torch.broadcast_tensors(*daily, year.sin(), year.cos(), sun.clamp(min=0)), 1)


class Forecaster(nn.Module):
    """Normalises, steps and rolls out."""

    record: Record  # how it was trained
    path = identity = ""  # the checkpoint that it was loaded from, and a digest of the weights there

    def __init__(self, design: Design, grid: Grid, channels: Sequence[Channel], statics: Sequence[Channel]) -> None:
        super().__init__()
        if min(grid.shape) < 2 * design.patch:
            raise UserError(f"--patch {design.patch} is too large for a {grid} grid")
        backbone = BACKBONES[design.arch]
        self.grid, self.channels, self.statics, self.history = grid, list(channels), list(statics), backbone.history
        maps, outputs = len(channels) + len(statics), design.frames * len(channels)
        self.clock = Clock(design, grid)
        self.backbone: Backbone = backbone(design, grid, backbone.history * maps + self.clock.size, outputs)
        if design.scaled_head:  # a new model is persistence
            for weight in self.backbone.head.parameters():
                nn.init.zeros_(weight)
        self.design = self.backbone.design
        self.mean = nn.Buffer(torch.zeros(maps, 1, 1))  # of the channels, then of the static fields
        self.std = nn.Buffer(torch.ones(maps, 1, 1))
        self.change = nn.Buffer(torch.ones(outputs, 1, 1))  # the size of each channel's change in 6 hours, in 12, ...
        self.static = nn.Buffer(torch.zeros(len(statics), *grid.shape))
        self.holes = nn.Buffer(torch.zeros(len(channels), *grid.shape, dtype=torch.bool)) if design.masked else None
        self.inputs = [channel for channel in channels if channel.name not in design.output_only]
        self.is_input = constant(np.array([channel in self.inputs for channel in channels])[:, None, None])
        self.varies = constant(np.array([str(channel) not in design.unchanging for channel in channels])[:, None, None])
        self.noisy = design.noise > 0  # an ensemble student trains without its noise at first
        self.precision = torch.float32  # of the backbone's products, except those that are in 8 bits

    @property
    def scale(self) -> Tensor:
        """The predicted channels' standard deviations, as (C, 1, 1)."""
        return self.std[: len(self.channels)]

    @property
    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    @property
    def device(self) -> torch.device:
        return self.std.device

    @property
    def tokens(self) -> list[int]:
        """The number of tokens in each layer."""
        return [math.prod(module.shape) for module in self.modules() if isinstance(module, Windows)]

    @property
    def int8_layers(self) -> list[int8.Linear]:
        return [module for module in self.modules() if isinstance(module, int8.Linear) and module.rows is not None]

    @property
    def precision_name(self) -> str:
        return "int8 and " * bool(self.int8_layers) + hardware.precision_name(self.precision)

    def passes(self, steps: int) -> int:
        """The forward passes in a rollout of so many 6-hour steps."""
        return math.ceil(steps / self.design.frames)

    def size(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def train(self, mode: bool = True) -> "Forecaster":
        super().train(mode)
        self.backbone.train(mode or self.design.dropout_ensemble)  # without its dropout, that has a cold bias
        return self

    def forward(self, time: Tensor, noise: Tensor | None, *frames: Tensor) -> Tensor:
        """The next K frames, (B, K, C, H, W), from `history` frames of (B, C, H, W). The last is at `time` (B,)."""
        if self.design.output_only:  # those channels are always at their mean, so their change is their amount
            frames = tuple(frame.where(self.is_input, self.mean[: len(self.channels)]) for frame in frames)
        typical = self.change.view(self.design.frames, -1, 1, 1)  # (K, C, 1, 1)
        static = self.static.expand(len(time), -1, -1, -1)
        inputs = [(torch.cat([frame, static], 1) - self.mean) / self.std for frame in frames]  # (B, C + S, H, W)
        if self.design.tendencies:  # each older frame is replaced by the change from it to the next
            for maps, (older, newer) in zip(inputs, itertools.pairwise(frames), strict=False):
                maps[:, : len(self.channels)] = (newer - older) / typical[0]
        clock = self.clock(time if self.design.published else time + STEP)  # the paper has the target's time
        stacked = torch.cat([*inputs, clock], 1)  # (B, inputs, H, W)
        if self.design.masked:  # a hole gets its channel's mean
            stacked = stacked.nan_to_num()
        half = self.precision != torch.float32
        with torch.autocast(time.device.type, self.precision, cache_enabled=False) if half else nullcontext():
            change = self.backbone(stacked, noise)  # (B, K x C, H, W)
        if self.design.scaled_head:  # an output of 1 is a typical change over that lead
            unit = typical
        else:  # as in the paper, it is one standard deviation at 6 hours; later frames' units grow as the change does
            unit = self.scale * (typical / typical[0])
        return frames[-1][:, None] + change.float().unflatten(1, typical.shape[:2]) * (unit * self.varies)

    def rollout(
        self, past: Tensor, time: Tensor, steps: int, seeds: Sequence[int] = (), recompute: bool | None = None
    ) -> Iterator[Tensor]:
        """Yield `steps` frames of (B, C, H, W) that follow `past` (B, T, C, H, W), whose last frame is at `time`.

        An ensemble's noise comes from a seed for each sample, or else from torch's generator. With `recompute`, the
        default in training, the backward pass runs each forward pass again, and so holds the activations of only one.
        """
        if recompute is None:
            recompute = self.training and self.passes(steps) > 1
        generators = [torch.Generator().manual_seed(seed) for seed in seeds] or [torch.default_generator] * len(past)
        frames = list(past[:, -self.history :].unbind(1))
        for step in range(0, steps, self.design.frames):
            inputs = time + STEP * step, self.draw_noise(generators), *frames
            output = checkpoint(self, *inputs, use_reentrant=False) if recompute else self(*inputs)
            new = [frame.clone() for frame in output.unbind(1)]
            frames = [*frames, *new][-self.history :]
            del inputs, output  # so a member that waits for the others holds only its latest frames
            yield from new[: steps - step]

    def draw_noise(self, generators: Sequence[torch.Generator]) -> Tensor | None:
        """An ensemble's (B, noise) for one forward pass."""
        if not self.noisy:
            return None
        noise = torch.stack([torch.randn(self.design.noise, generator=generator) for generator in generators])
        return hardware.upload(noise, self.device)

    def with_holes(self, frames: Tensor) -> Tensor:
        return frames if self.holes is None else frames.masked_fill(self.holes, torch.nan)

    def bounds(self) -> Tensor:
        """The lowest and the highest value of a forecast, as (2, C, 1, 1). Most channels have no limit."""
        learnt = {name: (low, high) for name, low, high in self.design.bounds}
        pairs = torch.tensor([learnt.get(channel.name) or natural_bounds(channel) for channel in self.channels])
        return hardware.upload(pairs.T, self.device)[..., None, None]

    def place(self, device: torch.device, precision: Precision = None, from_file: bool = False) -> "Forecaster":
        """Like `to`, but only the weights of products take the precision, and int8 is only for those in the blocks.

        `from_file` takes less memory: each large weight is read alone, and let go once it is rounded.
        """
        in_8_bits, done = hardware.precision_name(precision) == "int8", self.int8_layers
        if done and precision and not in_8_bits:
            raise UserError(f"this model's weights are rounded to int8; load it again to run it in {precision}")
        self.precision = self.design.precision_on(device, precision)
        for name, module in self.named_modules():
            if isinstance(module, hardware.PRODUCTS) and module not in done:
                to_round = module if in_8_bits and isinstance(module, int8.Linear) else None
                if from_file and (to_round or self.precision != torch.float32):
                    self.reread(f"{name}.weight")
                if to_round:
                    to_round.to(device).round(self.training)
                else:
                    module.to(device, self.precision)
        return self.to(device)

    def reread(self, name: str) -> None:
        """Map a large weight from the checkpoint on its own, so that its memory is freed with it."""
        if (weight := self.get_parameter(name)).numel() > 2**22:
            saved = read_checkpoint(self.path, verify=False)
            if saved["identity"] == self.identity:  # a live run may have saved since
                weight.data = saved["weights"][name]

    def shallow_copy(self) -> "Forecaster":
        """A copy that shares the weights' memory, and can be placed without changing this one."""
        shared = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in self.parameters()}
        return copy.deepcopy(self, shared)

    def maybe_compile(self, asked: bool | None, passes: float, batch: int) -> bool:
        """Compile if asked or, by default, if that saves over a minute in so many passes. Returns whether it did."""
        if asked is None:  # a layer saves seconds of memory traffic or, if it is small, of kernel launches
            per_value = 1e-8 / torch.get_num_threads() if self.device.type == "cpu" else 4e-11
            saving = sum(max(per_value * batch * tokens * self.design.dim, 2e-4) for tokens in self.tokens)
            asked = (self.device.type == "cuda" or bool(self.int8_layers)) and passes * saving > 60
        if not (asked and hardware.can_compile(self.device)):
            return False
        self.compile_layers()
        return True

    def compile_layers(self, **options: Any) -> None:
        """Layers of one shape share their code, and drop path stays outside it."""
        hardware.configure_compiler()
        for block in self.blocks:
            for layer in block.layers:
                layer.compile(dynamic=False, **options)


# ---- Ensemble members


def roll_members(
    model: Forecaster, past: Tensor, time: Tensor, steps: int, seeds: Sequence[int] = ()
) -> Iterator[Tensor]:
    """`rollout`, but where dropout makes the members, each runs alone: drop path skips a layer for a whole batch."""
    if not model.design.dropout_ensemble:
        yield from model.rollout(past, time, steps, seeds)
        return
    members = [model.rollout(past[i, None], time[i, None], steps) for i in range(len(past))]
    for step in range(steps):
        frames = []
        for i, member in enumerate(members):
            with hardware.seeded(seed_from(seeds[i], step), past.device) if seeds else nullcontext():
                frames.append(next(member))
        yield torch.cat(frames)


def pass_bytes(model: Forecaster) -> int:
    """An estimate of the memory that one member takes during a forward pass."""
    design, points = model.design, math.prod(model.grid.shape)
    maps = model.backbone.embed.in_channels + design.frames * len(model.channels)
    features = design.dim * (16 * max(model.tokens, default=0) + 6 * points // design.patch**2)
    return 3 * 4 * points * maps + features * model.precision.itemsize


def members_at_once(model: Forecaster) -> int:
    return 1 if model.design.dropout_ensemble else max(1, min(MEMBERS_AT_ONCE, BYTES_AT_ONCE // pass_bytes(model)))


def forecast_members(
    model: Forecaster, past: Tensor, starts: np.ndarray, steps: int, members: int, seed: int
) -> Iterator[Tensor]:
    """The forecast that is written and scored: (B, members, C, H, W) at each step, with its holes and its bounds.

    A member depends on the seed, its start and its number, and not on the others.
    """
    past, (low, high), groups = model.with_holes(past), model.bounds(), []
    for first in range(0, members, at_once := members_at_once(model)):
        numbers = range(first, min(first + at_once, members))
        seeds = [seed_from(seed, int(start) % 2**32, number) for start in starts for number in numbers]
        time = torch.tensor(starts.repeat(len(numbers)), device=past.device)
        copies = past[:, None].expand(-1, len(numbers), *past.shape[1:]).flatten(0, 1)
        groups.append(roll_members(model, copies, time, steps, seeds))
    for _ in range(steps):
        frames = torch.cat([next(group).unflatten(0, (len(past), -1)) for group in groups], 1)
        yield model.with_holes(frames).clamp_(low, high)


def ensemble_size(models: Iterable[Forecaster], asked: int | None) -> int:
    if any(model.design.is_ensemble for model in models):
        return asked or 8
    if asked and asked > 1:
        raise UserError("--members needs an ensemble model; make one with train.py --init-from RUN --ensemble 2")
    return 1


def check_members_fit(models: list[Forecaster], members: int, starts: int, advice: str, scored: bool = False) -> None:
    """Refuse an ensemble that may not fit on the models' device. A test holds this estimate to what is measured."""
    if members == 1:
        return
    need = 0
    for model in models:
        count, frame = members if model.design.is_ensemble else 1, 4 * len(model.channels) * math.prod(model.grid.shape)
        waiting = count * frame * (max(model.history, model.design.frames) + (10 if scored else 4))
        running = min(count, members_at_once(model)) * pass_bytes(model)
        need += sum(weight.nbytes for weight in model.parameters()) + starts * (waiting + running)
    hardware.check_fits(need, models[0].device, f"{members:,} members", advice)


# ---- Checkpoints


@torch.no_grad()
def probe(model: Forecaster) -> list[float]:
    """Some outputs that tell what today's code computes for this model. Its checkpoint keeps them, to compare.

    They come from a narrow copy with fixed random weights and inputs, in float32 on the CPU. So they take little time
    at any size, and do not depend on the device or the precision. The list is empty if that copy cannot run.
    """

    def fixed(name: str, *shape: int) -> Tensor:  # numpy promises that RandomState's numbers will never change
        return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)).float()

    design = replace(model.design, dim=64, heads=4) if model.design.dim > 64 else model.design
    no_onednn = torch.backends.mkldnn.flags(False, allow_tf32=None)  # which a user may have set to round float32
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False), no_onednn, torch.random.fork_rng([]):
            narrow = Forecaster(design, model.grid, model.channels, model.statics)
            narrow.backbone.eval()
            for name, weight in narrow.state_dict(keep_vars=True).items():
                values = fixed(name, weight.numel()).view_as(weight)
                if isinstance(weight, nn.Parameter):  # scaled, so that each layer matters and none saturates
                    weight.copy_(values * math.sqrt(3 / max(3, math.prod(weight.shape[1:]))))
                else:  # a statistic, which must be positive
                    weight.copy_(1 + values / 2)
            shape, (rows, columns) = (model.history, 1, len(model.channels)), model.grid.shape
            frames = fixed("rows", *shape, rows, 1) + fixed("columns", *shape, 1, columns)  # (T, 1, C, H, W)
            torch.default_generator.manual_seed(0)  # for a fork that draws numbers as it runs
            output = narrow(torch.tensor(hours(["1979-02-01T06"])), fixed("noise", 1, design.noise), *frames)
    except Exception as error:  # such as a fork's kernel for GPUs alone, which must not stop a save
        print(f"changes to this model's code cannot be detected, as a copy fails on the CPU: {first_line(error)}")
        return []
    return output.flatten()[np.random.RandomState(0).randint(output.numel(), size=256)].nan_to_num(0, 0, 0).tolist()


def save(model: Forecaster, path: Path, private: bool = False, **extra: Any) -> None:
    """Write plain values and tensors, which `torch.load(weights_only=True)` reads. Whole paths only if `private`."""
    contents = dict(
        format=CHECKPOINT_FORMAT,
        design=asdict(model.design),
        channels=[channel._asdict() for channel in model.channels],
        statics=[channel._asdict() for channel in model.statics],
        latitude=model.grid.lat.tolist(),
        longitude=model.grid.lon.tolist(),
        info=(model.record if private else model.record.shareable()).to_plain(),
        weights=model.state_dict(),
        at_default=at_default(model.design, model.record),  # code that lacks these fields may ignore them
        probe=probe(model),
    )
    with atomic(path) as partial:
        torch.save(contents | extra, partial)


def load(path: str | Path, allow_changed_code: bool = False) -> Forecaster:
    """A saved forecaster, on the CPU and in evaluation mode. It is refused if the code no longer gives its output."""
    saved = read_checkpoint(path)
    design = Design(**known_fields(Design, saved["design"], saved, path))
    if design.arch not in BACKBONES:
        raise UserError(f"{path} has --arch {design.arch}, from a newer release or a fork; update nanoOtter")
    grid = Grid(np.array(saved["latitude"]), np.array(saved["longitude"]))
    channels, statics = ([Channel(**channel) for channel in saved[key]] for key in ("channels", "statics"))
    if "probe" not in saved:  # before 0.4.0, a channel that never changed was given a typical change of exactly 1
        changes = zip(channels, saved["weights"]["change"].flatten().tolist(), strict=False)
        design = replace(design, unchanging=tuple(str(channel) for channel, change in changes if change == 1))
    with hardware.SkipInit():
        model = Forecaster(design, grid, channels, statics)
    try:
        model.load_state_dict(saved["weights"], assign=True)
    except RuntimeError as error:
        raise UserError(f"the weights of {path} do not fit today's model.py; {runs.own_code_advice(path)}") from error
    model.record, model.path, model.identity = Record.from_plain(saved["info"]), abspath(path), saved["identity"]
    for name in saved["design"].keys() - vars(design).keys():  # a fork's field, at its default, and so its flag
        model.record.settings.pop(name, None)
    then = saved.get("probe")  # checkpoints before 0.4.0 have none
    if then and not np.allclose(probe(model) or np.nan, then, rtol=0, atol=1e-4 * np.abs(then).max()):
        changed = f"the model's code has changed since {path} was saved, and now gives other forecasts"
        if not allow_changed_code:
            raise UserError(f"{changed}; {runs.own_code_advice(path)}")
        print(changed)
    return model.eval()
