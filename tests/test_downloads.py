"""Tests of the authors' weights and of analyses on demand. Every server is on loopback."""

import json
import math
import os
import runpy
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import safetensors.torch
import torch
import xarray as xr
import yaml

import distill
import evaluate
import forecast
import model
import pretrained
import train
from data import Store
from formats import downloads
from support import errors
from support.errors import UserError
from support.grids import Grid
from support.periods import dates, hours
from tests.helpers import COMMIT, CPU, MSL, T2M, TINY, Z, as_frames, everything, log, publish, run, spawn, weather
from workflow import conversion

FLOAT32 = "--device cpu --precision float32"


# ---- ECMWF's open data


@pytest.fixture
def open_data(serve):
    """The last six runs, with a variable that the tests' model does not need."""
    dataset = weather(6, dates(int(time.time()) // 21600 * 6 - 36))
    publish("server", dataset.assign(temperature=dataset[Z] / 1000 + 220))
    return serve("server", key=lambda path: path.rpartition("/")[2]), dataset


def run_file(dataset, i, suffix="grib2"):
    (file,) = Path("server").rglob(f"{dataset.time[i].dt.strftime('%Y%m%d%H').item()}*.{suffix}")
    return file


def test_a_forecast_fetches_its_fields_of_the_latest_run_once(open_data, trained):
    server, dataset = open_data
    run(forecast, trained, "ecmwf --lead-hours 6 --out f.nc --mirror", server.url)
    made, expected = xr.load_dataset("f.nc"), forecast.forecast(trained, dataset, lead_hours=6)
    assert made.time == dataset.time[-1].values and "ECMWF" in made.attribution and "CC BY 4.0" in made.attribution
    assert np.allclose(made[Z], expected[Z], atol=1) and np.allclose(made[MSL], expected[MSL], atol=1)
    kept = sum(file.stat().st_size for file in downloads.ANALYSES.iterdir())
    assert kept < 0.75 * sum(run_file(dataset, i).stat().st_size for i in range(2, 6))
    sent = server.sent
    run(forecast, trained, f"ecmwf --lead-hours 6 --out f.nc --start {dataset.time.values[-1]} --mirror", server.url)
    assert server.sent == sent


@pytest.mark.parametrize("half", ["no data yet", "no index yet", "some fields"])
def test_a_half_published_run_is_passed_over_or_named(half, open_data, trained):
    server, dataset = open_data
    if half == "some fields":
        publish("server", dataset.isel(time=[-1]), leave_out=["msl"])
    else:
        run_file(dataset, -1, "grib2" if half == "no data yet" else "index").unlink()
    run(forecast, trained, "ecmwf --lead-hours 6 --out f.nc --mirror", server.url)
    assert xr.load_dataset("f.nc").time == dataset.time[-2].values
    last = dates(hours(dataset.time.values[-1]))
    with pytest.raises(UserError, match=f"lacks the run of {last}.*no longer kept"):
        run(forecast, trained, f"ecmwf --start {last} --mirror", server.url)


def test_a_cut_connection_is_tried_again_and_never_kept(open_data, trained):
    server, dataset = open_data
    name, flags = run_file(dataset, -2).name, f"ecmwf --lead-hours 6 --out f.nc --mirror {server.url}"
    server.faults[name] = ["cut"] * 100
    with pytest.raises(UserError, match="the same command continues"):
        run(forecast, trained, flags)
    assert len(os.listdir(downloads.ANALYSES)) == 2
    server.faults[name] = ["cut", 503]
    run(forecast, trained, flags)
    assert_forecast_is_from(dataset, trained)


def assert_forecast_is_from(dataset, trained):
    assert np.allclose(xr.load_dataset("f.nc")[T2M], forecast.forecast(trained, dataset, lead_hours=6)[T2M], atol=0.01)


@pytest.fixture
def scattered(serve):
    """A server, and a function that fetches 24 fields of its one run. They lie apart, so each takes a request."""
    wind = (weather(1, "2026-06-01")[Z].isel(level=[0] * 48) / 5000).assign_coords(level=range(20, 980, 20))
    publish("server", wind.to_dataset(name="u_component_of_wind"))
    server = serve("server", key=lambda path: path.rpartition(".")[2])

    def fetch():
        levels = " ".join(map(str, wind.level.values[::2]))
        run(conversion, f"ecmwf --vars u --levels {levels} --grid 32x17 --period 2026-06-01T00 --mirror", server.url)
        assert np.allclose(everything(Store("datasets/analyses")), wind[:, ::2], atol=1e-3)

    return server, fetch


def test_a_busy_server_costs_only_the_requests_that_it_refuses(scattered):
    server, fetch = scattered
    server.every = 20
    fetch()
    assert server.requests == dict(index=1, grib2=25)


def test_the_next_command_keeps_the_fields_that_had_arrived(open_data, trained):
    server, dataset = open_data
    name, flags = run_file(dataset, -1).name, f"ecmwf --lead-hours 6 --out f.nc --mirror {server.url}"
    server.faults[name] = [None] + [503] * 100
    with pytest.raises(UserError, match="the same command continues"):
        run(forecast, trained, flags)
    server.faults.clear(), server.requests.clear()
    run(forecast, trained, flags)
    assert server.requests[name] == 3 and all(file.suffix == ".grib2" for file in downloads.ANALYSES.iterdir())
    assert_forecast_is_from(dataset, trained)


def test_a_range_request_that_stalls_is_given_up_and_made_again(scattered, monkeypatch):
    (server, fetch), send, limits = scattered, requests.adapters.HTTPAdapter.send, set()

    def impatient(self, request, timeout=None, **options):
        limits.add(timeout)
        return send(self, request, timeout=timeout and 1, **options)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", impatient)
    server.faults["grib2"] = [None, "stall"]
    fetch()
    assert limits == {60} and server.requests["grib2"] == 25


def test_a_mirror_that_sends_only_whole_files_is_asked_once_for_each(open_data, trained):
    server, dataset = open_data
    server.ranges = False
    run(forecast, trained, "ecmwf --lead-hours 6 --out f.nc --mirror", server.url)
    assert server.requests[run_file(dataset, -1).name] == 1
    assert_forecast_is_from(dataset, trained)


def test_each_mirror_has_its_own_cache(open_data, trained, serve):
    server, dataset = open_data
    publish("other", other := weather(6, dataset.time.values[0], seed=1))
    for url, published in (server.url, dataset), (serve("other").url, other):
        run(forecast, trained, "ecmwf --lead-hours 6 --out f.nc --mirror", url)
        assert_forecast_is_from(published, trained)


@pytest.mark.parametrize("age", [24, 24.5, 42])
def test_an_analysis_over_a_day_old_must_be_named(age, open_data, trained, monkeypatch):
    server, dataset = open_data
    last, flags = hours(dataset.time.values[-1]), f"ecmwf --lead-hours 6 --out f.nc --mirror {server.url}"
    monkeypatch.setattr(downloads, "time", SimpleNamespace(time=lambda: 3600 * (last + age)))
    if age > 24:
        with pytest.raises(UserError, match=f"{age:.0f} hours old.*--start {dates(last)}"):
            run(forecast, trained, flags)
        flags += f" --start {dates(last)}"
    run(forecast, trained, flags)
    assert_forecast_is_from(dataset, trained)


def test_a_store_of_analyses_across_the_change_of_streams(serve, capsys):
    dataset = weather(8, "2026-05-11")
    publish("server", dataset.drop_isel(time=2))
    flags = "ecmwf --vars z t2m msl --levels 500 850 --grid 32x17 --mirror", serve("server").url
    run(conversion, *flags, "--period 2026-05-11:2026-05-12")
    assert "no longer kept: 2026-05-11T12" in capsys.readouterr().out
    assert np.allclose(everything(Store("datasets/analyses")), as_frames(dataset.drop_isel(time=2)), rtol=2e-5)
    with pytest.raises(UserError, match=r"no run in 2026-05-01.*--mirror google"):
        run(conversion, *flags, "--period 2026-05-01")


def test_several_periods_are_all_fetched_before_the_store_takes_any(serve):
    dataset, server = weather(12, "2026-06-01"), serve("server", key=lambda path: path.rpartition("/")[2])
    publish("server", dataset)
    flags = f"ecmwf --vars msl --grid 32x17 --period 2026-06-01 --period 2026-06-03 --mirror {server.url}"
    server.faults[run_file(dataset, 1).name] = [503] * 4
    with pytest.raises(UserError, match="the same command continues"):
        run(conversion, flags)
    run(conversion, flags)
    assert np.array_equal(Store("datasets/analyses").times, hours(dataset.time.values[[0, 1, 2, 3, 8, 9, 10, 11]]))


@pytest.mark.parametrize("wait", ["7", "Thu, 01 Jan 2099 00:00:00 GMT"])
def test_retry_after_is_obeyed(wait, scattered, monkeypatch):
    (server, fetch), pauses = scattered, []
    server.faults["grib2"], server.retry_after = [429], wait
    monkeypatch.setattr(errors, "time", SimpleNamespace(time=time.time, sleep=pauses.append))
    if wait == "7":
        fetch()
        assert pauses == [7]
    else:
        with pytest.raises(errors.TryLater, match="asks for a pause"):
            fetch()


def test_an_expired_token_is_renewed(scattered, monkeypatch):
    from ecmwf.opendata import Client

    (server, fetch), tokens = scattered, []
    monkeypatch.setattr(Client, "_get_azure_sas_token", lambda *_, **__: tokens.append("sig=1") or "sig=1")
    monkeypatch.setattr("ecmwf.opendata.Client", partial(Client, use_sas_token=True))  # as for Azure, but on loopback
    server.faults["grib2"] = [None, 403]
    fetch()
    assert len(tokens) == 2


def test_a_gfs_analysis_starts_a_forecast(real):
    grib = (real / "failing/gfs.t00z.pgrb2.2p50.f000").read_bytes()
    Path("gfs").mkdir()
    for hour in 0, 6, 12:
        copy, offset = bytearray(grib), 0
        while (offset := grib.find(b"GRIB", offset)) >= 0:
            copy[offset + 32] = hour  # in section 1
            offset += int.from_bytes(grib[offset + 8 : offset + 16])
        Path(f"gfs/gfs.t{hour:02}z.pgrb2.2p50.f000").write_bytes(copy)
    run(conversion, "gfs --vars z t u v w t2m u10 v10 msl --levels 500 850 --grid 32x17 --out store")
    period = str(dates(Store("store").times[0]))[:10]
    run(train, TINY, f"--arch fuxi --depths 1 --scaled-head --steps 1 --lr 0 --data store --train {period} --out run")
    made = forecast.forecast("run", "gfs", lead_hours=6)
    assert np.allclose(made[MSL].squeeze(), everything(Store("store"))[-1, -1], rtol=1e-5)


# ---- The authors' weights


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("OTTER_TEST_DATA"):
        pytest.skip("needs the samples of the authors' layout: OTTER_TEST_DATA is not set")
    return Path(__file__).parent.parent / os.environ["OTTER_TEST_DATA"] / "released"


@pytest.fixture(scope="session")
def era5(samples, tmp_path_factory):
    """The analysis that the samples' references start from, in WeatherBench 2's bucket."""
    path = tmp_path_factory.mktemp("bucket") / downloads.WEATHERBENCH["240x121"]
    runpy.run_path(samples / "analysis.py")["analysis"]().to_zarr(path, zarr_format=2, consolidated=True)
    return path


@pytest.fixture
def sample(samples):
    """A copy of `base-like` to spoil."""
    shutil.copytree(samples / "base-like", "sample", copy_function=shutil.copyfile)
    for folder, _, _ in os.walk("sample"):
        os.chmod(folder, 0o755)
    return Path("sample")


@pytest.fixture
def bring_in(samples, era5):
    return lambda folder, *flags: run(
        pretrained, folder, "--era5", era5, "--stats", samples / "stats", "--out run", *flags
    )


def edit_config(folder, changes):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for path, value in changes.items():
        *parents, key = path.replace("net.", "model.backbone_network.").split(".")
        part = config
        for parent in parents:
            part = part.setdefault(parent, {})
        part[key] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def edit_weights(folder, change):
    tensors = {name[17:]: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file({f"backbone_network.{k}": x for k, x in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(("name", "in_deviations", "of_change"), [("base-like", 1e-4, 1), ("xl-like", 1, 0.02)])
@torch.no_grad()
def test_a_saved_import_repeats_the_authors_forecast(name, in_deviations, of_change, samples, era5, bring_in):
    bring_in(samples / name)
    net, analysis = model.load("run"), xr.open_zarr(era5, chunks=None)
    reference = xr.open_zarr(samples / name / "reference_forecast.zarr", chunks=None, decode_timedelta=True).squeeze()

    def maps(dataset, channel):
        field = dataset[channel.name].sel(level=channel.level) if channel.level else dataset[channel.name]
        return field.transpose(..., "latitude", "longitude").values

    past = torch.tensor(np.stack([maps(analysis, channel)[:4] for channel in net.channels], 1))
    *_, (ours,) = net.rollout(past[None], torch.tensor(hours(["2020-07-01"])), 4)
    errors, changes = [], []
    for i, channel in enumerate(net.channels):
        if channel.name in reference and channel.level in (None, 500, 700, 850):
            theirs = torch.tensor(maps(reference, channel))
            if theirs.isfinite().all():
                errors.append((ours[i] - theirs) / net.scale[i]), changes.append((theirs - past[-1, i]) / net.scale[i])
    error, change = (torch.stack(x).square().mean().sqrt() for x in (errors, changes))
    assert len(errors) >= 9 and error < in_deviations and error < of_change * change


def swap_outputs(tensors):
    tensors["final_conv.weight"][:, [0, 1]] = tensors["final_conv.weight"][:, [1, 0]]  # the two winds at 10 m


SPOILT = {
    "differs from the reference": lambda folder: edit_weights(folder, swap_outputs),
    "differs .* nothing was saved": lambda folder: edit_config(folder, {"net.window_size": 5}),
    "use_simple_skip": lambda folder: edit_config(folder, {"net.use_simple_skip": True}),
    "unequal token_dimensions": lambda folder: edit_config(folder, {"net.token_dimensions": [16, 32, 32]}),
    "noise_dim": lambda folder: edit_config(folder, {"net.noise_dim": 32}),
    "uses experts": lambda folder: edit_weights(folder, lambda x: x.update({"ffn.experts.0": torch.ones(1)})),
    "no place for: .*more": lambda folder: edit_weights(folder, lambda x: x.update(more=torch.ones(1))),
    "lacks the tensor final_conv.bias": lambda folder: edit_weights(folder, lambda x: x.pop("final_conv.bias")),
    "whole model.safetensors": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    "plain config": lambda folder: (folder / "config.yaml").write_text("a: !!python/object/apply:os.mkdir [ran]"),
}


@pytest.mark.parametrize("cause", SPOILT)
def test_a_spoilt_repository_is_refused_and_leaves_no_run(cause, sample, bring_in):
    SPOILT[cause](sample)
    with pytest.raises(UserError, match=cause):
        bring_in(sample)
    assert os.listdir() == ["sample"]


def test_a_wrong_shift_is_refused(sample, bring_in, monkeypatch):
    windows = model.Windows.__init__
    monkeypatch.setattr(model.Windows, "__init__", lambda self, a, b, shifted, c: windows(self, a, b, -shifted, c))
    with pytest.raises(UserError, match="differs from the reference"):
        bring_in(sample)


def test_wrong_statistics_are_refused(sample, samples, bring_in):
    shutil.copytree(samples / "stats", "stats", copy_function=shutil.copyfile)
    shutil.copyfile("stats/era5_240x121_mean.nc", "stats/era5_240x121_std.nc")
    with pytest.raises(UserError, match="checksum"):
        bring_in(sample, "--stats stats")


def test_a_config_that_names_code_runs_nothing(sample, bring_in):
    code = '${eval:\'__import__("os").mkdir("ran")\'}'
    edit_config(
        sample, {"model._target_": "os.mkdir", "model._args_": ["ran"], "net.num_heads": code, "net.window_size": code}
    )
    bring_in(sample)
    assert sorted(os.listdir()) == ["run", "sample"]


def test_with_no_reference_it_must_beat_persistence(sample, era5, bring_in):
    bring_in(sample)
    truth = xr.load_dataset(era5).isel(time=slice(5))
    made = forecast.forecast("run", era5, "2020-07-01", 6).squeeze()
    for name in made.data_vars:  # weather that does what this model expects
        truth[name][4] = made[name].transpose(*truth[name].dims[1:]).values
    truth.to_netcdf("truth.nc")
    shutil.rmtree("run"), shutil.rmtree(sample / "reference_forecast.zarr")
    with pytest.raises(UserError, match="times the error of persistence; nothing was saved"):
        bring_in(sample)
    bring_in(sample, "--era5 truth.nc")
    assert Path("run/model.pt").exists()


@pytest.mark.parametrize("written", [1, 2])
def test_a_killed_import_is_no_run(written, sample, samples, era5, bring_in):
    kill = f"import os; n = iter(range({written} - 1)); os.fsync = lambda _: next(n, None) is None and os._exit(9)"
    killed = spawn("pretrained.py", sample, "--era5", era5, "--stats", samples / "stats", "--out run", prelude=kill)
    assert (killed.communicate(), killed.returncode)[1] == 9
    bring_in(sample)
    assert sorted(x for x in os.listdir("run") if not x.startswith("code")) == ["model.pt", "settings.json"]
    with pytest.raises(UserError, match="already holds a run"):
        bring_in(sample)


def test_an_import_from_a_folder_does_not_say_where_that_was(sample, era5, bring_in):
    bring_in(sample.resolve())
    assert os.getcwd().encode() not in Path("run/model.pt").read_bytes()
    assert forecast.forecast("run", era5, lead_hours=6).weights.startswith("derived from sample ")


def test_on_a_gpu_an_import_forecasts_in_float16(sample, bring_in, monkeypatch):
    bring_in(sample)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, *_: self)
    net, card = model.load("run"), torch.device("cuda")
    assert (net.place(card).precision, net.place(card, "bfloat16").precision) == (torch.float16, torch.bfloat16)


@pytest.mark.parametrize("case", ["unchecked", "passes", "fails", "one field fails"])
def test_on_a_cpu_an_import_gets_bfloat16_only_if_its_check_passes_in_that(case, sample, bring_in, monkeypatch):
    forward = model.Otter.forward

    def fragile(self, *inputs):
        change = forward(self, *inputs)
        if change.dtype == torch.bfloat16 and "fails" in case:
            change[:, slice(None) if case == "fails" else 0] *= 1.1
        return change

    def fastest(name, *_):
        return getattr(torch, name or "bfloat16")

    monkeypatch.setattr(model.Otter, "forward", fragile)
    if case != "unchecked":  # it was imported where there are no bfloat16 units, or by an earlier release
        monkeypatch.setattr(pretrained, "pick_precision", fastest, raising=False)
    bring_in(sample)
    monkeypatch.setattr(model.hardware, "pick_precision", fastest)
    precision = model.load("run").place(torch.device("cpu")).precision
    assert precision == (torch.bfloat16 if case == "passes" else torch.float32)


def test_the_published_quarter_degree_design_fits_its_grid():
    with torch.device("meta"):
        design = model.Design(dim=64, patch=6, position="harmonics", published=True)
        net = model.Forecaster(design, Grid.regular(1440, 721), pretrained.CHANNELS, pretrained.STATICS)
    assert (net.backbone.embed.kernel_size, net.design.window, net.tokens[0]) == ((7, 6), 15, 120 * 240)


def test_an_import_is_scored_fine_tuned_and_distilled_with_its_conventions(sample, era5, bring_in):
    bring_in(sample)
    analysis = xr.load_dataset(era5).drop_encoding()
    analysis.to_netcdf("2020.nc")
    analysis.assign_coords(time=analysis.time - np.timedelta64(366, "D")).to_netcdf("2019.nc")
    run(conversion, "2019.nc 2020.nc")
    run(evaluate, "run --lead-hours 6")
    with pytest.raises(UserError, match="trained on 1979-01-01T00:2019-12-31T23"):
        run(evaluate, "run --test 2019 --lead-hours 6")
    run(train, CPU, "--init-from run --rollout 2:2 --steps 1 --lr 0 --out rolled")
    run(
        distill,
        CPU,
        "--teacher rolled --any-season --student-blocks 7 --steps 1 --batch-size 1 --accum 1 --lr 0 --out student",
    )
    expected = forecast.forecast("run", era5, lead_hours=6)
    for child in "rolled", "student":
        xr.testing.assert_equal(forecast.forecast(child, era5, lead_hours=6), expected)
        assert model.load(child).record.source == model.load("run").record.source


def test_an_imports_student_learns_rollouts_from_open_analyses_of_two_seasons(sample, era5, bring_in, serve):
    bring_in(sample)
    analysis = xr.load_dataset(era5).drop_encoding()
    mirror = serve("open").url
    for days, period in (2192, "2026-07-01T06:2026-07-02T12"), (2284, "2026-10-01T06:2026-10-02T06"):
        publish("open", analysis.assign_coords(time=analysis.time + np.timedelta64(days, "D")))
        run(conversion, "ecmwf --period", period, "--mirror", mirror)
    assert len(Store("datasets/analyses").times) == 11
    flags = "--teacher run --data datasets/analyses --student-blocks 2 --batch-size 1 --accum 1 --any-season"
    run(distill, CPU, flags, "--steps 2 --out student")
    assert [(row["horizon"], row["skipped"]) for row in log("student")] == [("2", "0"), ("4", "0")]
    settings = distill.student_settings(
        model.load("run"), Store("datasets/analyses"), dict(teacher="run", student_blocks=2)
    )
    assert settings.rollout == (4, 12) and settings.steps == pytest.approx(0.6 * 75_000, rel=0.01)


def test_either_of_two_keys_marks_an_ensemble(sample, bring_in):
    edit_config(sample, {"constants.ensemble.enabled": True, "constants.validation.mc_dropout": False})
    bring_in(sample)
    assert model.load("run").design.is_ensemble and model.load("run").backbone.training


def test_the_ensembles_members_come_from_dropout(sample, era5, bring_in):
    edit_config(sample, {"constants.validation.mc_dropout": True})
    bring_in(sample)

    def members(count, seed):
        return forecast.forecast("run", era5, lead_hours=6, members=count, seed=seed)[T2M].values[0, 0]

    before, three = torch.get_rng_state(), members(3, 0)
    assert np.array_equal(members(1, 0), three[:1]) and torch.equal(torch.get_rng_state(), before)
    net = model.load("run")
    net.design = replace(net.design, dropout_ensemble=False)
    plain = forecast.forecast(net.eval(), era5, lead_hours=6)[T2M].values[0, 0]
    assert len({field.tobytes() for field in [*three, members(1, 1)[0], plain]}) == 5
    run(conversion, era5, "--out store")
    flags = "--train 2020 --any-season --frames 2 --rollout 2:2 --steps 2 --batch-size 1 --accum 1 --out student"
    run(distill, CPU, "--teacher run --student-blocks 2 --data store", flags)
    design = model.load("student").design
    assert design.noise and not (design.dropout_ensemble or design.dropout or design.drop_path)
    with pytest.raises(UserError, match="makes its members by dropout"):
        run(train, "--init-from run --data store --dropout 0 --drop-path 0")
    run(train, CPU, "--init-from run --data store --train 2020 --steps 1 --batch-size 1 --accum 1 --out child")
    assert model.load("child").design == model.load("run").design


@torch.no_grad()
def test_each_member_drops_its_own_layers():
    design = model.Design(dim=8, heads=1, depths=(1, 0, 0, 0, 0), dropout=0, drop_path=0.5, dropout_ensemble=True)
    net = model.Forecaster(design, Grid.regular(8, 4), pretrained.CHANNELS[:1], []).eval()
    (members,) = next(model.forecast_members(net, torch.randn(1, 4, 1, 4, 8), np.array([0]), 1, members=200, seed=0))
    _, counts = members.unique(dim=0, return_counts=True)
    assert len(counts) == 4 and (abs(counts - 50) < 4 * math.sqrt(37.5)).all()  # each of two layers, run or not


def test_the_readmes_four_commands_against_servers(sample, samples, era5, serve):
    files = [file.relative_to(sample).as_posix() for file in sample.rglob("*") if file.is_file()]
    api = Path("hub/api/models/jonasscholz/otter")
    (api / "revision").mkdir(parents=True), (api / "tree").mkdir()
    info = dict(id="jonasscholz/otter", sha=COMMIT, siblings=[dict(rfilename=name) for name in files])
    (api / "revision/main").write_text(json.dumps(info))
    tree = [
        dict(type="file", path=name, size=(sample / name).stat().st_size, oid=f"{i:040}")
        for i, name in enumerate(files)
    ]
    (api / "tree" / COMMIT).write_text(json.dumps(tree))
    shutil.copytree(sample, f"hub/jonasscholz/otter/resolve/{COMMIT}")
    hub, stats, bucket = (
        serve("hub", lambda path: path.rpartition("/")[2]),
        serve(samples / "stats"),
        serve(era5.parent),
    )
    hub.faults["model.safetensors"], stats.faults["era5_240x121_std.nc"] = ["cut"], ["cut"]
    hub.faults["main"], hub.faults[COMMIT] = [503], [503]
    env = dict(HF_ENDPOINT=hub.url, HF_HOME=str(Path("cache").resolve()), HF_HUB_DISABLE_TELEMETRY="1")
    env["HF_HUB_ETAG_TIMEOUT"] = "10"  # the default, whatever this shell has set
    output = spawn("pretrained.py", f"--era5 {bucket.url}/{era5.name} --stats {stats.url}", env=env).communicate()[0]
    assert output.endswith("saved runs/otter/model.pt\n"), output
    assert model.load("runs/otter").record.source == dict(
        repository="jonasscholz/otter", revision=COMMIT, licence="mit"
    )
    output = spawn("pretrained.py", "otter-xl", env=env).communicate()[0]
    assert output.startswith("error: cannot download jonasscholz/otter-xl") and os.listdir("runs") == ["otter"]

    analysis = xr.load_dataset(era5).drop_encoding()
    publish("open", analysis.isel(time=slice(4)))
    flags = FLOAT32, "--start 2020-07-01T00 --lead-hours 6 --mirror"
    run(forecast, "runs/otter ecmwf --out today.nc", *flags, serve("open").url)
    bucket.every = 20
    run(forecast, "runs/otter weatherbench2 --out past.nc", *flags, bucket.url)
    assert np.allclose(xr.load_dataset("today.nc")[T2M], xr.load_dataset("past.nc")[T2M], atol=0.02)

    analysis.assign_coords(time=analysis.time - np.timedelta64(366, "D")).to_netcdf("2019.nc")
    run(conversion, "2019.nc")
    run(distill, CPU, "--student-blocks 6 --any-season --steps 1 --batch-size 1 --accum 1 --out student")
    assert model.load("student").design.published
