"""The HDF5Output layer."""

from pathlib import Path

from caffe.formats.arrays import pad_to_four_axes
from caffe.formats.hdf5_batches import append_batch, write_first_batch
from caffe.layer_types.base import Layer, Pass, Shapes, Tensors, register, require
from caffe.layer_types.validation import require_axis_count, require_field
from caffe.system.optional_libraries import require_libraries

DATASET_NAMES = ("data", "label")


@register
class HDF5Output(Layer):
    """Writes its bottoms to the datasets "data" and "label", padded to four axes.

    The first pass replaces the file. Later passes, which abort Caffe, append their rows. Only rank 0 writes.
    """

    bottom_count_range = (2, 2)
    top_count_range = (0, 0)
    label_bottoms = (0, 1)
    is_traceable = False

    def setup(self) -> None:
        settings = self.spec.hdf5_output_param
        require_field(settings, "file_name", settings.file_name, "the path of the HDF5 file to write")
        require_libraries("the HDF5Output layer", "h5py")
        self._path = Path(settings.file_name).absolute()
        self._has_written = False

    def shapes(self, bottoms: Shapes) -> Shapes:
        for shape in bottoms:
            require_axis_count(shape, 0, 4)
        data_shape, label_shape = map(pad_to_four_axes, bottoms)
        require(data_shape[0] == label_shape[0], f"the bottoms have shapes {bottoms}; expected equal batch sizes")
        return []

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        if context.rank == 0:
            arrays = (bottom.numpy(force=True).reshape(pad_to_four_axes(bottom.shape)) for bottom in bottoms)
            write_batch = append_batch if self._has_written else write_first_batch
            write_batch(self._path, dict(zip(DATASET_NAMES, arrays, strict=True)))
            self._has_written = True
        return []
