"""Blobs: tensors that pycaffe exposes as writable NumPy arrays."""

import itertools
import math
import operator
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from caffe.errors import CaffeError

Shape = tuple[int, ...]

_versions = itertools.count()


class Memory:
    """The storage of a blob's data or diff.

    The engine replaces the tensor without copying, in any layout, dtype and device. While a NumPy view is alive, a
    flat float32 host buffer backs the storage instead, and all reads and writes use it. `write_array` also leaves its
    values in that buffer, until the next `read`.
    """

    def __init__(self, initializer: Callable[[], Tensor] | None = None) -> None:
        self._initializer = initializer  # lazy, so that weights that are loaded from a file skip their filler
        self._tensor: Tensor | None = None
        self._host_buffer: np.ndarray | None = None
        self._view_reference: Callable[[], np.ndarray | None] = lambda: None
        self._capacity = 0
        self.view_count = 0  # the number of NumPy views and direct array assignments so far
        self.version = next(_versions)  # updated on any possible change, except a write through an existing view
        self.bfloat16_copy: Tensor | None = None  # of a parameter; invalidated by any write

    def __getstate__(self) -> dict[str, object]:
        """Return the attributes to copy, without the view reference: an existing view aliases only the original."""
        return vars(self) | {"_view_reference": lambda: None}

    @property
    def is_zero(self) -> bool:
        """Whether the storage is implicitly zero: it was not written since construction or the last `clear`."""
        return self._tensor is None and self._host_buffer is None and self._initializer is None

    @property
    def has_live_view(self) -> bool:
        return self._view_reference() is not None

    def reserve_capacity(self, element_count: int) -> None:
        """Ensure capacity for `element_count` elements.

        As in Caffe, a reallocation discards the values and detaches the existing views.
        """
        self.version = next(_versions)
        if element_count > self._capacity:
            self._initializer = None if self._capacity else self._initializer
            self._capacity = element_count
            self._tensor = self._host_buffer = self.bfloat16_copy = None
            self._view_reference = lambda: None

    def read(self, shape: Shape, device: torch.device | None) -> Tensor:
        """Return the values with `shape` on `device`, or on their current device if `device` is None."""
        if self._host_buffer is not None:
            self._tensor = torch.from_numpy(self._host_buffer)
            self.bfloat16_copy = None
            if not self.has_live_view:
                self._host_buffer = None
        elif self._tensor is None:
            self._tensor = self._initializer() if self._initializer else torch.zeros(shape, device=device)
            self._initializer = None
        if device is not None and device != self._tensor.device:
            self._tensor = self._tensor.to(device)
        tensor = self._tensor
        if tensor.shape == shape:
            return tensor
        missing_count = math.prod(shape) - tensor.numel()
        if missing_count > 0:
            tensor = self._tensor = torch.cat([tensor.reshape(-1), tensor.new_zeros(missing_count)])
        return tensor.reshape(-1)[: math.prod(shape)].view(shape)

    def _discard_values(self) -> None:
        self._initializer = self._tensor = self.bfloat16_copy = None
        self.version = next(_versions)

    def write(self, tensor: Tensor) -> None:
        self._discard_values()
        if self._host_buffer is not None and self.has_live_view:
            torch.from_numpy(self._host_buffer[: tensor.numel()]).view(tensor.shape).copy_(tensor)
        else:
            self._tensor = tensor
            self._host_buffer = None

    def read_array(self, shape: Shape) -> np.ndarray:
        """Return the values with `shape` as a flat array, which the caller must not modify or retain."""
        if self._host_buffer is not None:
            return self._host_buffer[: math.prod(shape)]
        return self.read(shape, None).detach().to("cpu", torch.float32).numpy().ravel()

    def write_array(self, array: np.ndarray) -> None:
        """Write the flat float32 `array`, which the caller must not use afterwards. No PyTorch function is called."""
        self._discard_values()
        if self._host_buffer is not None and self._view_reference() is not None:
            self._host_buffer[: len(array)] = array
        elif len(array) == self._capacity:
            self._host_buffer = array
        else:
            self._host_buffer = np.zeros(self._capacity, np.float32)
            self._host_buffer[: len(array)] = array

    def defer_write(self, initializer: Callable[[], Tensor]) -> None:
        """Write the result of `initializer`, which is called on the first read. Requires that no view is alive."""
        self._discard_values()
        self._initializer = initializer
        self._host_buffer = None

    def clear(self) -> None:
        self._discard_values()
        if self._host_buffer is not None and self.has_live_view:
            self._host_buffer.fill(0)
        else:
            self._host_buffer = None

    def get_numpy_view(self, shape: Shape) -> np.ndarray:
        """Return a writable NumPy view of the values with `shape`.

        The view aliases a tensor from `read` only if a view was alive during that `read`.
        """
        self.view_count += 1
        self.version = next(_versions)
        if self._host_buffer is None:
            self._host_buffer = self._copy_to_host(self._initializer() if self._initializer else self._tensor)
            self._discard_values()
        # Every slice keeps its base array alive, so the weak reference detects any live view. Without the memoryview,
        # NumPy would make the host buffer the base of the slices.
        base_array = self._view_reference()
        if base_array is None:
            base_array = np.frombuffer(self._host_buffer.data, np.float32)
            self._view_reference = weakref.ref(base_array)
        return base_array[: math.prod(shape)].reshape(shape)

    def _copy_to_host(self, tensor: Tensor | None) -> np.ndarray:
        if tensor is not None and tensor.numel() == self._capacity:  # the common case needs one copy
            return tensor.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format).view(-1).numpy()
        buffer = torch.zeros(self._capacity)
        if tensor is not None:
            buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        return buffer.numpy()


class Blob:
    """An N-dimensional array with its gradient, as in pycaffe.

    Attributes
    ----------
    data, diff : ndarray
        Writable float32 views of the values and the gradient. The next pass overwrites them.
    shape : tuple of int
    """

    def __init__(self, shape: Shape = (0,), initializer: Callable[[], Tensor] | None = None) -> None:
        self.values, self.gradient = Memory(initializer), Memory()
        self.reshape(*shape)

    def __repr__(self) -> str:
        return f"Blob{self.shape}"

    def reshape(self, *dims: int) -> None:
        shape = tuple(map(operator.index, dims))
        if min(shape, default=0) < 0:
            raise CaffeError(f"invalid blob shape {shape}; expected non-negative dimensions")
        self.shape: Shape = shape
        self.values.reserve_capacity(self.count)
        self.gradient.reserve_capacity(self.count)

    @property
    def data(self) -> np.ndarray:
        return self.values.get_numpy_view(self.shape)

    @data.setter
    def data(self, array: np.ndarray) -> None:  # so that `blob.data += x` works
        if type(array) is np.ndarray and array.shape == self.shape and not self.values.has_live_view:
            self.values.write_array(array.astype(np.float32, order="C").ravel())  # 1 copy; a view would need 2
            self.values.view_count += 1
        else:
            self.data[...] = array

    @property
    def diff(self) -> np.ndarray:
        return self.gradient.get_numpy_view(self.shape)

    @diff.setter
    def diff(self, array: np.ndarray) -> None:
        self.diff[...] = array

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    num = property(lambda self: self._get_legacy_dimension(0))
    channels = property(lambda self: self._get_legacy_dimension(1))
    height = property(lambda self: self._get_legacy_dimension(2))
    width = property(lambda self: self._get_legacy_dimension(3))

    def _get_legacy_dimension(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise CaffeError(f"num, channels, height and width require at most 4 axes; the blob has shape {self.shape}")
        return (*self.shape, 1, 1, 1, 1)[axis]

    def read(self, device: torch.device | None = None) -> Tensor:
        return self.values.read(self.shape, device)

    def read_unaliased(self, device: torch.device) -> Tensor:
        """Return the data on `device`, as a copy if a NumPy view is alive.

        With a live view, the next write would overwrite the returned tensor.
        """
        return self.read(device).clone() if self.values.has_live_view else self.read(device)

    def read_diff(self, device: torch.device | None = None) -> Tensor:
        return self.gradient.read(self.shape, device)

    def write(self, tensor: Tensor) -> None:
        if tensor.shape != self.shape:
            self.reshape(*tensor.shape)
        self.values.write(tensor)

    def add_diff(self, tensor: Tensor) -> None:
        """Add the gradient `tensor` to the diff, in float32.

        The first gradient is stored in its own dtype, and the solver converts it blockwise.
        """
        self.gradient.write(tensor if self.gradient.is_zero else self.read_diff(tensor.device).float() + tensor)


class BlobList(list[Blob]):
    """The parameter blobs of a layer."""

    def add_blob(self, *dims: int) -> None:
        self.append(Blob(dims))
