"""The layout, the installed package, and the recipes in the docs."""

import ast
import graphlib
import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import evaluate
import forecast
import model
import train
from tests.helpers import (
    HERE,
    MSL,
    TINY,
    area_mean,
    csv_scores,
    run,
    small,
    weather,
)

MAY_IMPORT = dict(  # by folder, or by file at the top. The commands may import any of these, and each other
    muon=[],
    support=["support"],
    formats=["support", "formats"],
    model=["support"],
    data=["support"],
    workflow=["support", "formats", "model", "data", "workflow"],
)


def imports_of(tree):
    """The dotted names that some code imports, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "name the folder, as the other files do"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_imports_run_one_way():
    files = [file for folder in (".", "support", "formats", "workflow") for file in (HERE / folder).glob("*.py")]
    trees = {".".join(f.relative_to(HERE).with_suffix("").parts): ast.parse(f.read_bytes()) for f in files}
    as_script = trees["data"].body.pop()
    assert ast.unparse(as_script.test) == "__name__ == '__main__'" and "workflow.conversion" in imports_of(as_script)
    del trees["test_all"]
    ours = {*trees, *MAY_IMPORT, "tests", "test_all", "nano_otter"}
    imports = {name: ours.intersection(imports_of(tree)) for name, tree in trees.items()}
    for name, tree in trees.items():
        used = ours.intersection(other.partition(".")[0] for other in imports_of(tree))
        assert used <= set(MAY_IMPORT.get(name.partition(".")[0], {*trees, *MAY_IMPORT})), name
    graphlib.TopologicalSorter(imports).prepare()  # refuses a circle
    outside = {other for name in trees if "formats" in name for other in imports[name] if "formats" not in other}
    assert outside == {f"support.{name}" for name in ("errors", "files", "grids", "periods", "variables")}
    assert {name.partition(".")[0] for name in imports_of(trees["muon"])} - sys.stdlib_module_names == {"torch"}


def python(code, path):
    env = os.environ | dict(PYTHONPATH=str(path))
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()


def test_training_loads_no_reader():
    loaded = python("import sys, train; assert 'xarray' not in sys.modules; import distill; print(*sys.modules)", HERE)
    assert "workflow.trajectories" in loaded and not {"formats", "netCDF4"} & {*loaded}


FORK = """
import model as m, os
import support.grids, mine.layers
from support import periods
from mine.layers import GRID
import forecast
assert m.Grid is support.grids.Grid is GRID and periods.STEP == 6 and forecast.at
"""


@pytest.fixture
def fork():
    """A checkout whose bench.py has every form of import, with new files that it uses and others that it does not."""
    for folder in "support", "formats", "workflow", "install":
        shutil.copytree(HERE / folder, f"fork/{folder}")
    for file in [*HERE.glob("*.py"), HERE / "pyproject.toml", HERE / "README.md"]:
        shutil.copy(file, "fork")
    Path("fork/mine").mkdir()
    new = {"mine/layers": "from .base import GRID", "mine/base": "from support.grids import Grid as GRID"}
    for name, code in (new | {"bench": FORK, "scratch": "", "support/old": "", "mine/old": ""}).items():
        Path("fork", f"{name}.py").write_text(code)
    return Path("fork").resolve()


@pytest.mark.parametrize("kind", ["standard", "editable"])
def test_an_installed_fork_has_what_it_imports_and_never_meets_the_users_files(kind, fork):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(fork)).build(directory="dist", versions=[kind])
    shutil.unpack_archive(wheel, "site", "zip")
    assert not {"scratch", "old", "test_all", "wheel"} & {file.stem for file in Path("site").rglob("*.py")}
    Path("model.py").write_text("mine = True")
    code = """
import importlib.util, site, sys, model
usual = len(sys.path)
site.addsitedir("site")
sys.path = sys.path[usual:] + sys.path[:usual]  # ahead of any nanoOtter that is installed here
import nano_otter.bench
from nano_otter import forecast, load
assert model.mine and nano_otter.bench.m.load is load and callable(forecast)
assert not any(map(importlib.util.find_spec, ["train", "support", "mine"]))
print(nano_otter.bench.__file__)
"""
    assert python(code, "") == [str(Path("site/nano_otter" if kind == "standard" else fork, "bench.py").resolve())]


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


def test_the_recipe_for_a_variable_leaves_otters_as_they_are():
    (line,) = recipe("Add a variable")
    source, before = (HERE / "support/variables.py").read_text(), '    "land_sea_mask": '
    exec(source.replace(before, line + before), scope := dict(__name__="fork"))
    assert scope["named_channels"](["sp"]) == [("surface_pressure", None, "Pa")]
    assert (len(scope["named_channels"]()), len(scope["OTTER_STATICS"])) == (82, 5)


def test_the_recipe_for_a_loss(store, monkeypatch):
    code, entry = recipe("Add a loss")
    monkeypatch.setattr(train, "LOSSES", dict(train.LOSSES))
    exec(code + entry, dict(vars(train)))
    run(train, TINY, "--loss huber --steps 1 --out run --data", store.path)
    truth = torch.zeros(1, 2, 17, 32)
    assert train.Loss(small(), "huber", [])(truth + 2, truth).item() == pytest.approx(0.1 * (2 - 0.1 / 2))
    assert model.load("run").record.settings["loss"] == "huber"


def test_the_recipe_for_tensors(trained, store):
    shutil.copytree(trained, "runs/base")
    shutil.copytree(store.path, "datasets/era5")
    exec(recipe("Call a model on tensors")[0], scope := {})
    expected = forecast.forecast(trained, store.path, lead_hours=24)[MSL][0]
    assert np.allclose(torch.cat(scope["frames"])[:, 3], expected, rtol=1e-5)


@pytest.mark.parametrize("script", ["data", "train", "distill", "evaluate", "forecast", "pretrained", "plot", "bench"])
def test_out_of_memory_names_only_the_commands_own_flags(script, monkeypatch, capsys):
    def fail(parser, *_):
        print(parser.format_usage())
        raise MemoryError

    monkeypatch.setattr("argparse.ArgumentParser.parse_args", fail)
    with pytest.raises(SystemExit, match="error: out of memory; ") as stop:
        runpy.run_path(str(HERE / f"{script}.py"), run_name="__main__")
    usage, advice = capsys.readouterr().out, stop.value.code
    assert set(re.findall(r"--[\w-]+", advice)) <= set(re.findall(r"--[\w-]+", usage))


def test_the_lower_bounds_have_what_the_code_uses():
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    needs = dict(x.split(">=") for x in project["dependencies"] + project["optional-dependencies"]["hub"] if ">=" in x)
    for name, least in dict(numpy=[2, 2], xarray=[2025, 7], safetensors=[0, 7]).items():  # older ones fail tests
        assert [int(part) for part in needs[name].split(".")] >= least


DOCUMENTED = """
data:Store data:UserError data:VARIABLES model:load model:Design model:Forecaster.place model:Forecaster.rollout
model:Otter model:FuXi model:Backbone model:Block model:Norm model:Residual model:BACKBONES model:attend
muon:orthogonalise train:Settings train:Loss.forward train:Trainer train:fit distill:distillation_loss evaluate:terms
evaluate:METRICS forecast:at forecast:forecast forecast:main pretrained:main plot:main bench:main
formats.fields:canonical formats.fields:UNITS formats.frames:Reader support.record:Record support.variables:VARIABLES
"""


def test_the_names_that_released_docs_show_are_still_there():
    assert all(pkgutil.resolve_name(name) for name in DOCUMENTED.split())
