"""A small net, its gradients and Caffe's update formulas in NumPy, and the same training through `caffe train`."""

from pathlib import Path

import numpy as np

import caffe
import caffe.cli
from caffe.formats.arrays import array_to_datum
from caffe.formats.solverstate import read_solverstate
from support.training import read_weights, write_datums, write_solver

BATCH_SIZE = 4
# The kernel covers the whole image, and "hidden" and "hidden_again" share their weights.
NET = f"""
layer {{ name: "data" type: "Data" top: "data" top: "label"
  data_param {{ source: "db" backend: LMDB batch_size: {BATCH_SIZE} }} }}
layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv" param {{ }} param {{ lr_mult: 2 decay_mult: 0 }}
  convolution_param {{ num_output: 3 kernel_size: 2 }} }}
layer {{ name: "tanh" type: "TanH" bottom: "conv" top: "conv" }}
layer {{ name: "hidden" type: "InnerProduct" bottom: "conv" top: "hidden" param {{ name: "shared" decay_mult: 3 }}
  inner_product_param {{ num_output: 3 bias_term: false }} }}
layer {{ name: "hidden_again" type: "InnerProduct" bottom: "hidden" top: "hidden_again" param {{ name: "shared" }}
  inner_product_param {{ num_output: 3 bias_term: false }} }}
layer {{ name: "fc" type: "InnerProduct" bottom: "hidden_again" top: "fc"
  param {{ lr_mult: 0.5 }} param {{ lr_mult: 0 }}
  inner_product_param {{ num_output: 5 }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }}
"""
# The (lr_mult, decay_mult) of each parameter, in the order of a solver state's history.
MULTIPLIERS = {"conv/0": (1, 1), "conv/1": (2, 0), "hidden/0": (1, 3), "fc/0": (0.5, 1), "fc/1": (0, 1)}
SHAPES = {"conv/0": (3, 2, 2, 2), "conv/1": (3,), "hidden/0": (3, 3), "fc/0": (5, 3), "fc/1": (5,)}

_rng = np.random.default_rng(0)
IMAGES = _rng.standard_normal((11, 2, 2, 2), np.float32)
LABELS = _rng.integers(0, 5, len(IMAGES))
INITIAL_WEIGHTS = {name: 0.6 * _rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}

DEFAULT_SETTINGS = {
    "base_lr": 0.05,
    "lr_policy": "fixed",
    "max_iter": 8,
    "iter_size": 1,
    "momentum": 0,
    "momentum2": 0.999,
    "rms_decay": 0.99,
    "delta": 1e-8,
    "weight_decay": 0,
    "regularization_type": "L2",
    "clip_gradients": -1,
}
SOLVER_TYPES = {
    "SGD": {"momentum": 0.9},
    "Nesterov": {"momentum": 0.9},
    "AdaGrad": {"delta": 0.01},
    "RMSProp": {"rms_decay": 0.9, "delta": 0.01},
    "AdaDelta": {"momentum": 0.9, "delta": 0.01},
    "Adam": {"momentum": 0.8, "momentum2": 0.95, "delta": 0.01},
    "AdamW": {"momentum": 0.8, "momentum2": 0.95, "delta": 0.01},
    "Muon": {"momentum": 0.8, "momentum2": 0.95, "delta": 0.01},
}
# The rate changes during the run, which exposes a rate that is outside the momentum history.
ALL_FEATURES = {
    "weight_decay": 0.05,
    "iter_size": 3,
    "clip_gradients": 1.8,
    "lr_policy": "multistep",
    "gamma": 0.5,
    "stepvalue": [2, 6],
}


def compute_batch_gradients(weights, batch_index):
    rows = (batch_index * BATCH_SIZE + np.arange(BATCH_SIZE)) % len(IMAGES)
    pixels = IMAGES[rows].reshape(BATCH_SIZE, -1)
    shared = weights["hidden/0"]
    conv = np.tanh(pixels @ weights["conv/0"].reshape(3, -1).T + weights["conv/1"])
    hidden = conv @ shared.T
    hidden_again = hidden @ shared.T
    exponentials = np.exp(hidden_again @ weights["fc/0"].T + weights["fc/1"])

    fc_diff = (exponentials / exponentials.sum(axis=1, keepdims=True) - np.eye(5)[LABELS[rows]]) / BATCH_SIZE
    hidden_again_diff = fc_diff @ weights["fc/0"]
    hidden_diff = hidden_again_diff @ shared
    conv_diff = hidden_diff @ shared * (1 - conv**2)
    return {
        "conv/0": (conv_diff.T @ pixels).reshape(SHAPES["conv/0"]),
        "conv/1": conv_diff.sum(axis=0),
        "hidden/0": hidden_again_diff.T @ hidden + hidden_diff.T @ conv,
        "fc/0": fc_diff.T @ hidden_again,
        "fc/1": np.zeros(5),  # lr_mult is 0, so Caffe computes no gradient, and none counts in the clipping norm
    }


def compute_learning_rate(settings, iteration):
    gamma = settings.get("gamma")
    match settings["lr_policy"]:
        case "fixed":
            factor = 1
        case "step":
            factor = gamma ** (iteration // settings["stepsize"])
        case "multistep":
            step = 0
            for past in range(iteration + 1):  # at most one step per iteration
                if step < len(settings["stepvalue"]) and past >= settings["stepvalue"][step]:
                    step += 1
            factor = gamma**step
        case "exp":
            factor = gamma**iteration
        case "inv":
            factor = (1 + gamma * iteration) ** -settings["power"]
        case "poly":
            factor = (1 - iteration / settings["max_iter"]) ** settings["power"]
        case "sigmoid":
            factor = 1 / (1 + np.exp(-gamma * (iteration - settings["stepsize"])))
        case "cosine":
            factor = (1 + np.cos(np.pi * iteration / settings["max_iter"])) / 2
    if iteration < settings.get("warmup_iter", 0):
        factor *= (iteration + 1) / settings["warmup_iter"]
    return settings["base_lr"] * factor


def orthogonalize_matrix(matrix):
    """Apply Muon's five Newton-Schulz iterations (Jordan et al., 2024) to the singular values of `matrix`."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def compute_update(settings, gradient, first_history, second_history, rate, iteration):
    """Return the update to subtract from a parameter, and the new `first_history` and `second_history`.

    `settings` selects the solver type; `rate` is the learning rate at `iteration`.
    """
    momentum, delta = settings["momentum"], settings["delta"]
    match settings["type"]:
        case "SGD":
            first_history = momentum * first_history + rate * gradient
            update = first_history
        case "Nesterov":
            previous = first_history
            first_history = momentum * first_history + rate * gradient
            update = (1 + momentum) * first_history - momentum * previous
        case "AdaGrad":
            first_history = first_history + gradient**2
            update = rate * gradient / (np.sqrt(first_history) + delta)
        case "RMSProp":
            first_history = settings["rms_decay"] * first_history + (1 - settings["rms_decay"]) * gradient**2
            update = rate * gradient / (np.sqrt(first_history) + delta)
        case "AdaDelta":
            first_history = momentum * first_history + (1 - momentum) * gradient**2
            step = gradient * np.sqrt((second_history + delta) / (first_history + delta))
            second_history = momentum * second_history + (1 - momentum) * step**2
            update = rate * step
        case "Muon" if gradient.ndim > 1:
            first_history = momentum * first_history + (1 - momentum) * gradient
            matrix = (momentum * first_history + (1 - momentum) * gradient).reshape(len(gradient), -1)
            # The factor matches AdamW's root mean square (Liu et al., 2025).
            update = rate * 0.2 * np.sqrt(max(matrix.shape)) * orthogonalize_matrix(matrix).reshape(gradient.shape)
        case "Adam" | "AdamW" | "Muon":
            first_history = momentum * first_history + (1 - momentum) * gradient
            second_history = settings["momentum2"] * second_history + (1 - settings["momentum2"]) * gradient**2
            correction = np.sqrt(1 - settings["momentum2"] ** (iteration + 1)) / (1 - momentum ** (iteration + 1))
            update = rate * correction * first_history / (np.sqrt(second_history) + delta)
    return update, first_history, second_history


def train_with_formulas(settings):
    """Train in NumPy with the solver fields `settings`.

    Return the final weights, the history in solverstate order, and the number of iterations with gradient clipping.
    """
    settings = DEFAULT_SETTINGS | settings
    iter_size = settings["iter_size"]
    weights = {name: array.astype(np.float64) for name, array in INITIAL_WEIGHTS.items()}
    first, second = ({name: np.zeros(shape) for name, shape in SHAPES.items()} for _ in range(2))
    clipped_count = 0
    for iteration in range(settings["max_iter"]):
        batches = [compute_batch_gradients(weights, iteration * iter_size + index) for index in range(iter_size)]
        gradients = {name: sum(batch[name] for batch in batches) for name in weights}
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        if 0 <= settings["clip_gradients"] < norm:
            gradients = {name: gradient * settings["clip_gradients"] / norm for name, gradient in gradients.items()}
            clipped_count += 1
        for name, (lr_mult, decay_mult) in MULTIPLIERS.items():
            if lr_mult == 0:
                continue
            rate = compute_learning_rate(settings, iteration) * lr_mult
            penalty = weights[name] if settings["regularization_type"] == "L2" else np.sign(weights[name])
            decay = settings["weight_decay"] * decay_mult * penalty
            gradient = gradients[name] / iter_size
            if settings["type"] in ("AdamW", "Muon"):
                weights[name] = weights[name] - rate * decay
            else:
                gradient = gradient + decay
            update, first[name], second[name] = compute_update(
                settings, gradient, first[name], second[name], rate, iteration
            )
            weights[name] = weights[name] - update
    history = list(first.values())
    if settings["type"] in ("AdaDelta", "Adam", "AdamW", "Muon"):
        history += second.values()
    return weights, history, clipped_count


def write_training_files():
    """Write the LMDB, the net and its initial weights to the working directory."""
    write_datums("db", map(array_to_datum, IMAGES, LABELS.tolist()))
    Path("net.prototxt").write_text(NET)
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    for name, array in INITIAL_WEIGHTS.items():
        layer, index = name.split("/")
        net.params[layer][int(index)].data[...] = array
    net.save("initial.caffemodel")


def check_training(settings, flags, snapshot=None, tolerance=2e-4):
    """Run `caffe train` with `flags`, from the initial weights or from `snapshot`, and compare with the formulas."""
    settings = {"base_lr": DEFAULT_SETTINGS["base_lr"], "max_iter": DEFAULT_SETTINGS["max_iter"]} | settings
    start = ["-snapshot", snapshot] if snapshot else ["-weights", "initial.caffemodel"]
    for path in Path().glob(f"out_iter_{settings['max_iter']}.*"):
        path.unlink()
    caffe.cli.main(["train", "-solver", write_solver(**settings), *start, *flags])
    weights = read_weights(f"out_iter_{settings['max_iter']}.caffemodel")
    _, history = read_solverstate(f"out_iter_{settings['max_iter']}.solverstate")

    expected_weights, expected_history, _ = train_with_formulas(settings)
    np.testing.assert_array_equal(weights["hidden_again/0"], weights["hidden/0"])
    for name, initial in INITIAL_WEIGHTS.items():
        expected_change = expected_weights[name] - initial
        limit = tolerance * np.abs(expected_change).max()
        np.testing.assert_allclose(weights[name] - initial, expected_change, rtol=0, atol=limit, err_msg=name)
    for index, (actual, expected) in enumerate(zip(history, expected_history, strict=True)):
        limit = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, err_msg=f"history {index}")
