"""The tables of the Siamese experiments, and the recorded ones."""

import json

import numpy as np
import pytest

from faceverify.errors import InputError
from faceverify.evaluation.scores import load_scores
from faceverify.experiments.config import SIAMESE_SMALL
from faceverify.experiments.siamese.results import read_records
from faceverify.experiments.siamese.tables import format_page
from faceverify.experiments.verdicts import compute_difference
from support.siamese_experiments import (
    RECORDED_RESULTS,
    create_datasets,
    create_scale,
    read_scores,
    run_experiments,
)


def test_comparisons_pool_seeds_with_matching_data(data_root, tmp_path):
    datasets = create_datasets(data_root, tmp_path / "work", create_scale(baseline=2, true_pairs=2))
    run_experiments(datasets, tmp_path / "tiny", seed_count=2)
    directories = tmp_path / "tiny", tmp_path / "tiny-seed1"
    assert not np.array_equal(*(read_scores(directory, "baseline") for directory in directories))
    candidate, reference = (
        [load_scores(directory / f"val_{name}.npz")[0] for directory in directories]
        for name in ("true_pairs", "baseline")
    )
    page = (tmp_path / "tiny/tables.md").read_text()
    assert f"| {compute_difference(candidate, reference, 'eer').to_estimate(1).text}: " in page
    assert ", 2 seeds" in page and "one seed" not in page
    assert "one seed" in (tmp_path / "tiny-seed1/tables.md").read_text()
    for path in tmp_path.glob("tiny-seed1/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"data_stamp": "other"}))
    assert ", 1 seed" in format_page(tmp_path / "tiny")


def test_format_page_rejects_invalid_records(results_copy, tmp_path):
    path = results_copy / "val_k10.json"
    record = json.loads(path.read_text())
    record["LFW"]["eer"] += 0.01
    for text, message in ((json.dumps(record), "but its scores give"), ("{}", "missing keys"), ("[1", "a JSON object")):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            format_page(results_copy)
    with pytest.raises(InputError, match="no Siamese results"):
        format_page(tmp_path)


def test_recorded_page_matches_recorded_scores():
    assert (RECORDED_RESULTS / "tables.md").read_text(encoding="utf-8") == format_page(RECORDED_RESULTS)
    assert read_records(RECORDED_RESULTS).keys() == set(SIAMESE_SMALL.select_variants())


def test_comparison_table_reports_unequal_iteration_limits(results_copy):
    for name, stop_iteration, limit in (("true_pairs", 7, 7), ("baseline", 5, 9)):
        path = results_copy / f"val_{name}.json"
        record = json.loads(path.read_text())
        record["stopped_at"] = stop_iteration
        record["settings"]["max_iterations"] = limit
        path.write_text(json.dumps(record))
    page = format_page(results_copy)
    lines = {line.split(" | ")[1]: line for line in page.splitlines() if "` - `" in line}
    assert lines["`k10` - `true_pairs`"].endswith("(unequal: 2 vs. 7 iterations) |")
    assert lines["`k10` - `baseline`"].endswith("(unequal: only `k10` reached the limit) |")
    assert "unequal" not in lines["`k10` - `k2`"] + lines["`gradients_whitened` - `gradients`"]
    assert "| 5, ended |" in page and page.count(", ended") == 1 and "one seed" in page
