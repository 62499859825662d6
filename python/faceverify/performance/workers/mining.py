"""`mining.py LIBRARY K ANCHORS` times the nearest-neighbor search of x.npy and y.npy for the first rows of x.

The pairs are saved as LIBRARY.npz. `mining.py PRECISION` times a large matrix product as a baseline.
"""

import json
import sys
import time
import timeit
from functools import partial
from typing import Any

import numpy as np

MATRIX_SIZE = 2048


def prepare_faceverify(x_points: np.ndarray, y_points: np.ndarray, neighbor_count: int, anchor_count: int) -> Any:
    from faceverify import mine_pairs

    return partial(mine_pairs, x_points, y_points, neighbor_count, -1, -1)


def prepare_faiss(x_points: np.ndarray, y_points: np.ndarray, neighbor_count: int, anchor_count: int) -> Any:
    """Return a function that finds, with FAISS, the neighbors of the first `anchor_count` rows of `x_points`.

    It finds `neighbor_count` neighbors in each of `x_points` and `y_points`. The indexes are built here, outside the
    timed function, because only a subset of the anchors is searched.
    """
    import faiss

    def build_index(points: np.ndarray) -> Any:
        faiss.normalize_L2(points)
        index = faiss.IndexFlatIP(points.shape[1])
        index.add(points)
        return index

    def search_index(index: Any, skip_count: int) -> np.ndarray:
        neighbors = index.search(x_points[:anchor_count], neighbor_count + skip_count)[1][:, skip_count:]
        return np.column_stack([np.arange(anchor_count).repeat(neighbor_count), neighbors.ravel()])

    x_index, y_index = build_index(x_points), build_index(y_points)
    return lambda: (search_index(x_index, skip_count=1), search_index(y_index, skip_count=0))


def measure_matmul_flops(precision: str) -> float:
    """Return the FLOP/s of a matrix product in `precision`: PyTorch's, or in float32 the faster of it and NumPy's."""
    import torch

    from caffe.system.runtime import PRECISIONS

    matrices = np.random.default_rng(0).random((3, MATRIX_SIZE, MATRIX_SIZE), np.float32)
    a, b, c = torch.from_numpy(matrices).to(PRECISIONS[precision])
    products: list[Any] = [partial(torch.mm, a, b, out=c), partial(torch.mm, a, b.T, out=c)]
    if precision == "float32":
        products.append(partial(np.matmul, *matrices))
    return 2 * MATRIX_SIZE**3 / min(min(timeit.repeat(product, number=1, repeat=5)) for product in products)


def measure_search_flops(library: str, neighbor_count: int, anchor_count: int) -> float:
    x, y = np.load("x.npy"), np.load("y.npy")
    search = {"faceverify": prepare_faceverify, "faiss": prepare_faiss}[library](x, y, neighbor_count, anchor_count)
    start_time = time.perf_counter()
    positives, negatives = search()
    seconds = time.perf_counter() - start_time
    np.savez(library, positives=positives, negatives=negatives)
    return 2 * anchor_count * (x.size + y.size) / seconds


if __name__ == "__main__":
    library, *sizes = sys.argv[1:]
    flops = measure_search_flops(library, *map(int, sizes)) if sizes else measure_matmul_flops(library)
    print(json.dumps({"flops": flops, "version": getattr(sys.modules.get("faiss"), "__version__", None)}))
