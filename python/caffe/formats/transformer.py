"""pycaffe's input preprocessing, exported as `caffe.io.Transformer`."""

from collections.abc import Mapping, Sequence

import numpy as np

from caffe.formats.image_geometry import resize_image
from caffe.formats.prototxt import format_suggestion


class Transformer:
    """A configurable conversion of images to the arrays that a net's input blobs expect.

    The steps are resizing, then those that are set, in this order: transposition, channel swap, raw scale, mean
    subtraction, input scale. Every method takes the input's name as `in_`, and raises ValueError if it is unknown.

    Parameters
    ----------
    inputs : mapping
        The (N, C, H, W) shape of each input blob, by name.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, np.ndarray] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Return the image `data` after the preprocessing steps that are configured for the input `in_`.

        Parameters
        ----------
        in_ : str
            The input blob's name.
        data : ndarray of shape (height, width, channels)
            The image. It is not modified.

        Returns
        -------
        ndarray of float32
        """
        size = self._get_shape(in_)[2:]
        image = data.astype(np.float32)
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if (axes := self.transpose.get(in_)) is not None:
            image = image.transpose(axes)
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[list(channels)]
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image *= raw_scale
        if (mean := self.mean.get(in_)) is not None:
            image -= mean
        if (input_scale := self.input_scale.get(in_)) is not None:
            image *= input_scale
        return image

    def deprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Return the sample `data` with the preprocessing steps of the input `in_` inverted, except for resizing.

        Parameters
        ----------
        in_ : str
            The input blob's name.
        data : ndarray
            One preprocessed sample. It is not modified.

        Returns
        -------
        ndarray
        """
        self._get_shape(in_)
        image = data.squeeze().copy()
        axes = self.transpose.get(in_)
        if image.ndim == 2 and axes is not None:
            image = image[None]  # restore the channel axis of a grey image
        if (input_scale := self.input_scale.get(in_)) is not None:
            image /= input_scale
        if (mean := self.mean.get(in_)) is not None:
            image += mean
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image /= raw_scale
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[np.argsort(channels)]
        return image if axes is None else image.transpose(np.argsort(axes))

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Set the axis `order` for input `in_`; (2, 0, 1) converts HWC to CHW."""
        if len(order) != (axis_count := len(self._get_shape(in_)) - 1):
            raise ValueError(f'order is {order}; expected {axis_count} axes for input "{in_}"')
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Set the channel `order` for input `in_`; (2, 1, 0) converts RGB to BGR."""
        if len(order) != (channel_count := self._get_shape(in_)[1]):
            raise ValueError(f'order is {order}; expected {channel_count} channels for input "{in_}"')
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Set the `scale` applied to input `in_` before mean subtraction; 255 converts [0, 1] to the uint8 range."""
        self._get_shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: np.ndarray) -> None:
        """Set the `mean` subtracted from input `in_`: one value per channel, or a (channels, height, width) array.

        As in BVLC's master branch, an array of another height or width is resized to that of the input.
        """
        shape = self._get_shape(in_)[1:]
        mean = np.asarray(mean)
        image = mean[None] if mean.ndim == 2 else mean
        if shape[:1] == mean.shape:
            self.mean[in_] = mean[:, None, None]
        elif image.shape == shape:
            self.mean[in_] = mean
        elif image.ndim == len(shape) == 3 and len(image) == shape[0] and image.size:
            self.mean[in_] = resize_image(image.transpose(1, 2, 0).astype(np.float32), shape[1:]).transpose(2, 0, 1)
        else:
            raise ValueError(
                f'mean has shape {mean.shape}; expected {shape} for input "{in_}", with any height and width, '
                "or one value per channel"
            )

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Set the `scale` applied to input `in_` after mean subtraction."""
        self._get_shape(in_)
        self.input_scale[in_] = scale

    def _get_shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            names = list(self.inputs)
            raise ValueError(f'unknown input "{name}"; expected one of {names}.{format_suggestion(name, names)}')
        return tuple(self.inputs[name])
