import shutil
from xml.etree import ElementTree

import pytest
from google.protobuf import text_format

import caffe
from caffe.commands import draw_net
from caffe.proto import caffe_pb2 as pb

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="install Graphviz")

NET = """
layers { name: "train" type: DATA top: "x" include { phase: TRAIN } data_param { batch_size: 64 } }
layers { name: "test" type: DATA top: "x" exclude { phase: TRAIN } data_param { batch_size: 100 } }
layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" include { stage: "deep" }
         convolution_param { num_output: 20 kernel_h: 1 kernel_w: 7 pad: 3 } }
layers { name: "p" type: POOLING bottom: "c" top: "p" pooling_param { pool: AVE global_pooling: true } }
"""


def extract_svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


@needs_graphviz
@pytest.mark.parametrize(
    ("phase", "data_labels"), [("TRAIN", ["train (Data)", "Batch 64"]), ("TEST", ["test (Data)", "Batch 100"])]
)
def test_draw_net_command_filters_by_phase(tmp_path, phase, data_labels):
    (tmp_path / "net").write_text(NET)
    draw_net.main([str(tmp_path / "net"), str(tmp_path / "net.svg"), "--phase", phase, "--rankdir=TB"])
    layers = ["c (Convolution) kernel size: 1x7 stride: 1 pad: 3", "20", "p (AVE Pooling) global"]
    assert sorted(extract_svg_texts((tmp_path / "net.svg").read_bytes())) == sorted(
        [*data_labels, "x", "c", "p", *layers]
    )


@needs_graphviz
@pytest.mark.parametrize("name", ['a"]; b [label="c', "a:b", "{a|b}", "<b>x</b>", "node", "\\N\\", "&lt;", "π/1"])
def test_draw_net_escapes_names(name):
    net = pb.NetParameter(name=name, layer=[pb.LayerParameter(name=name, type="Input", top=[name])])
    assert sorted(extract_svg_texts(caffe.draw.draw_net(net, "LR", "svg"))) == sorted([name, name, "(Input)"])


def test_draw_net_writes_only_raw_format_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    net = text_format.Parse(NET, pb.NetParameter())
    with pytest.raises(caffe.CaffeError, match="install graphviz"):
        caffe.draw.draw_net_to_file(net, tmp_path / "net.png")
    caffe.draw.draw_net_to_file(net, tmp_path / "net.raw")
    assert [file.name for file in tmp_path.iterdir()] == ["net.raw"]
    assert (tmp_path / "net.raw").read_text().count("->") == 6
    assert len(net.layers) == 4  # the caller's net is not upgraded


@needs_graphviz
@pytest.mark.parametrize(
    ("filename", "expected_message"), [("net.docx", "not recognized"), ("picture", "needs a suffix")]
)
def test_draw_net_command_rejects_unknown_format(tmp_path, filename, expected_message):
    (tmp_path / "net").write_text(NET)
    with pytest.raises(SystemExit, match=expected_message):
        draw_net.main([str(tmp_path / "net"), str(tmp_path / filename)])
