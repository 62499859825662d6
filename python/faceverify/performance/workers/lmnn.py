"""`lmnn.py LIBRARY POINTS K [MAX_ITER]` times one fit after a warm-up, and saves its components as LIBRARY.npy."""

import importlib.metadata
import json
import sys
import time
import types
from typing import Any

import numpy as np


def create_estimator(library: str, **options: int) -> Any:
    if library == "faceverify":
        from faceverify import LMNN

        return LMNN(shrinkage=0, **options)  # the objective that PyLMNN minimises
    # PyLMNN imports GPyOpt, which only its hyperparameter search needs.
    sys.modules["pylmnn.bayesopt"] = types.SimpleNamespace(find_hyperparams=None)  # type: ignore[assignment]
    from pylmnn import LargeMarginNearestNeighbor

    return LargeMarginNearestNeighbor(random_state=0, **options)


def main(library: str, points_path: str, *settings: str) -> None:
    with np.load(points_path) as file:
        x, y = file["x"], file["y"]
    model = create_estimator(library, **dict(zip(("n_neighbors", "max_iter"), map(int, settings), strict=False)))
    model.fit(x[:40, :5], y[:40])
    start_time = time.perf_counter()
    model.fit(x, y)
    seconds = time.perf_counter() - start_time
    np.save(library, model.components_)
    print(json.dumps({"version": importlib.metadata.version(library), "seconds": seconds, "steps": model.n_iter_}))


if __name__ == "__main__":
    main(*sys.argv[1:])
