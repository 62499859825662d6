"""The `# early_stopping:` solver directive."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import caffe
from caffe.cli import build_parser, main
from caffe.commands.launcher import spawn_process_group
from caffe.commands.train import train_on_current_device
from support.bvlc import run_bvlc
from support.training import compute_max_relative_error, read_weights, write_net, write_records, write_solver

TRAIN_COMMAND = ["train", "-solver", "solver.prototxt"]
SETTINGS = {"test_iter": 1, "test_interval": 2, "max_iter": 200, "snapshot": 2, "momentum": 0.9, "base_lr": 0.002}


@pytest.fixture(autouse=True)
def overfitting_net(tmp_path, monkeypatch):
    """Write a net with 6 training and 40 test records, whose test loss decreases and then increases."""
    monkeypatch.chdir(tmp_path)
    write_records(record_count=6)
    write_records("held_out", record_count=40)
    write_net(batch_size=3)
    path = Path(write_net("test.prototxt", batch_size=40))
    path.write_text(path.read_text().replace('"db"', '"held_out"'))


def write_stopping_solver(text="# early_stopping: 3", **fields):
    return write_solver(text=text, test_net="test.prototxt", **SETTINGS | fields)


def has_equal_weights(first_path, second_path):
    return compute_max_relative_error(read_weights(first_path), read_weights(second_path)) == 0


def get_last_iteration(prefix):
    return max(int(re.findall(r"\d+", path.name)[0]) for path in Path().glob(f"{prefix}_iter_*.solverstate*"))


def compute_baseline_losses(iterations):
    """Train for `iterations` without early stopping, and return the test loss of each snapshot by iteration."""
    write_stopping_solver("", snapshot_prefix="baseline", max_iter=iterations)
    main(TRAIN_COMMAND)
    files = {step: f"baseline_iter_{step}.caffemodel" for step in [*range(2, iterations, 2), iterations]}
    return {step: float(caffe.Net("test.prototxt", file, caffe.TEST).forward()["loss"]) for step, file in files.items()}


def test_early_stopping_stops_after_unimproved_tests_and_saves_best_weights():
    write_stopping_solver()
    main(TRAIN_COMMAND)
    end = get_last_iteration("out")
    losses = compute_baseline_losses(end)
    best = min(losses, key=losses.get)
    assert 2 < best == end - 6 < 100
    assert has_equal_weights("out_best.caffemodel", f"baseline_iter_{best}.caffemodel")
    assert has_equal_weights(f"out_iter_{end}.caffemodel", "out_best.caffemodel")


@pytest.mark.parametrize("iterations", [3, 61])
def test_early_stopping_evaluates_final_iteration(iterations):
    losses = compute_baseline_losses(iterations)
    best = min(losses, key=losses.get)
    assert (best == iterations) == (iterations == 3)
    write_stopping_solver("# early_stopping: 1000", max_iter=iterations)
    main(TRAIN_COMMAND)
    assert has_equal_weights("out_best.caffemodel", f"baseline_iter_{best}.caffemodel")


@pytest.mark.parametrize("suffix", ["", ".h5"])
@pytest.mark.parametrize("remaining_iterations", [0, 2, 6, 8])
def test_resume_restores_best_weights_from_solverstate(suffix, remaining_iterations):
    text = "# early_stopping: 3\n" + ("snapshot_format: HDF5" if suffix else "")
    write_stopping_solver(text, snapshot_prefix="complete/out")
    main(TRAIN_COMMAND)
    end = get_last_iteration("complete/out")
    for file in Path("complete").glob(f"out_iter_{end - remaining_iterations}.*"):
        shutil.copy(file, ".")
    Path("complete").rename("moved")
    write_stopping_solver(text, snapshot_prefix="resumed")
    main([*TRAIN_COMMAND, "-snapshot", f"out_iter_{end - remaining_iterations}.solverstate{suffix}"])
    assert get_last_iteration("resumed") == end
    assert has_equal_weights(f"resumed_best.caffemodel{suffix}", f"moved/out_best.caffemodel{suffix}")


def test_interrupted_run_saves_best_and_current_weights():
    losses = compute_baseline_losses(60)
    solver = caffe.get_solver(write_stopping_solver("# early_stopping: 1000"))
    solver.add_callback(lambda: setattr(solver, "stop_requested", solver.iter == 59), lambda: None)
    solver.solve()
    solver.net.save("final.caffemodel")
    best = f"baseline_iter_{min(losses, key=losses.get)}.caffemodel"
    error = compute_max_relative_error(read_weights("out_best.caffemodel"), read_weights(best))
    assert error < 1e-5  # not 0, because the baseline ran on another executor
    assert has_equal_weights("final.caffemodel", "out_iter_60.caffemodel")
    assert not has_equal_weights("out_iter_60.caffemodel", "out_best.caffemodel")


def test_stop_during_final_test_preserves_current_weights(monkeypatch):
    solver = caffe.get_solver(write_stopping_solver("# early_stopping: 1000", max_iter=3))
    run_tests = solver._run_tests

    def stop_during_final_test():
        solver.stop_requested = solver.iter == 3
        run_tests()

    monkeypatch.setattr(solver, "_run_tests", stop_during_final_test)
    solver.solve()
    assert solver.is_stopped and not has_equal_weights("out_iter_3.caffemodel", "out_iter_2.caffemodel")
    main([*TRAIN_COMMAND, "-snapshot", "out_iter_3.solverstate"])
    assert not has_equal_weights("out_best.caffemodel", "out_iter_2.caffemodel")


def test_early_stopping_stops_all_processes(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    write_stopping_solver()
    spawn_process_group(train_on_current_device, build_parser().parse_flags(TRAIN_COMMAND), [None, None])
    end = get_last_iteration("out")
    assert end < 200 and has_equal_weights("out_best.caffemodel", f"out_iter_{end - 6}.caffemodel")


def test_early_stopping_applies_to_solve_but_not_step():
    solved = caffe.get_solver(write_stopping_solver())
    stepped = caffe.get_solver(write_stopping_solver(snapshot=0))
    solved.solve()
    solved.net.save("final.caffemodel")
    assert solved.iter < 100 and has_equal_weights("final.caffemodel", "out_best.caffemodel")
    stepped.step(100)
    assert stepped.iter == 100


def test_bvlc_ignores_directive_and_resumes_from_solverstate(bvlc_prefix):
    write_stopping_solver(max_iter=60)
    main(TRAIN_COMMAND)
    assert get_last_iteration("out") < 60
    run_bvlc(bvlc_prefix, "caffe", *TRAIN_COMMAND, "-snapshot", "out_iter_4.solverstate")
    assert get_last_iteration("out") == 60


@pytest.mark.parametrize("value", ["0", "-1", "soon", ""])
def test_early_stopping_rejects_invalid_test_count(value):
    write_stopping_solver(f"# early_stopping: {value}")
    with pytest.raises(SystemExit, match=r"solver.prototxt.*number of tests"):
        main(TRAIN_COMMAND)


def test_early_stopping_requires_test_loss():
    write_solver(text="# early_stopping: 3")
    with pytest.raises(SystemExit, match="requires a test net"):
        main(TRAIN_COMMAND)
    Path("test.prototxt").write_text(Path("test.prototxt").read_text().rpartition("layer {")[0])
    write_stopping_solver()
    with pytest.raises(SystemExit, match="requires a loss layer in the first test net"):
        main(TRAIN_COMMAND)
