"""The generated Siamese prototxts, compared with the paper and with BVLC Caffe."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import caffe
from caffe.cli import main as caffe_main
from caffe.formats.prototxt import read_directive, read_prototxt
from caffe.proto import caffe_pb2 as pb
from faceverify.cli import main
from faceverify.models.siamese_layers import COSINE_SCALE
from support.bvlc import run_bvlc
from support.image_datasets import run_pycaffe, write_image_directory
from support.training import compute_max_relative_error, read_weights, write_initial_weights

PROTOTXT = Path(__file__).parents[3] / "prototxt"
NETS = ["siamese", "autoencoder", "siamese_baseline", "extended/contrastive"]


@pytest.fixture(scope="module", autouse=True)
def mined_directories(tmp_path_factory):
    """Write pair lists under data/siamese, the path in the checked-in nets, and reduced nets under small/."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("siamese"))
        flags = ["--width", "0.06", "--fc", "16", "--max-iterations", "1", "--detector", "none"]
        main(["mine_pairs", str(write_image_directory(Path("images"), [4] * 10)), *flags])
        Path("data/siamese").rename("full")
        main(["mine_pairs", "images", *flags, "--width", "0.125", "--input-size", "16", "--out", "small"])
        Path("full").rename("data/siamese")
        yield


def read_without_augmentation(path):
    """Return the net at `path` without its Augment layers, which BVLC Caffe lacks."""
    net = read_prototxt(path, pb.NetParameter())
    return str(pb.NetParameter(layer=[layer for layer in net.layer if layer.type != "Augment"]))


def test_checked_in_solver_matches_paper_section_3():
    path = PROTOTXT / "siamese_solver.prototxt"
    solver = read_prototxt(path, pb.SolverParameter())
    assert (solver.type, solver.lr_policy, read_directive(path, "early_stopping")) == ("SGD", "exp", "10")
    assert (solver.base_lr, solver.momentum, solver.weight_decay) == pytest.approx((0.01, 0.91, 1e-5))
    assert solver.base_lr * solver.gamma**solver.max_iter == pytest.approx(1e-8, rel=0.05)
    assert solver.max_iter / solver.test_interval == pytest.approx(300, rel=1e-3)
    layers = read_prototxt(PROTOTXT.parent / solver.net, pb.NetParameter()).layer
    assert layers[0].image_data_param.batch_size == 64
    first_branch = "".join(layer.type[0] for layer in layers if not layer.name.endswith("_p"))
    assert first_branch == "IIS" + "CRCRP" * 3 + "IRIR" + "CIRIS"
    assert read_prototxt(PROTOTXT / "siamese_baseline_solver.prototxt", pb.SolverParameter()).type == "Adam"


def test_bvlc_caffe_loads_checked_in_nets(bvlc_prefix):
    script = """
import json
nets = (caffe.Net(path, caffe.TRAIN if 'train_val' in path else caffe.TEST) for path in sys.argv[1:])
print(json.dumps([[net.blobs['fc6'].data.shape[1], net.blobs['fc7'].data.shape[1], net.outputs] for net in nets]))"""
    paths = [PROTOTXT / f"{net}_{role}.prototxt" for role in ("train_val", "deploy") for net in NETS]
    paths[3] = Path("stock.prototxt")
    paths[3].write_text(read_without_augmentation(PROTOTXT / "extended/contrastive_train_val.prototxt"))
    outputs = ["loss"] * 4 + ["score", "fc7", "score", "score"]
    assert json.loads(run_pycaffe(bvlc_prefix, script, *paths)) == [[1024, 300, [output]] for output in outputs]


@pytest.mark.parametrize("net", [Path(net).name for net in NETS])
def test_training_steps_match_bvlc_caffe(bvlc_prefix, net):
    # The two implementations have different random generators, so random crops and mirroring are disabled.
    text = read_without_augmentation(f"small/nets/{net}_train_val.prototxt").replace("mirror: true", "")
    text = text.replace("root_folder", "new_height: 16 new_width: 16 root_folder")
    if net == "contrastive":  # BatchNorm's rounding errors can flip a ReLU or a maximum, so use smooth layers
        text = text.replace('"ReLU"', '"TanH"').replace("pool: MAX", "pool: AVE")
    Path("net.prototxt").write_text(text)
    solver = read_prototxt(f"small/nets/{net}_solver.prototxt", pb.SolverParameter())
    solver.MergeFrom(pb.SolverParameter(net="net.prototxt", max_iter=5, gamma=0.9, solver_mode="CPU", delta=1e-3))
    if net == "contrastive":  # BVLC Caffe lacks Muon and the cosine policy
        solver.MergeFrom(pb.SolverParameter(type="Adam", base_lr=1e-3, weight_decay=0, lr_policy="fixed"))
        solver.ClearField("warmup_iter")
    write_initial_weights()
    for prefix in ("engine", "bvlc"):
        solver.snapshot_prefix = prefix
        Path(f"{prefix}.prototxt").write_text(str(solver))
    caffe_main(["train", "-solver", "engine.prototxt", "-weights", "start.caffemodel"])
    run_bvlc(bvlc_prefix, "caffe", "train", "-solver", "bvlc.prototxt", "-weights", "start.caffemodel")
    initial, actual, expected = (
        read_weights(f"{name}.caffemodel") for name in ("start", "engine_iter_5", "bvlc_iter_5")
    )

    def compute_updates(weights):
        """Return the concatenated weight and bias updates in `weights`, by layer."""
        layers = {key.rpartition("/")[0] for key in weights}
        updates = {key: (weights[key] - initial[key]).ravel() for key in weights}
        return {
            name: np.concatenate([updates[key] for key in updates if key.startswith(f"{name}/")]) for name in layers
        }

    assert compute_max_relative_error(compute_updates(actual), compute_updates(expected)) < 1e-3
    shared_keys = [key for key in actual if "_p/" in key]
    assert len(shared_keys) == (16 if net == "siamese" else 0)
    for weights in (actual, expected):
        assert all(np.array_equal(weights[key], weights[key.replace("_p/", "/")]) for key in shared_keys)


def test_baseline_validation_loss_is_error_rate():
    net = caffe.Net("small/nets/siamese_baseline_train_val.prototxt", caffe.TEST)
    assert {name: weight for name, weight in net.blob_loss_weights.items() if weight} == {"error": 1}
    error_rates = []
    for predicted_class in range(10):
        net.params["classifier"][1].data[...] = 100 * np.eye(10)[predicted_class]
        error_rates.append(net.forward()["error"].item())
        assert error_rates[-1] == pytest.approx(np.mean(net.blobs["label"].data != predicted_class))
    assert min(error_rates) < 1


def test_contrastive_loss_equals_infonce():
    net = caffe.Net("small/nets/contrastive_train_val.prototxt", caffe.TRAIN)
    for _ in range(20):  # enough batches to wrap around the list
        loss = net.forward()["loss"]
        first, second = F.normalize(torch.tensor(net.blobs["fc7"].data)).chunk(2)
        assert loss == pytest.approx(
            F.cross_entropy(COSINE_SCALE * first @ second.T, torch.arange(64)).item(), rel=1e-4
        )
