"""The forks' depthwise convolutions, which are Convolution with one group per channel."""

import copy

from caffe.layer_types.base import Shapes, register
from caffe.layer_types.convolution import Convolution
from caffe.layer_types.validation import normalize_axis, require_positive, require_value_count


@register
class DepthwiseConvolution(Convolution):
    """Convolution whose `group` and `num_output` default to the number of channels."""

    def setup(self) -> None:
        self.settings = copy.deepcopy(self.spec.convolution_param)  # `shapes` fills in the inferred fields
        require_value_count("top", self.spec.top, [len(self.spec.bottom)], "bottom")

    def _is_inferred(self, field: str) -> bool:
        return not self.spec.convolution_param.HasField(field)

    def shapes(self, bottoms: Shapes) -> Shapes:
        channel_count = bottoms[0][normalize_axis(self.settings.axis, bottoms[0])]
        for field in filter(self._is_inferred, ("group", "num_output")):
            setattr(self.settings, field, channel_count)
        require_positive(self.settings, "group", "num_output")
        return super().shapes(bottoms)


@register
class ConvolutionDepthwise(DepthwiseConvolution):
    """Convolution with one filter per channel. As in the fork, `group` and `num_output` have no effect."""

    def _is_inferred(self, field: str) -> bool:
        return True


@register
class ConvolutionDepthWise(DepthwiseConvolution):
    """ncnn's spelling."""
