"""The choice of backend, and the interface of a net that runs on one. Backends are imported on first use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from faceverify.backends.bvlc_installation import BvlcInstallation
from faceverify.config import Preprocessing
from faceverify.errors import InputError

if TYPE_CHECKING:
    import numpy as np

type Blobs = dict[str, np.ndarray]  # by blob name, with one row per image


class Network(Protocol):
    """A deploy net with its weights, whose input is a batch of square BGR crops."""

    input_size: int
    device: str
    precision: str

    def submit_batch(self, faces: np.ndarray, crop_count: int, preprocessing: Preprocessing) -> Callable[[], Blobs]:
        """Start a forward pass on `crop_count` crops of each of `faces`, a uint8 array of shape (n, side, side, 3).

        The returned function waits for the pass, and returns each face's blobs averaged over its crops.
        """


@dataclass(frozen=True)
class Backend:
    """The Caffe implementation that runs or trains a net.

    Parameters
    ----------
    bvlc
        The installation of BVLC Caffe, or None for this project's engine.
    gpu
        A GPU index. With None, inference uses a GPU if there is one, and training follows the solver file.
    """

    bvlc: BvlcInstallation | None = None
    gpu: int | None = None

    @property
    def name(self) -> str:
        return "bvlc" if self.bvlc else "engine"

    @contextmanager
    def open_network(
        self, model: Path, weights: Path, output_names: Sequence[str], precision: str
    ) -> Iterator[Network]:
        """Yield a network of the deploy prototxt `model` and the caffemodel `weights` that computes `output_names`.

        BVLC Caffe ignores `precision` and uses float32.
        """
        if self.bvlc:
            from faceverify.backends.bvlc_network import open_bvlc_network

            with open_bvlc_network(self.bvlc, model, weights, output_names, self.gpu) as network:
                yield network
        else:
            from faceverify.backends.engine import EngineNetwork

            yield EngineNetwork(model, weights, output_names, precision, self.gpu)


def get_input_name_and_size(model: Path, shapes: Mapping[str, Sequence[int]]) -> tuple[str, int]:
    """Return the name and side length of the only input in `shapes`, the input shapes of the prototxt `model`.

    Raises InputError unless there is exactly one input, of shape (n, 3, side, side).
    """
    match list(shapes.items()):
        case [(name, (_, 3, height, width))] if height == width:
            return name, height
    raise InputError(f"{model} has the inputs {dict(shapes)}; expected a deploy net with one square 3-channel input")
