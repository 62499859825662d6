"""`faceverify plot_training` and `caffe train -tensorboard`."""

import csv
import logging
import math
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe.cli import main as caffe_main
from caffe.formats.log_parser import LogParser, Measurement
from caffe.formats.tensorboard_events import write_events
from caffe.system.log import logger
from faceverify.backends.training_log import parse_training_log, read_training_runs
from faceverify.cli import main
from faceverify.report.training_curves import draw_training_curves
from support.bvlc import run_bvlc
from support.training import write_initial_weights, write_net, write_records, write_solver

SCHEDULE = {"max_iter": 12, "display": 2, "snapshot": 4, "lr_policy": "step", "stepsize": 5, "gamma": 0.5}
TWO_TEST_NETS = "test_iter: 1 test_iter: 3 test_interval: 4"
TAGS = ["loss", "lr", "train/loss", "test/accuracy", "test/loss", "test1/accuracy", "test1/loss"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def solver():
    write_records()
    write_net()
    write_initial_weights()
    return write_solver(text=TWO_TEST_NETS, **SCHEDULE)


def format_log(iterations, loss=1, *, restored=None, saved=(), is_finished=False, start_second=0):
    """Return the log of one process, which takes one second per item of `iterations`."""
    lines = ["Solver scaffolding done.", *([f"Resuming from {restored}"] if restored else [])]
    for second, iteration in enumerate(iterations, start_second):
        day, minute = divmod(second // 60, 1440)
        prefix = f"I{'0101' if day else '1231'} {minute // 60:02}:{minute % 60:02}:{second % 60:02}.000000 7 s.cpp:2]"
        lines.append(f"{prefix} Iteration {iteration} (1 iter/s, 1s/10 iters), loss = {loss}")
    lines += [f"Snapshotting solver state to binary proto file {path}" for path in saved]
    return "\n".join([*lines, *(["Optimization Done."] if is_finished else []), ""])


def read_runs(**texts):
    for name, text in texts.items():
        Path(name).write_text(text)
    return [(path.name, log) for path, log in read_training_runs(list(map(Path, texts)))]


def plot_logs(*arguments):
    main(["plot_training", *arguments, "--out", "curves"])
    with Path("curves/training.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_events(directory):
    """Return the scalars in `directory` as TensorBoard reads them, by tag and then in order."""
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    accumulator = module.EventAccumulator(directory).Reload()
    return {tag: [(e.step, e.value) for e in accumulator.Scalars(tag)] for tag in accumulator.Tags()["scalars"]}


def test_csv_of_our_log_equals_csv_of_bvlc_log(solver, bvlc_prefix, capsys):
    flags = ["train", "-solver", solver, "-weights", "start.caffemodel"]
    Path("bvlc.log").write_text(run_bvlc(bvlc_prefix, "caffe", *flags))
    capsys.readouterr()
    caffe_main(flags)
    Path("ours.log").write_text(capsys.readouterr().err)
    rows = plot_logs("ours.log", "bvlc.log")
    assert list(rows[0]) == ["run", "iteration", "seconds", *TAGS]
    ours, bvlc = (
        np.array([[float(row[key] or "nan") for key in ("iteration", *TAGS)] for row in rows if row["run"] == run])
        for run in ("ours", "bvlc")
    )
    np.testing.assert_allclose(ours, bvlc, rtol=1e-3)
    np.testing.assert_allclose(bvlc[:-1, 2], 0.02 * 0.5 ** (np.arange(0, 12, 2) // 5))
    assert bvlc[np.isfinite(bvlc[:, -1]), 0].tolist() == [0, 4, 8, 12]
    assert bvlc[0, -1] != bvlc[0, -3]


def test_resumed_bvlc_log_continues_its_run(solver, bvlc_prefix):
    first_log = run_bvlc(bvlc_prefix, "caffe", "train", "-solver", solver)
    resumed_log = run_bvlc(bvlc_prefix, "caffe", "train", "-solver", solver, "-snapshot", "./out_iter_4.solverstate")
    ((name, log),) = read_runs(resumed=resumed_log, killed=first_log[: first_log.index("Iteration 8")])
    assert (name, list(log.train_loss), log.is_finished) == ("killed", list(range(0, 13, 2)), True)
    assert log.train_loss[6] == parse_training_log(resumed_log).train_loss[6]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["Iteration 5, loss = -nan"], (5, "loss", math.nan, False)),
        (["Iteration 5, loss = 1.#QNAN"], (5, "loss", math.nan, False)),
        (["Iteration 5, loss = -1.#IND"], (5, "loss", math.nan, False)),
        (["Iteration 5, lr = 1", "Train net output #0: a = -1.#INF (* 1 = -1.#INF"], (5, "train/a", -math.inf, True)),
        (["Iteration 5, lr = 1e-05, m = 0.9"], (5, "lr", 1e-5, False)),
        (["Iteration 7, Testing net (#2)", "Test loss: 2.5"], (7, "test2/total loss", 2.5, False)),
        (
            ["Iteration 7, loss = 1", "Train net output #0: a/b c = inf (* 1 = inf loss)"],
            (7, "train/a/b c", math.inf, True),
        ),
        (["Iteration 7, Testing net (#0)", *["Test net output #0: v = 3"] * 3], (7, "test/v[2]", 3, False)),
        (["Train net output #0: loss = 1"], None),
        (["MultiStep Status: Iteration 5, step = 1"], None),
    ],
)
def test_log_parser_returns_measurement_of_last_line(lines, expected):
    *_, actual = map(LogParser().parse_line, lines)
    assert actual == (expected and pytest.approx(Measurement(*expected), nan_ok=True))


@pytest.mark.parametrize("seed", range(20))
def test_randomly_killed_run_has_each_iteration_once(seed):
    rng = np.random.default_rng(seed)
    texts, expected, start = {}, {}, 0
    for index in range(4):
        end = start + int(rng.integers(2, 9))
        snapshot = int(rng.integers(start + 1, end))
        restored = f"/work/s_iter_{start}.solverstate" if index else None
        texts[f"log{index}"] = format_log(
            range(start, end), index, restored=restored, saved=[f"s_iter_{snapshot}.solverstate"]
        )
        expected = {key: value for key, value in expected.items() if key < start} | dict.fromkeys(
            range(start, end), index
        )
        start = snapshot
    shuffled = {name: texts[name] for name in rng.permutation(list(texts))}
    for ((_, log),) in read_runs(**shuffled), read_runs(appended="".join(texts.values())):
        assert list(log.train_loss.items()) == list(expected.items())
    assert parse_training_log("".join(texts.values())).train_loss == expected


def test_unrelated_restarted_and_branched_logs_are_separate_runs():
    runs = read_runs(
        finished=format_log([0, 10, 20], saved=["a/s_iter_10"], is_finished=True),
        branch=format_log([10, 20], restored="a/s_iter_10"),
        unrelated=format_log([30], restored="b/s_iter_10"),
        restarted=format_log([0, 10]) + format_log([0]),
    )
    actual = [(name, list(log.train_loss)) for name, log in runs]
    assert actual[:3] == [("finished", [0, 10, 20]), ("branch", [10, 20]), ("unrelated", [30])]
    assert actual[3:] == [("restarted", [0, 10]), ("restarted", [0])]


def test_seconds_cross_new_year_and_exclude_pauses():
    text = format_log([0, 1, 2], start_second=86_399) + format_log([2, 3], restored="s", start_second=90_000)
    assert read_runs(log=text)[0][1].seconds == {0: 0, 1: 1, 2: 2, 3: 3}


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\n\r\x1b[K").encode("utf-8-sig"),
        lambda text: b"\xff\0\0\n" + text.encode() + b"Iteration 30, lr = 1e-0",
    ],
    ids=["powershell", "terminal", "crash"],
)
def test_plot_training_reads_damaged_or_reencoded_log(encode):
    Path("run.log").write_bytes(encode(format_log([0, 10], loss=2.5)))
    assert plot_logs("run.log") == [
        {"run": "run", "iteration": "0", "seconds": "0", "loss": "2.5"},
        {"run": "run", "iteration": "10", "seconds": "1", "loss": "2.5"},
    ]


def test_plot_training_replaces_only_its_own_unedited_outputs():
    for name, iterations in ("a", [0]), ("b", [0]), ("a", [0, 10]):
        Path(name).write_text(format_log(iterations))
        plot_logs("a")
    plot_logs("a", "b")
    assert sorted(path.name for path in Path("curves").glob("[!.]*")) == [
        f"training.{s}" for s in ("csv", "pdf", "png", "svg")
    ]
    earlier_text = Path("curves/training.csv").read_text()
    plot_logs("b")
    assert Path("curves/earlier-1/training.csv").read_text() == earlier_text
    Path("curves/training.svg").write_text("edited")
    plot_logs("b")
    assert Path("curves/earlier-2/training.svg").read_text() == "edited"
    Path("curves/.training.json").unlink()
    with pytest.raises(SystemExit, match="is not an output of this command"):
        plot_logs("b")


def test_plot_training_rejects_invalid_input():
    Path("empty").touch()
    Path("log").write_text("Iteration 0, loss = 1\n")
    for arguments, message in [
        (["empty"], "no line such as"),
        (["absent"], "No such file"),
        (["log", "--labels", "a", "b"], "expected 1, one per path"),
        (["log", "--outputs", "top5"], "no output 'top5'"),
        (["log", "--x-axis", "time"], "has no timestamps"),
    ]:
        with pytest.raises(SystemExit, match=message):
            plot_logs(*arguments)
    assert not Path("curves").exists()


def test_figure_has_one_panel_per_scalar_output():
    lines = [
        "Iteration 0, loss = 3",
        "Train net output #0: a = 1 (* 1 = 1 loss)",
        "Train net output #1: b = 2 (* 1 = 2 loss)",
    ]
    lines += ["Iteration 0, lr = 0.1", "Iteration 9, Testing net (#0)", "Test net output #0: b = 4 (* 1 = 4 loss)"]
    log = parse_training_log("\n".join([*lines, *["Test net output #1: vector = 0"] * 2]))
    panels = draw_training_curves({"run": log}).axes
    actual = {axes.get_ylabel(): [line.get_xydata().tolist() for line in axes.lines] for axes in panels}
    assert actual == {
        "Total loss": [[[0, 3]]],
        "a": [[[0, 1]]],
        "b": [[[0, 2]], [[9, 4]]],
        "Learning rate": [[[0, 0.1]]],
    }


def test_tensorboard_reads_logged_values_once_after_resume(solver, capsys):
    caffe_main(["train", "-solver", solver, "-tensorboard", "events"])
    expected = parse_training_log(capsys.readouterr().err).curves
    try:
        caffe_main(
            ["train", "-solver", solver, "-tensorboard=events", "-snapshot=out_iter_4.solverstate", "-minloglevel=1"]
        )
        assert "Iteration" not in capsys.readouterr().err and logger.level == logging.WARNING
    finally:
        caffe.init_log()
    assert all(path.stat().st_size for path in Path("events").iterdir())
    actual = read_events("events")
    assert sorted(actual) == sorted(TAGS)
    for tag, curve in expected.items():
        np.testing.assert_allclose(actual[tag], list(curve.items()), rtol=1e-6)


def test_tensorboard_reads_large_steps_long_tags_and_infinities():
    with write_events("events"):
        logger.info(f"Iteration {2**40}, loss = -1e300")
        logger.info(f"Train net output #0: {'é' * 200} = 0.5")
    assert read_events("events") == {"loss": [(2**40, -math.inf)], f"train/{'é' * 200}": [(2**40, 0.5)]}


def test_caffe_train_rejects_file_as_tensorboard_directory(solver):
    with pytest.raises(SystemExit, match="cannot write TensorBoard events to solver"):
        caffe_main(["train", "-solver", solver, "-tensorboard", solver])


def test_figure_of_several_runs_separates_training_from_test():
    lines = ["Iteration 0, Testing net (#0)", "Test net output #0: loss = {0}", "Iteration 0, loss = 0"]
    text = "\n".join([*lines, "Train net output #0: loss = {0}0 (* 1 = {0}0 loss)"])
    figure = draw_training_curves({f"run {value}": parse_training_log(text.format(value)) for value in (1, 2)})
    actual = {axes.get_ylabel(): [line.get_ydata()[0] for line in axes.lines] for axes in figure.axes}
    assert actual == {"Training loss": [10, 20], "Test loss": [1, 2]}
    assert [label.get_text() for label in figure.legends[0].texts] == ["run 1", "run 2"]
