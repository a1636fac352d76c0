"""Comparing recipes: groups of seeds in evaluate.py, and the pictures of training."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import evaluate
import model
import train
from support import runs
from tests.helpers import CPU, TINY, curve, drawn, log, run


@pytest.fixture(scope="module")
def race(store, tmp_path_factory):
    """Two seeds each of a baseline, of a longer baseline and of an idea."""
    folder = tmp_path_factory.mktemp("race")
    for name, flags in {"base-2": "--steps 2", "base-9": "--steps 9", "idea": "--steps 2 --scaled-head"}.items():
        for seed in "01":
            run(train, TINY, CPU, flags, "--seed", seed, "--data", store.path, "--out", folder / f"{name}-{seed}")
    return sorted(folder.iterdir())


def groups(*folders, apart_from=()):
    models = {Path(folder).name: model.load(folder) for folder in folders}
    return evaluate.groups_of(list(models), models, apart_from)


def test_each_group_has_its_mean_its_range_and_its_difference_from_the_first(race, capsys):
    run(evaluate, *race[::2], *race[1::2], "--lead-hours 6 --out scores")
    scores = xr.load_dataset("scores/scores.nc").sel(region="global", lead_hours=6)
    assert scores.seed_group.values.tolist() == ["base-2", "base-9", "idea"] * 2 + ["", ""]
    base, idea = (scores.rmse.sel(model=[f"{name}-0", f"{name}-1"]).values for name in ("base-2", "idea"))
    expected = [idea.mean(0), idea.min(0), idea.max(0)]
    assert scores.group_rmse.sel(group="idea").transpose("statistic", ...).values == pytest.approx(np.array(expected))
    shares = (idea / base.mean(0)).mean(1)
    assert scores.group_headline.sel(group="idea").values == pytest.approx([shares.mean(), min(shares), max(shares)])

    printed = re.sub(r"\s+", " ", capsys.readouterr().out)
    mean, low, high = (x[0] for x in expected)
    assert f"idea (2 seeds) {mean:.4g} ({mean / base.mean(0)[0] - 1:+.1%}) range {low:.4g} to {high:.4g}" in printed
    assert f"idea (2 seeds) {shares.mean():.4g} ({shares.mean() - 1:+.1%})" in printed.split("headline mean")[1]
    assert "RMSE less that of" not in printed  # which compares single seeds


def test_other_code_the_same_seed_or_an_unfinished_run_is_not_another_seed(race, store, monkeypatch):
    shutil.copytree(race[0], "copy")
    assert groups(race[0], "copy", race[1]) == ["base-2", "copy", "base-2"]

    stopped = model.load(race[1])
    stopped.record.step = 1
    assert evaluate.groups_of(["a", "b"], dict(a=model.load(race[0]), b=stopped)) == ["a", "b"]

    for seed, file in (2, "plot.py"), (3, "train.py"):
        edited = runs.source_code() | {Path(file): b"edited"}
        monkeypatch.setattr(runs, "source_code", lambda edited=edited: edited)
        run(train, TINY, CPU, f"--steps 2 --seed {seed} --out base-2-{seed} --data", store.path)
    assert groups(race[0], "base-2-2", "base-2-3") == ["base-2", "base-2", "base-2-3"]


def test_fine_tuned_models_are_grouped_as_their_parents_are(race):
    for parent in race[:3]:
        run(train, "--steps 1 --out", f"more-{parent.name}", "--init-from", parent)
    assert groups(*sorted(Path().glob("more-*"))) == ["more-base-2", "more-base-2", "more-base-9-0"]


def test_a_seed_that_blew_up_is_not_averaged_away():
    rmse = xr.DataArray([[1.0], [np.nan], [2.0]], dict(model=["a-0", "a-1", "b"], channel=["msl"]))
    scores = xr.Dataset(dict(rmse=rmse), dict(shown=["msl"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "groups_of", lambda *_: ["a", "a", "b"])
        table = evaluate.compare_groups(scores, {})["group_rmse"]
    assert table.sel(group="a").isnull().all() and (table.sel(group="b") == 2).all()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([["lr_1e-3_s0", "lr_1e-3_s1"], ["other"]], ["lr_1e-3", "other"]),
        ([["run-1", "run-2"], ["run-3", "run-4"]], ["run-1", "run-3"]),
        ([["a", "b"], ["base-0", "base-1"], ["base"]], ["a", "base-0", "base"]),
    ],
)
def test_groups_get_distinct_names(names, expected):
    assert runs.group_names(names) == expected


def test_the_picture_of_training_time_joins_the_lengths_of_a_recipe(race, monkeypatch):
    assert groups(*race, apart_from=evaluate.SCHEDULE) == ["base"] * 4 + ["idea"] * 2
    scores = evaluate.score(*race, lead_hours=6)
    scores["training_hours"][:6] = np.array([1, 3, 7, 9, 4, 4]) / 60
    evaluate.save_scores(scores, Path("scores"))
    rmse = scores.rmse.sel(region="global", lead_hours=6)
    errors = (100 * rmse / rmse.sel(model="persistence")).mean("channel").values
    figure = drawn(monkeypatch, "scores")["training_time"]
    assert curve(figure, "6 h", "base") == pytest.approx({2: errors[:2].mean(), 8: errors[2:4].mean()})
    assert curve(figure, "6 h", "idea") == pytest.approx({4: errors[4:6].mean()})


def test_a_run_that_diverged_does_not_flatten_the_picture_of_training(race, monkeypatch):
    rows = [",".join(log(race[0])[0])]
    rows += [f"{i},{i},{i},1,1,{loss},1,0,{loss}," for i, loss in enumerate([2.0, 1e3, 1e12, "inf", "nan"], 1)]
    Path("wild").mkdir()
    Path("wild/log.csv").write_text("\n".join(rows))
    low, high = drawn(monkeypatch, "wild", race[2])["training"].axes[0].get_ylim()
    losses = [float(row["loss"]) for row in log(race[2])]
    assert 0.5 * min(losses) < low < min(losses) and max(losses) < high < 2 * max(2, *losses)
