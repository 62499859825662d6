"""The attributes that the Faster R-CNN fork gives a Python layer."""

import pytest

import caffe
from support.net_runs import format_layer, write_net

MODULE = """
import caffe

class Recorder(caffe.Layer):
    def setup(self, bottom, top):
        self.settings = (self.param_str_, str(self.phase), self.phase)
"""


@pytest.mark.parametrize(("phase", "phase_name"), [(caffe.TRAIN, "TRAIN"), (caffe.TEST, "TEST")])
def test_python_layer_has_faster_rcnn_attributes(tmp_path, monkeypatch, phase, phase_name):
    (tmp_path / "rcnn_recorder.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    settings = 'python_param { module: "rcnn_recorder" layer: "Recorder" param_str: "stride: 16" }'
    net = caffe.Net(write_net(tmp_path, format_layer("Python", "", "y", settings)), phase)
    assert net.layers[0].settings == ("stride: 16", phase_name, phase)
