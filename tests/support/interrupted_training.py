"""A helper that interrupts the solvers that a command runs in this process."""

import signal

from caffe.solvers.solver import Solver


def interrupt_training_once(monkeypatch, iteration_count):
    """Raise SIGINT in the `iteration_count`-th iteration. Return a list that records every solver's iterations."""
    iterations = []
    original_solve = Solver.solve

    def solve(solver, *arguments):
        def record_iteration():
            iterations.append(solver.iter)
            if len(iterations) == iteration_count:
                signal.raise_signal(signal.SIGINT)

        solver.add_callback(record_iteration)
        original_solve(solver, *arguments)

    monkeypatch.setattr(Solver, "solve", solve)
    return iterations
