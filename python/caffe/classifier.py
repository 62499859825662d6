"""pycaffe's Classifier, and its base class for nets with image inputs."""

from collections.abc import Iterable, Sequence

import numpy as np

from caffe import TEST
from caffe.formats import image_geometry as geometry
from caffe.formats.transformer import Transformer
from caffe.net import Net
from caffe.system.atomic_write import StrPath


class ImageNetwork(Net):
    """A net in the TEST phase with a `transformer` for its first input."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: np.ndarray | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs:
            raise ValueError(f"{model_file} has no Input layer; pass the model's deploy prototxt")
        name = self.inputs[0]
        self.transformer = Transformer({name: self.blobs[name].shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _compute_scores(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Preprocess `images`, and return the net's first output with one row per image."""
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, image) for image in images])
        return self.forward_all(None, **{name: batch})[self.outputs[0]]


class Classifier(ImageNetwork):
    """An image classifier that resizes, crops and preprocesses its inputs.

    Parameters
    ----------
    model_file, pretrained_file : str or Path
        The deploy prototxt and the caffemodel.
    image_dims : (height, width), optional
        The size of the images before cropping. The default is the net's input size.
    mean, input_scale, raw_scale, channel_swap : optional
        Preprocessing settings; see `caffe.io.Transformer`.

    Raises
    ------
    ValueError
        If the net has no Input layer, or a setting does not match the input shape.
    """

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        image_dims: geometry.Dims | None = None,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None or not len(image_dims) else image_dims

    def predict(self, inputs: Iterable[np.ndarray], oversample: bool = True) -> np.ndarray:
        """Compute class scores.

        Parameters
        ----------
        inputs : iterable of ndarray
            Images of shape (height, width, channels).
        oversample : bool
            Whether to average over the four corner crops, the center crop and their mirrors, or use the center crop.

        Returns
        -------
        ndarray of shape (image_count, class_count)
        """
        images = [geometry.resize_image(image, self.image_dims) for image in inputs]
        if oversample:
            scores = self._compute_scores(geometry.oversample(images, self.crop_dims))
            return scores.reshape(len(images), 10, -1).mean(axis=1)
        center_window = geometry.get_crop_windows(self.image_dims, self.crop_dims)[-1]
        return self._compute_scores(image[center_window] for image in images)
