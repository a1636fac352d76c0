"""The tests. Each holds a part to something independent of it: a plain loop, torch, xarray or arithmetic.

Those of users' files stand beside formats/, those of other subjects in tests/, and the helpers in
support/testing.py. Those that need real ERA5 look for it in $OTTER_TEST_DATA, and skip without it.
"""

import ast
import csv
import graphlib
import itertools
import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from torch.utils.flop_counter import FlopCounterMode

import data
import distill
import evaluate
import forecast
import model
import plot
import train
from data import Store
from formats.scores import comparison, read_reference
from model import Design, Forecaster
from muon import Muon, orthogonalise
from support import cli, drawing, files, hardware, lineage, results, toy
from support.climatology import Climatology
from support.errors import UserError
from support.grids import REGIONS, Grid, harmonics
from support.periods import Period, Periods, dates, hours, split
from support.stats import differences, fair_crps
from support.testing import (
    CPU,
    GRID,
    HERE,
    MSL,
    RAIN,
    SST,
    T2M,
    TINY,
    Z,
    as_frames,
    as_grib,
    convert,
    csv_scores,
    curve,
    drawn,
    everything,
    log,
    new_cds,
    run,
    same_weights,
    spawn,
    store_bytes,
    store_of_values,
    weather,
    weights,
    wet_weather,
    write_files,
)
from support.variables import Channel


def small(grid=GRID, channels=2, **changes):
    design = replace(Design(dim=16, heads=2, depths=(1, 1, 1, 1, 1), dropout=0, drop_path=0), **changes)
    return Forecaster(design, grid, [Channel(f"c{i}", None, "1") for i in range(channels)], [])


def step_once(net, past=None):
    past = torch.randn(2, net.history, len(net.channels), *net.grid.shape) if past is None else past
    return next(net.rollout(past, torch.full((len(past),), 400_000, device=past.device), 1))


# ---- The model


def full_size(design, grid, channels, statics):
    maps = [Channel(str(i), None, "") for i in range(channels + statics)]
    with torch.device("meta"):
        return Forecaster(design, grid, maps[:channels], maps[channels:]).to("meta")


@pytest.mark.parametrize(
    ("dim", "depths", "count", "teraflops"),
    [
        (2304, (1, 4, 1, 4, 1), 1_515_159_634, 8.06),
        (1536, (2, 8, 4, 8, 2), 1_411_639_378, 7.13),
        (1280, (3, 12, 8, 12, 3), 1_544_435_794, 7.52),
        (2304, (1, 3, 4, 3, 1), 1_642_613_842, 7.47),
        (256, (1, 4, 1, 4, 1), 20_898_898, 0.129),
    ],
)
def test_size_and_cost_equal_the_released_networks(dim, depths, count, teraflops):
    net = full_size(Design(dim=dim, depths=depths), Grid.regular(240, 121), 82, 5).eval()
    assert net.size() == count
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        step_once(net, torch.zeros(1, 4, 82, 121, 240, device="meta"))
    assert counter.get_total_flops() / 1e12 == pytest.approx(teraflops, rel=0.02)


@pytest.mark.parametrize(("blocks", "count"), [(48, 1490e6), (6, 300e6)])
def test_fuxi_at_full_size(blocks, count):
    flags = {key: value for key, value in model.FuXi.defaults.items() if hasattr(Design, key)} | dict(depths=(blocks,))
    net = full_size(Design(arch="fuxi", **flags), Grid.regular(1440, 721), 70, 0)
    assert net.size() == pytest.approx(count, rel=0.01)
    assert step_once(net, torch.zeros(1, 2, 70, 721, 1440, device="meta")).shape == (1, 70, 721, 1440)


@pytest.mark.parametrize(
    ("columns", "rows", "patch", "kernel", "window"),
    [(240, 121, 2, (3, 2), 15), (240, 121, 1, (2, 1), 15), (144, 73, 2, (3, 2), 9), (64, 32, 2, (2, 2), 4)],
)
def test_kernel_and_window_follow_from_the_grid(columns, rows, patch, kernel, window):
    net = full_size(Design(dim=64, patch=patch), Grid.regular(columns, rows), 1, 0)
    assert (net.backbone.embed.kernel_size, net.design.window) == (kernel, window)


@pytest.mark.parametrize("shape", [(18, 9), (45, 23), (50, 26), (12, 8)])
@pytest.mark.parametrize(
    "changes", [{}, dict(patch=1, window=5), dict(patch=3, mask_poles=True), dict(arch="fuxi", depths=(2,))]
)
def test_any_global_grid(shape, changes):
    forecast = step_once(small(Grid.regular(*shape), **changes))
    assert forecast.shape == (2, 2, shape[1], shape[0]) and forecast.isfinite().all()


def window_of(i, j, shape, window, shifted, mask_poles):
    """The tokens that (i, j) attends to, as (row, column, row in the window, column in it); and its own place."""
    shift = window // 2 * shifted
    r, c = (i - shift) % shape[0], (j - shift) % shape[1]
    top, left = r - r % window + shift, c - c % window + shift
    cells = [
        ((top + a) % shape[0], (left + b) % shape[1], a, b)
        for a, b in np.ndindex(window, window)
        if not mask_poles or (top + a) // shape[0] == (r + shift) // shape[0]
    ]
    return cells, (r % window, c % window)


def turned(x, place):
    """RoPE on one head's vector, a pair at a time."""
    quarter, out = len(x) // 4, x.clone()
    for pair in range(2 * quarter):
        angle = place[pair // quarter] * 10000 ** (-(pair % quarter) / quarter)
        a, b = x[2 * pair], x[2 * pair + 1]
        out[2 * pair], out[2 * pair + 1] = (
            a * math.cos(angle) - b * math.sin(angle),
            a * math.sin(angle) + b * math.cos(angle),
        )
    return out


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize(
    ("shape", "shifted", "mask"),
    [((3, 6), False, False), ((6, 3), True, False), ((6, 3), True, True), ((4, 5), True, True)],
)
@torch.no_grad()
def test_windowed_attention_equals_a_plain_loop(cosine, shape, shifted, mask):
    kind = model.CosineAttention if cosine else model.Attention
    attention = kind(Design(dim=16, heads=2, dropout=0), model.Windows(shape, 3, shifted, mask))
    if cosine:
        attention.log_scale.copy_(torch.tensor([7.0, 1000.0]).log().view(2, 1, 1))  # the second is capped at 100
    x = torch.randn(2, *shape, 16)
    q, k, v = attention.qkv(x[1]).view(*shape, 3, 2, 8).unbind(2)
    expected = torch.zeros(*shape, 2, 8)
    for i, j, head in np.ndindex(*shape, 2):
        cells, own = window_of(i, j, shape, 3, shifted, mask)
        logits = []
        for r, c, *place in cells:
            if cosine:
                offset = (torch.tensor(own) - torch.tensor(place)) * 8 / 2
                bias = 16 * attention.bias(offset.sign() * (1 + offset.abs()).log2() / 3).sigmoid()[head]
                logits.append(F.cosine_similarity(q[i, j, head], k[r, c, head], 0) * (7, 100)[head] + bias)
            else:
                logits.append(turned(q[i, j, head], own) @ turned(k[r, c, head], place) / math.sqrt(8))
        expected[i, j, head] = torch.stack(logits).softmax(0) @ torch.stack([v[r, c, head] for r, c, *_ in cells])
    assert torch.allclose(attention(x)[1], attention.out(expected.flatten(2)), atol=1e-4)


@pytest.mark.parametrize("compiling", [False, True])
def test_rope_depends_on_offsets_only(compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    places = np.indices((4, 4)).reshape(2, -1).T
    q, k = torch.randn(2, 16)
    turned_q, turned_k = (model.Rope(places, 16)(x.repeat(16, 1, 1))[:, 0] for x in (q, k))
    assert torch.allclose(turned_q[6], turned(q, (1, 2)), atol=1e-6)
    by_offset = {}
    for a, b in np.ndindex(16, 16):
        product = (turned_q[a] @ turned_k[b]).item()
        assert by_offset.setdefault(tuple(places[a] - places[b]), product) == pytest.approx(product, abs=1e-4)
    assert len({round(product, 4) for product in by_offset.values()}) == 49


def test_harmonics_are_orthonormal():
    mu, quadrature = np.polynomial.legendre.leggauss(32)
    y = harmonics(np.rad2deg(np.arcsin(mu)), np.arange(64) * 360 / 64)
    weighted = (y * quadrature[:, None, None] * 2 * np.pi / 64).reshape(-1, 441)
    assert np.allclose(weighted.T @ y.reshape(-1, 441), np.eye(441), atol=1e-10)


def test_time_features_keep_their_phase_after_forty_years():
    elapsed = 400_007
    maps = model.Clock(Design(), GRID)(torch.tensor([int(hours("1979")) + elapsed]))
    phases = [2 * math.pi * elapsed / (3 * 2920 ** (i / 15)) for i in range(16)]
    assert np.allclose(maps[0, :, 3, 5], [*map(math.sin, phases), *map(math.cos, phases)], atol=1e-6)


@pytest.mark.parametrize(
    ("when", "lat", "lon"), [("2020-06-21T12", 23, 0), ("1985-12-21T06", -23, 90), ("2021-03-21T18", 0, 270)]
)
def test_solar_clock_puts_the_sun_where_the_almanac_does(when, lat, lon):
    grid = Grid.regular(360, 181)
    now, tomorrow = model.Clock(Design(clock="solar"), grid)(int(hours(when)) + torch.tensor([0, 24]))
    row, column = np.unravel_index(now[-1].argmax().item(), grid.shape)
    assert abs(grid.lat[row] - lat) <= 1 and grid.lon[column] == lon
    assert torch.equal(now[:4], tomorrow[:4])


def test_dropout_drops_its_share_and_keeps_the_mean():
    out = model.Dropout(0.1)(torch.ones(250_001, 4))
    assert out.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (out == 0).float().mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.003)


def test_drop_path_skips_whole_layers_and_scales_the_rest():
    gains = []

    class Layer(torch.nn.Module):
        def forward(self, x, gain, noise):
            gains.append(gain.item())
            return x

    block = model.Block([Layer(), Layer()], drop_path=0.25)
    for _ in range(1000):
        block(torch.zeros(1), None)
    assert len(gains) == pytest.approx(1500, abs=60) and gains == pytest.approx([4 / 3] * len(gains))
    gains.clear()
    block.eval()(torch.zeros(1), None)
    assert gains == [1, 1]


@torch.no_grad()
def test_rollout_feeds_its_forecasts_back_and_advances_the_time():
    net, past, now = small(), torch.randn(1, 4, 2, 17, 32), torch.tensor([600])
    first, second = net.rollout(past, now, 2)
    assert torch.equal(second, net(now + 6, None, *past[:, 1:].unbind(1), first)[:, 0])


@pytest.mark.parametrize("changes", [{}, dict(arch="fuxi", depths=(2,), clock="solar")])
@pytest.mark.parametrize("frames", [2, 3, 5])
@torch.no_grad()
def test_a_pass_gives_several_frames_and_the_next_goes_on_from_the_last(frames, changes):
    net, past, now = small(frames=frames, **changes), torch.randn(1, 4, 2, 17, 32), torch.tensor([600])
    known = past
    for i in range(0, 7, frames):
        known = torch.cat([known, net(now + 6 * i, None, *known[:, -net.history :].unbind(1))], 1)
    with distill.watching([net.backbone]) as passes:
        assert torch.equal(torch.stack(list(net.rollout(past, now, 7)), 1), known[:, 4:11])
    assert len(passes) == net.passes(7) == {2: 4, 3: 3, 5: 2}[frames]


@pytest.mark.parametrize(("scaled", "expected"), [(True, [[1, 4], [6, 16]]), (False, [[10, 20], [60, 80]])])
@torch.no_grad()
def test_each_frame_is_a_change_from_the_latest_input_in_its_leads_units(scaled, expected):
    net, past = small(frames=2, scaled_head=scaled), torch.randn(1, 4, 2, 17, 32)
    net.std.fill_(10), net.change.view(-1).copy_(torch.tensor([1, 2, 2, 4]))
    net.backbone.head.weight.zero_(), net.backbone.head.bias.copy_(torch.tensor([1, 2, 3, 4]))
    changes = torch.cat(list(net.rollout(past, torch.tensor([0]), 2))) - past[0, -1]
    assert torch.allclose(changes, torch.tensor(expected).float()[..., None, None], atol=1e-4)


@torch.no_grad()
def test_bfloat16_keeps_a_small_change_to_a_large_field():
    net = small().place(torch.device("cpu"), "bfloat16")
    net.mean.fill_(54000), net.std.fill_(3000), net.backbone.head.weight.zero_(), net.backbone.head.bias.fill_(2**-10)
    past = 54000 + 3000 * torch.randn(1, 4, 2, 17, 32)
    assert torch.allclose(step_once(net, past) - past[:, -1], torch.tensor(3000 * 2**-10), atol=0.01)


def test_tendencies_are_the_changes_between_frames_in_their_own_units():
    net = small(tendencies=True, clock="none")
    net.change.fill_(0.5)
    with distill.watching([net.backbone], inputs=True) as seen:
        step_once(net, torch.tensor([1.0, 2, 4, 7]).view(1, 4, 1, 1, 1).expand(1, 4, 2, 17, 32))
    assert seen[0][0, :, 0, 0].tolist() == [2, 2, 4, 4, 6, 6, 7, 7]


def test_a_new_scaled_head_is_persistence():
    past = torch.randn(1, 4, 2, 17, 32)
    assert torch.equal(step_once(small(scaled_head=True), past), past[:, -1])


def test_checkpoint_describes_itself(trained, store):
    saved = torch.load(trained / "model.pt", weights_only=True)
    assert (saved["format"], saved["design"]["dim"], saved["latitude"]) == (2, 16, GRID.lat.tolist())
    assert saved["channels"][0] == dict(name=Z, level=500, units="m2 s-2")
    assert saved["info"]["periods"]["test"] == "2001-01-28T00:2001-01-30T18"
    assert np.array_equal(saved["weights"]["static"], store.static)
    torch.save(saved | dict(format=3), "newer.pt")
    Path("cut.pt").write_bytes((trained / "model.pt").read_bytes()[:5000])
    torch.save(saved | dict(design=saved["design"] | dict(experts=8)), "new-design.pt")
    torch.save(saved | dict(design=saved["design"] | dict(arch="graph")), "new-backbone.pt")
    torch.save(saved | dict(info=saved["info"] | dict(mood=1)), "new-record.pt")
    torch.save(torch.zeros(3), "other.pt")
    for name, cause in (
        ("newer.pt", "format 3"),
        ("new-design.pt", "experts.*update nanoOtter"),
        ("new-backbone.pt", "graph.*update nanoOtter"),
        ("new-record.pt", "mood.*update nanoOtter"),
        ("cut.pt", "damaged"),
        ("other.pt", "damaged"),
        ("none", "no checkpoint"),
    ):
        with pytest.raises(UserError, match=cause):
            model.load(name)


# ---- What earlier releases wrote


@pytest.fixture
def released(version, real, monkeypatch):
    """A writable copy of the samples of a format, as the working folder."""
    shutil.copytree(real / f"format-{version}", "released", copy_function=shutil.copyfile)
    for folder, _, _ in os.walk("released"):
        os.chmod(folder, 0o755)
    monkeypatch.chdir("released")


def assert_forecasts_as_expected(folder, expected):
    members, expected = "--members 2" if folder == "ensemble" else "", xr.load_dataset(f"expected/{expected}.nc")
    start = expected.time.values[0].astype("datetime64[h]")
    run(forecast, folder, f"store --start {start} --lead-hours 12 --out made.nc", members, CPU)
    made = xr.load_dataset("made.nc")
    for name, values in expected.items():
        np.testing.assert_allclose(made[name], values, rtol=0, atol=1e-3 * values.std().item(), strict=True)


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in ("paper", "tuned", "fuxi", "ensemble", "student")]
    + [(2, name) for name in ("holes", "ensemble", "student")],
)
def test_a_released_run_forecasts_as_it_did_and_has_children(name, released):
    assert_forecasts_as_expected(name, name)
    run(evaluate, name, "--lead-hours 6")
    for child, flags in ("child", ""), ("converted", "--frames 2"):
        run(train, "--init-from", name, flags, "--steps 1 --out", child)
        assert log(child)[-1]["skipped"] == "0"
    if name != "ensemble":
        run(distill, "--teacher", name, "--student-blocks 1 --out smaller")
        assert log("smaller")[-1]["skipped"] == "0"


@pytest.mark.parametrize("version", [2])
def test_a_released_import_forecasts_as_it_did(released, real):
    subprocess.run([sys.executable, real / "released/analysis.py", "analysis.nc"], check=True)
    run(forecast, "published analysis.nc --start 2020-07-01T00 --lead-hours 12 --at Lima=-12.05,-77.04 --out made.csv")
    made, expected = (csv.DictReader(Path(x).read_text().splitlines()) for x in ("made.csv", "expected/published.csv"))
    for ours, theirs in zip(made, expected, strict=True):
        assert float(ours["value"]) == pytest.approx(float(theirs["value"]), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_resumes(released):
    run(train, CPU, "--resume --out stopped")
    assert [row["step"] for row in log("stopped")] == list("12345678")
    assert_forecasts_as_expected("stopped", "finished")


# ---- Muon


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.06), (torch.float16, 0.06), (torch.float32, 0.06)])
def test_muon_equals_torch_muon(dtype, tolerance):
    start = [torch.randn(shape) for shape in [(48, 16), (16, 24), (16, 24), (16, 80), (80, 16)]]
    ours = [x.clone().requires_grad_() for x in [*start[:4], start[4].view(80, 4, 2, 2)]]
    theirs = [x.clone().requires_grad_() for x in [*start[0].chunk(3), *start[1:]]]
    optimisers = (
        Muon([dict(params=ours[:1], split=3), dict(params=ours[1:])], 0.1, 0.1, dtype=dtype),
        torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for step in range(4):
        grads = [None if (step, i) == (1, 2) else torch.randn_like(x) for i, x in enumerate(start)]
        for weight, grad in zip(ours + theirs, [*grads, *grads[0].chunk(3), *grads[1:]], strict=True):
            weight.grad = None if grad is None else grad.clone().view_as(weight)
        for optimiser in optimisers:
            optimiser.step()
    for first, a, b in zip(start, ours, [torch.cat(theirs[:3]), *theirs[3:]], strict=True):
        assert (a.flatten(1) - b).norm() < tolerance * (b - first * 0.99**4).norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.01), (torch.float16, 0.04)])
def test_gram_form_equals_the_iteration_on_singular_values_of_a_tiny_ill_conditioned_matrix(dtype, tolerance):
    x = 1e-7 * torch.linalg.qr(torch.randn(64, 64)).Q * torch.logspace(0, -5, 64) @ torch.randn(1, 64, 300)
    u, s, vt = torch.linalg.svd(x[0].double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    assert (orthogonalise(x, dtype) - u * s @ vt).norm() < tolerance * s.norm()


# ---- Training


def test_loss_equals_a_calculation_by_hand():
    channels = [Channel(Z, 250, ""), Channel(Z, 750, ""), Channel(T2M, None, ""), Channel(MSL, None, "")]
    net = Forecaster(Design(dim=16, heads=2), Grid.regular(4, 4), channels, [])
    net.std.copy_(torch.tensor([2.0, 4, 1, 10]).view(4, 1, 1))
    truth, wrong = torch.zeros(2, 2, 4, 4, 4)
    wrong[0, 0], wrong[0, 1], wrong[1, 3] = 2, -12, 20  # 1, 3 and 2 standard deviations, everywhere
    wrong[1, 2, 0] = 5  # in the cap south of 45 S only
    cap = (1 - math.sin(math.pi / 4)) / 2
    rmse = (0.25 * 1 + 0.75 * 3 + 5 * math.sqrt(cap) + 0.1 * 2) / 2
    assert train.Loss(net, "rmse", [])(wrong, truth).item() == pytest.approx(rmse, abs=1e-5)
    assert train.Loss(net, "rmse", ["msl=1", "Z=2"])(wrong, truth).item() == pytest.approx(
        rmse + (2.5 + 1.8) / 2, abs=1e-5
    )
    assert train.Loss(net, "l1", [])(wrong, truth).item() == pytest.approx((2.5 + 5 * cap + 0.2) / 2 / 2.1)
    assert train.Loss(net, "mse", [])(wrong, truth).item() == pytest.approx((0.25 + 6.75 + 25 * cap + 0.4) / 2 / 2.1)
    train.Loss(net, "rmse", [])(wrong.requires_grad_(), truth).backward()
    assert wrong.grad.isfinite().all()  # though half of the maps have no error at all


@pytest.mark.parametrize("members", [2, 8])
def test_fair_crps_equals_the_closed_form_for_a_gaussian(members):
    sigma, z = 2.0, 0.7
    exact = sigma * (z * math.erf(z / 2**0.5) + 2 * math.exp(-z * z / 2) / (2 * math.pi) ** 0.5 - math.pi**-0.5)
    assert fair_crps(sigma * (torch.randn(400_000, members) - z)).mean().item() == pytest.approx(exact, rel=0.01)


def test_schedule_and_curriculum():
    args = train.Settings(rollout=(4, 12))
    rates = [train.learning_rate(args, step, 75_500) for step in (0, 499, 38_000, 75_499)]
    assert rates == pytest.approx([4e-7, 2e-4, 1.01e-4, 2e-6], rel=1e-4)
    assert train.learning_rate(args, 4, 100) == pytest.approx(1e-4)  # the warm-up is a tenth of a short run
    args = replace(args, cooldown=0.4)
    assert [train.learning_rate(args, step, 5500) for step in (3500, 4500)] == pytest.approx([2e-4, 1.01e-4])
    assert [train.horizon(args, step, 18) for step in range(18)] == [n for n in range(4, 13) for _ in range(2)]


def test_later_frames_of_a_pass_weigh_less():
    net = small(frames=2)
    total = train.over_leads(net, lambda forecast, truth: forecast - truth, torch.tensor([3.0, 5, 9]), [1, 1, 1])
    assert total.item() == pytest.approx((2 + 4 / math.sqrt(2) + 8) / (2 + 1 / math.sqrt(2)))


def test_each_epoch_has_every_sample_once():
    order = list(itertools.islice(train.shuffled(np.arange(7), 0, skip=0), 21))
    assert all(sorted(order[i : i + 7]) == list(range(7)) for i in (0, 7, 14)) and order[:7] != order[7:14]
    assert list(itertools.islice(train.shuffled(np.arange(7), 0, skip=9), 12)) == order[9:]


def test_accumulation_equals_one_large_batch(store):
    for name, flags in dict(large="--batch-size 6", parts="--batch-size 2 --accum 3").items():
        run(train, TINY, CPU, flags, "--steps 3 --dropout 0 --drop-path 0 --out", name, "--data", store.path)
    for a, b in zip(log("large"), log("parts"), strict=True):
        assert [float(a[key]) for key in ("loss", "grad_norm")] == pytest.approx(
            [float(b["loss"]), float(b["grad_norm"])], rel=1e-3
        )


ABLATIONS = {
    "--dim 32": dict(dim=32),
    "--depths 1 2 3": dict(depths=(1, 2, 3, 2, 1)),
    "--window 3": dict(window=3),
    "--patch 1": dict(patch=1),
    "--ffn gelu": dict(ffn="gelu"),
    "--mask-poles": dict(mask_poles=True),
    "--position harmonics": dict(position="harmonics"),
    "--no-rope": dict(rope=False),
    "--dropout 0.2": dict(dropout=0.2),
    "--drop-path 0.2": dict(drop_path=0.2),
    "--clock solar": dict(clock="solar"),
    "--scaled-head": dict(scaled_head=True),
    "--tendencies": dict(tendencies=True),
    "--qk-norm": dict(qk_norm=True),
    "--frames 3": dict(frames=3),
    "--weight-decay 0.15": {},
    "--optimizer adamw": {},
    "--optimizer muon-all": {},
}


@pytest.mark.parametrize("flag", ABLATIONS)
def test_ablation_flag_changes_the_result_and_only_its_part_of_the_design(flag, store, base_run):
    run(train, TINY, CPU, flag, "--steps 3 --out run --data", store.path)
    assert model.load("run").design == replace(model.load(base_run).design, **ABLATIONS[flag])
    loss, base_loss = (float(log(folder)[-1]["val_loss"]) for folder in ("run", base_run))
    assert math.isfinite(loss) and loss != base_loss


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "muon-all"])
def test_each_optimiser_takes_the_weights_that_it_says(optimizer, store):
    for rate in 0, 1e-3:
        flags = f"--optimizer {optimizer} --steps 1 --lr {rate} --weight-decay 0 --drop-path 0 --out {rate}"
        run(train, TINY, CPU, flags, "--data", store.path)
    by_adamw = {  # its first step moves each weight by the rate
        name: (weight - weights("0")[name]).abs().median() == pytest.approx(1e-3, rel=0.02)
        for name, weight in weights("0.001").items()
    }
    assert by_adamw["backbone.head.weight"] and by_adamw["backbone.blocks.0.layers.0.norm1.weight"]
    assert by_adamw["backbone.embed.weight"] == (optimizer != "muon-all")
    assert by_adamw["backbone.blocks.0.layers.0.ffn.up.weight"] == (optimizer == "adamw")


def test_training_learns(trained):
    last = log(trained)[-1]
    assert float(last["val_loss"]) < 0.5 * float(last["val_persistence"])


@pytest.mark.parametrize(
    "flags", [{}, dict(arch="fuxi", depths=(2,)), train.TUNED | dict(noise=4, ensemble=2, loss="crps")]
)
def test_a_step_runs_on_the_meta_device(flags, store, monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("meta"))
    settings = dict(dim=16, heads=2, depths=(1, 0, 1, 0, 1), mask_poles=True, accum=1, drop_path=0) | flags
    args = train.Settings(**settings, low_memory=True)
    net = Forecaster(args.design(), GRID, store.channels, store.statics)
    trainer = train.Trainer(net, args)
    loss, _ = trainer.gradient(store.batches([np.arange(12).reshape(2, 6)], torch.device("meta")), 0)
    assert loss.is_meta and all(weight.grad.is_meta for weight in net.parameters())
    trainer.update(1e-3, 1.0)
    assert all(buffer.is_meta for buffer in [*net.buffers(), *trainer.loss.buffers()])


def test_no_test_date_reaches_a_statistic_a_weight_or_the_climatology():
    clean = weather(60)
    changed = clean.copy(deep=True)
    changed[MSL][54:] += 4000
    for name, dataset in dict(clean=clean, changed=changed).items():
        convert(dataset, name=name)
        run(train, TINY, CPU, "--recipe tuned --epochs 1 --batch-size 16 --data", name, "--out", f"{name}-run")
        run(evaluate, f"{name}-run --lead-hours 6")
    assert same_weights("clean-run", "changed-run")
    assert log("clean-run")[-1]["val_loss"] == log("changed-run")[-1]["val_loss"]
    bias = [
        xr.load_dataset(f"{n}-run/scores/scores.nc").bias.sel(model="climatology", channel="msl")
        for n in ("clean", "changed")
    ]
    assert np.allclose(bias[0] - bias[1], 4000, atol=0.1)
    past = as_frames(clean)[:48].astype(np.float64)
    assert np.allclose(weights("clean-run")["mean"][:4, 0, 0], past.mean((0, 2, 3)), rtol=1e-6)
    assert np.allclose(weights("clean-run")["std"][:4, 0, 0], past.std((0, 2, 3)), rtol=1e-5)
    changes = [np.sqrt(((past[k : 46 + k] - past[:46]) ** 2).mean((0, 2, 3))) for k in (1, 2)]  # of the two frames
    assert np.allclose(weights("clean-run")["change"].view(2, 4), changes, rtol=1e-4)


def store_of_times(times, values=None):
    return store_of_values("dates", times, np.zeros((len(times), 1, 2, 2)) if values is None else values)


@pytest.mark.parametrize(
    ("years", "train_flag", "val_flag", "expected"),
    [
        ("1977:2022", None, None, ("1979:2019", "2021", "2020")),
        ("2015:2021", None, None, ("2015:2019", "2021", "2020")),
        ("2001:2010", None, None, ("2001:2008", "2009", "2010")),
        ("2015:2022", "2000:2017", None, ("2015:2017", "2021", "2020")),
        ("2015:2022", None, "2019", ("2015:2018", "2019", "2020")),
        ("2015:2022", "2015:2020", "2021", ("2015:2020", "2021", "2022")),
        ("2001:2010", "2001:2006", None, ("2001:2006", "2007:2008", "2009:2010")),
        ("2001:2010", "2001:2009", "2010", ("2001:2009", "2010", None)),
    ],
)
def test_default_periods(years, train_flag, val_flag, expected):
    store = store_of_times(hours(np.arange(years[:4], str(int(years[5:]) + 1), dtype="datetime64[Y]")))
    given = [text and store.period(text) for text in (train_flag, val_flag)]
    assert list(split(store.times, *given)) == [text and store.period(text) for text in expected]


def test_periods_include_both_ends_whole():
    assert str(Period.parse("2020")) == "2020-01-01T00:2020-12-31T23"
    assert str(Period.parse("2019-12:2020-02-29")) == "2019-12-01T00:2020-02-29T23"
    for text in "2020:2019", "20", "2021-02-29", "2020:", "2019:2020:2021":
        with pytest.raises(UserError, match="period"):
            Period.parse(text)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data nowhere", "no store at nowhere"),
        ("--train 1990", "holds nothing of 1990"),
        ("--train 2001-01-01:2001-01-20 --val 2001-01-20", "overlaps"),
        ("--train 2001-01-01", "no 5 consecutive frames"),
        ("--dim 20", "multiple of"),
        ("--depths 1 2", "3 or 5"),
        ("--loss-weights rain=1", "no rain"),
        ("--loss-weights msl", "loss-weights"),
        ("--rollout 5:2", "rollout"),
        ("--frames 0", "from 1 to 40"),
        ("--frames 4 --train 2001-01-01T00:2001-01-02T12", "no 8 consecutive frames"),
        ("--ensemble 2 --loss rmse", "no reason to differ"),
        ("--epochs 2", "not both"),
        ("--lr nan", "at least"),
        ("--device tpu", "no device"),
        ("--dim 65536", "GiB.*--low-memory"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(flags, cause, store):
    with pytest.raises(UserError, match=cause):
        run(train, TINY, "--steps 1 --out run --data", store.path, flags)
    assert not Path("run").exists()


def test_scripts_fail_in_one_line_and_training_never_imports_netcdf4(store):
    Path("netCDF4.py").write_text("raise SystemExit('imported netCDF4')")
    good = spawn("train.py", TINY, "--steps 1 --data", store.path, env=dict(PYTHONPATH=str(Path.cwd())))
    bad = spawn("data.py", "nowhere.nc")
    assert (bad.communicate()[0], bad.returncode) == ("error: there is no file or folder nowhere.nc\n", 1)
    assert "saved runs/" in good.communicate()[0]


@pytest.mark.parametrize(("dim", "heads"), [(48, 3), (128, 8), (512, 32), (100, 5), (8, 1)])
def test_the_demos_heads_follow_its_width(dim, heads):
    assert train.scratch_settings(train.Settings, dict(dim=dim), demo=True).heads == heads


def test_on_a_fresh_clone_the_two_commands_say_what_to_run_first(capsys):
    with pytest.raises(UserError, match=r"python data\.py weatherbench2"):
        run(train, "--dim 2304")
    with pytest.raises(UserError, match=r"train\.py or pretrained\.py"):
        run(distill, "--student-blocks 6")
    assert not capsys.readouterr().out and not Path("datasets").exists()


def test_the_demo_is_marked_synthetic_throughout(monkeypatch, capsys):
    monkeypatch.setattr(toy, "SPIN_UP", 4)
    monkeypatch.setattr(toy, "FRAMES", 100)
    run(train, "--steps 2")
    assert "demo" in capsys.readouterr().out.splitlines()[0]
    run(distill, "--student-blocks 6 --steps 1 --out runs/student")
    run(distill, "--student-blocks 2 --steps 1 --out runs/second")  # from the teacher again, not from the student
    assert "student" not in model.load("runs/second").record.settings["teacher"].rpartition("/")[2]
    capsys.readouterr()
    run(evaluate)
    assert "SYNTHETIC" in capsys.readouterr().out
    run(forecast, "runs/second datasets/toy --lead-hours 6 --out f.nc")
    assert Store("datasets/toy").synthetic and model.load("runs/second").record.synthetic
    assert xr.load_dataset("runs/second/scores/scores.nc").synthetic == xr.load_dataset("f.nc").synthetic == 1
    assert all("synthetic" in line for line in Path("runs/second/scores/scores.csv").read_text().splitlines()[1:])


def test_toy_planet_moves_a_rossby_wave_at_its_textbook_speed():
    planet, state = toy.Planet(0), np.zeros((2, 22, 22), complex)
    planet.background = planet.analyse(2 * toy.SPIN * planet.mu * np.ones((1, 1, 64)))[0]
    state[0, 3, 5] = 1
    rate = planet.tendency(state, 0.0)[0, 3, 5] - planet.tendency(0 * state, 0.0)[0, 3, 5]
    assert rate.imag == pytest.approx(2 * toy.SPIN * 3 / (5 * 6))


def test_toy_planet_with_seasons_has_a_warm_calm_summer_hemisphere():
    new_year = [np.mean(list(toy.Planet(0, seasons).frames(200))[-80:], (0, 3)) for seasons in (True, False)]
    _, wind, _, temperature = new_year[0] - new_year[1]  # by latitude, from the south
    assert temperature[:16].mean() > 5 > -5 > temperature[16:].mean() and wind[21:26].mean() > 0 > wind[6:11].mean()


def test_toy_planet_is_chaotic_and_no_shift_or_date_predicts_it():
    planet, twin = toy.Planet(0), toy.Planet(0)
    list(planet.frames(toy.SPIN_UP))
    twin.state = planet.state * np.array([1.001, 1])[:, None, None]
    frames, other = (np.stack(list(p.frames(280))) for p in (planet, twin))

    def error(a, b):
        return np.sqrt(((a - b) ** 2 * planet.grid.area()).mean((0, 2, 3)))

    climate = error(frames, frames.mean(0))
    assert (error(frames[:4], other[:4]) < 0.02 * climate).all()
    assert (error(frames[-20:], other[-20:]) > 0.3 * climate).all()  # on the same dates
    by_shift = [error(frames[4:], np.roll(frames[:-4], shift, -1)) for shift in range(-16, 17)]
    assert (np.min(by_shift, 0) > 0.7 * climate).all()


# ---- Fine-tuning


def peak_saved_bytes(net, steps):
    """The most memory that autograd holds at once, in a rollout's forward and backward passes."""
    frames = torch.randn(1, 4 + steps, 2, 17, 32)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        train.rollout_loss(net, train.Loss(net, "rmse", []), frames, torch.zeros(1, 4 + steps, dtype=int)).backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    net.zero_grad()
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def test_twelve_steps_take_under_twice_the_memory_of_one():
    net = small(depths=(1, 0, 0, 0, 1))
    assert peak_saved_bytes(net, 12) < 2 * peak_saved_bytes(net, 1)


@pytest.mark.parametrize("low_memory", [False, True])
def test_recomputed_rollout_has_the_gradient_of_a_plain_one(low_memory):
    net, frames = small(dropout=0.2, drop_path=0.3), torch.randn(1, 7, 2, 17, 32)
    loss, times = train.Loss(net, "rmse", []), 6 * torch.arange(7)[None]
    torch.manual_seed(1)
    history = list(frames[:, :4].unbind(1))
    for step in range(3):
        history.append(net(times[:, 3 + step], None, *history[-4:])[:, 0])
    (sum(loss(history[i], frames[:, i]) for i in (4, 5, 6)) / 3).backward()
    plain = {name: weight.grad for name, weight in net.named_parameters() if weight.grad is not None}
    net.zero_grad()
    for block in net.blocks:
        block.recompute = low_memory
    torch.manual_seed(1)
    train.rollout_loss(net, loss, frames, times).backward()
    assert all(torch.allclose(net.get_parameter(name).grad, grad, atol=1e-6) for name, grad in plain.items())


def year_ends(first, last, name="store"):
    """A store with the last 17 frames of each year."""
    starts = hours(np.arange(str(first + 1), str(last + 2), dtype="datetime64[Y]")) - 6 * 17
    return convert(xr.concat([weather(17, dates(start))[[MSL]] for start in starts], "time"), name=name)


def periods_of(folder):
    """The years of a run's training, validation and test periods."""
    periods = torch.load(Path(folder, "model.pt"))["info"]["periods"].values()
    return [period and f"{period[:4]}:{period.split(':')[-1][:4]}" for period in periods]


SMALLEST = "--dim 16 --heads 2 --depths 0 0 1 --steps 1 --device cpu"


def test_rollout_fine_tuning_has_the_papers_defaults_and_its_children_get_all_the_years_back():
    year_ends(2005, 2021)
    run(train, SMALLEST, "--data store --out parent")
    run(train, "--init-from parent --rollout 4:12 --out child", CPU)
    assert periods_of("child") == ["2007:2019", "2021:2021", "2020:2020"]
    rows = log("child")
    assert len(rows) == int(rows[-1]["samples"]) == 13 * 2  # one epoch at batch 1
    assert float(rows[0]["lr"]) == pytest.approx(2e-6) and float(rows[-1]["lr"]) < 2e-8
    assert sorted({int(row["horizon"]) for row in rows}) == list(range(4, 13))
    with pytest.raises(UserError, match="trained on 2005"):  # the parent's years count too
        run(evaluate, "child --test 2006 --lead-hours 6")
    run(distill, "--teacher child --student-blocks 1 --steps 1 --out student")
    assert periods_of("student") == ["2005:2019", "2021:2021", "2020:2020"]


def test_a_child_on_a_later_store_never_trains_on_an_ancestors_test_year():
    year_ends(2018, 2021), year_ends(2020, 2025, "later"), year_ends(2026, 2028, "latest")
    run(train, SMALLEST, "--data store --out parent")
    run(train, "--init-from parent --data later --steps 1 --out child")
    assert periods_of("child") == ["2021:2024", "2025:2025", "2020:2020"]
    run(train, "--init-from parent --data latest --steps 1 --out other")
    run(train, "--init-from other --data later --steps 1 --out grandchild")
    assert periods_of("grandchild")[0] == "2021:2024"


def test_children_keep_static_fields_that_their_store_lacks(trained):
    store = convert(weather(120).drop_vars(["land_sea_mask", "geopotential_at_surface"]))
    run(train, "--data store --steps 1 --lr 0 --out child --init-from", trained)
    run(distill, "--data store --student-blocks 11 --steps 1 --lr 0 --out student --teacher", trained)
    assert not store.statics and same_weights("child", trained) and same_weights("student", trained)


def test_a_region_has_half_of_the_loss(trained):
    truth = torch.zeros(1, 2, 17, 32)
    wrong = torch.tensor((GRID.lat[:, None] >= 45) & (GRID.lon <= 90)).float().expand_as(truth)
    share = (wrong[0, 0].numpy() * GRID.area()).mean()
    assert train.Loss(small(), "l1", [], ["45", "90", "0", "90"])(wrong, truth).item() == pytest.approx((1 + share) / 2)
    for name, flags in dict(plain="", boxed="--region -30 10 -80 -40").items():
        run(train, flags, "--steps 1 --out", name, "--init-from", trained)
    assert not same_weights("plain", "boxed")


def test_children_inherit_the_schedule(store):
    run(train, TINY, "--recipe tuned --steps 10 --warmup 4 --final-lr 0.5 --out parent --data", store.path)
    run(distill, "--teacher parent --student-blocks 1 --recipe scratch --out student")
    assert [row["lr"] for row in log("student")] == [row["lr"] for row in log("parent")]
    run(train, "--init-from parent --steps 10 --out child")
    assert [float(row["lr"]) for row in log("child")[:7]] == pytest.approx([3e-4] * 7)


def test_default_periods_that_are_short_or_touch_training_still_work():
    convert(xr.concat([weather(33, start)[[MSL]] for start in ("2019-12-20", "2020-12-24")], "time"))
    run(train, SMALLEST, "--data store --out run")  # the store ends at 2021-01-01T00
    assert periods_of("run") == ["2019:2019", None, "2020:2020"]
    convert(weather(40, "2021-01-01T06")[[MSL]])
    run(train, SMALLEST, "--data store --train 2021:2022 --out later")
    run(evaluate, "later --lead-hours 24")
    assert str(xr.load_dataset("later/scores/scores.nc").start.values[-1])[:13] == "2020-12-30T12"


@pytest.mark.parametrize("clock", ["fourier", "solar"])
def test_no_clock_feeds_a_wave_that_training_did_not_span(clock, store):
    run(train, TINY, "--steps 1 --out run --clock", clock, "--data", store.path)  # on 24 days
    maps = model.load("run").clock(torch.tensor(store.times[0] + 24 * np.array([0, 11, 100])))
    moving = [not torch.equal(wave[0], wave[1]) or not torch.equal(wave[0], wave[2]) for wave in maps.unbind(1)]
    if clock == "solar":  # at the same hour of the day
        assert not any(moving)
    else:
        assert moving[1:16] == [3 * 2920 ** (i / 15) < 24 * 24 for i in range(1, 16)]


def test_a_year_of_data_gets_the_whole_clock():
    times = np.delete(np.arange(hours("2003"), hours("2004"), 6), [100, 101])
    data.create_store(Path("year"), Grid.regular(8, 4), [Channel("x", None, "1")], {})
    data.append(Path("year"), [(times, np.random.default_rng(0).random((len(times), 1, 4, 8), np.float32))])
    run(train, SMALLEST, "--data year --train 2003 --out run")
    now = torch.tensor([400_000])
    assert torch.equal(model.load("run").clock(now), model.Clock(Design(), Grid.regular(8, 4))(now))


@pytest.mark.parametrize("parent", ["trained", "trained_fuxi"])
def test_an_added_variable_leaves_the_first_forecast_unchanged(parent, request):
    parent = request.getfixturevalue(parent)
    dataset = weather(60, seed=5)
    dataset["temperature"] = (dataset[Z] / 1000 + 220).assign_attrs(units="K")  # sorts between the old channels
    dataset["slor"] = dataset.land_sea_mask / 3
    wider = convert(dataset)
    run(train, CPU, "--data store --steps 1 --lr 0 --out child --init-from", parent)
    old, new, past = model.load(parent), model.load("child"), wider.read(np.arange(4)[None])
    columns, forecast = wider.columns(old.channels), step_once(new, past)
    assert torch.equal(new.mean[columns], old.mean[:4]) and torch.equal(new.std[columns], old.std[:4])
    assert ((forecast[:, columns] - step_once(old, past[:, :, columns])).abs() < 1e-4 * old.scale).all()
    assert torch.equal(forecast[:, 2:4], past[:, -1, 2:4])


def test_a_dropped_variable_leaves_the_others_their_weights(trained):
    convert(weather(60).drop_vars(T2M))
    run(train, CPU, "--data store --steps 1 --lr 0 --out child --init-from", trained)
    old, new = weights(trained), weights("child")
    assert torch.equal(new["backbone.head.weight"], old["backbone.head.weight"][:, [0, 1, 3, 4, 5, 7]])  # of two frames
    assert torch.equal(
        new["backbone.embed.weight"], old["backbone.embed.weight"][:, [i for i in range(31) if i not in (2, 8, 14, 20)]]
    )
    with pytest.raises(UserError, match="--dim 16"):
        run(train, "--dim 32 --init-from", trained)


@pytest.mark.parametrize("parent", ["trained", "trained_fuxi", "base_run", "ensemble"])
@pytest.mark.parametrize("frames", [1, 4])
def test_a_model_converted_to_other_frames_keeps_those_that_it_had(parent, frames, store, request):
    parent = request.getfixturevalue(parent)
    run(train, CPU, f"--frames {frames} --steps 1 --lr 0 --out child --init-from", parent)
    past, now, old, new = store.read(np.arange(4)[None]), torch.tensor([600]), model.load(parent), model.load("child")
    before, after = (torch.cat(list(x.rollout(past, now, x.design.frames, [0]))) - past[0, -1] for x in (old, new))
    kept = min(frames, len(before))
    assert len(after) == frames and ((after[:kept] - before[:kept]).abs() < 1e-4 * old.scale).all()
    typical = new.change.view(frames, -1, 1, 1)  # an added frame starts as the parent's last, grown to its lead
    assert ((after[-1] - before[kept - 1] * typical[-1] / typical[kept - 1]).abs() < 1e-4 * old.scale).all()


def test_an_ensemble_starts_at_its_parent_and_combines_with_rollouts(trained, store):
    run(train, CPU, "--ensemble 2 --rollout 2:2 --steps 1 --lr 0 --out child --init-from", trained)
    parent, child, past = model.load(trained), model.load("child"), store.read(np.arange(4)[None].repeat(2, 0))
    members, single = step_once(child, past), step_once(parent, past)
    assert not torch.equal(members[0], members[1])
    assert ((members - single) / parent.change[:4]).square().mean().sqrt() < 0.05
    assert child.record.settings["loss"] == "crps"


# ---- Long runs


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("kind", ["pretraining", "rollout", "distillation", "made frames"])
def test_a_killed_run_resumes_to_the_same_bits(kind, store, base_run, capsys):
    script, *flags = {
        "pretraining": (train, TINY, "--steps 24 --data", store.path),
        "rollout": (train, "--rollout 1:3 --steps 15 --lr 1e-3 --init-from", base_run),
        "distillation": (distill, "--student-blocks 3 --recipe paper --lr 1e-3 --steps 24 --teacher", base_run),
        "made frames": (
            distill,
            "--student-blocks 3 --made-frames 30 --rollout-share 0.5 --steps 24 --teacher",
            base_run,
        ),
    }[kind]
    flags += [CPU, "--save-every 4 --val-every 1000"]
    process = spawn(f"{script.__name__}.py", *flags, "--out broken")
    wait_for(lambda: Path("broken/log.csv").exists() and len(log("broken")) >= 6, process)
    process.kill()
    process.communicate()
    run(script, *flags, "--out whole")
    assert model.load("broken/resume.pt").record.step < len(log("whole"))
    run(script, *flags, "--out broken --resume")
    assert "resuming from step" in capsys.readouterr().out and same_weights("whole", "broken")
    assert [row["loss"] for row in log("whole")] == [row["loss"] for row in log("broken")]


def at_step(monkeypatch, steps, action):
    """Have `action(loss)` replace the loss in these steps of the next run, which must not accumulate."""
    backward, count = torch.Tensor.backward, itertools.count()
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: backward(action(loss) if next(count) in steps else loss))


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(signum, store, base_run, monkeypatch):
    at_step(monkeypatch, [1], lambda loss: signal.raise_signal(signum) or loss)
    with pytest.raises(SystemExit, match="saved at step 2"):
        run(train, TINY, CPU, "--steps 3 --out run --data", store.path)
    run(train, CPU, "--resume --out run")
    assert same_weights("run", base_run)


def test_a_run_killed_before_its_first_save_resumes_as_itself(store, base_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, [2], lambda loss: 1 // 0)
        run(train, TINY, CPU, "--steps 3 --out run --data", store.path)
    run(train, CPU, "--resume --out run")
    assert same_weights("run", base_run)
    Path("run/resume.pt").unlink(), Path("run/model.pt").unlink()
    with pytest.raises(UserError, match=r"no resume\.pt"):
        run(train, "--resume --out run")
    assert len(log("run")) == 3


def damage(path, position, change):
    contents = bytearray(Path(path).read_bytes())
    position = int(position * len(contents))
    new = change(contents[position])
    contents[position : position + len(new)] = new
    Path(path).write_bytes(contents)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("run/model.pt", lambda byte: [byte ^ 1]),
        ("store/frames.bin", lambda _: bytes(8192)),
        ("store/frames.bin", lambda byte: [byte ^ 1]),
        ("store/index.bin", lambda byte: [byte ^ 64] * 8),
    ],
)
def test_damage_to_a_model_or_a_store_is_an_error(file, change, trained, store):
    shutil.copytree(trained, "run"), shutil.copytree(store.path, "store")
    damage(file, 0.93, change)
    with pytest.raises(UserError, match="damaged"):
        run(evaluate, "run --data store --lead-hours 6")


def test_a_run_is_saved_by_the_clock(store, monkeypatch):
    assert train.SAVE_SECONDS <= 1800
    monkeypatch.setattr(train, "SAVE_SECONDS", 0)
    at_step(monkeypatch, [2], lambda loss: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        run(train, TINY, "--steps 3 --out run --data", store.path)
    assert model.load("run").record.step == 2


def test_a_non_finite_step_is_skipped_and_many_stop_the_run(store, monkeypatch):
    at_step(monkeypatch, [1, 5, *range(8, 99)], lambda loss: loss * math.nan)
    run(train, TINY, "--steps 4 --out few --data", store.path)
    assert [row["skipped"] for row in log("few")] == ["0", "1", "1", "1"]
    with pytest.raises(UserError, match="10 steps in a row"):
        run(train, TINY, "--steps 30 --save-every 6 --out many --data", store.path)
    for folder in "few", "many":
        saved = model.read_checkpoint(f"{folder}/resume.pt")
        moments = [x for state in saved["optimisers"] for entry in state["state"].values() for x in entry.values()]
        assert all(x.isfinite().all() for x in [*saved["weights"].values(), *moments])


def test_a_full_disk_leaves_the_last_checkpoint_whole(store, base_run, monkeypatch, disk_limit):
    with monkeypatch.context() as patch:
        at_step(patch, [1], lambda loss: disk_limit(200_000) or loss)
        with pytest.raises(UserError, match="disk full"):
            run(train, TINY, CPU, "--steps 3 --save-every 1 --out run --data", store.path)
    disk_limit(None)
    assert sorted(os.listdir("run")) == ["log.csv", "model.pt", "resume.pt", "settings.json"]
    run(train, CPU, "--resume --out run")
    assert same_weights("run", base_run)


def test_a_run_is_never_overwritten_or_resumed_as_another(store, base_run):
    shutil.copytree(base_run, "run")
    convert(weather(120, seed=1), name="other")
    causes = {
        "": "already holds a run",
        "--resume --lr 1": "--lr 0.003, not --lr 1",
        "--resume --data other": "not the store",
    }
    for flags, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            run(train, "--out run", flags)
    with files.locked(Path("run")), pytest.raises(UserError, match="another process"):
        run(train, "--out run --resume")
    assert store_bytes("run") == store_bytes(base_run)
    run(train, TINY, CPU, "--steps 3 --resume --out new --data", store.path)  # a requeued job's first start
    assert same_weights("new", base_run)


def test_running_out_of_memory_names_the_flags():
    with pytest.raises(SystemExit, match=r"out of memory.*--batch-size.*--low-memory"):
        cli.command(lambda: torch.empty(2**60, dtype=torch.uint8), train.LESS_MEMORY)


def two_processes(script, *flags, prelude="", exit_code=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = dict(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", GLOO_SOCKET_IFNAME=socket.if_indextoname(1)
    )
    processes = [
        spawn(script, CPU, *flags, prelude=prelude, env=shared | dict(RANK=rank, LOCAL_RANK=rank)) for rank in "01"
    ]
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [exit_code] * 2, outputs
    assert "cpu x 2" in outputs[0] and "periods" not in outputs[1]
    return outputs


SLOW_SAVE_AND_A_WRONG_CLOCK = """
import atexit, glob, os, signal, time, torch
rank, save, backward = os.environ["RANK"], torch.save, torch.Tensor.backward
time.strftime = lambda *_: f"clock-{rank}"
torch.save = lambda *args: time.sleep(1) or save(*args)
torch.Tensor.backward = lambda loss: signal.raise_signal(signal.SIGTERM) or backward(loss)
leave = torch.distributed.destroy_process_group
torch.distributed.destroy_process_group = lambda: print("on leaving:", sorted(glob.glob("runs/*/*.pt"))) or leave()
"""


def test_on_sigterm_every_process_waits_for_the_save_and_names_one_folder(store):
    flags = TINY, "--steps 5 --data", store.path
    for output in two_processes("train.py", *flags, prelude=SLOW_SAVE_AND_A_WRONG_CLOCK, exit_code=1):
        assert "on leaving: ['runs/clock-0/model.pt', 'runs/clock-0/resume.pt']" in output
        assert "--resume --out runs/clock-0" in output
    assert os.listdir("runs") == ["clock-0"]


def test_a_save_by_one_process_clock_is_made_by_both(store):
    hurried = """
import itertools, os, time
if os.environ["RANK"] == "1":
    time.monotonic = itertools.count(0.0, 1000.0).__next__
"""
    two_processes("train.py", TINY, "--steps 4 --out run --data", store.path, prelude=hurried)
    assert model.load("run").record.step == 4


PRINT_PEAK_MEMORY = """
import atexit, itertools, torch
profile = torch.profiler.profile(profile_memory=True, acc_events=True)
profile.start()
@atexit.register
def report():
    profile.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    print("peak", max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))), "bytes")
"""


def test_two_processes_hold_the_gradients_once(store):
    flags = "--dim 192 --heads 2 --depths 0 0 3 --low-memory --batch-size 1 --accum 4 --steps 2 --optimizer adamw"
    flags = flags, "--train 2001-01-01:2001-01-29 --val 2001-01-30 --data", store.path
    one = spawn("train.py", CPU, *flags, "--out one", prelude=PRINT_PEAK_MEMORY).communicate()[0]
    two = two_processes("train.py", *flags, "--out two", prelude=PRINT_PEAK_MEMORY)[0]
    alone, together = (int(output.rpartition("peak ")[2].split()[0]) for output in (one, two))
    gradients = 4 * model.load("one").size()
    assert alone > 4 * gradients and together < alone + 0.25 * gradients


def test_two_processes_match_one(store):
    flags = TINY, "--steps 4 --accum 3 --dropout 0 --drop-path 0 --data", store.path
    two_processes("train.py", *flags, "--out two")
    run(train, CPU, *flags, "--out one")
    for key in "loss", "grad_norm", "samples":
        assert [float(row[key]) for row in log("two")] == pytest.approx(
            [float(row[key]) for row in log("one")], rel=1e-3
        )
    assert all(
        torch.allclose(a, b, atol=2e-4) for a, b in zip(weights("one").values(), weights("two").values(), strict=True)
    )


def test_two_processes_share_the_frames_that_one_makes(trained):
    flags = "--student-blocks 3 --frames 3 --made-frames 30 --steps 4 --teacher", trained
    two_processes("distill.py", *flags, "--out two")
    run(distill, CPU, *flags, "--out one")
    assert [float(row["loss"]) for row in log("two")] == pytest.approx([float(row["loss"]) for row in log("one")], 1e-3)


@pytest.mark.parametrize("script", ["train.py", "distill.py"])
def test_two_processes_train_with_dropped_layers(script, base_run):
    flags = "--rollout 2:2 --init-from" if script == "train.py" else "--student-blocks 3 --recipe paper --teacher"
    two_processes(
        script,
        flags,
        base_run,
        "--steps 8 --val-every 4 --batch-size 1 --accum 4 --lr 1e-2 --final-lr 1",
        "--drop-path 0.5 --low-memory --out run",
    )
    assert [row["skipped"] for row in log("run")] == ["0"] * 8
    first, last = (float(row["val_loss"]) for row in log("run") if row["val_loss"])
    assert last < 0.9 * first


# ---- Speed


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_each_card_gets_its_half_precision(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert hardware.pick_precision(None, torch.device("cuda"), 48) == expected


@pytest.mark.parametrize(
    ("machine", "avx512_bf16", "amx", "onednn", "expected"),
    [
        ("x86_64", True, False, True, torch.bfloat16),  # Zen 4, Cooper Lake
        ("x86_64", True, True, True, torch.bfloat16),  # Sapphire Rapids
        ("x86_64", False, False, True, torch.float32),  # Ice Lake, where oneDNN emulates it
        ("aarch64", False, False, True, torch.bfloat16),  # Graviton 3
        ("aarch64", False, False, False, torch.float32),  # Graviton 2
        ("arm64", False, False, True, torch.bfloat16),  # a Mac, with a torch that has oneDNN
        ("arm64", False, False, None, torch.float32),  # and with one that has not, as its usual wheel
    ],
)
def test_each_cpu_gets_bfloat16_where_it_is_native(machine, avx512_bf16, amx, onednn, expected, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn + 0, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn is not None)
    assert hardware.pick_precision(None, torch.device("cpu"), 512) == expected


@pytest.mark.parametrize("cause", ["The NVIDIA driver on your system is too old", "CUDA error: no kernel image"])
def test_a_card_that_torch_cannot_use_is_named_with_the_way_out(cause, store, monkeypatch):
    def ones(*args, device=None, real=torch.ones, **options):
        if str(device) == "cuda":
            raise RuntimeError(f"{cause}\nand many more lines")
        return real(*args, device=device, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(UserError, match=f"{cause}\nInstall .* --device cpu$"):
        run(train, TINY, "--steps 1 --data", store.path)


def test_without_a_compiler_training_goes_on_and_says_so(store, base_run):
    missing = dict(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(Path("cache").resolve()))
    output = spawn("train.py", TINY, CPU, "--compile --steps 3 --out run --data", store.path, env=missing).communicate()
    assert "running uncompiled" in output[0] and "Python.h" in output[0] and same_weights("run", base_run)


@pytest.mark.parametrize(
    ("dim", "passes", "batch", "expected"),
    [(48, 3 * 500, 4, False), (2304, 40, 1, False), (2304, 183 * 40, 4, True), (2304, 3 * 4 * 75_000, 4, True)],
    ids=["the demo", "one forecast", "scoring a year", "Base"],
)
def test_only_work_that_repays_it_is_compiled_on_a_gpu(dim, passes, batch, expected, monkeypatch):
    net = full_size(Design(dim=dim, heads=3), Grid.regular(*(64, 32) if dim == 48 else (240, 121)), 1, 0)
    monkeypatch.setattr(Forecaster, "device", torch.device("cuda"))
    monkeypatch.setattr(hardware, "can_compile", lambda _: True)
    assert net.speed_up(None, passes, batch) == expected


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32_and_saves_float32(precision, store, monkeypatch):
    flags = TINY, CPU, "--steps 4 --accum 2 --dropout 0 --clip 0.5 --data", store.path
    run(train, *flags, "--out full")
    monkeypatch.setattr(train, "UPDATE_ELEMENTS", 10_000)
    monkeypatch.setattr(train, "LOSS_SCALE", 1024.0)
    run(train, *flags, "--out half --precision", precision)
    for key in "loss", "grad_norm":
        half, full = ([float(row[key]) for row in log(name)] for name in ("half", "full"))
        assert half == pytest.approx(full, rel=0.02) and half != full
    weight = weights("half")["backbone.blocks.0.layers.0.ffn.up.weight"]
    assert weight.dtype == torch.float32 and not torch.equal(weight, weight.half().float())


def test_updating_a_few_weights_at_a_time_changes_nothing(store, base_run, monkeypatch):
    monkeypatch.setattr(train, "UPDATE_ELEMENTS", 10_000)
    run(train, TINY, CPU, "--steps 3 --out run --data", store.path)
    torch.testing.assert_close(weights("run"), weights(base_run))


def test_an_overflow_in_float16_is_no_failure_and_the_scale_resumes(store, monkeypatch):
    monkeypatch.setattr(train, "LOSS_SCALE", 2.0**29)
    flags = TINY, CPU, "--depths 0 0 1 --precision float16 --steps 18 --data", store.path
    run(train, *flags, "--out whole")
    finite = [math.isfinite(float(row["grad_norm"])) for row in log("whole")]
    assert not any(finite[:10]) and finite[-1] and log("whole")[-1]["skipped"] == "0"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        at_step(patch, [5], lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        run(train, *flags, "--out broken")
    run(train, *flags, "--out broken --resume")
    assert same_weights("whole", "broken")


def test_scores_and_forecasts_take_a_precision(trained, store):
    for precision in "float32", "bfloat16":
        run(evaluate, trained, f"--lead-hours 6 --precision {precision} --out {precision}")
        run(forecast, trained, store.path, f"--lead-hours 6 --precision {precision} --out {precision}.nc")
    for file, name, tolerance in ("{}/scores.nc", "rmse", dict(rtol=0.05)), ("{}.nc", MSL, dict(atol=10)):
        full, half = (xr.load_dataset(file.format(precision))[name] for precision in ("float32", "bfloat16"))
        assert np.allclose(half, full, **tolerance) and not half.equals(full)


def test_a_large_model_placed_from_its_file_has_the_same_weights(store):
    run(
        train,
        "--dim 1024 --depths 0 0 1 --optimizer adamw --steps 1 --batch-size 1 --accum 1 --out run --data",
        store.path,
    )
    plain, frugal = (model.load("run").place(torch.device("cpu"), "bfloat16", source) for source in ("", "run"))
    torch.testing.assert_close(frugal.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert sum(weight.nbytes for weight in frugal.parameters()) < 2.01 * frugal.size()


def test_the_loader_has_several_reads_under_way(store, monkeypatch):
    together, read = threading.Barrier(10, timeout=60), os.preadv
    rows = np.arange(40, 50).reshape(2, 5)
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", lambda *args: (together.wait(), read(*args))[1])
        ((frames, _),) = store.batches([rows], torch.device("cpu"))
    assert np.allclose(frames, as_frames(weather(120))[rows], rtol=1e-5)


def test_the_progress_bar_says_when_the_disk_is_slow(store, monkeypatch, capsys):
    read = os.preadv
    monkeypatch.setattr(train, "tqdm", lambda real=train.tqdm, **options: real(**options | dict(disable=False)))
    monkeypatch.setattr(os, "preadv", lambda *args: time.sleep(0.3) or read(*args))
    run(train, TINY, "--depths 0 0 1 --steps 1 --train 2001-01-01:2001-01-02 --val 2001-01-03 --data", store.path)
    assert "waiting for the disk" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [{}, dict(arch="fuxi", depths=(2,), mask_poles=True)])
def test_compiled_bfloat16_agrees_with_float32_and_never_recompiles(changes):
    from torch._dynamo.testing import CompileCounterWithBackend

    device = hardware.pick_device(None)
    net = small(**dict(depths=(0, 2, 0, 0, 0), dim=32, drop_path=0.3) | changes).place(device, "float32")
    frames, times = torch.randn(2, 7, 2, 17, 32, device=device), torch.zeros(2, 7, dtype=int, device=device)

    def loss_and_gradient(steps):
        torch.manual_seed(steps)
        net.zero_grad()
        loss = train.rollout_loss(net, train.Loss(net, "rmse", []), frames[:, : net.history + steps], times)
        loss.backward()
        return loss.item(), torch.cat([w.grad.flatten() for w in net.parameters() if w.grad is not None])

    expected = [loss_and_gradient(steps) for steps in (1, 2, 3)]
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    net.place(device, "bfloat16").compile_layers(backend=counter, fullgraph=True)
    for steps, (loss, gradient) in zip((1, 2, 3), expected, strict=True):
        ours = loss_and_gradient(steps)
        assert ours[0] == pytest.approx(loss, rel=0.01) and (ours[1] - gradient).norm() < 0.03 * gradient.norm()
    assert counter.frame_count == 2  # one plain layer and one shifted, for all blocks and rollouts


# ---- Distillation


def test_anchors():
    assert distill.default_anchors(6, 48) == [8, 16, 24, 32, 40, 48]
    assert distill.default_anchors(6, 11) == [2, 4, 6, 8, 10, 11]


@pytest.mark.parametrize(
    ("teacher", "blocks", "depths"),
    [
        ("trained", 6, (0, 2, 1, 2, 1)),
        ("trained", 4, (0, 1, 1, 1, 1)),
        ("trained", 1, (0, 0, 0, 0, 1)),
        ("trained_fuxi", 3, (3,)),
    ],
)
@pytest.mark.parametrize("recipe", ["", "--recipe paper --start regression --drop-path 0.5"])
def test_a_student_is_an_ordinary_checkpoint(teacher, blocks, depths, recipe, request, capsys):
    run(
        distill,
        recipe,
        f"--student-blocks {blocks} --steps 2 --out student --teacher",
        request.getfixturevalue(teacher),
    )
    assert "z500 in m2 s-2" in capsys.readouterr().out
    assert model.load("student").design.depths == depths
    run(evaluate, "student --lead-hours 6")
    run(train, "--init-from student --rollout 2:2 --steps 1 --out longer")
    run(distill, "--teacher longer --student-blocks 1 --steps 1 --out smaller")
    assert len(model.load("smaller").blocks) == 1 and log("smaller")[-1]["skipped"] == "0"


def test_a_students_length_follows_its_teachers_samples_whatever_the_store(store, capsys):
    run(train, TINY, "--epochs 1 --out teacher --data", store.path)  # 92 samples
    convert(weather(40))
    run(distill, "--teacher teacher --student-blocks 1 --data store --batch-size 4 --out student")
    assert len(log("student")) == math.ceil(lineage.RELEARN * 92 / 4)
    assert re.search(r"the run ends in \d+:\d\d", capsys.readouterr().out)


def test_a_student_ends_on_the_rollouts_that_its_teacher_was_tuned_on(base_run):
    run(train, "--rollout 4:7 --steps 1 --out rolled --init-from", base_run)
    for name, teacher in dict(plain=base_run, tuned="rolled").items():
        run(distill, f"--student-blocks 1 --steps 8 --rollout-share 0.5 --out {name} --teacher", teacher)
    run(distill, "--student-blocks 1 --steps 2 --recipe paper --out paper --teacher rolled")
    horizons = ["".join(row["horizon"] for row in log(name)) for name in ("plain", "tuned", "paper")]
    assert horizons == ["22224444", "22224567", "11"]


def test_a_model_that_gains_frames_trains_as_a_student_does_and_other_children_do_not(store):
    run(train, TINY, "--epochs 3 --batch-size 8 --accum 1 --lr 1e-3 --out parent --data", store.path)
    run(train, "--init-from parent --frames 2 --out converted")
    run(train, "--init-from converted --frames 2 --out child")
    converted, child = (model.load(name).record.settings for name in ("converted", "child"))
    assert (converted["epochs"], converted["lr"]) == (2, pytest.approx(6e-4))
    assert (child["epochs"], child["lr"]) == (1, pytest.approx(1e-4))
    assert [row["horizon"] for row in log("converted")] == ["2"] * 20 + ["4"] * 3
    assert {row["horizon"] for row in log("child")} == {"2"}


def test_regression_start_does_not_lean_on_the_date(base_run, store):
    run(distill, "--student-blocks 2 --start regression --steps 1 --lr 0 --out student --teacher", base_run)
    student, past = model.load("student"), store.read(np.arange(4)[None])
    now, later = (next(student.rollout(past, torch.tensor([store.times[3] + ahead]), 1)) for ahead in (0, 4000))
    assert torch.equal(now, later) and not torch.equal(now, past[:, -1])


@pytest.mark.parametrize(("teacher", "blocks"), [("trained", 11), ("trained_fuxi", 8)])
def test_a_student_with_every_block_starts_as_its_teacher(teacher, blocks, request):
    teacher = request.getfixturevalue(teacher)
    frames = model.load(teacher).design.frames
    run(distill, f"--student-blocks {blocks} --frames {frames} --steps 1 --lr 0 --out student --teacher", teacher)
    assert same_weights("student", teacher)


def test_the_papers_loss_equals_a_calculation_by_hand(trained, store):
    run(distill, "--student-blocks 6 --recipe paper --steps 1 --out student --teacher", trained)
    teacher, student = model.load(trained), model.load("student")
    args = distill.Settings(**student.record.settings)
    assert (args.lr, args.optimizer, args.start) == (5e-6, "adamw", "random")
    frames, times = store.read(np.arange(5)[None]), torch.tensor(store.times[None, :5])
    features = {}
    for net in teacher, student:
        for i, block in enumerate(net.blocks, 1):
            block.register_forward_hook(lambda _, x, y, key=(net, i): features.update({key: y.detach().numpy()}))
    total = distill.distillation_loss(teacher, args, student, train.Loss(student, "mse", []), frames, times, 138)

    def normed(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    pairs = zip(range(1, 7), (2, 4, 6, 8, 10, 11), (1, 0.8, 0.6, 0.4, 1, 1), strict=True)
    matching = (
        sum(w * np.mean((normed(features[student, i]) - normed(features[teacher, j])) ** 2) for i, j, w in pairs) / 6
    )
    error = ((distill.one_step(student, frames, times) - frames[:, 4]) / student.scale).detach().numpy()
    forecasting = (error**2 * GRID.area()).mean((0, 2, 3)) @ [500 / 1350, 850 / 1350, 1, 0.1] / 2.1
    assert total.item() == pytest.approx(forecasting + 0.005007 * matching, rel=1e-3)
    total.backward()
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("rows", [16, 17])
@torch.no_grad()
def test_regression_start_recovers_a_linear_teacher(rows):
    store = convert(weather(40, grid=Grid.regular(32, rows))[[T2M, MSL]])
    teacher, student = (small(store.grid, dim=32, clock="none") for _ in range(2))
    teacher.backbone.forward = lambda maps, _, net=teacher.backbone: net.head(
        net.embed(maps) - net.embed.bias[:, None, None]
    )
    teacher.backbone.head.bias.zero_()
    for net in teacher, student:
        net.mean[:, 0, 0], net.std[:, 0, 0] = torch.tensor([280, 101000]), torch.tensor([15, 1200])
    student.record = SimpleNamespace(periods=Periods(Period.parse("2001-01-01:2001-01-08"), None, None))
    distill.regression_start(student, teacher, store)
    past = store.read(np.arange(35, 39)[None])
    taught, copied = ((step_once(net, past) - past[:, -1]) / teacher.scale for net in (teacher, student))
    assert (taught - copied).norm() < (0.02 if rows == 16 else 0.2) * taught.norm()  # 17 rows make patches overlap


# ---- Scores


def test_area_weights():
    area = Grid.regular(240, 121).area()
    assert (area[0, 0], area[60, 0]) == pytest.approx((0.00518318, 1.58384106), abs=1e-8)


def test_persistence_on_real_era5_equals_weatherbench_x(real):
    run(data, real / "era5-winter", "--out winter")
    run(
        evaluate, "persistence --data winter --train 2025-12-01:2026-01-24 --test 2026-02-01:2026-02-14 --lead-hours 24"
    )
    ours = csv_scores("scores")
    with (real / "scores/persistence_msl_era5-winter.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 16
    for row, metric in itertools.product(rows, ("rmse", "mae", "bias", "acc")):
        scale = float(row["rmse" if metric == "bias" else metric])
        assert (
            abs(ours["persistence", MSL, "", row["region"], row["lead_hours"], metric] - float(row[metric]))
            < 1e-4 * scale
        )


def area_mean(x):
    return x.weighted(xr.DataArray(GRID.area()[:, 0], dims="latitude")).mean(("latitude", "longitude"))


def test_baselines_equal_xarray(store, capsys):
    run(
        evaluate,
        "persistence --test 2001-01-26:2001-01-30 --train 2001-01-01:2001-01-20 --lead-hours 24 --data",
        store.path,
    )
    assert "8 starts, to 24 h; 2 more" in capsys.readouterr().out
    ours, field = csv_scores("scores"), weather(120)[Z].sel(level=850).astype(float)
    climate, guess, truth = (
        field[:80].mean("time"),
        field[100:116:2].drop_vars("time"),
        field[103:119:2].drop_vars("time"),
    )
    europe = (field.latitude >= 35) & (field.latitude <= 75) & ((field.longitude <= 42.5) | (field.longitude >= 347.5))
    for region, mask in {"global": True, "europe": europe}.items():
        error, a, b = ((x - y).where(mask) for x, y in [(guess, truth), (guess, climate), (truth, climate)])
        square, mae, bias, ab, aa, bb = (
            area_mean(x).mean().item() for x in (error**2, abs(error), error, a * b, a * a, b * b)
        )
        for metric, value in dict(rmse=square**0.5, mae=mae, bias=bias, acc=ab / (aa * bb) ** 0.5).items():
            assert ours["persistence", Z, "850", region, "18", metric] == pytest.approx(
                value, rel=1e-3, abs=0.01 * (metric == "bias")
            )
        assert ours["climatology", Z, "850", region, "18", "rmse"] == pytest.approx(bb**0.5, rel=1e-4)
    assert ("climatology", Z, "850", "global", "18", "acc") not in ours
    kept = xr.load_dataset("scores/scores.nc").sel(model="persistence", shown="z850", channel="z850", lead_hours=18)
    assert np.allclose(kept.rmse_by_start, np.sqrt(area_mean((guess - truth) ** 2)), rtol=1e-4)
    assert np.allclose(kept.bias_map, (guess - truth).mean("time"), atol=0.05)
    variance = area_mean((truth - area_mean(truth).mean()) ** 2).mean()
    assert np.allclose(kept.truth_std.sel(region="global") ** 2, variance, rtol=1e-4)
    assert kept.truth_spectrum[2].item() == pytest.approx((900 * 0.4) ** 2 / 2, rel=1e-4)  # the wave with two crests


def test_smoothed_climatology_equals_a_plain_loop():
    times = np.arange(hours("2003"), hours("2006"), 6)
    values = np.random.default_rng(0).normal(size=(len(times), 1, 2, 2))
    store = store_of_times(times, values)
    moments = [time.timetuple() for time in dates(times).tolist()]
    for _ in "computed", "cached":
        climatology = Climatology(store, np.arange(len(times)), Period.parse("2003"), None)
        for when, day, hour in ("2020-01-03T06", 3, 6), ("2020-12-31T18", 366, 18), ("2021-07-01T00", 182, 0):
            apart = np.array([min(abs(m.tm_yday - day), 366 - abs(m.tm_yday - day)) for m in moments])
            window = np.maximum(0, 1 - apart / 30) * [m.tm_hour == hour for m in moments]
            assert np.allclose(climatology.at(hours([when]))[0], np.average(values, 0, window), atol=1e-4)


def seasons(missing=(), roll=0):
    """Two years and a January of a field that is mostly its seasons, as the store `dates`."""
    times = np.arange(hours("2018"), hours("2020-02"), 6)
    season = np.cos(2 * np.pi * times / 8766)[:, None, None, None] * np.array([[9.0, -3], [2, 5]])
    values = np.roll(season + np.random.default_rng(0).normal(size=season.shape), roll, -1)
    shutil.rmtree("dates", ignore_errors=True)
    return store_of_times(np.delete(times, missing), np.delete(values, missing, 0))


def persistence_acc():
    run(evaluate, "persistence --data dates --test 2020 --lead-hours 6")
    return csv_scores("scores")["persistence", "x", "", "global", "6", "acc"]


def test_the_climatology_stays_seasonal_with_a_gap_a_replaced_store_or_a_cut_cache():
    seasons(roll=1)
    persistence_acc()
    seasons()
    acc = persistence_acc()
    assert abs(acc) < 0.2 and xr.load_dataset("scores/scores.nc").climatology == "seasonal"
    (cache,) = Path("datasets/climatology").iterdir()
    cache.write_bytes(cache.read_bytes()[:1000])
    assert persistence_acc() == acc
    seasons(missing=[700])
    assert persistence_acc() == pytest.approx(acc, abs=0.01)


def test_the_climatology_does_not_follow_the_model(trained):
    run(train, "--train 2001-01-20:2001-01-24 --steps 1 --lr 0 --out child --init-from", trained)
    (
        run(evaluate, trained, "child --lead-hours 6 --out one"),
        run(evaluate, "child", trained, "--lead-hours 6 --out two"),
    )
    scores, key = csv_scores("one"), (MSL, "", "global", "6", "rmse")
    assert scores == csv_scores("two") and scores["child", *key] == scores["otter", *key]
    assert ("climatology", *key) in scores
    run(evaluate, trained, "child --train 2001 --lead-hours 6 --out given")  # so short a store has no ACC otherwise
    scores, key = csv_scores("given"), (MSL, "", "global", "6", "acc")
    assert scores["child", *key] == scores["otter", *key]


def test_caveats_are_in_the_table_the_file_and_the_pictures(store, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        at_step(patch, [0], lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        run(train, TINY, "--steps 3 --out run --data", store.path)
    convert(weather(120).roll(longitude=5))  # with the same moments
    run(evaluate, "run --data store --test 2001-01-10 --allow-seen --lead-hours 6")
    expected = "trained on these dates; unfinished, at step 1 of 3; trained on other data than this store holds"
    assert expected in capsys.readouterr().out and xr.load_dataset("run/scores/scores.nc").caveat[0] == expected
    assert expected in drawn(monkeypatch, "run")["rmse"].get_suptitle()


def test_wind_at_10_hpa_and_at_10_m_are_told_apart():
    wind = (weather(40)[Z].assign_coords(level=[10, 850]) / 1000).assign_attrs(units="m s-1")
    convert(xr.Dataset(dict(u=wind, u10=wind.isel(level=1, drop=True) / 2)))
    run(evaluate, "persistence --data store --lead-hours 6")
    rmse = xr.load_dataset("scores/scores.nc").rmse.sel(model="persistence", region="global", lead_hours=6)
    assert (
        rmse.sel(channel="u10").item() == pytest.approx(rmse.sel(channel="u850").item() / 2, rel=1e-3)
        and "u10hPa" in rmse.channel
    )


def test_other_scores_are_set_aside_and_an_input_is_never_replaced(trained):
    run(evaluate, trained, "--lead-hours 6 --out scores")
    Path("scores/plots").mkdir(), Path("scores/plots/rmse.png").touch()
    first = Path("scores/scores.csv").read_bytes()
    run(evaluate, trained, "--lead-hours 6 --out scores")
    assert sorted(os.listdir("scores")) == ["plots", "scores.csv", "scores.nc"]
    with pytest.raises(UserError, match="place of the reference"):
        run(evaluate, trained, "--lead-hours 6 --out scores --reference scores/scores.csv")
    run(evaluate, trained, "--lead-hours 6 --out scores --test 2001-01-29T00")
    (earlier,) = Path("scores/earlier").iterdir()
    assert (earlier / "scores.csv").read_bytes() == first and (earlier / "plots/rmse.png").exists()
    assert not Path("scores/plots").exists()


@pytest.mark.parametrize("name", ["scores.csv", "scores.nc"])
def test_a_reference_from_other_dates_is_refused(name, trained):
    run(evaluate, trained, "--test 2001-01-26 --lead-hours 6 --out other")
    Path("other", name).rename(name)
    with pytest.raises(UserError, match="same --test"):
        run(evaluate, trained, "--lead-hours 6 --out scores --reference", name)


def test_a_references_units_are_converted():
    Path("table.csv").write_text("variable,level,lead_hours,rmse,units\nz,500,24,5,m\nmsl,,24,0.6,hPa\nt2m,,24,1,degC")
    assert list(read_reference(Path("table.csv"), None).rmse.values()) == pytest.approx([49.03325, 60, 1])
    Path("table.csv").write_text("variable;level;lead_hours;rmse\nt2m;;24;1,125")
    assert list(read_reference(Path("table.csv"), None).rmse.values()) == [1.125]


def test_dates_that_a_model_trained_on_need_a_flag(trained):
    with pytest.raises(UserError, match="--allow-seen"):
        run(evaluate, trained, "--test 2001-01-10 --lead-hours 6 --out scores")
    run(evaluate, trained, "--test 2001-01-10 --lead-hours 6 --out scores --allow-seen")
    assert xr.load_dataset("scores/scores.nc").starts == 2


def test_models_side_by_side_keep_their_scores_and_their_names_stay_text(trained, trained_fuxi):
    names = "=1+1", "a$b^$,c"
    for name, folder in zip(names, (trained, trained_fuxi), strict=True):
        shutil.copytree(folder, name)
    run(evaluate, *names, "--train 2001 --test 2001-01-26:2001-01-30 --lead-hours 12 --out both")
    run(evaluate, names[1], "--train 2001 --test 2001-01-26:2001-01-30 --lead-hours 12 --out one")
    both, one = csv_scores("both"), csv_scores("one")
    assert {key[0] for key in both} == {"'=1+1", "a$b^$,c", "persistence", "climatology"}
    assert all(both[key] == value for key, value in one.items())
    assert read_reference(Path("both/scores.csv"), "=1+1").name == "=1+1"
    run(plot, "both --region europe")
    made = {file.stem for file in Path("both/plots").iterdir()}
    assert made == {"activity", "bias", "cost", "daily", "rmse", "scorecard", "skill", "spectra", "variability"}


def test_a_non_finite_forecast_is_reported_and_not_averaged_away(trained, monkeypatch, capsys):
    forward, bad = Forecaster.forward, int(hours("2001-01-30T12"))  # only the last start's second pass is from then

    def faulty(self, time, *rest):
        return forward(self, time, *rest).where(time.view(-1, 1, 1, 1, 1) != bad, math.inf)

    monkeypatch.setattr(Forecaster, "forward", faulty)
    run(evaluate, trained, "--lead-hours 18 --out scores")
    assert "NOT FINITE: 1 of 5 forecasts by otter, the first at 18 h" in capsys.readouterr().out
    assert {key[4] for key in csv_scores("scores") if key[0] == "otter"} == {"6", "12"}


def test_spread_and_skill_agree_for_a_calibrated_ensemble():
    scorer = evaluate.Scorer(GRID, [Channel("x", None, "1")], ["m"], [1], 12 * np.arange(200), torch.device("cpu"))
    draws = 3 * torch.randn(200, 4, 1, 17, 32)
    scorer.add(0, [draws[:, 1:]], draws[:, 0], torch.zeros(200, 1, 17, 32))
    scores = scorer.dataset().sel(region="global")
    expected = [1, 3 / math.pi**0.5, 3 * (4 / 3) ** 0.5]
    assert [scores[name].item() for name in ("spread_skill", "crps", "rmse")] == pytest.approx(expected, rel=0.01)


MADE_UP = """model,truth,variable,level,lead_hours,rmse
HRES,era5,geopotential,500,24,1
HRES,hres_t0,geopotential,500,24,50
HRES,hres_t0,geopotential,500,72,100
HRES,hres_t0,geopotential,850,24,1
HRES,hres_t0,2m_temperature,,24,0.5
HRES,hres_t0,2m_temperature,,72,2.0
"""


def made_up_reference(form):
    if form in ("hours", "timedelta"):
        leads = np.array([24, 72]) * (1 if form == "hours" else np.timedelta64(3600 * 10**9, "ns"))
        z = np.array([[[9, 9], [9, 9]], [[50, 1], [100, 1]]], float)
        variables = {
            f"rmse.{Z}": (("region", "lead_time", "level"), z),
            f"rmse.{T2M}": (("region", "lead_time"), [[9, 9], [0.5, 2.0]]),
            f"acc.{T2M}": (("region", "lead_time"), np.ones((2, 2))),
        }
        path = Path("hres_vs_hres_t0_32x17_2001.nc")
        xr.Dataset(variables, dict(region=["tropics", "global"], lead_time=leads, level=[500, 850])).to_netcdf(path)
        return path
    spreadsheet = (
        "\ufeffMy table\r\n\r\n" + MADE_UP.replace(",", ";").replace(".", ",").replace("\n", "\r\n") + ";;;;;\r\n"
    )
    spreadsheet = spreadsheet.replace("HRES;hres_t0;2m_temperature;;72", "Hres;HRES_T0; T2M ;2;72")
    Path("reference.csv").write_text(spreadsheet if form == "spreadsheet" else MADE_UP, "utf-8")
    return Path("reference.csv")


@pytest.mark.parametrize("form", ["csv", "spreadsheet", "hours", "timedelta"])
def test_skill_score_equals_a_calculation_by_hand(form, store):
    ours = [[40, 60, 90], [7, 7, 7], [0.6, 1, 1], [7, 7, 7]]  # z500, z850, t2m and msl at 24, 48 and 72 h
    coords = dict(model=["run"], channel=["z500", "z850", "t2m", "msl"], region=["global"], lead_hours=[24, 48, 72])
    scores = xr.DataArray(np.reshape(ours, (1, 4, 1, 3)), coords).to_dataset(name="rmse")
    reference = read_reference(made_up_reference(form), None)
    evaluate.add_skill(scores, reference.name, comparison(reference, store.channels, [24, 48, 72]))
    # At 24 h: (1 - 40/50 + 1 - 0.6/0.5) / 2 = 0. At 72 h: (1 - 90/100 + 1 - 1/2) / 2 = 0.3. z850 is no headline.
    assert scores.skill.values[0] == pytest.approx([0, math.nan, 0.3], nan_ok=True)
    table = results.skill_table(scores)
    assert "averaged over z500 t2m" in table and table.split()[-2:] == ["+30.00%", "+15.00%"]


def test_skill_against_another_run_and_refusals(trained, trained_fuxi, capsys):
    run(evaluate, trained_fuxi, "--lead-hours 24 --out base")
    for reference in "base", "base/scores.csv":
        run(evaluate, trained, trained_fuxi, "--lead-hours 24 --reference", reference)
        assert "6-24 h is the mean over 6, 12, 18, 24 h" in capsys.readouterr().out
        assert np.allclose(xr.load_dataset("scores/scores.nc").skill.sel(model="fuxi"), 0)
    for name, cause in ("x_240x121_2001.nc", "240x121 grid"), ("x_32x17_2020.nc", "covers 2020-01-01"):
        with pytest.raises(UserError, match=cause):
            run(evaluate, trained, "--lead-hours 24 --reference", made_up_reference("hours").rename(name))
    for text, cause in (
        (MADE_UP + "HRES,hres_t0,z,500,24,51", "two RMSEs"),
        (MADE_UP + "HRES,hres_t0,z,500,48,1,5", "line 8"),
    ):
        Path("bad.csv").write_text(text)
        with pytest.raises(UserError, match=cause):
            read_reference(Path("bad.csv"), None)


def test_published_table_gives_hres_on_its_own_analysis(real):
    path = real / "scores/weatherbench2_rmse_240x121_2020.csv"
    reference = read_reference(path, None)
    assert (reference.name, reference.grid, len(reference.rmse)) == ("IFS-HRES:hres_t0", "240x121", 10)
    assert read_reference(path, "GraphCast").rmse[Z, 500, 24] == 39.769


def test_a_box_equal_to_europe_gives_europes_scores(trained, capsys):
    run(evaluate, trained, "--train 2001 --lead-hours 12 --region 35 75 -12.5 42.5 --out scores")
    scores = xr.load_dataset("scores/scores.nc")[["rmse", "bias", "acc", "activity"]]
    xr.testing.assert_allclose(scores.sel(region="box", drop=True), scores.sel(region="europe", drop=True), rtol=1e-12)
    assert "box RMSE" in capsys.readouterr().out
    for region, cause in ("1 2 1 2", "no point"), ("75 35 0 10", "SOUTH NORTH"):
        with pytest.raises(UserError, match=cause):
            run(evaluate, trained, "--lead-hours 12 --region", region)


def test_the_validation_period_and_activity(trained):
    run(evaluate, trained, "--test val --train 2001 --lead-hours 6 --out scores")
    scores, field = xr.load_dataset("scores/scores.nc"), weather(120)[MSL].astype(float)
    assert scores.test_period == "2001-01-25T00:2001-01-27T18"
    before, after = (area_mean((field[i:108:2] - field[:96].mean("time")) ** 2).mean().item() ** 0.5 for i in (96, 97))
    ours = scores.sel(model="persistence", channel="msl", region="global", lead_hours=6)
    assert (ours.activity.item(), ours.relative_activity.item()) == pytest.approx((before, before / after), rel=1e-4)


@pytest.mark.parametrize("folder", ["trained", "ensemble"])
def test_a_forecast_file_scores_what_its_model_does(folder, store, request):
    folder = request.getfixturevalue(folder)
    run(forecast, folder, store.path, "--start 2001-01-28T12 --lead-hours 240 --out made.nc")
    run(evaluate, "made.nc --out file --data", store.path)
    run(evaluate, folder, "--test 2001-01-28T12 --lead-hours 54 --out model")
    expected = {("made" if key[0] == folder.name else key[0], *key[1:]): x for key, x in csv_scores("model").items()}
    assert csv_scores("file") == pytest.approx(expected, rel=1e-9)
    run(forecast, folder, store.path, "--start 2001-01-10T12 --lead-hours 6 --out seen.nc")
    with pytest.raises(UserError, match="--allow-seen"):
        run(evaluate, "seen.nc --data", store.path)


@pytest.mark.parametrize("form", ["zarr", "folder"])
def test_another_models_forecasts_are_scored_with_no_climatology(form):
    convert(weather(12))
    truth, leads = weather(20)[[Z, MSL]], np.array([0, 12, 24], "timedelta64[h]").astype("timedelta64[ns]")
    starts = truth.time[[1, 5]].rename(time="start").drop_vars("start", errors="ignore")
    theirs = truth.sel(time=starts + xr.DataArray(leads, dict(prediction_timedelta=leads))).drop_vars("time")
    theirs = theirs.assign_coords(start=starts.values).rename(start="time").transpose(..., "latitude")
    theirs[MSL] = ((theirs[MSL] + 30) / 100).assign_attrs(units="hPa")
    theirs = theirs.isel(latitude=slice(None, None, -1))
    if form == "zarr":
        theirs.to_zarr(path := "theirs.zarr", zarr_format=2)
    else:
        path = write_files([theirs.isel(time=0), theirs.isel(time=[1])], Path("theirs"))
    run(evaluate, path, "--data store")
    scores = csv_scores("scores")
    assert scores["theirs", MSL, "", "global", "24", "bias"] == pytest.approx(30, abs=0.02)
    assert {key[0] for key in scores} == {"theirs", "persistence"} and {key[4] for key in scores} == {"12", "24"}
    assert {key[5] for key in scores} == {"rmse", "mae", "bias"} and xr.load_dataset("scores/scores.nc").starts == 2


def simulated_errors(rng, starts, memory, gap=0.0):
    """Two models' mean squared errors: shared weather, and each one's own autocorrelated luck."""
    noise = rng.normal(size=(3, starts + 200)) * (1 - memory**2) ** 0.5
    for t in range(1, noise.shape[1]):
        noise[:, t] += memory * noise[:, t - 1]
    mse = np.exp(0.3 * noise[0, 200:] + 0.1 * noise[1:, 200:] + np.array([[0], [gap]]))
    return xr.DataArray(mse, dict(model=["a", "b"]), dims=("model", "start"))


@pytest.mark.parametrize("memory", [0.5, 0.9])
def test_the_interval_covers_zero_for_equal_models_and_finds_a_real_gap(memory):
    rng = np.random.default_rng(0)

    def covered(gap):
        intervals = [differences(simulated_errors(rng, 732, memory, gap)) for _ in range(200)]
        return np.mean([(x["difference_low"] < 0 < x["difference_high"]).item() for x in intervals])

    assert covered(0.0) >= 0.9 and covered(0.15) < 0.1


def test_differences_are_printed_with_an_interval_only_where_there_are_starts_enough(
    trained, base_run, monkeypatch, capsys
):
    run(evaluate, trained, base_run, "--lead-hours 6 --out few")
    scores = xr.load_dataset("few/scores.nc").sel(region="global", channel="msl", shown="msl", lead_hours=6)
    assert scores.difference.sel(model="base") == pytest.approx((scores.rmse[1] - scores.rmse[0]).item())
    assert "difference_low" not in scores and "±" not in capsys.readouterr().out
    monkeypatch.setattr("support.stats.FEWEST_STARTS", 8)
    run(evaluate, trained, base_run, "--lead-hours 6 --test 2001-01-25:2001-01-30 --out many")
    printed = capsys.readouterr().out
    assert "±" in printed and "does not cover the seed" in printed
    scores = xr.load_dataset("many/scores.nc").rmse.sel(region="global", channel="z500", lead_hours=6)
    cell = drawn(monkeypatch, "many")["scorecard"].axes[0].texts[0].get_text()
    assert cell == f"{100 * (scores[1] / scores[0] - 1).item():+.1f}•"


# ---- Rain and the sea


def test_rain_and_sea_temperature_are_forecast_from_an_analysis_with_no_rain(wet):
    truth = wet_weather()
    made = forecast.forecast(wet / "run", truth.drop_vars(RAIN), "2001-01-28T00", 12).squeeze()
    xr.testing.assert_equal(made, forecast.forecast(wet / "run", truth, "2001-01-28T00", 12).squeeze())
    expected = truth.sel(time=made.valid_time)
    assert made[RAIN].min() == 0 and (made[RAIN] - expected[RAIN]).std() < 0.5 * expected[RAIN].std()
    assert np.array_equal(made[SST].isnull(), expected[SST].isnull())
    assert (made[SST] - expected[SST])[0].std() < truth[SST].diff("time").std()
    filled = forecast.forecast(wet / "run", truth.fillna(271.5), "2001-01-28T00", 12).squeeze()
    xr.testing.assert_equal(filled, made)


def test_rain_is_never_fed_back_and_fuxi_keeps_it_as_an_input(wet):
    run(train, TINY, "--arch fuxi --depths 1 --steps 1 --out fuxi --data", wet / "store")
    store = Store(wet / "store")
    past, rain = store.read(np.arange(4)[None]), [channel.name for channel in store.channels].index(RAIN)
    wetter = past.index_fill(2, torch.tensor(rain), 0.01)
    for folder, is_input in (wet / "run", False), ("fuxi", True):
        net = model.load(folder)
        assert torch.equal(*(step_once(net, x).nan_to_num() for x in (past, wetter))) != is_input


def test_holes_stay_out_of_the_statistics_the_loss_and_the_scores(wet):
    truth, store, net = wet_weather()[SST].astype(float), Store(wet / "store"), model.load(wet / "run")
    column = [channel.name for channel in store.channels].index(SST)
    assert np.allclose(everything(store)[:, column], truth, equal_nan=True, rtol=1e-5)
    assert [net.mean[column].item(), net.std[column].item()] == pytest.approx(
        [np.nanmean(truth[:96]), np.nanstd(truth[:96])]
    )
    frame = store.read(np.array([0]))
    wrong = frame.clone()
    wrong[:, column] += 2 * net.scale[column]
    assert train.Loss(net, "rmse", [])(wrong, frame).item() == pytest.approx(0.1 * 2, abs=1e-4)
    run(evaluate, wet / "run", "--lead-hours 6 --test 2001-01-28T00 --out scores")
    scores = csv_scores("scores")
    expected = area_mean((truth[109] - truth[108]) ** 2).item() ** 0.5
    assert scores["persistence", SST, "", "global", "6", "rmse"] == pytest.approx(expected, rel=1e-3)
    assert scores["run", SST, "", "global", "6", "rmse"] < expected
    assert not xr.load_dataset("scores/scores.nc").non_finite_starts.any()


def test_a_model_gains_rain_and_the_sea_by_fine_tuning_and_passes_them_on(trained, wet):
    run(train, "--rollout 2:2 --steps 2 --out child --data", wet / "store", "--init-from", trained)
    run(distill, "--teacher child --student-blocks 2 --steps 2 --out student")
    made = forecast.forecast("student", wet_weather().drop_vars(RAIN), lead_hours=6)
    assert log("child")[-1]["skipped"] == "0" and made[RAIN].notnull().all() and made[SST].isnull().any()


def test_humidity_is_never_written_or_scored_negative():
    humidity = (wet_weather()[RAIN].expand_dims(level=[850], axis=1)).assign_attrs(units="kg/kg")
    convert(humidity.to_dataset(name="q"))
    run(train, TINY, "--steps 1 --data store --out run")
    assert step_once(model.load("run"), Store("store").read(np.arange(4)[None])).min() < 0
    assert forecast.forecast("run", "store", lead_hours=6).specific_humidity.min() == 0
    run(evaluate, "run --lead-hours 6 --test 2001-01-28T00")
    scores = xr.load_dataset("run/scores/scores.nc")
    assert (scores.bias_map.sel(model="run") + scores.truth_map).min() > -1e-9


# ---- Forecasts and pictures


@pytest.mark.parametrize(
    ("latitude", "longitude"), [(40.7, -74.0), (51.5, -0.1), (-17.0, 179.9), (-17, -179.9), (90, 3)]
)
def test_places_are_interpolated_all_round_the_globe(latitude, longitude):
    field = weather(grid=Grid.regular(32, 17))[MSL][0].astype(float)
    along = [np.interp(longitude, field.longitude, row, period=360) for row in field.values]
    assert forecast.at(field, latitude, longitude).item() == pytest.approx(np.interp(latitude, field.latitude, along))


def test_a_table_of_places_has_an_ensembles_quantiles(ensemble, store):
    flags = ensemble, store.path, "--lead-hours 12 --members 5 --out"
    run(forecast, *flags, "f.nc")
    for _ in "new", "replaced":
        run(forecast, *flags, "f.csv --at Lima=-11.25,-78.75", Path('=São "Tomé", PT=0,0'))
    with open("f.csv", encoding="utf-8") as file:
        rows = {(row["place"], row["variable"], row["level"], row["lead_hours"]): row for row in csv.DictReader(file)}
    row = rows["Lima", Z, "850", "12"]
    members = xr.load_dataset("f.nc")[Z].sel(level=850, latitude=-11.25, longitude=281.25)[0, 1].values
    assert (row["valid_time"], row["units"], len(rows)) == ("2001-01-31T06:00Z", "m2 s-2", 2 * 4 * 2)
    expected = [members.mean(), *np.quantile(members, [0.1, 0.5, 0.9])]
    assert [float(row[key]) for key in ("value", "q10", "q50", "q90")] == pytest.approx(expected, abs=0.01)
    assert ('\'=São "Tomé", PT', MSL, "", "6") in rows
    for words, cause in (
        ("f.csv", "go together"),
        ("f.csv --at Lima=-77,-12,1", "LAT,LON"),
        ("f.csv --at X=91,0", "LAT"),
    ):
        with pytest.raises(UserError, match=cause):
            run(forecast, *flags, words)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # cfgrib's own use of xarray
@pytest.mark.parametrize("folder", ["wet", "ensemble"])
def test_grib_holds_the_netcdfs_values(folder, wet, request):
    import cfgrib

    checkpoint = wet / "run" if folder == "wet" else request.getfixturevalue(folder)
    for name in "f.nc", "f.grib2", "f.grib2":
        run(forecast, checkpoint, wet / "store", "--lead-hours 12 --out", name)
    made = xr.load_dataset("f.nc").squeeze("time")
    assert made.model == checkpoint.name and made.valid_time[1] == np.datetime64("2001-01-31T06")
    read = {key: x for part in cfgrib.open_datasets("f.grib2", dict(indexpath="")) for key, x in part.items()}
    names = dict(z=Z, t2m=T2M, msl=MSL) | (dict(unknown=RAIN, sst=SST) if folder == "wet" else {})
    assert set(read) == set(names)
    for key, name in names.items():
        ours, theirs = made[name], read[key].transpose("step", ...).sortby("latitude") / (1000 if name == RAIN else 1)
        theirs = theirs.sortby("isobaricInhPa") if key == "z" else theirs
        assert np.array_equal(theirs.valid_time, made.valid_time) and np.allclose(theirs.longitude, made.longitude)
        assert np.allclose(theirs, ours, rtol=2e-7, atol=float(ours.max() - ours.min()) / 2**15, equal_nan=True)
    Path("analysis.grib2").write_bytes(as_grib(weather()))
    with pytest.raises(UserError, match="exists already"):
        run(forecast, checkpoint, wet / "store", "--out analysis.grib2")


@pytest.mark.skipif(not shutil.which("cdo"), reason="needs cdo")
def test_cdo_lists_all_of_a_grib_forecast(wet):
    run(forecast, wet / "run", wet / "store", "--lead-hours 12 --out f.grib2")
    listing = subprocess.run(["cdo", "sinfon", "f.grib2"], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"P16 +: (\w+)", listing) == ["z", "2t", "msl", "sst", "param8"]
    assert "50000 to 85000" in listing and re.findall(r"2001-01-31 (\d\d)", listing) == ["00", "06"]


@pytest.mark.parametrize("folder", ["trained", "trained_fuxi", "ensemble"])
def test_rmse_from_forecast_files_equals_evaluates(folder, request):
    folder, truth = request.getfixturevalue(folder), weather(120)
    members = "--members 3 --seed 7" if folder.name == "ensemble" else ""
    run(evaluate, folder, members, "--test 2001-01-28 --lead-hours 18 --out scores")
    squares = []
    for end in 109, 111:  # the files hold no future and no static field
        analysis = write_files(new_cds(truth.isel(time=slice(100, end))[[Z, T2M, MSL]]), Path(f"to-{end}"))
        run(forecast, folder, analysis, members, "--lead-hours 18 --out forecast.nc")
        made = xr.load_dataset("forecast.nc")
        assert made[Z].dims == (
            "time",
            "prediction_timedelta",
            *["number"] * bool(members),
            "level",
            "latitude",
            "longitude",
        )
        error = made[[Z, MSL]] - truth.sel(time=made.valid_time).drop_vars(["time", "land_sea_mask"])
        squares.append(area_mean((error.mean("number") if members else error) ** 2).isel(time=0))
    rmse, ours = (
        np.sqrt((squares[0] + squares[1]) / 2),
        xr.load_dataset("scores/scores.nc").rmse.sel(region="global")[0],
    )
    assert np.allclose(rmse[MSL], ours.sel(channel="msl"), rtol=1e-3)
    assert np.allclose(rmse[Z].sel(level=850), ours.sel(channel="z850"), rtol=1e-3)


def test_python_forecast_equals_the_file_and_members_follow_the_seed(ensemble):
    run(
        forecast,
        ensemble,
        write_files(weather(), Path("files")),
        "--start 2001-01-02T06:00 --lead-hours 12 --members 3",
    )

    def members(count, seed):
        return forecast.forecast(ensemble, weather(), "2001-01-02 06:00", 12, count, seed)

    xr.testing.assert_equal(members(3, 0), xr.load_dataset("forecasts/2001-01-02T06.nc"))
    xr.testing.assert_allclose(members(2, 0), members(3, 0).isel(number=[0, 1]), rtol=1e-6)
    assert not members(3, 1).equals(members(3, 0))


def test_python_forecast_takes_paths(trained):
    expected = forecast.forecast(trained, weather(), lead_hours=6)
    folder = write_files([weather()[[Z]], weather()[[T2M, MSL]]], Path("files"))
    for analysis in folder, "files", [folder / "0.nc", "files/1.nc"], convert(weather()).path:
        xr.testing.assert_allclose(forecast.forecast(model.load(trained), analysis, lead_hours=6), expected, rtol=1e-4)


def test_a_padded_zarr_store_starts_from_its_last_whole_time(trained):
    padded = weather(40)[[Z, T2M, MSL]]
    padded[MSL][9:], padded[Z][11:], padded[T2M][11:] = np.nan, np.nan, np.nan
    padded.to_zarr("padded.zarr", zarr_format=2)
    assert forecast.forecast(trained, "padded.zarr", lead_hours=6).time == padded.time[8].values


@pytest.mark.parametrize("start", ["2001-01-02T06:00:00+00:00", "2001-01-02T08+02:00", weather().time.values[5]])
def test_forms_of_the_start(start, trained):
    assert forecast.forecast(trained, weather(), start, 6).time == np.datetime64("2001-01-02T06")


@pytest.mark.parametrize("flags", ["--members 1000000000", "--lead-hours 6000000000"])
def test_a_forecast_that_cannot_fit_is_refused_with_its_size(flags, ensemble, store):
    with pytest.raises(UserError, match=r"[\d,.]{6,} GB"):
        run(forecast, ensemble, store.path, flags)
    with pytest.raises(UserError, match=r"GiB|no 00 or 12 UTC start"):
        run(evaluate, ensemble, flags)
    with pytest.raises(UserError, match="GiB"):
        forecast.forecast(ensemble, weather(), members=10**9)


def test_a_failed_write_is_one_line_and_leaves_no_file(trained, store):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    output = spawn("forecast.py", trained, store.path, "--out f.nc", prelude=limit).communicate()[0]
    assert output == "error: could not write f.nc; is the disk full? An earlier one is untouched\n" and not os.listdir()


def test_forecast_regrids_a_finer_analysis(trained):
    fine, coarse = (
        forecast.forecast(trained, weather(grid=grid), lead_hours=6) for grid in (Grid.regular(96, 49), GRID)
    )
    assert area_mean(abs(fine - coarse))[MSL].item() < 15  # of a wave of 1200 Pa


def test_forecast_refusals(trained):
    clean, unlabelled, holed = weather(), weather(), weather()
    unlabelled[Z].values[:, 0] *= 1.5
    holed[MSL][-2, 3, 3] = np.nan
    for analysis, cause in [
        (clean.drop_isel(time=6), "2001-01-02T12 is missing"),
        (clean.isel(time=[0, 1]), "needs every 6 hours"),
        (clean.drop_vars(T2M).isel(level=[0]), "geopotential 850 hPa .*2m_temperature"),
        (clean.assign({MSL: (clean[MSL] / 100).assign_attrs(units="Pa")}), "mean_sea_level_pressure runs from"),
        (unlabelled, "geopotential 500 hPa has mean"),
        (holed, "NaN at 2001-01-02T12"),
        (clean.assign({T2M: clean[T2M].where(clean.time != clean.time[-2], 280)}), "2m_temperature has mean"),
        (weather(grid=Grid.regular(16, 9)), "coarser"),
    ]:
        with pytest.raises(UserError, match=cause):
            forecast.forecast(trained, analysis)
    with pytest.raises(UserError, match="needs an ensemble model"):
        forecast.forecast(trained, clean, members=4)
    before = store_bytes(write_files(clean, Path("files")))
    with pytest.raises(UserError, match="exists already"):
        run(forecast, trained, "files --out files/0.nc")
    assert store_bytes("files") == before


def test_pictures_of_a_run_and_a_forecast(trained):
    from PIL import Image

    run(plot, trained, "--out pictures")
    run(forecast, trained, write_files(weather(), Path("files")), "--lead-hours 18 --out f.nc")
    run(plot, "f.nc --out pictures --region -40 40 300 60")
    assert {"training.png", "forecast.png", "forecast.gif"} <= set(os.listdir("pictures"))
    with Image.open("pictures/forecast.gif") as gif:
        assert gif.n_frames == 3
    with pytest.raises(UserError, match="not a forecast"):
        run(plot, "files/0.nc")


def test_plotted_scores_are_the_written_ones(trained, monkeypatch):
    run(evaluate, trained, "--lead-hours 12 --out scores")
    written, figures = csv_scores("scores"), drawn(monkeypatch, "scores --region europe")
    whole = drawn(monkeypatch, "scores")
    for lead in 6, 12:
        europe = written["otter", Z, "850", "europe", str(lead), "rmse"]
        assert curve(figures["rmse"], "z850", "otter")[lead] == pytest.approx(europe)
        for region, skill in ("europe", figures["skill"]), ("global", whole["skill"]):
            ours, baseline = (written[name, MSL, "", region, str(lead), "rmse"] for name in ("otter", "persistence"))
            assert curve(skill, "msl", "otter")[lead] == pytest.approx(100 - 100 * ours / baseline)


def test_maps_have_north_up_and_east_right():
    _, (axes,) = drawing.panels([""], "")
    field = xr.zeros_like(weather()[MSL][0])
    field.loc[dict(latitude=45, longitude=270)] = 1
    (peak,) = drawing.fill(axes, field, REGIONS["global"], dict(levels=[0.9, 1.1])).get_paths()
    drawing.frame_map(axes, REGIONS["global"], earth=True)
    assert peak.contains_point((-90, 45)) and (axes.get_xlim(), axes.get_ylim()) == ((-180, 180), (-90, 90))
    coast = np.concatenate(axes.collections[-1].get_segments())
    near = [np.hypot(*(coast - place).T).min() for place in [(18.5, -34.3), (-77.1, -12.1), (-30, 20), (20, 20)]]
    assert max(near[:2]) < 1.5 and min(near[2:]) > 4  # Cape Town and Lima; the Atlantic and the Sahara


def test_weather_maps_are_in_forecasters_units(wet, monkeypatch):
    run(forecast, wet / "run", wet / "store", "--start 2001-01-28T00 --lead-hours 6 --out f.nc")
    figure = drawn(monkeypatch, "f.nc --vars msl t2m tp")["forecast"]
    maps, bars = figure.axes[:3], figure.axes[3:]
    assert [axes.get_title() for axes in maps] == [f"{x}, +6 h: Sun 2001-01-28 06 UTC" for x in ("msl", "t2m", "tp")]
    assert [axes.get_ylabel() for axes in bars] == ["hPa", "°C", "mm in 6 h"]
    pressure, temperature, rain = (axes.collections[0] for axes in maps)
    assert 985 < pressure.zmin < pressure.zmax < 1035 and -20 < temperature.zmin < temperature.zmax < 35
    assert rain.zmax == pytest.approx(1000 * xr.load_dataset("f.nc")[RAIN].max().item(), rel=1e-4)
    assert (pressure.extend, rain.extend) == ("both", "max") and "1008" in [text.get_text() for text in maps[0].texts]


def test_an_ensembles_spread_as_pdf_and_its_meteograms(ensemble, store, monkeypatch):
    run(forecast, ensemble, store.path, "--lead-hours 12 --members 3 --out f.nc")
    run(plot, "f.nc --vars z500 --format pdf")
    assert Path("f/spread.pdf").read_bytes().startswith(b"%PDF")
    run(forecast, ensemble, store.path, "--lead-hours 12 --members 3 --out f.csv --at ../$a$=0,0 NA=45,90")
    figures = drawn(monkeypatch, "f.csv --vars t2m")
    expected = xr.load_dataset("f.nc")[T2M].sel(latitude=45, longitude=90).mean("number").squeeze() - 273.15
    assert set(figures) == {"meteogram-a", "meteogram-NA"}
    assert np.allclose(figures["meteogram-NA"].axes[0].lines[0].get_ydata(), expected, atol=1e-3)


def test_a_table_of_places_as_a_spreadsheet_saves_it(monkeypatch):
    rows = (
        "Place; Valid time;lead_hours;variable;level;value;units",
        f"Köln;2026-01-01 06:00;6;{T2M};;283,15;K",
        ";;;;;;",
    )
    Path("places.csv").write_text("\r\n".join(rows), "utf-8-sig")
    assert drawn(monkeypatch, "places.csv")["meteogram-Köln"].axes[0].lines[0].get_ydata() == pytest.approx([10])
    Path("places.csv").write_text("\n".join(rows).replace("283,15", "1,283"), "utf-8")
    with pytest.raises(UserError, match="decimals or thousands"):
        run(plot, "places.csv")


def test_runs_are_overlaid_and_their_settings_are_plain_json(trained, base_run, monkeypatch):
    figure = drawn(monkeypatch, trained, base_run)["training"]
    for folder in trained, base_run:
        last = log(folder)[-1]
        assert curve(figure, "loss", folder.name) == {int(last["step"]): float(last["val_loss"])}
    settings = json.loads((trained / "settings.json").read_text())
    assert [settings[key] for key in ("recipe", "lr", "steps", "depths")] == ["tuned", 3e-3, 40, [1, 4, 1, 4, 1]]


def test_a_box_has_its_own_curves_or_says_that_they_are_global(trained, monkeypatch):
    run(evaluate, trained, "--lead-hours 12 --region -30 10 -80 -40 --out scores")
    figures, written = drawn(monkeypatch, "scores"), csv_scores("scores")
    assert curve(figures["rmse"], "msl", "otter")[12] == pytest.approx(written["otter", MSL, "", "box", "12", "rmse"])
    scores = xr.load_dataset("scores/scores.nc").sel(model="otter", shown="msl", lead_hours=12, wavenumber=2)
    assert curve(figures["spectra"], "msl at 12 h", "otter")[2] == (scores.spectrum / scores.truth_spectrum).item()
    assert (
        "global, as this box was not scored" in drawn(monkeypatch, "scores --region 0 40 0 90")["rmse"].get_suptitle()
    )


def test_a_missing_extra_names_its_install_command(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match=r'pip install "\.\[plot\]"'):
        run(plot, trained)


# ---- The repository


def test_no_import_runs_in_a_circle_and_formats_knows_only_the_vocabulary():
    sources = [file for folder in (".", "support", "formats") for file in (HERE / folder).glob("*.py")]
    files = {
        ".".join(file.relative_to(HERE).with_suffix("").parts): file for file in sources if "test" not in file.name
    }
    imports = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names} & set(files)
            elif isinstance(node, ast.ImportFrom):
                imports[name] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)} & set(files)
    graphlib.TopologicalSorter(imports).prepare()
    outside = {other for name in files if "formats" in name for other in imports[name] if "formats" not in other}
    assert outside == {"support.errors", "support.files", "support.grids", "support.periods", "support.variables"}
    assert not imports["muon"]


def recipe(title):
    """The blocks of Python under a heading of docs/hacking.md."""
    section = (HERE / "docs/hacking.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def test_the_recipe_for_a_backbone(store, monkeypatch):
    code, entry = recipe("Add a backbone")
    scope = dict(vars(model))
    exec(code + entry, scope)
    monkeypatch.setitem(model.BACKBONES, "convnet", scope["BACKBONES"]["convnet"])
    run(train, "--arch convnet --dim 16 --steps 30 --accum 1 --lr 1e-2 --scaled-head --out run --data", store.path)
    run(train, "--init-from run --rollout 2:2 --steps 1 --out child")
    run(evaluate, "child --lead-hours 6 --out scores")
    scores = csv_scores("scores")
    assert scores["child", MSL, "", "global", "6", "rmse"] < scores["persistence", MSL, "", "global", "6", "rmse"]


def test_the_recipe_for_a_metric(store):
    term, metric = recipe("Add a metric")
    source = (HERE / "evaluate.py").read_text()
    source = source.replace("    return maps\n", f"{term}    return maps\n").replace("    mae=", f"{metric}    mae=")
    exec(source, scope := dict(__name__="fork"))
    scope["main"](f"persistence --lead-hours 6 --test 2001-01-29T00 --metric too_high --data {store.path}".split())
    before, after = weather(120)[MSL][112:114]
    expected = area_mean(before > after).item()
    assert csv_scores("scores")["persistence", MSL, "", "global", "6", "too_high"] == pytest.approx(expected, abs=0.005)


def test_the_recipe_for_tensors(trained, store):
    shutil.copytree(trained, "runs/base")
    shutil.copytree(store.path, "datasets/era5")
    exec(recipe("Call a model on tensors")[0], scope := {})
    expected = forecast.forecast(trained, store.path, lead_hours=24)[MSL][0]
    assert np.allclose(torch.cat(scope["frames"])[:, 3], expected, rtol=1e-5)
