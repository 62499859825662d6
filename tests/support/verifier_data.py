"""Helpers for the verifier tests: synthetic identities, and small nets with random weights."""

import cv2
import numpy as np

import caffe
from caffe.system.log import suppress_info_logs
from faceverify.cli import main

FILLERS = 'weight_filler { type: "msra" } bias_filler { type: "gaussian" std: 0.1 }'
LAYERS = f"""
layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param {{ num_output: 6 kernel_size: 4 stride: 4 {FILLERS} }} }}
layer {{ name: "fc6" type: "InnerProduct" bottom: "conv" top: "fc6"
        inner_product_param {{ num_output: 48 {FILLERS} }} }}
layer {{ name: "relu6" type: "ReLU" bottom: "fc6" top: "fc6" }}
layer {{ name: "fc7" type: "InnerProduct" bottom: "fc6" top: "fc7"
        inner_product_param {{ num_output: 48 {FILLERS} }} }}
layer {{ name: "fc8" type: "InnerProduct" bottom: "fc7" top: "fc8"
        inner_product_param {{ num_output: 5 {FILLERS} }} }}
layer {{ name: "prob" type: "Softmax" bottom: "fc8" top: "prob" }}
"""
PIXEL_FLAGS = ["--mean", "100,110,120", "--scale", "0.02"]


def write_foreign_net(directory, shape=(3, 16, 16), name="small"):
    """Write a deploy net without a preprocessing directive, and its weights, to `directory`.

    Return the `fit` options that select this net.
    """
    deploy, weights = directory / "net.prototxt", directory / "net.caffemodel"
    dims = " ".join(f"input_dim: {dim}" for dim in (10, *shape))
    deploy.write_text(f'name: "{name}" input: "data" {dims} {LAYERS}')
    caffe.set_random_seed(0)
    with suppress_info_logs():
        caffe.Net(str(deploy), caffe.TEST).save(weights)
    return ["--model", deploy, "--weights", weights, "--detector", "none"]


def write_identities(directory, identity_count, image_count, first_label=0, glare=60):
    """Write `image_count` images for each of `identity_count` identities to `directory`.

    An image is its identity's random pattern plus noise and a low-rank component, scaled by `glare`, that a learned
    metric can remove.
    """
    glare_basis = np.random.default_rng(0).normal(size=(3, 8, 8, 3))
    for label in range(first_label, first_label + identity_count):
        rng = np.random.default_rng([1, label])
        pattern = rng.normal(128, 22, (8, 8, 3))
        (directory / f"p{label:03d}").mkdir(parents=True)
        for index in range(image_count):
            coarse = (
                pattern + rng.normal(0, 8, pattern.shape) + np.tensordot(rng.normal(0, glare / 4, 3), glare_basis, 1)
            )
            fine = cv2.resize(coarse, (32, 32)) + rng.normal(0, 8, (32, 32, 1))
            cv2.imwrite(str(directory / f"p{label:03d}" / f"{index}.png"), fine.clip(0, 255).astype(np.uint8))
    return directory


def run_fit(image_directory, output_directory, *options, report=False):
    report_flags = [] if report else ["--no-report"]
    main(["fit", str(image_directory), "--out", str(output_directory), *report_flags, *map(str, options)])
    return output_directory


def get_exit_status(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as system_exit:
        return system_exit.code
    return 0


def measure_accept_rates(verifier, paths):
    """Return the false-accept and true-accept rates over all pairs of `paths`, labelled by their directories."""
    embeddings = verifier.embed(paths)
    labels = np.array([path.parent.name for path in paths])
    rows, columns = np.triu_indices(len(paths), 1)
    is_accepted = (embeddings @ embeddings.T)[rows, columns] >= verifier.operating_point().threshold
    is_genuine = labels[rows] == labels[columns]
    return is_accepted[~is_genuine].mean(), is_accepted[is_genuine].mean()
