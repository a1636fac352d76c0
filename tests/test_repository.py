"""The layout, the installed package, and the recipes in the docs."""

import ast
import graphlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import model
from tests.helpers import (
    HERE,
    MSL,
    TINY,
    csv_scores,
)

SIX = "model", "data", "muon", "train", "distill", "evaluate"
MAY_IMPORT = dict.fromkeys(SIX, (*SIX, "support")) | dict(  # by folder, or by file at the top. The rest may import all
    muon=[],
    support=["support"],
    formats=["support", "formats"],
    workflow=[*SIX, "support", "formats", "workflow"],
)
DOORS = {  # the imports of tools that the core has, each inside a function
    ("data", "from workflow import conversion"),
    ("train", "from workflow import toy"),
    ("evaluate", "from workflow.file_scoring import FileForecasts"),
    ("evaluate", "from formats.scores import check_comparable, read_reference"),
}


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
    doors = set()

    class WithoutDoors(ast.NodeTransformer):
        def visit_ImportFrom(self, node):
            return doors.add((file, ast.unparse(node))) if node.col_offset else node

    for file in SIX:
        WithoutDoors().visit(trees[file])
    assert doors == DOORS
    del trees["test_all"]
    ours = {*trees, *MAY_IMPORT, "tests", "test_all", "nano_otter"}
    imports = {name: ours.intersection(imports_of(tree)) for name, tree in trees.items()}
    for name, tree in trees.items():
        used = ours.intersection(other.partition(".")[0] for other in imports_of(tree))
        assert used <= set(MAY_IMPORT.get(name.partition(".")[0], {*trees, *MAY_IMPORT})), name
    graphlib.TopologicalSorter(imports).prepare()  # refuses a circle
    outside = {other for name in trees if "formats" in name for other in imports[name] if "formats" not in other}
    assert outside == {f"support.{name}" for name in ("errors", "files", "grids", "periods", "scores", "variables")}
    assert {name.partition(".")[0] for name in imports_of(trees["muon"])} - sys.stdlib_module_names == {"torch"}


def python(code, path):
    env = os.environ | dict(PYTHONPATH=str(path))
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()


def test_training_loads_no_reader():
    loaded = python("import sys, train; assert 'xarray' not in sys.modules; import distill; print(*sys.modules)", HERE)
    assert "distill" in loaded and not {"formats", "workflow", "netCDF4"} & {*loaded}


def test_the_core_alone_trains_fine_tunes_distils_and_scores(store):
    shutil.copytree(HERE / "support", "core/support")
    for name in SIX:
        shutil.copy(HERE / f"{name}.py", "core")

    def command(words):
        env = os.environ | dict(PYTHONPATH="", OMP_NUM_THREADS="1")
        return subprocess.run([sys.executable, *words.split()], cwd="core", env=env, text=True, capture_output=True)

    for words in [
        f"train.py {TINY} --recipe tuned --steps 20 --data {store.path} --out base",
        "train.py --init-from base --rollout 3:4 --steps 2 --out tuned",
        "distill.py --teacher tuned --student-blocks 2 --made-frames 24 --steps 4 --out student",
        "evaluate.py base tuned student --lead-hours 12",
    ]:
        result = command(words)
        assert result.returncode == 0, result.stderr
    scores, key = csv_scores("core/scores"), (MSL, "", "global", "12", "rmse")
    assert max(scores[name, *key] for name in ("base", "tuned", "student")) < scores["persistence", *key]
    assert command("train.py").stderr.startswith("error: this needs nanoOtter's folder workflow/")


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
    new = {"mine/layers": "from .base import GRID", "mine/base": "from support.grids import Grid as GRID"}
    unused = dict.fromkeys(["scratch", "support/old", "mine/old", "csv/merge", "numpy/old", "json"], "")
    for name, code in (new | unused | {"bench": FORK}).items():
        Path("fork", name).parent.mkdir(exist_ok=True)
        Path("fork", f"{name}.py").write_text(code)
    return Path("fork").resolve()


@pytest.mark.parametrize("kind", ["standard", "editable"])
def test_an_installed_fork_has_what_it_imports_and_never_meets_the_users_files(kind, fork, store):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(fork)).build(directory="dist", versions=[kind])
    shutil.unpack_archive(wheel, "site", "zip")
    assert not {"scratch", "old", "test_all", "wheel"} & {file.stem for file in Path("site").rglob("*.py")}
    Path("model.py").write_text("mine = True"), Path("data.py").write_text("raise SystemExit('the user has this')")
    code = """
import importlib.util, runpy, site, sys, model
usual = len(sys.path)
site.addsitedir("site")
sys.path = sys.path[usual:] + sys.path[:usual]  # ahead of any nanoOtter that is installed here
import nano_otter.bench
from nano_otter import forecast, load
assert model.mine and nano_otter.bench.m.load is load and callable(forecast)
assert not any(map(importlib.util.find_spec, ["train", "support", "mine"]))
print(nano_otter.bench.__file__)
sys.argv[1:] = "{}".split()
runpy.run_module("nano_otter.train", run_name="__main__", alter_sys=True)  # as `python -m` does
"""
    printed = python(code.format(f"{TINY} --steps 1 --data {store.path} --out run"), "")
    assert printed[0] == str(Path("site/nano_otter" if kind == "standard" else fork, "bench.py").resolve())
    assert model.load("run").record.finished
    kept = {file.stem for file in Path("run/code").rglob("*.py")}
    assert kept > {"train", "evaluate", "layers"} and not kept & {"scratch", "merge", "json"}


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
    assert project["optional-dependencies"]["grib"][-1].endswith(",<0.4")  # we call a private method of that client
    for name, least in dict(numpy=[2, 2], xarray=[2025, 7], safetensors=[0, 7]).items():  # older ones fail tests
        assert [int(part) for part in needs[name].split(".")] >= least
