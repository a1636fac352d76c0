"""The maths of the six core files, each held to something independent: a plain loop, torch, xarray or arithmetic.

Run `python test_all.py` after every change; besides nanoOtter's five packages, it needs only pytest. The other tests
are in tests/, with the helpers and fixtures.
"""

import itertools
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from torch.utils.flop_counter import FlopCounterMode

import distill
import evaluate
import model
import train
from model import Design, Forecaster
from muon import Muon, orthogonalise
from support import int8
from support.grids import Grid, harmonics
from support.periods import Period, Periods, hours
from support.variables import Channel, Event
from tests.helpers import (
    CPU,
    GRID,
    MSL,
    T2M,
    TINY,
    Z,
    area_mean,
    convert,
    csv_scores,
    full_size,
    log,
    run,
    same_weights,
    small,
    step_once,
    store_of_times,
    store_of_values,
    weather,
    weights,
)

# ---- model.py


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
@pytest.mark.parametrize("tuned", [False, True])
def test_any_global_grid(shape, changes, tuned):
    forecast = step_once(small(Grid.regular(*shape), mix=tuned, overlap=tuned, bypass=tuned, **changes))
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


@pytest.mark.parametrize("outlier", [1, 100])
def test_the_three_products_in_8_bits_follow_floats(outlier):
    layer, x, grad = int8.Linear(96, 80), torch.randn(2, 50, 96), torch.randn(2, 50, 80)
    x[..., 3] *= outlier
    grad[..., 5] /= outlier
    layer.weight.data[:, 3] /= outlier
    layer.weight.data[5] *= outlier
    w, rows = layer.weight.detach(), grad.flatten(0, 1)
    expected = x @ w.T + layer.bias, grad @ w, rows.T @ x.flatten(0, 1), rows.sum(0)
    layer.round(trains=True)
    y = layer(x.requires_grad_())
    for ours, exact in zip([y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)], expected, strict=True):
        ours, exact = (value.reshape(-1, value.size(-1)) for value in (ours, exact))
        assert ((ours - exact).norm(dim=0) < 0.02 * exact.norm(dim=0)).all()  # each channel, large or small


def test_tendencies_are_the_changes_between_frames_in_their_own_units():
    net = small(tendencies=True, clock="none")
    net.change.fill_(0.5)
    with distill.watching([net.backbone], inputs=True) as seen:
        step_once(net, torch.tensor([1.0, 2, 4, 7]).view(1, 4, 1, 1, 1).expand(1, 4, 2, 17, 32))
    assert seen[0][0, :, 0, 0].tolist() == [2, 2, 4, 4, 6, 6, 7, 7]


def test_a_new_scaled_head_is_persistence():
    past = torch.randn(1, 4, 2, 17, 32)
    assert torch.equal(step_once(small(scaled_head=True, overlap=True, bypass=True), past), past[:, -1])


@torch.no_grad()
def test_mix_adds_each_tokens_neighbours_round_the_globe_and_not_over_the_poles():
    mix, x = model.Mix(3), torch.randn(2, 4, 5, 3)
    assert torch.equal(mix(x), x)
    mix.weight.normal_()
    expected = x.clone()
    for row, column, up, right in itertools.product(range(4), range(5), (-1, 0, 1), (-1, 0, 1)):
        if 0 <= row + up < 4:
            expected[:, row, column] += mix.weight[:, 0, 1 + up, 1 + right] * x[:, row + up, (column + right) % 5]
    torch.testing.assert_close(mix(x), expected)


@pytest.mark.parametrize(("patch", "shape"), [((2, 2), (6, 8)), ((3, 2), (7, 8)), ((3, 3), (7, 9))])
@torch.no_grad()
def test_an_overlapping_head_equals_a_plain_loop(patch, shape):
    head, tokens = model.OverlappingHead(5, 1, patch, 2), torch.randn(5, 3, 4)
    expected = head.bias.expand(shape).clone()
    for i, j, up, right in np.ndindex(3, 4, *head.kernel_size):
        if 0 <= (row := 2 * i + up - 1) < shape[0]:
            expected[row, (2 * j + right - 1) % shape[1]] += tokens[:, i, j] @ head.weight[:, 0, up, right]
    torch.testing.assert_close(head(tokens[None])[0, 0], expected)


@torch.no_grad()
def test_the_bypass_maps_each_point_alone():
    net, past = small(scaled_head=True, bypass=True, clock="none"), torch.randn(1, 4, 2, 17, 32)
    net.backbone.bypass.weight[0, 5] = 3  # from the second channel of the third frame
    torch.testing.assert_close(step_once(net, past)[0, 0], past[0, -1, 0] + 3 * past[0, 2, 1])


# ---- data.py


def test_a_store_gives_back_its_frames_and_their_statistics():
    values = np.random.default_rng(0).normal(54000, 3000, (20, 1, 4, 8)) + 100 * np.arange(20)[:, None, None, None]
    store, period = store_of_values("store", 6 * np.arange(20), values), Period(0, 6 * 14)
    ((frames, times),) = store.batches([np.array([[3, 4], [19, 0]])], torch.device("cpu"))
    assert times.tolist() == [[18, 24], [114, 0]]
    assert np.abs(frames.numpy() - values[[[3, 4], [19, 0]]]).max() < 1e-5 * np.ptp(values)
    mean, std = store.statistics(period, store.static)
    assert [*mean, *std] == pytest.approx([values[:15].mean(), values[:15].std()], rel=1e-5)
    changes = [np.sqrt(np.mean((values[k : 13 + k] - values[:13]) ** 2)) for k in (1, 2)]
    assert store.typical_change(period, 2) == pytest.approx(changes, rel=1e-5)


@pytest.mark.parametrize("inside", [True, False])
def test_samples_equal_a_plain_search_and_cross_no_gap(inside):
    held = set(range(40)) - {9, 10, 22}
    store, period = store_of_times(6 * np.array(sorted(held))), range(5, 33)
    first = -3 if inside else 0  # of the frames that must lie in the period
    expected = [t for t in period if held >= {*range(t - 3, t + 3)} and t + first in period and t + 2 in period]
    assert (store.times[store.samples(Period(6 * 5, 6 * 32), 4, 2, inside)] // 6).tolist() == expected


# ---- muon.py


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


# ---- train.py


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
    net.change.copy_(net.std / torch.tensor([4, 1, 1, 1]).view(4, 1, 1))
    assert train.Loss(net, "rmse", [], units="change")(wrong, truth).item() == pytest.approx(rmse + 0.75 / 2, abs=1e-5)
    train.Loss(net, "rmse", [])(wrong.requires_grad_(), truth).backward()
    assert wrong.grad.isfinite().all()  # though half of the maps have no error at all


@pytest.mark.parametrize("members", [2, 8])
def test_fair_crps_equals_the_closed_form_for_a_gaussian(members):
    sigma, z = 2.0, 0.7
    exact = sigma * (z * math.erf(z / 2**0.5) + 2 * math.exp(-z * z / 2) / (2 * math.pi) ** 0.5 - math.pi**-0.5)
    assert train.fair_crps(sigma * (torch.randn(400_000, members) - z)).mean().item() == pytest.approx(exact, rel=0.01)


def test_the_spectral_crps_adds_the_errors_of_the_waves_amplitudes():
    east = torch.arange(32) * 2 * math.pi / 32
    truth = (6 * torch.cos(3 * east)).expand(1, 1, 1, 17, 32)
    moved, striped = truth.roll(5, -1), truth + 0.8 * torch.cos(16 * east)
    domain = train.Domain(GRID, [], *(torch.full((1, 1, 1), x) for x in (5.0, 1.0, 1.0, 2.0)))

    def extra(*members):
        args = torch.cat(members, 1), truth, domain
        return (train.spectral_crps(*args) - train.crps(*args)).item()

    assert extra(moved, truth) == pytest.approx(0, abs=1e-4)  # a wave in the wrong place has the right amplitude
    assert extra(striped, striped) == pytest.approx(0.8 / 2 / 16**0.5, abs=1e-4)
    assert extra(0 * truth, 0 * truth) == pytest.approx(
        3 / 2 / 16**0.5, abs=1e-4
    )  # a cosine is two waves of half its size


def test_schedule_and_curriculum():
    args = train.Settings(rollout=(4, 12))
    rates = [train.learning_rate(args, step, 75_500) for step in (0, 499, 38_000, 75_499)]
    assert rates == pytest.approx([4e-7, 2e-4, 1.01e-4, 2e-6], rel=1e-4)
    assert train.learning_rate(args, 4, 100) == pytest.approx(1e-4)  # the warm-up is a tenth of a short run
    args = replace(args, cooldown=0.4)
    assert [train.learning_rate(args, step, 5500) for step in (3500, 4500)] == pytest.approx([2e-4, 1.01e-4])
    assert [train.horizon(args, step, 18) for step in range(18)] == [n for n in range(4, 13) for _ in range(2)]


def test_the_schedule_ends_before_a_students_calibration_and_its_noise_has_a_rate_in_each_stage():
    args = train.Settings(lr=1, cooldown=1.0, warmup=0, ensemble_steps=500, real_steps=100, real_lr=0.15)
    rates = [train.learning_rate(args, step, 1100) for step in (500, 999, 1000, 1050)]
    assert rates == pytest.approx([0.505, 0.01099, 0.15, 0.075])
    rates = [train.noise_rate(args, step, 1100) for step in (599, 600, 800, 1000, 1050)]
    assert rates == pytest.approx([0, 1e-3, 5e-4, 3e-3, 1.5e-3])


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


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "muon-all"])
def test_each_optimiser_takes_the_weights_that_it_says(optimizer, store):
    for rate in 0, 1e-3:
        flags = f"--optimizer {optimizer} --steps 1 --lr {rate} --weight-decay 0 --drop-path 0 --out {rate}"
        run(train, TINY, CPU, flags, "--mix --bypass --data", store.path)
    by_adamw = {  # its first step moves each weight by the rate
        name: (weight - weights("0")[name]).abs().median() == pytest.approx(1e-3, rel=0.02)
        for name, weight in weights("0.001").items()
    }
    assert by_adamw["backbone.head.weight"] and by_adamw["backbone.blocks.0.layers.0.norm1.weight"]
    assert by_adamw["backbone.bypass.weight"] and by_adamw["backbone.blocks.0.layers.0.mix.weight"]
    assert by_adamw["backbone.embed.weight"] == (optimizer != "muon-all")
    assert by_adamw["backbone.blocks.0.layers.0.ffn.up.weight"] == (optimizer == "adamw")


def test_training_learns(trained):
    last = log(trained)[-1]
    assert float(last["val_loss"]) < 0.5 * float(last["val_persistence"])


# ---- distill.py


def test_anchors():
    assert distill.default_anchors(6, 48) == [8, 16, 24, 32, 40, 48]
    assert distill.default_anchors(6, 11) == [2, 4, 6, 8, 10, 11]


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


@pytest.mark.parametrize(("rows", "tuned"), [(16, False), (17, False), (16, True)])
@torch.no_grad()
def test_regression_start_recovers_a_linear_teacher(rows, tuned):
    store = convert(weather(40, grid=Grid.regular(32, rows))[[T2M, MSL]])
    teacher = small(store.grid, dim=32, clock="none", bypass=True)
    student = small(store.grid, dim=32, clock="none", mix=tuned, overlap=tuned, bypass=tuned)
    teacher.backbone.forward = lambda maps, _, net=teacher.backbone: (
        net.head(net.embed(maps) - net.embed.bias[:, None, None]) + net.bypass(maps)
    )
    teacher.backbone.bypass.weight.normal_(std=0.2 * tuned)
    teacher.backbone.head.bias.zero_()
    for net in teacher, student:
        net.mean[:, 0, 0], net.std[:, 0, 0] = torch.tensor([280, 101000]), torch.tensor([15, 1200])
    student.record = SimpleNamespace(periods=Periods(Period.parse("2001-01-01:2001-01-08"), None, None))
    distill.regression_start(student, teacher, store)
    past = store.read(np.arange(35, 39)[None])
    taught, copied = ((step_once(net, past) - past[:, -1]) / teacher.scale for net in (teacher, student))
    assert (taught - copied).norm() < (0.02 if rows == 16 else 0.2) * taught.norm()  # 17 rows make patches overlap


def test_a_varied_start_keeps_the_mean_the_variance_and_the_hour_of_its_own_season():
    noise = weather(240)[["2m_temperature"]]
    season, hour = 40 * (np.arange(240) >= 120), 5 * (np.arange(240) % 4)
    values = np.random.default_rng(0).normal(250, 2, (240, *GRID.shape)) + (season + hour)[:, None, None]
    times = noise.time.values + season * np.timedelta64(2, "D")
    store = convert(noise.copy(data={"2m_temperature": values}).assign_coords(time=times))
    starts, rng = store.unbroken(np.arange(240), 3, 0), np.random.default_rng(0)
    usual = distill.daily_cycle(store, Period.parse("2001"))
    drawn = [distill.varied_start(store, starts, 4, usual, rng) for _ in range(100)]
    for past, time in drawn:
        expected = 250 + 40 * (time > hours("2001-03")) + 5 * ((time // 6 + np.arange(-3, 1)) % 4)
        assert past.mean((1, 2, 3)).numpy() == pytest.approx(expected, abs=0.4)
    assert np.mean([past.std((1, 2, 3)) for past, _ in drawn]) == pytest.approx(2, rel=0.01)
    assert len({past.sum().item() for past, _ in drawn}) > 95


def test_a_varied_start_moves_the_weather_and_not_the_land():
    values = np.zeros((120, 1, *GRID.shape))
    values[:, :, 3, 5] = 10 + np.arange(120)[:, None] % 4  # a place with a daily cycle
    values[:60, :, 8, 0], values[60:, :, 8, 0] = 1, -1  # weather that lasts a season
    store = store_of_values("store", 6 * np.arange(120) + 2400 * (np.arange(120) >= 60), values)
    usual, rng = distill.daily_cycle(store, Period(0, 4000)), np.random.default_rng(0)
    drawn = [distill.varied_start(store, np.arange(3, 60), 4, usual, rng) for _ in range(50)]
    for past, time in drawn:
        assert np.allclose(past[:, 0, 3, 5], 10 + (time // 6 + np.arange(-3, 1)) % 4, atol=0.01)
        assert np.allclose(past[:, 0, 8].amax(1), 1, atol=0.01) and len({*past[:, 0, 8].argmax(1).tolist()}) == 1
    assert len({past[0, 0, 8].argmax().item() for past, _ in drawn}) > 20


# ---- evaluate.py


def test_area_weights():
    area = Grid.regular(240, 121).area()
    assert (area[0, 0], area[60, 0]) == pytest.approx((0.00518318, 1.58384106), abs=1e-8)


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


def test_spread_and_skill_agree_for_a_calibrated_ensemble():
    store = store_of_values("store", 12 * np.arange(200), np.zeros((200, 1, *GRID.shape)))
    evalset = evaluate.EvalSet(store, Period(0, 2400), store.channels, np.arange(200), leads=[1], history=1)
    scorer = evaluate.Scorer(evalset, ["m"], torch.device("cpu"))
    draws = 3 * torch.randn(200, 4, 1, 17, 32)
    scorer.add(0, [draws[:, 1:]], draws[:, 0], torch.zeros(200, 1, 17, 32))
    scores = scorer.dataset().sel(region="global")
    expected = [1, 3 / math.pi**0.5, 3 * (4 / 3) ** 0.5]
    assert [scores[name].item() for name in ("spread_skill", "crps", "rmse")] == pytest.approx(expected, rel=0.01)


def scores_of_draws(members, truth, event):
    """Global scores of (200, M, 17, 32) members."""
    store = store_of_values("store", 12 * np.arange(200), np.zeros((200, 1, *GRID.shape)))
    events = [Event("it", store.channels[0], *event)]
    evalset = evaluate.EvalSet(store, Period(0, 2400), store.channels, np.arange(200), [1], 1, events=events)
    scorer = evaluate.Scorer(evalset, ["m"], torch.device("cpu"))
    scorer.add(0, [members[:, :, None]], truth[:, None], torch.zeros(200, 1, 17, 32))
    return scorer.dataset().sel(region="global").squeeze()


@pytest.mark.parametrize("count", [2, 10])
def test_the_probabilities_of_a_calibrated_ensemble_have_their_known_scores(count):
    """With a uniform chance q at each point, the best Brier score is the mean of q (1 - q), which is 1/6. Each count k
    of M members is as likely as any other, and the event then happens with the chance (k + 1) / (M + 2)."""
    draws = torch.rand(200, count + 1, 17, 32) - torch.rand(200, 1, 17, 32)
    scores = scores_of_draws(draws[:, 1:], draws[:, 0], (False, 0)).dropna("bin", subset=["bin_frequency"])
    k = np.arange(count + 1)
    assert scores.brier.item() == pytest.approx(1 / 6, rel=0.02)
    assert np.allclose(scores.bin_probability, k / count) and np.allclose(scores.bin_share, 1 / (count + 1), rtol=0.04)
    assert np.allclose(scores.bin_frequency, (k + 1) / (count + 2), atol=0.02)
    assert np.allclose(scores.rank_histogram, 1 / (count + 1), rtol=0.04)
    assert scores.relative_activity.item() == pytest.approx(1, rel=0.01)  # their mean has less of both
    assert np.allclose(scores.spectrum, scores.truth_spectrum, rtol=0.1)


def test_ties_share_a_rank_and_a_value_at_the_threshold_is_no_event():
    members = torch.tensor([0.0, 1, 1, 2])[:, None, None].expand(200, -1, 17, 32)
    scores = scores_of_draws(members, torch.ones(200, 17, 32), (True, 1))
    assert np.allclose(scores.rank_histogram, [0, 1 / 3, 1 / 3, 1 / 3, 0])
    assert scores.brier.item() == pytest.approx(0.25**2 - 0.25 * 0.75 / 3)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, *sys.argv[1:]]))
