import json
import re
from pathlib import Path

import numpy as np
import pytest

from caffe.formats.prototxt import read_directive, read_prototxt
from caffe.proto import caffe_pb2 as pb
from faceverify.cli import main
from faceverify.config import NetShape
from faceverify.models import vgg
from faceverify.models.schedule import compute_schedule
from support.image_datasets import SMALL_NET, run_prepare_data, run_pycaffe, write_image_directory

PROTOTXT = Path(__file__).parents[3] / "prototxt"
PRINT_SHAPES_SCRIPT = """
import json
shapes = {}
for path in sys.argv[1:]:
    net = caffe.Net(path, caffe.TEST)
    shapes[path] = {name: blob.data.shape for name, blob in net.blobs.items()}
print(json.dumps(shapes))"""


def test_checked_in_prototxts_match_generator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["make_nets"])
    written, checked_in = (
        {path.relative_to(directory): path.read_text() for path in directory.rglob("*.prototxt")}
        for directory in (Path("prototxt"), PROTOTXT)
    )
    assert written and written == checked_in


@pytest.mark.parametrize("name", ["vgg", "cbvgg"])
def test_prototxt_settings_match_paper_section_4_1(name):
    solver = read_prototxt(PROTOTXT / f"{name}_solver.prototxt", pb.SolverParameter())
    assert (solver.base_lr, solver.gamma, solver.momentum, solver.weight_decay) == pytest.approx((0.01, 0.1, 0.9, 5e-4))
    assert (solver.lr_policy, solver.stepsize, solver.max_iter) == ("step", 100_000, 300_000)
    assert read_directive(PROTOTXT / f"{name}_solver.prototxt", "precision") == "auto"
    train, test, *_, classifier, _, _ = read_prototxt(PROTOTXT.parent / solver.net, pb.NetParameter()).layer
    assert (train.data_param.batch_size, train.transform_param.crop_size) == (120, 160)
    assert (train.transform_param.mirror, test.transform_param.mirror) == (True, False)
    assert (train.data_param.source, test.data_param.source) == ("data/train_lmdb", "data/val_lmdb")
    assert classifier.inner_product_param.num_output == 29_731


def test_vgg_backbone_matches_vgg_face(models):
    def list_weighted_layers(path):
        text = re.sub("#.*", "", path.read_text())
        return re.findall(r'name: "((?:conv|fc)\d[_\d]*)".*?num_output: (\d+)', text, re.DOTALL)

    published = list_weighted_layers(models / "prototxt/vgg-face/VGG_FACE_deploy.prototxt")
    assert len(published) == 15
    assert list_weighted_layers(PROTOTXT / "vgg_deploy.prototxt") == published


@pytest.mark.parametrize(("fc", "ratio"), [(256, 0.125), (1024, 0.5), (4096, 0.5)])
def test_vgg_dropout_is_reduced_only_in_narrow_layers(fc, ratio):
    text = vgg.generate_prototxts(vgg.VggConfig(NetShape(fc=fc)))["cbvgg_train_val.prototxt"]
    assert text.count(f"dropout_ratio: {ratio}\n") == 2


def test_bvlc_builds_deploy_nets(bvlc_prefix, tmp_path):
    sizes = [32, 33, 48, 80, 112]  # pool4 is 2, 3, 3, 5 and 7 pixels wide
    for size in sizes:
        main(["make_nets", "--out", str(tmp_path / str(size)), *SMALL_NET, "--input-size", str(size)])
    paths = [PROTOTXT / "vgg_deploy.prototxt", PROTOTXT / "cbvgg_deploy.prototxt"]
    paths += [tmp_path / str(size) / "cbvgg_deploy.prototxt" for size in sizes]
    shapes = json.loads(run_pycaffe(bvlc_prefix, PRINT_SHAPES_SCRIPT, *paths))
    baseline, branched, *small = (shapes[str(path)] for path in paths)
    for net in (baseline, branched):
        assert (net["data"], net["fc6"], net["fc7"]) == ([1, 3, 160, 160], [1, 4096], [1, 4096])
    assert "concat" not in baseline
    assert branched["concat"] == [1, 1024, 5, 5]
    assert [net["concat"][1:3] for net in small] == [[62, 1], [62, 2], [62, 2], [62, 3], [62, 4]]


def test_bvlc_runs_step_of_unmodified_generated_solvers(bvlc_prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_prepare_data(write_image_directory(tmp_path / "images", [3, 3]), "data")
    main(["make_nets", *SMALL_NET, "--batch-size", "2"])
    script = """
for name in ('vgg', 'cbvgg'):
    solver = caffe.get_solver('prototxt/%s_solver.prototxt' % name)
    solver.step(1)
    print(solver.net.blobs['loss'].data, solver.test_nets[0].forward()['loss'])"""
    Path("snapshots").mkdir()
    losses = np.array(run_pycaffe(bvlc_prefix, script).split(), float)
    assert losses == pytest.approx([np.log(29_731)] * 4, rel=0.25)


@pytest.mark.parametrize("name", ["vgg", "cbvgg"])
def test_bvlc_builds_full_size_training_nets(bvlc_prefix, tmp_path, name):
    main(["prepare_data", str(write_image_directory(tmp_path / "images", [2, 2])), "--out", str(tmp_path / "data")])
    script = (
        "net = caffe.Net(sys.argv[1], caffe.TRAIN); print(net.blobs['data'].data.shape, net.blobs['fc8'].data.shape)"
    )
    shapes = run_pycaffe(bvlc_prefix, script, PROTOTXT / f"{name}_train_val.prototxt", cwd=tmp_path)
    assert shapes == "(120, 3, 160, 160) (120, 29731)\n"


def test_make_nets_replaces_modified_prototxts_only_with_force(tmp_path):
    solver_path = tmp_path / "cbvgg_solver.prototxt"
    solver_path.write_text("edited")
    with pytest.raises(SystemExit, match="exists and differs"):
        main(["make_nets", "--out", str(tmp_path)])
    assert (list(tmp_path.iterdir()), solver_path.read_text()) == ([solver_path], "edited")
    main(["make_nets", "--out", str(tmp_path), "--force"])
    assert "base_lr" in solver_path.read_text()


def test_compute_schedule_scales_with_dataset_size():
    paper_schedule = compute_schedule(2_170_000, 120_000, 29_731, None, None)
    assert (paper_schedule.batch_size, paper_schedule.iterations) == (120, pytest.approx(300_000, rel=0.03))
    assert compute_schedule(380, 20, 40, None, None).iterations == 1500
    sparse_schedule = compute_schedule(48_000, 2400, 9000, 15, None)
    assert sparse_schedule.draws_at_random and not paper_schedule.draws_at_random
    assert (sparse_schedule.batch_size, sparse_schedule.drops) == (120, (4800, 5700))
    rng = np.random.default_rng(0)
    for train, val, epochs, batch in np.exp(rng.uniform(0, [15, 12, 5, 6], (500, 4))).astype(int).tolist():
        schedule = compute_schedule(train, val, 2, epochs, batch)
        assert 0 <= schedule.iterations - train * epochs / batch < 10
        assert 0.7 * schedule.iterations - 1e-6 <= schedule.drops[0] <= schedule.drops[-1] <= schedule.iterations
        assert schedule.iterations % schedule.test_interval == schedule.iterations % schedule.snapshot_interval == 0
        assert val <= schedule.test_iterations * schedule.test_batch_size < val + schedule.test_iterations
        assert schedule.test_batch_size <= batch
