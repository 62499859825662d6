"""Tests that every solver type and learning-rate policy matches Caffe's formulas, on both executors."""

import pytest

from caffe.solvers.lr_policy import POLICIES
from caffe.solvers.update_rules import UPDATE_RULES
from support.solver_formulas import (
    ALL_FEATURES,
    DEFAULT_SETTINGS,
    SOLVER_TYPES,
    check_training,
    train_with_formulas,
    write_training_files,
)

FEATURES = {
    "plain": {},
    "L2": {"weight_decay": 0.05},
    "L1": {"weight_decay": 0.05, "regularization_type": "L1"},
    "iter_size": {"iter_size": 2, "weight_decay": 0.05},
    "clipping": {"clip_gradients": 0.8, "weight_decay": 0.05},
    "all": ALL_FEATURES,
}
SCHEDULES = [
    {"lr_policy": "fixed"},
    {"lr_policy": "step", "gamma": 0.5, "stepsize": 3},
    {"lr_policy": "multistep", "gamma": 0.5, "stepvalue": [2, 2, 6]},
    {"lr_policy": "exp", "gamma": 0.8},
    {"lr_policy": "inv", "gamma": 0.3, "power": 0.75},
    {"lr_policy": "poly", "power": 2},
    {"lr_policy": "sigmoid", "gamma": -0.7, "stepsize": 4},
    {"lr_policy": "cosine"},
    {"lr_policy": "cosine", "warmup_iter": 3},
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_training_files()


@pytest.fixture(params=["inspect", "fast"])
def flags(request):
    return ["-executor", request.param]


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_update_matches_formula(solver_type, feature, flags):
    check_training({"type": solver_type, **SOLVER_TYPES[solver_type], **FEATURES[feature]}, flags)


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_default_hyperparameters_match_caffe(solver_type, flags):
    check_training({"type": solver_type, "base_lr": 20 if solver_type == "AdaDelta" else 0.01}, flags)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: "-".join(map(str, schedule.values())))
def test_learning_rate_policy_matches_formula(schedule, flags):
    check_training({"type": "SGD", "momentum": 0.9, **schedule}, flags)


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
@pytest.mark.parametrize("executor", ["inspect", "fast", "captured"])
def test_resumed_run_matches_formula(solver_type, executor):
    flags = ["-executor", executor]
    settings = {"type": solver_type, **SOLVER_TYPES[solver_type], **ALL_FEATURES}
    check_training(settings | {"max_iter": 3}, flags)
    check_training(settings, flags, snapshot="out_iter_3.solverstate")


def test_formula_cases_cover_all_solver_types_and_policies():
    assert SOLVER_TYPES.keys() == UPDATE_RULES.keys()
    assert {schedule["lr_policy"] for schedule in SCHEDULES} == POLICIES.keys()


@pytest.mark.parametrize("feature", ["clipping", "all"])
@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_clipping_cases_have_clipped_and_unclipped_iterations(solver_type, feature):
    _, _, clipped_count = train_with_formulas({"type": solver_type, **SOLVER_TYPES[solver_type], **FEATURES[feature]})
    assert 0 < clipped_count < DEFAULT_SETTINGS["max_iter"]
