"""`faceverify compare`, and the file formats of tables and figures."""

import csv
import io
import json
import shutil
import subprocess
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

from faceverify.cli import main
from faceverify.commands.common.run_labels import get_labels
from faceverify.evaluation.scores import Scores, save_scores
from faceverify.report.comparison import adjust_p_values, draw_comparison_roc
from faceverify.report.evaluation_summary import list_notes
from faceverify.report.plots import draw_roc, save_figure
from faceverify.report.text_tables import Estimate, Markup, TextTable

PAIR_INDICES = np.arange(2000)
IS_GENUINE = PAIR_INDICES % 2 == 0
SPECIAL_LABELS = ["=1+1", "_a$b$ & 5% #1", r"[x]\input{y}~^", '*a--b <|> "q", **c**']


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_scores(separation, name="LFW", first_image=0):
    values = np.random.default_rng(round(10 * separation)).normal(np.where(IS_GENUINE, separation, -separation))
    images = (PAIR_INDICES + first_image).astype(str)
    return Scores(name, images, images, IS_GENUINE, PAIR_INDICES // 200, values, np.zeros(len(images)), {})


def save_runs(*results):
    paths = [f"run{index}" for index in range(len(results))]
    for path, scores in zip(paths, results, strict=True):
        save_scores(Path(path, "scores.npz"), [scores])
    return paths


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_compare_tabulates_every_run_against_the_first():
    results = [create_scores(separation) for separation in (1, 1.1, 1.2, 0.5)]
    main(["compare", *save_runs(*results), "--labels", *SPECIAL_LABELS, "--out", "out"])
    rows = read_csv(Path("out/comparison.csv").read_text(encoding="utf-8"))
    assert [row["Run"] for row in rows] == [f"'{SPECIAL_LABELS[0]}", *SPECIAL_LABELS[1:]]
    first, *others = is_correct = [(scores.score >= 0) == IS_GENUINE for scores in results]
    accuracies = 100 * np.mean(is_correct, axis=1)
    assert [float(row["Accuracy"]) for row in rows] == pytest.approx(accuracies)
    assert [float(row["Accuracy gain"]) for row in rows[1:]] == pytest.approx(accuracies[1:] - accuracies[0])
    min_p = min(binomtest(np.sum(first & ~other), np.sum(first != other)).pvalue for other in others)
    assert min(float(row["p"]) for row in rows[1:]) == pytest.approx(3 * min_p, rel=1e-4, abs=0)
    svg_text = Path("out/comparison.svg").read_text(encoding="utf-8")
    assert ElementTree.fromstring(svg_text).tag.endswith("svg") and "_a$b$" in svg_text
    assert "Oblique" not in svg_text  # the font of mathematical text


def test_compare_groups_runs_by_benchmark(capsys):
    paths = save_runs(create_scores(1), create_scores(1, "FP"), create_scores(2), create_scores(2, "FP"))
    main(["compare", *paths, "--labels", "a", "a", "b", "b", "--json"])
    result = json.loads(capsys.readouterr().out)
    actual = {name: [(run["label"], "comparison" in run) for run in result[name]["runs"]] for name in result}
    assert actual == {name: [("a", False), ("b", True)] for name in ("LFW", "FP")}


def test_compare_rejects_runs_that_cannot_be_compared():
    lfw, cfp, other_pairs = save_runs(create_scores(1), create_scores(1, "FP"), create_scores(1, first_image=1))
    for arguments, message in [
        ([lfw, cfp], "no common benchmark: run0 has LFW and run1 has FP"),
        ([lfw, lfw, other_pairs], "run0 and run2, on LFW: the runs cannot be paired"),
        ([lfw, lfw, "--labels", "a", "a"], "two runs on LFW have the label 'a'"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["compare", *arguments, "--out", "out"])
    assert not Path("out").exists()


def test_adjust_p_values_follows_holm():
    assert adjust_p_values([0.04, 0.01, 0.03, 0.005, 0.6, 0.7]) == pytest.approx([0.12, 0.05, 0.12, 0.03, 1, 1])


def test_comparison_roc_equals_scikit_learn_curve_on_log_axis():
    runs = {"a": create_scores(1), "b": create_scores(2)}
    (axes,) = draw_comparison_roc({"LFW": runs}).axes
    assert (axes.get_xscale(), axes.get_xlim()) == ("log", (0.001, 1))
    for line, scores in zip(axes.lines, runs.values(), strict=False):
        np.testing.assert_allclose(line.get_data(), roc_curve(IS_GENUINE, scores.score, drop_intermediate=False)[:2])


def test_save_figure_writes_reproducible_files_without_type3_fonts():
    for directory in "ab":
        save_figure(partial(draw_roc, [create_scores(1)]), Path(directory, "roc.v1.png"))
    first, second = ({path.name: path.read_bytes() for path in Path(directory).iterdir()} for directory in "ab")
    assert first == second and first.keys() == {"roc.v1.png", "roc.v1.pdf", "roc.v1.svg"}
    assert first["roc.v1.pdf"].startswith(b"%PDF") and b"/Type3" not in first["roc.v1.pdf"]


def test_eval_command_preserves_pdf_that_it_did_not_write():
    arguments = ["eval_pairs", "--scores", *save_runs(create_scores(1)), "--out", "out", "--no-report"]
    for _ in range(2):
        main(arguments)
    Path("out/roc.pdf").write_bytes(b"%PDF converted from the PNG")
    with pytest.raises(SystemExit, match="was not written by faceverify"):
        main(arguments)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["out/a/scores.npz", "out/b/scores.npz"], ["a", "b"]),
        (["a/lfw", "a/cfp", "b/lfw"], ["a/lfw", "a/cfp", "b/lfw"]),
        (["out/lr0.1", "out/wd0.1"], ["lr0.1", "wd0.1"]),
        (["out/a"], ["a"]),
    ],
)
def test_get_labels_keeps_the_parts_that_differ(paths, expected):
    assert get_labels(list(map(Path, paths)), None) == expected


def test_csv_has_one_number_per_cell():
    rows = [["A", Markup("**x** `y`"), 12_000, Estimate.from_interval(-0.01, (-0.02, 0), "+.1f")], ["A", "-z", 1, ""]]
    assert TextTable(["Group", "Name", "Count", "Gain"], rows, is_grouped=True).format_csv().splitlines() == [
        "Group,Name,Count,Gain,Gain low,Gain high",
        "A,x y,12000,-1,-2,0",
        "A,'-z,1,,,",
    ]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_table_typesets_labels_literally():
    if subprocess.run(["kpsewhich", "lmodern.sty"], check=False).returncode:
        pytest.skip("needs the Latin Modern fonts")
    labels = [*SPECIAL_LABELS, "Zoë\n\nB"]
    table = TextTable(["Run", "Gain"], [[label, Estimate.from_deviation(0.5, 0.01)] for label in labels], ["a\n}"])
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,array,booktabs,graphicx}"
    Path("table.tex").write_text(f"{preamble}\\begin{{document}}\n{table.format_latex()}\\end{{document}}", "utf-8")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "table.tex"], check=True, stdin=subprocess.DEVNULL
    )
    text = subprocess.run(["pdftotext", "-layout", "table.pdf", "-"], check=True, capture_output=True).stdout.decode()
    for label in labels:
        assert "".join(f"{label} 50.00 ± 1.00".split()) in "".join(text.split())


def test_latex_table_escapes_special_characters():
    table = TextTable(["a_b"], [[r"50% & $x\y"], [Markup("**#1** `a_b`")], [Estimate("-1 ± 2", {"": -1})]])
    lines = table.format_latex().splitlines()
    assert lines[4:9] == [
        r"a\_b \\",
        r"\midrule",
        r"50\% \& \$x\textbackslash{}y \\",
        r"\textbf{\#1} \texttt{a\_b} \\",
        r"$-$1 $\pm$ 2 \\",
    ]


def test_summary_notes_use_standard_terms_for_stored_values():
    assert list_notes({"fitted_on": {"threshold": "people of the other folds"}, "face_crops": {"whole": 3}}) == [
        "Threshold: fitted on identities of the other folds.",
        "Faces in the 3 extracted images: 3 not cropped.",
    ]
