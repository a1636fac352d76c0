"""Products in 8 bits: the layer, the commands, and the check that lets a forecast use them by default."""

import itertools
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

import bench
import distill
import evaluate
import forecast
import model
import train
from support import int8
from support.errors import UserError
from support.grids import Grid
from tests.helpers import CPU, MSL, TINY, at_step, log, run, same_weights, small, step_once, weights
from tests.test_processes import two_processes
from workflow import rounding
from workflow.analysis import Initial, initial_frames

HOST = torch.device("cpu")
FUXI = dict(arch="fuxi", depths=(2,), ffn="gelu")


@pytest.fixture
def units(monkeypatch):
    """`torch._int_mm` on any CPU, with CUDA's limits. Returns the shapes that it is given."""
    shapes, int_mm = [], torch._int_mm

    def strict(a, b):
        assert len(a) > 16 and b.size(0) % 8 == b.size(1) % 8 == 0
        shapes.append((*a.shape, b.size(1)))
        return int_mm(a, b)

    monkeypatch.setattr(int8, "NATIVE", ("cpu",))
    monkeypatch.setattr(torch, "_int_mm", strict)
    return shapes


def distance(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


# ---- The layer


@pytest.mark.parametrize(("m", "k", "n"), [(32, 64, 16), (1, 1, 1), (16, 450, 12), (17, 8, 9)])
@pytest.mark.parametrize("transposed", [False, True])
def test_whole_numbers_multiply_exactly_at_any_size(m, k, n, transposed, units, monkeypatch):
    a, b = (torch.randint(-127, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    if transposed:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    expected = a.numpy().astype(int) @ b.numpy().astype(int).T
    for native in ("cpu",), ():
        monkeypatch.setattr(int8, "NATIVE", native)
        with torch.autocast("cpu", torch.float16):
            assert np.array_equal(int8.multiply(a, b), expected)
    assert len(units) == 1  # without the units, torch's slow loop is not used


def test_a_sum_over_many_tokens_does_not_overflow(units):
    tokens = torch.full((1, 140_000), 127, dtype=torch.int8)
    assert (
        int8.multiply(tokens, tokens).item() == pytest.approx(140_000 * 127**2, rel=1e-4) and 140_000 * 127**2 > 2**31
    )


def test_tiles_change_nothing(monkeypatch):
    layer, x = int8.Linear(40, 50), torch.randn(45, 40)
    layer.round(trains=False)
    whole = layer(x)
    monkeypatch.setattr(int8, "TILE", 16)
    assert torch.equal(layer(x), whole)


def test_a_layer_of_zeros_gives_its_bias_and_can_learn():
    layer, x = int8.Linear(8, 4), torch.randn(64, 8, requires_grad=True)
    torch.nn.init.zeros_(layer.weight)
    layer.round(trains=True)
    (y := layer(x)).backward(grad := torch.randn(64, 4))
    assert torch.equal(y, layer.bias.expand(64, 4)) and not x.grad.any()
    assert distance(layer.weight.grad, grad.T @ x) < 0.02


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_rounding_does_not_hide_a_value_that_is_not_finite(fault):
    layer, x = int8.Linear(8, 8), torch.randn(2, 8)
    layer.round(trains=True)
    x[0, 3] = fault
    assert layer(x).isfinite().any(1).tolist() == [False, True]
    layer(torch.randn(2, 8)).backward(x)
    assert not layer.weight.grad[3].isfinite().any()


# ---- A model


@torch.no_grad()
def with_outliers(net):
    """The same function, but some channels that enter each product are 10 to 100 times as large."""
    channels, gain, dim = [1, 7, 12], torch.tensor([10.0, 40, 100]), net.design.dim
    for layer in (layer for block in net.blocks for layer in block.layers):
        pairs = [(layer.attention.qkv, 2 * dim, layer.attention.out)]  # the values
        if net.design.arch == "otter":
            pairs += [(layer.norm1, 0, layer.attention.qkv), (layer.norm2, 0, layer.ffn.up)]
            pairs += [(layer.ffn.up, layer.ffn.out.in_features, layer.ffn.out)]
        for source, first, sink in pairs:
            for weight in source.parameters():
                weight.transpose(0, -1)[..., [first + i for i in channels]] *= gain
            sink.weight[:, channels] /= gain
    return net


@torch.no_grad()
@pytest.mark.parametrize("changes", [{}, FUXI])
def test_outlying_channels_do_no_harm(changes):
    def error(prepare):
        torch.manual_seed(0)
        net = small(dim=64, **changes).eval()
        for norm in (module for module in net.modules() if isinstance(module, model.Norm)):
            norm.weight.fill_(1)
        past = torch.randn(1, net.history, 2, 17, 32)
        exact = step_once(net, past) - past[:, -1]
        return distance(step_once(prepare(net).place(HOST, "int8"), past) - past[:, -1], exact)

    assert 0 < error(with_outliers) < 1.2 * error(lambda net: net) < 0.03


def test_a_forecast_holds_a_byte_for_each_weight_of_the_layers():
    net = small(Grid.regular(8, 4), dim=256, depths=(0, 0, 8, 0, 0)).eval()
    size = net.size()
    net.place(HOST, torch.int8)
    held = [x for block in net.blocks for x in (*block.parameters(), *block.buffers())]
    assert sum(x.nbytes for x in held) < 1.1 * sum(x.numel() for block in net.blocks for x in block.parameters())
    assert net.size() == size


def test_a_rounded_model_stays_as_it_is_or_says_why_not(trained, store):
    net = model.load(trained).place(HOST, "int8")
    expected = forecast.forecast(trained, store.path, lead_hours=6, precision="int8", device="cpu")
    for flags in {}, dict(device="cpu"), dict(precision="int8"):
        xr.testing.assert_equal(forecast.forecast(net, store.path, lead_hours=6, **flags), expected)
    with pytest.raises(UserError, match="load it again"):
        forecast.forecast(net, store.path, precision="float32")


@pytest.mark.parametrize("floats", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("changes", [{}, FUXI])
def test_compiled_layers_agree_and_take_new_weights_without_recompiling(changes, floats, monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    monkeypatch.setattr(int8, "NATIVE", ("cpu",))
    monkeypatch.setattr(model.hardware, "pick_precision", lambda *_: floats)
    batch, counter = (
        (torch.randn(1, 5, 2, 17, 32), torch.zeros(1, 5, dtype=int)),
        CompileCounterWithBackend("aot_eager"),
    )

    def losses(compiled):
        torch.manual_seed(0)
        net = small(**dict(depths=(0, 1, 0, 0, 0)) | changes)
        trainer = train.Trainer(net, train.Settings(batch_size=1, accum=1, device="cpu", precision="int8"))
        if compiled:
            trainer.working.compile_layers(backend=counter, fullgraph=True)
        for step in range(3):
            loss, norm = trainer.gradient(itertools.repeat(batch), step)
            trainer.update(3e-3, norm.item())
            yield loss.item()

    torch._dynamo.reset()
    assert list(losses(True)) == pytest.approx(list(losses(False)), rel=0.005) and counter.frame_count == 2


@pytest.mark.parametrize(("precision", "passes", "expected"), [("int8", 1e5, 1), ("int8", 40, 0), ("float32", 1e5, 0)])
def test_a_cpu_compiles_long_work_in_int8(precision, passes, expected, monkeypatch):
    monkeypatch.setattr(model.hardware, "can_compile", lambda _: True)
    assert small().place(HOST, precision).maybe_compile(None, passes, 4) == expected


# ---- The commands


@pytest.mark.parametrize("flags", ["", "--arch fuxi --depths 2", "--recipe tuned --ensemble 2 --rollout 4:4"])
def test_training_follows_floats_and_saves_float32(flags, store, units, capsys):
    flags = TINY, CPU, flags, "--steps 6 --dropout 0 --data", store.path
    run(train, *flags, "--out floats")
    assert not units
    run(train, *flags, "--out int8 --precision int8")
    assert units and "cpu, int8 and float32" in capsys.readouterr().out
    ours, theirs = ([float(row["loss"]) for row in log(name)] for name in ("int8", "floats"))
    assert ours == pytest.approx(theirs, rel=0.02) and ours != theirs
    kinds = [{name: weight.dtype for name, weight in weights(folder).items()} for folder in ("int8", "floats")]
    assert kinds[0] == kinds[1]


def test_each_step_rounds_the_new_weights():
    trainer = train.Trainer(small(), train.Settings(batch_size=1, accum=1, device="cpu", precision="int8"))
    trainer.gradient(iter([(torch.randn(1, 5, 2, 17, 32), torch.zeros(1, 5, dtype=int))]), 0)
    trainer.update(0.1, 1.0)
    layer, learnt = (net.blocks[0].layers[0].ffn.up for net in (trainer.working, trainer.model))
    assert distance(layer.rows[:, None] * layer.rounded * layer.columns, learnt.weight) < 0.01


def test_low_memory_and_a_stop_change_nothing_and_a_run_resumes_in_floats(store, monkeypatch):
    flags = TINY, CPU, "--steps 4 --data", store.path
    run(train, *flags, "--precision int8 --out whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        at_step(patch, [1], lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        run(train, *flags, "--precision int8 --out stopped --low-memory")
    shutil.copytree("stopped", "floats")
    run(train, *flags, "--precision int8 --out stopped --resume")
    run(train, *flags, "--out floats --resume")
    assert same_weights("whole", "stopped") and not same_weights("whole", "floats")
    assert float(log("floats")[-1]["loss"]) == pytest.approx(float(log("whole")[-1]["loss"]), rel=0.02)


def test_two_processes_follow_one(store):
    flags = TINY, "--steps 4 --dropout 0 --drop-path 0 --precision int8 --data", store.path
    run(train, CPU, *flags, "--out one")
    two_processes("train.py", *flags, "--out two")
    one, two = ([float(row["loss"]) for row in log(name)] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=0.01)


@pytest.mark.parametrize("flags", ["--made-frames 24", "--recipe paper"])
def test_distillation(flags, trained, units, capsys):
    run(distill, CPU, flags, "--student-blocks 2 --steps 2 --precision int8 --out student --teacher", trained)
    assert "int8 and float32" in capsys.readouterr().out and model.load("student").record.finished and units


@pytest.mark.parametrize("name", ["trained", "trained_fuxi", "ensemble"])
def test_scores_and_forecasts_follow_floats_and_name_their_precision(name, store, request, capsys):
    folder = request.getfixturevalue(name)
    for precision, printed in ("float32", "in float32"), ("int8", "in int8 and float32"):
        run(evaluate, folder, CPU, f"--lead-hours 12 --precision {precision} --out {precision}")
        run(forecast, folder, store.path, CPU, f"--lead-hours 12 --precision {precision} --out {precision}.nc")
        assert capsys.readouterr().out.count(f"on cpu, {printed}\n") == 2
    assert xr.load_dataset("int8.nc").precision == "int8 and float32"
    for file, key, tolerance in ("{}/scores.nc", "rmse", dict(rtol=0.05)), ("{}.nc", MSL, dict(atol=10)):
        exact, ours = (xr.load_dataset(file.format(precision))[key] for precision in ("float32", "int8"))
        assert np.allclose(ours, exact, **tolerance) and not ours.equals(exact)


@pytest.mark.parametrize(("flags", "speed_up"), [("", "2.00"), ("--precision int8", "8.00")])
def test_bench_prints_both_precisions(flags, speed_up, units, capsys, monkeypatch):
    timings = iter(np.repeat([8, 4, 1], 2 * bench.STEPS))
    monkeypatch.setattr(bench, "seconds", lambda action, _: (action(), next(timings, 1))[1])
    monkeypatch.setattr(bench, "peak_flops", lambda *_: 1e12)
    run(bench, CPU, flags, "--dim 16 --heads 2 --depths 0 1 0 --grid 16x8 --accum 1 --repeats 1 --no-compile")
    printed = capsys.readouterr().out
    assert printed.splitlines()[1].split() == ["baseline", "nanoOtter", "int8"] and units
    assert "training: 4.00 x as fast in int8 as in float32" in printed and printed.endswith(f"speed-up: {speed_up} x\n")


# ---- The default


@pytest.mark.parametrize(
    ("device", "vnni", "amx", "dim", "passes", "expected"),
    [
        ("cpu", True, False, 2304, 40, True),
        ("cpu", True, False, 2304, 14, True),
        ("cpu", False, False, 2304, 40, False),
        ("cpu", True, False, 2304, 4, False),
        ("cpu", True, False, 256, 40, False),
        ("cpu", True, True, 2304, 40, False),
        ("cuda", True, False, 2304, 40, False),
        ("mps", True, False, 2304, 40, False),
    ],
)
def test_it_is_tried_only_where_it_pays(device, vnni, amx, dim, passes, expected, monkeypatch):
    monkeypatch.setattr(int8, "NATIVE", ("cuda", "cpu") if vnni else ("cuda",))
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    net = small()
    net.design = replace(net.design, dim=dim)
    assert rounding.int8_pays(net, torch.device(device), passes) == expected


@pytest.mark.parametrize("name", ["trained", "ensemble", "wet"])
@pytest.mark.parametrize("fault", [1, 2, torch.nan])
def test_a_forecast_is_in_int8_only_if_it_passes_the_check(name, fault, request, capsys, monkeypatch):
    folder, multiply = request.getfixturevalue(name), int8.multiply
    inputs = (folder / "run", folder / "store") if name == "wet" else (folder, folder.parent / "store")
    monkeypatch.setattr(rounding, "int8_pays", lambda *_: True)
    monkeypatch.setattr(int8, "multiply", lambda a, b: fault * multiply(a, b))
    expected = forecast.forecast(*inputs, lead_hours=12, device="cpu", precision="int8" if fault == 1 else "float32")
    assert "int8" not in capsys.readouterr().out
    xr.testing.assert_identical(forecast.forecast(*inputs, lead_hours=12, device="cpu"), expected)
    run(forecast, *inputs, CPU, "--lead-hours 12 --out made.nc")
    xr.testing.assert_equal(xr.load_dataset("made.nc"), expected)
    assert capsys.readouterr().out.count("so this forecast uses floats") == (0 if fault == 1 else 2)


@pytest.mark.parametrize(("moved", "passes"), [(0.029, True), (0.031, False)])
def test_the_check_holds_each_field_to_a_share_of_its_own_change(moved, passes):
    net = small(channels=3)
    initial = Initial(np.zeros((4, 3, 17, 32), np.float32), 0, net.grid)
    exact = torch.tensor([1e3, 1e-3, 0])[:, None, None].expand(3, 17, 32)  # the last never changes
    result = rounding.check_rounding(net, initial, exact, exact * torch.tensor([1.01, 1 + moved, 1])[:, None, None])
    assert result == (passes, f"c1 moves most, by {moved:.1%} of its change")


@pytest.mark.parametrize("floats", [torch.float32, torch.bfloat16])
def test_a_large_model_is_checked_and_rounded_from_its_file(floats, store, monkeypatch):
    flags = "--dim 1024 --depths 0 0 1 --optimizer adamw --steps 1 --batch-size 1 --accum 1 --out run --data"
    run(train, flags, store.path)
    net = model.load("run")
    monkeypatch.setattr(model.hardware, "pick_precision", lambda *_: floats)
    initial = initial_frames(net, [store.path], None)
    pairs = [
        (rounding.streamed(net), net.shallow_copy().place(HOST)),
        (net.shallow_copy().place(HOST, "int8", from_file=True), net.shallow_copy().place(HOST, "int8")),
    ]
    for from_file, plain in pairs:
        assert torch.equal(rounding.last_frame(from_file, initial, 1), rounding.last_frame(plain, initial, 1))
    assert [x.data_ptr() for x in pairs[0][0].parameters()] == [x.data_ptr() for x in net.parameters()]
