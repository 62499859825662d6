"""The gradients that Caffe and its forks define, where they are not the derivative of the forward pass.

Each function takes the case's arrays by name, in float64: the bottoms (`x`, `a`, `b`), the parameters (`param0`, ...),
the tops (`y`, `z`) and their diffs (`y_diff`, `z_diff`). It returns the gradients that differ from the derivative.
"""

import numpy as np


def compute_softmax(scores):
    exponentials = np.exp(scores - scores.max())
    return exponentials / exponentials.sum()


def get_zero_gradients(arrays, names):
    return {name: np.zeros_like(arrays[name]) for name in names}


def differentiate_rectifier(arrays, slope):
    """Return the gradients of a rectifier for `arrays`. At an input of 0, the derivative is the negative `slope`."""
    return {"x": arrays["y_diff"] * np.where(arrays["x"] > 0, 1, slope)}


def differentiate_selection_pooling(arrays):
    """Return the bottom gradient of 2x2, stride-2 pooling for `arrays`.

    In each window, the first element in row-major order that equals the output receives the gradient.
    """
    gradient = np.zeros_like(arrays["x"])
    for (image, channel, row, column), value in np.ndenumerate(arrays["y"]):
        window = [(image, channel, 2 * row + down, 2 * column + right) for down in (0, 1) for right in (0, 1)]
        selected = next(index for index in window if arrays["x"][index] == value)
        gradient[selected] = arrays["y_diff"][image, channel, row, column]
    return {"x": gradient}


def differentiate_eltwise_max(arrays):
    """Return the bottom gradients of Eltwise MAX for `arrays`.

    In a tie, bottom 1 has priority over bottom 0, and both have priority over later bottoms.
    """
    gradients = get_zero_gradients(arrays, "xab")
    for index, value in np.ndenumerate(arrays["y"]):
        selected = next(name for name in "axb" if arrays[name][index] == value)
        gradients[selected][index] = arrays["y_diff"][index]
    return gradients


def differentiate_softmax_loss(arrays):
    """Return SoftmaxWithLoss's gradients for `arrays`, ignoring the loss clamp and the second top's diff."""
    gradient = np.array([compute_softmax(scores) for scores in arrays["x"]])
    for row, label in enumerate(arrays["a"]):
        gradient[row, int(label)] -= 1
    return {"x": gradient * arrays["y_diff"] / len(gradient)}


def differentiate_infogain_loss(arrays):
    """Return InfogainLoss's gradients for `arrays`, ignoring the clamp on the probabilities."""
    gradient = np.zeros_like(arrays["x"])
    for row, label in enumerate(arrays["a"]):
        gains = arrays["b"][int(label)]
        gradient[row] = compute_softmax(arrays["x"][row]) * gains.sum() - gains
    return {"x": gradient * arrays["y_diff"] / len(gradient)}


def differentiate_multinomial_loss(arrays):
    """Return MultinomialLogisticLoss's gradients for `arrays`, evaluated at the clamped probabilities."""
    gradient = np.zeros_like(arrays["x"])
    for row, label in enumerate(arrays["a"]):
        gradient[row, int(label)] = -1 / max(arrays["x"][row, int(label)], 1e-20)
    return {"x": gradient * arrays["y_diff"] / len(gradient)}


def differentiate_contrastive_loss(arrays, margin):
    """Return ContrastiveLoss's gradients for `arrays` and `margin`.

    For a dissimilar pair, Caffe divides by the distance plus 1e-4.
    """
    gradient = arrays["x"] - arrays["a"]
    for row, is_similar in enumerate(arrays["b"]):
        if not is_similar:
            distance = np.linalg.norm(gradient[row])
            gradient[row] *= -max(margin - distance, 0) / (distance + 1e-4)
    gradient *= arrays["y_diff"] / len(gradient)
    return {"x": gradient, "a": -gradient}


def differentiate_mvn(arrays, eps):
    """Return MVN's gradients for `arrays`, treating `eps` as part of the standard deviation."""
    gradient = np.zeros_like(arrays["x"])
    for index in np.ndindex(gradient.shape[:2]):
        top, top_diff = arrays["y"][index], arrays["y_diff"][index]
        std = arrays["x"][index].std() + eps
        gradient[index] = (top_diff - top_diff.mean() - top * (top * top_diff).mean()) / std
    return {"x": gradient}


def differentiate_ssd_normalize(arrays):
    """Return the gradients of SSD's Normalize layer for `arrays`.

    SSD multiplies by each channel's scale after the projection; the exact derivative multiplies before it.
    """
    gradient = np.zeros_like(arrays["x"])
    for image, row, column in np.ndindex(gradient[:, 0].shape):
        x, top_diff = (arrays[name][image, :, row, column] for name in ("x", "y_diff"))
        norm = np.linalg.norm(x)
        gradient[image, :, row, column] = (top_diff - x * (x @ top_diff) / norm**2) / norm * arrays["param0"]
    return {"x": gradient}


def differentiate_normface_normalize(arrays):
    """Return the gradients of NormFace's Normalize layer for `arrays`.

    Without `bp_norm`, the diff of the second top is ignored.
    """
    gradient = np.zeros_like(arrays["x"])
    for row, x in enumerate(arrays["x"]):
        top_diff = arrays["y_diff"][row].ravel()
        norm = np.linalg.norm(x)
        gradient[row] = (top_diff - x * (x @ top_diff) / norm**2) / norm
    return {"x": gradient}


def differentiate_center_loss(arrays):
    """Return CenterLoss's gradients for `arrays` (Wen et al., 2016, equation 4).

    The diff of the centers is independent of the loss weight.
    """
    gradient = np.zeros_like(arrays["param0"])
    for label, center in enumerate(arrays["param0"]):
        members = arrays["x"][arrays["a"] == label]
        gradient[label] = (center - members).sum(axis=0) / (1 + len(members))
    return {"param0": gradient}


def get_sphereface_coefficients(cosine, margin):
    """Return the coefficients of the class weights and of x / |x| in the derivative of |x| psi(angle).

    `cosine` is the cosine of the angle, and `margin` is the multiplier of the angle in psi.
    """
    sign = np.sign(cosine)
    if margin == 2:
        return 4 * sign * cosine, -(2 * sign * cosine**2 + 1)
    if margin == 3:
        outer_sign = np.sign(abs(cosine) - 0.5)
        return outer_sign * (12 * cosine**2 - 3), -(8 * outer_sign * cosine**3 - (sign * (1 + outer_sign) - 2))
    outer_sign = sign * np.sign(2 * cosine**2 - 1)
    polynomial = 24 * cosine**4 - 8 * cosine**2 - 1
    return outer_sign * (32 * cosine**3 - 16 * cosine), -(outer_sign * polynomial - (2 * sign + outer_sign - 3))


def differentiate_margin_inner_product(arrays, margin, annealing_lambda):
    """Return MarginInnerProduct's gradients for `arrays`, `margin` and `annealing_lambda`.

    SphereFace scales the two coefficients to unit length, and uses InnerProduct's gradient for the weights.
    """
    weights = arrays["param0"] / np.linalg.norm(arrays["param0"], axis=1, keepdims=True)
    gradient = arrays["y_diff"] @ weights
    for row, (x, label) in enumerate(zip(arrays["x"], arrays["a"].astype(int), strict=True)):
        if margin > 1:
            norm = np.linalg.norm(x)
            weight_factor, x_factor = get_sphereface_coefficients(x @ weights[label] / norm, margin)
            x_factor /= norm
            direction = (weight_factor * weights[label] + x_factor * x) / np.hypot(weight_factor, x_factor)
            gradient[row] += arrays["y_diff"][row, label] * (direction - weights[label]) / (1 + annealing_lambda)
    return {"x": gradient, "param0": arrays["y_diff"].T @ arrays["x"]}
