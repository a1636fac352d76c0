"""Students, and their defaults."""

import math
import re

import numpy as np
import pytest
import torch

import distill
import evaluate
import model
import train
from tests.helpers import (
    TINY,
    convert,
    log,
    run,
    weather,
)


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
    assert len(log("student")) == math.ceil(0.6 * 92 / 4)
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
