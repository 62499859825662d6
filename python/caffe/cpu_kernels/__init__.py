"""CPU kernels that are compiled by numba, for operations in which they are faster than those of PyTorch."""

LANE_COUNT = 16  # float32 values per vector; defined here so that choosing a kernel does not import numba
