"""The commands that upgrade net prototxts, caffemodels and solver prototxts."""

from pathlib import Path

import pytest
from google.protobuf import text_format

from caffe.commands import upgrade
from caffe.formats.binary import read_message
from caffe.formats.prototxt import read_directive, read_prototxt
from caffe.proto import caffe_pb2 as pb
from support.bvlc import run_bvlc

V0_LAYERS = [
    ("", "data", 'type: "data" source: "db" meanfile: "m" batchsize: 4 cropsize: 5 mirror: true scale: 2 rand_skip: 3'),
    ("data", "padded", 'type: "padding" pad: 2'),
    ("padded", "a", 'type: "conv" num_output: 3 kernelsize: 3 stride: 2 group: 1 biasterm: false blobs_lr: 2 '
     'weight_decay: 0 weight_filler { type: "gaussian" } blobs { num: 1 data: 0.5 }'),
    ("a", "b", 'type: "pool" pool: AVE kernelsize: 2 stride: 2 pad: 1'),
    ("b", "c", 'type: "lrn" local_size: 3 alpha: 0.1 beta: 0.5 k: 2'),
    ("c", "d", 'type: "innerproduct" num_output: 2 bias_filler { value: 1 }'),
    ("d", "d", 'type: "dropout" dropout_ratio: 0.25'),
    ("d", "e", 'type: "concat" concat_dim: 0'),
    ("e", "f", 'type: "infogain_loss" source: "gains"'),
    ("e", "g", 'type: "softmax_loss"'),
    ("e", "h", 'type: "hdf5_output" hdf5_output_param { file_name: "out.h5" }'),
    ("", "i", 'type: "images" source: "list" shuffle_images: true new_height: 2 new_width: 3 batchsize: 1'),
    ("", "j", 'type: "hdf5_data" source: "list" batchsize: 1'),
    ("", "k", 'type: "window_data" source: "w" det_fg_threshold: 0.7 det_context_pad: 2 det_crop_mode: "square"'),
]  # fmt: skip
V0_NET = 'name: "old"\n' + "".join(
    f'layers {{ layer {{ name: "{top}" {settings} }} {f'bottom: "{bottom}"' if bottom else ""} top: "{top}" }}\n'
    for bottom, top, settings in V0_LAYERS
)
V1_NET = """input: "x" input_dim: [1, 3, 8, 8]
layers { name: "fc" type: INNER_PRODUCT bottom: "x" top: "fc" blobs_lr: [1, 2] weight_decay: 0 param: "shared" }
layers { name: "windows" type: WINDOW_DATA top: "w" window_data_param { source: "w" crop_size: 5 mirror: true } }
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_both_tools(bvlc_prefix, program, input_path):
    run_bvlc(bvlc_prefix, program, input_path, "expected")
    getattr(upgrade, program)([str(input_path), "actual"])


@pytest.mark.parametrize("text", [V0_NET, V1_NET], ids=["V0", "V1"])
def test_upgraded_net_text_matches_bvlc(bvlc_prefix, text):
    Path("old").write_text(text)
    run_both_tools(bvlc_prefix, "upgrade_net_proto_text", "old")
    actual = read_prototxt("actual", pb.NetParameter())
    assert actual.layer and actual == read_prototxt("expected", pb.NetParameter())


@pytest.mark.parametrize("text", [V0_NET, V1_NET], ids=["V0", "V1"])
def test_upgraded_caffemodel_matches_bvlc(bvlc_prefix, text):
    Path("old").write_bytes(text_format.Parse(text, pb.NetParameter()).SerializeToString())
    run_both_tools(bvlc_prefix, "upgrade_net_proto_binary", "old")
    actual, expected = (read_message(path, pb.NetParameter(), "a caffemodel") for path in ("actual", "expected"))
    assert actual.layer and actual == expected


def test_upgraded_solver_matches_bvlc_and_keeps_directives(bvlc_prefix):
    directives = "# precision: auto\n# sampling: random\n# early_stopping: 3\n"
    Path("old").write_text(f"{directives}# base_lr: 5\n#   min_level: 1\nbase_lr: 0.01\nsolver_type: ADAGRAD\n")
    run_both_tools(bvlc_prefix, "upgrade_solver_proto_text", "old")
    assert Path("actual").read_text() == directives + Path("expected").read_text()
    assert read_directive("actual", "precision") == "auto"


def test_current_file_is_copied_with_its_comments():
    Path("current").write_text('layer { type: "ReLU" }  # a comment\n')
    for _ in range(2):
        upgrade.upgrade_net_proto_text(["current", "copy"])
    assert Path("copy").read_text() == Path("current").read_text()


@pytest.mark.parametrize(
    ("program", "text", "output", "message"),
    [
        ("upgrade_net_proto_text", V1_NET, "old", "is an input"),
        ("upgrade_net_proto_text", V1_NET, "other", "other exists"),
        ("upgrade_net_proto_text", V0_NET.replace('"lrn"', '"norm"'), "new", 'unknown type "norm"'),
        ("upgrade_net_proto_text", V0_NET.replace("k: 2", "pad: 2"), "new", 'field pad, which type "lrn" does not'),
        ("upgrade_net_proto_text", V0_NET.replace('"conv"', '"relu"'), "new", 'expected a "conv" or "pool" layer'),
        ("upgrade_net_proto_binary", V1_NET, "new", "is not a binary caffemodel"),
        ("upgrade_net_proto_binary", "", "new", "has no layers"),
        ("upgrade_solver_proto_text", V1_NET, "new", "looks like a net"),
    ],
)
def test_upgrade_reports_error_and_changes_no_file(program, text, output, message):
    contents = {"old": text, "other": "notes"}
    for name, content in contents.items():
        Path(name).write_text(content)
    with pytest.raises(SystemExit, match=message):
        getattr(upgrade, program)(["old", output])
    assert {path.name: path.read_text() for path in Path().iterdir()} == contents
