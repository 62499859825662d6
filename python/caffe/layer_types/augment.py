"""Random augmentation of training batches, computed on the device."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.layer_types.base import Layer, Pass, Shapes, Tensors, active_tracer, register, require
from caffe.layer_types.validation import require_field, require_positive, require_value_count

LUMA_WEIGHTS = (0.114, 0.587, 0.299)  # of blue, green and red, by ITU-R BT.601
# Minimum and maximum height and width, as fractions of the image side.
ERASED_FRACTIONS = ((0.15, 0.55), (0.15, 0.55))
OCCLUDED_FRACTIONS = ((0.1, 0.35), (0.4, 1.0))
DEGRADATIONS = ("blur", "low_resolution", "noise", "compression", "missing_border", "occlusion", "overlay")
# Maximum degradation strengths. Lower strengths are sampled more often.
MAX_BLUR_SIGMA = 0.03  # fraction of the image side
MAX_SHRINK_FACTOR = 5
MAX_NOISE_SIGMA = 20  # grey levels
MAX_QUANTIZATION_STEP = 50  # grey levels; about JPEG quality 15
MAX_MISSING_FRACTIONS = ((0.3, 0.12), (0.2, 0.2))  # at the top and bottom, and at the left and right
MAX_OVERLAY_OPACITY = 0.7
OVERLAY_SIGMA = 0.05  # fraction of the image side; it sets the spacing of the strokes
DRAWS_PER_IMAGE = 48  # at least as many as one pass uses
JPEG_BLOCK_SIZE = 8
# From BGR to Y, Cb and Cr, as in JFIF, and back.
TO_YCBCR = ((0.114, 0.587, 0.299), (0.5, -0.331264, -0.168736), (-0.081312, -0.418688, 0.5))
FROM_YCBCR = ((1, 1.772, 0), (1, -0.344136, -0.714136), (1, 0, 1.402))

Sampler = Callable[..., Tensor]  # maps a shape to uniform numbers in [0, 1), of that shape for each image


@register
class Augment(Layer):
    """Random affine warp, color jitter, degradation and erasing; the identity in TEST. Not in BVLC Caffe."""

    def setup(self) -> None:
        settings = self.settings = self.spec.augment_param
        for name in ("shift", "zoom", "stretch", "brightness", "contrast", "tint", "saturation"):
            require_field(settings, name, 0 <= getattr(settings, name) < 1, "a value in [0, 1)")
        for name in ("grey", "erase", *DEGRADATIONS):
            require_field(settings, name, 0 <= getattr(settings, name) <= 1, "a probability in [0, 1]")
        require_field(settings, "rotation", 0 <= settings.rotation <= 180, "0 to 180 degrees")
        require_positive(settings, "grey_level")

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        require(len(shape) == 4 and shape[1] in (1, 3), f"the bottom has shape {shape}; expected (N, 1 or 3, H, W)")
        require_value_count("black", self.settings.black, (0, 1, shape[1]), "channel")
        return bottoms

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        if not self.training:
            return bottoms
        (images,) = bottoms
        image_count = len(images)
        needs_noise = self.settings.noise or self.settings.overlay
        noise_count = math.prod(images.shape[1:]) + image_count if needs_noise else 0

        def draw_numbers(context: Pass) -> Tensors:
            generator = context.create_generator()
            uniform = torch.rand(image_count * DRAWS_PER_IMAGE, generator=generator, device=context.device)
            return [uniform, torch.randn(noise_count, generator=generator, device=context.device)]

        remaining, noise = context.get_inputs(draw_numbers)

        def draw_uniform(*shape: int) -> Tensor:
            nonlocal remaining
            numbers, remaining = remaining.tensor_split([image_count * math.prod(shape)])
            return numbers.view(image_count, *shape).to(images.dtype)

        if needs_noise:
            # The images get overlapping windows of one sequence, because a CPU generates normal numbers slowly.
            noise = noise.unfold(0, noise_count - image_count, 1)[1:].view(images.shape)
        images = self._jitter_colors(self._warp_images(images, draw_uniform), draw_uniform)
        images = self._degrade_images(self._cover_images(images, noise, draw_uniform), noise, draw_uniform)
        return [images * ~_draw_rectangles(images, ERASED_FRACTIONS, self.settings.erase, draw_uniform)]

    def _cover_images(self, images: Tensor, noise: Tensor, draw_uniform: Sampler) -> Tensor:
        """Return `images` under opaque bars and translucent strokes, which `draw_uniform` and `noise` sample."""
        settings = self.settings

        def draw_color() -> Tensor:  # a grey, most often near black or white
            level = 255 * settings.grey_level * (math.pi / 2 * draw_uniform(1, 1, 1)).sin().square()
            return self._get_black(images)[..., None] + level

        if settings.occlusion:
            is_covered = _draw_rectangles(images, OCCLUDED_FRACTIONS, settings.occlusion, draw_uniform)
            images = torch.where(is_covered, draw_color(), images)
        if settings.overlay:
            opacity = (draw_uniform() < settings.overlay) * MAX_OVERLAY_OPACITY * draw_uniform()
            arguments = noise[:, :1], opacity, draw_color(), draw_uniform(2)
            images = _apply_to_selection(_add_strokes, images, opacity > 0, *arguments)
        return images

    def _get_black(self, images: Tensor) -> Tensor:
        """Return the (channels, 1) value of a black pixel in `images`."""
        return images.new_tensor(list(self.settings.black) or [0.0]).expand(images.shape[1])[:, None]

    def _degrade_images(self, images: Tensor, noise: Tensor, draw_uniform: Sampler) -> Tensor:
        """Return `images` after random blur, downsampling, noise, JPEG compression and border removal, in that order.

        This is the order of an imaging pipeline. `noise` is standard normal; `draw_uniform` samples the strengths.
        """
        settings = self.settings

        def draw_strength(probability: float, maximum: float) -> Tensor:
            return (draw_uniform() < probability) * maximum * draw_uniform() ** 1.5

        if settings.blur or settings.low_resolution:
            sigma = draw_strength(settings.blur, MAX_BLUR_SIGMA)
            factor = 1 + draw_strength(settings.low_resolution, MAX_SHRINK_FACTOR - 1)
            # An independent sigma per axis also simulates motion blur.
            sigmas = [sigma * size * 1.5 * draw_uniform() for size in images.shape[2:]]
            images = _apply_to_selection(_lower_resolution, images, (sigma > 0) | (factor > 1), factor, *sigmas)
        if settings.noise:
            sigma = draw_strength(settings.noise, MAX_NOISE_SIGMA * settings.grey_level)
            images = _apply_to_selection(_add_noise, images, sigma > 0, noise, sigma, draw_uniform() < 0.5)
        if settings.compression:
            step = draw_strength(settings.compression, MAX_QUANTIZATION_STEP * settings.grey_level)
            images = _apply_to_selection(simulate_jpeg, images, step > 0, step)
        return self._remove_borders(images, draw_uniform) if settings.missing_border else images

    def _remove_borders(self, images: Tensor, draw_uniform: Sampler) -> Tensor:
        """Return `images` with borders, sampled by `draw_uniform`, set to 0 (the mean color).

        This simulates the padding that alignment adds to a tightly cropped face.
        """
        is_cropped = draw_uniform(1) < self.settings.missing_border
        masks = []
        for size, (before, after) in zip(images.shape[2:], MAX_MISSING_FRACTIONS, strict=True):
            centers = _get_pixel_centers(size, images.device)
            is_inside = (centers >= before * draw_uniform(1)) & (centers <= 1 - after * draw_uniform(1))
            masks.append(~is_cropped | is_inside)
        return images * (masks[0][:, None, :, None] & masks[1][:, None, None, :])

    def _warp_images(self, images: Tensor, draw_uniform: Sampler) -> Tensor:
        settings = self.settings
        if not (settings.rotation or settings.zoom or settings.stretch or settings.shift or settings.mirror):
            return images
        height, width = images.shape[2:]
        angle = _scale_uniform(0, math.radians(settings.rotation), draw_uniform())
        zoom = _scale_uniform(1, settings.zoom, draw_uniform())
        stretch = _scale_uniform(1, settings.stretch, draw_uniform())
        x_scale = 1 / (zoom * stretch) * torch.where(draw_uniform() < 0.5 * settings.mirror, -1, 1)
        shift = _scale_uniform(0, 2 * settings.shift, draw_uniform(2))  # the grid runs from -1 to 1
        cos, sin = angle.cos(), angle.sin()
        x_basis = torch.stack([cos, sin * width / height], 1) * x_scale[:, None]
        y_basis = torch.stack([-sin * height / width, cos], 1) / zoom[:, None]
        xs, ys = (2 * _get_pixel_centers(size, images.device) - 1 for size in (width, height))
        # affine_grid computes the same grid, but is several times slower on a CPU.
        grid = (x_basis[..., None] * xs + shift[..., None])[:, :, None] + (y_basis[..., None] * ys)[..., None]
        return F.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)

    def _jitter_colors(self, images: Tensor, draw_uniform: Sampler) -> Tensor:
        """Return `images` with saturation, tint, brightness and contrast changes sampled by `draw_uniform`.

        The changes are composed into one affine map, so that the pixels are read once.
        """
        settings = self.settings
        channel_count = images.shape[1]
        black = self._get_black(images)
        luma = images.new_tensor(LUMA_WEIGHTS if channel_count == 3 else (1.0,))
        is_grey = draw_uniform(1, 1) < settings.grey
        saturation = _scale_uniform(1, settings.saturation, draw_uniform(1, 1)) * ~is_grey
        tint = _scale_uniform(1, settings.tint * ~is_grey, draw_uniform(channel_count, 1))
        mixing = saturation * torch.eye(channel_count, device=images.device) + (1 - saturation) * luma
        mixing = mixing * tint * _scale_uniform(1, settings.brightness, draw_uniform(1, 1))
        contrast = _scale_uniform(1, settings.contrast, draw_uniform(1, 1))
        pixels = images.flatten(2)
        mean_luma = luma[None] @ mixing @ (pixels.mean(2, keepdim=True) - black)
        offset = black - contrast * (mixing @ black) + (1 - contrast) * mean_luma
        return torch.baddbmm(offset, contrast * mixing, pixels).view_as(images)


def _draw_rectangles(
    images: Tensor, fractions: tuple[tuple[float, float], ...], probability: float, draw_uniform: Sampler
) -> Tensor:
    """Return an (n, 1, height, width) mask that has one rectangle per image of `images` with `probability`.

    `draw_uniform` samples its position, and its height and width within `fractions` (Zhong et al., 2020).
    """
    masks = []
    for size, (minimum, maximum) in zip(images.shape[2:], fractions, strict=True):
        length = minimum + (maximum - minimum) * draw_uniform(1)
        offsets = _get_pixel_centers(size, images.device) - draw_uniform(1) * (1 - length)
        masks.append((offsets >= 0) & (offsets < length))
    row_mask = masks[0] & (draw_uniform(1) < probability)
    return row_mask[:, None, :, None] & masks[1][:, None, None, :]


def _add_strokes(images: Tensor, noise: Tensor, opacity: Tensor, color: Tensor, uniform: Tensor) -> Tensor:
    """Return `images` blended with `color` at `opacity`, along a contour of the blurred `noise`.

    The columns of `uniform` (n, 2) set the spacing and the width of these strokes.
    """
    sigma = _scale_uniform(OVERLAY_SIGMA, OVERLAY_SIGMA / 2, uniform[:, 0])
    field = apply_separable_filter(noise, *(build_blur_matrix(size, sigma * size) for size in images.shape[2:]))
    half_width = _scale_uniform(0.3, 0.2, uniform[:, 1]) * field.square().mean((1, 2, 3)).sqrt()
    is_stroke = field.abs() < half_width[:, None, None, None]
    return images + is_stroke * opacity[:, None, None, None] * (color - images)


def _apply_to_selection(
    degrade: Callable[..., Tensor], images: Tensor, is_selected: Tensor, *arguments: Tensor
) -> Tensor:
    """Return `degrade(images, *arguments)`, which must preserve the images for which `is_selected` is false.

    A CPU skips those images. A GPU would have to wait for their count, and a traced step needs fixed shapes.
    """
    if images.device.type != "cpu" or active_tracer.get():
        return degrade(images, *arguments)
    (indices,) = is_selected.nonzero(as_tuple=True)
    return images.index_copy(0, indices, degrade(*(tensor[indices] for tensor in (images, *arguments))))


def _lower_resolution(images: Tensor, factor: Tensor, *sigmas: Tensor) -> Tensor:
    """Return `images` blurred by one of `sigmas` along each axis, and resampled by `factor`."""
    matrices = [
        build_resampling_matrix(size, factor) @ build_blur_matrix(size, sigma)
        for size, sigma in zip(images.shape[2:], sigmas, strict=True)
    ]
    return apply_separable_filter(images, *matrices)


def _add_noise(images: Tensor, noise: Tensor, sigma: Tensor, is_monochrome: Tensor) -> Tensor:
    noise = torch.where(is_monochrome[:, None, None, None], noise[:, :1], noise)
    return images.addcmul(sigma[:, None, None, None], noise)


def _get_pixel_centers(size: int, device: torch.device) -> Tensor:
    return (torch.arange(size, device=device) + 0.5) / size


def _scale_uniform(center: float, half_width: float | Tensor, uniform: Tensor) -> Tensor:
    """Map `uniform` from [0, 1) to [`center` - `half_width`, `center` + `half_width`)."""
    return center + half_width * (2 * uniform - 1)


def build_blur_matrix(size: int, sigma: Tensor) -> Tensor:
    """Return an (n, size, size) Gaussian filter along one axis, with standard deviations `sigma` (n,) in pixels."""
    positions = torch.arange(size, device=sigma.device)
    distances = (positions[:, None] - positions) / sigma.clamp(min=0.01)[:, None, None]
    return (-0.5 * distances.square()).softmax(2)


def build_resampling_matrix(size: int, factor: Tensor) -> Tensor:
    """Return an (n, size, size) filter that downsamples one axis by `factor` (n,), at least 1, and upsamples it."""
    edges = torch.arange(size, device=factor.device)
    factor = factor[:, None, None]
    starts = edges[:, None] * factor
    overlaps = (torch.minimum(starts + factor, edges + 1) - torch.maximum(starts, edges)).clamp(min=0)
    downsampling = overlaps / overlaps.sum(2, keepdim=True).clamp(min=1e-6)  # area averaging; unused rows are 0
    coordinates = torch.minimum((edges[:, None] + 0.5) / factor - 0.5, (size / factor).ceil() - 1).clamp(min=0)
    upsampling = (1 - (coordinates - edges).abs()).clamp(min=0)  # linear interpolation
    return upsampling @ downsampling


def apply_separable_filter(images: Tensor, row_matrix: Tensor, column_matrix: Tensor) -> Tensor:
    """Return `images` (n, channels, height, width) filtered along both spatial axes.

    `row_matrix` has shape (n, height, height), and `column_matrix` has shape (n, width, width).
    """
    filtered = (images.flatten(1, 2) @ column_matrix.mT).view(images.shape)
    return (row_matrix @ filtered.transpose(1, 2).flatten(2)).view(filtered.transpose(1, 2).shape).transpose(1, 2)


def simulate_jpeg(images: Tensor, quantization_step: Tensor) -> Tensor:
    """Return `images` after JPEG quantization of their 8x8 DCT coefficients.

    `quantization_step` (n,) applies to the lowest luma frequency of each image; 0 leaves the image unchanged.
    """
    channel_count, height, width = images.shape[1:]
    row_basis, column_basis = (_build_dct_matrix(size, images.device) for size in (height, width))
    row_frequencies = torch.arange(height, device=images.device) % JPEG_BLOCK_SIZE
    column_frequencies = torch.arange(width, device=images.device) % JPEG_BLOCK_SIZE
    # JPEG's standard tables rise about sevenfold over the frequencies, and are coarser for chroma.
    table = 1 + 0.5 * (row_frequencies[:, None] + column_frequencies)
    table = table * images.new_tensor((1, 2, 2)[:channel_count])[:, None, None]
    steps = quantization_step.clamp(min=1e-6)[:, None, None, None] * table
    coefficients = row_basis @ _mix_channels(images, TO_YCBCR) @ column_basis.T
    decoded = _mix_channels(row_basis.T @ ((coefficients / steps).round() * steps) @ column_basis, FROM_YCBCR)
    return torch.where(quantization_step[:, None, None, None] > 0, decoded, images)


def _mix_channels(images: Tensor, matrix: tuple[tuple[float, ...], ...]) -> Tensor:
    if images.shape[1] == 1:
        return images
    return (images.new_tensor(matrix)[:, :, None, None] * images[:, None]).sum(2)


def _build_dct_matrix(size: int, device: torch.device) -> Tensor:
    """Return the orthonormal, block-diagonal (`size`, `size`) DCT-II matrix on `device`.

    The last block is smaller if `size` is not a multiple of 8.
    """
    indices = torch.arange(size, device=device)
    blocks, offsets = indices // JPEG_BLOCK_SIZE, indices % JPEG_BLOCK_SIZE
    lengths = (size - blocks * JPEG_BLOCK_SIZE).clamp(max=JPEG_BLOCK_SIZE)[:, None]
    cosines = torch.cos(math.pi * offsets[:, None] * (offsets + 0.5) / lengths)
    return cosines * ((1 + (offsets[:, None] > 0)) / lengths).sqrt() * (blocks[:, None] == blocks)
