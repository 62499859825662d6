"""The Filter layer, whose batch size depends on its input values."""

import math

from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, register, require


@register
class Filter(Layer):
    """Copies to each top the samples of its bottom for which the last bottom, the selector, is nonzero."""

    bottom_count_range = (2, math.inf)
    top_count_range = (1, math.inf)
    precision_policy = PrecisionPolicy.MATCH_INPUT
    is_traceable = False
    has_dynamic_shape = True

    def setup(self) -> None:
        selector_index = len(self.spec.bottom) - 1
        problem = f"the layer has {len(self.spec.top)} top(s)"
        require(len(self.spec.top) == selector_index, f"{problem}; expected {selector_index} (one per filtered bottom)")
        self.label_bottoms = (selector_index,)

    def shapes(self, bottoms: Shapes) -> Shapes:
        """Return the shapes of the tops if every sample is selected."""
        *shapes, selector_shape = bottoms
        is_vector = selector_shape and all(size == 1 for size in selector_shape[1:])
        require(is_vector, f"the selector (the last bottom) has shape {selector_shape}; expected one value per sample")
        for index, shape in enumerate(shapes):
            expected = f"the selector's batch size, {selector_shape[0]}"
            require(shape[:1] == selector_shape[:1], f"bottom {index} has shape {shape}; expected {expected}")
        return shapes

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        indices = bottoms[-1].flatten().nonzero()[:, 0]
        return [bottom.index_select(0, indices) for bottom in bottoms[:-1]]
