"""The one error message that lists all unknown layer types, fields and values of a net."""

import pytest

import caffe
from caffe.formats.spelling import format_typo_hint
from caffe.formats.unknown_names import MAX_LISTED_NAMES, PYTHON_LAYER_REMEDY
from support.net_runs import format_input_layer, format_layer, get_net_error, write_net
from support.training import write_solver

INPUT = format_input_layer(x=(1, 2, 3, 3))
FORK_NET = f"""{INPUT}layer {{ type: "Correlate" bottom: "x" top: "a"  # a comment with {{ and "
  correlate_param {{ window < sizes: [1, 2] > label: "}}" }} name: "first" }}
layer {{ name: "second" type: 'Correlate' bottom: "a" top: "b" }}
layer {{ name: "pool" type: "Pooling" bottom: "b" top: "c" param: [{{ lr_mult: 1 }}, {{ is_frozen: true }}]
  pooling_param {{ kernel_d: 2 pool: MEDIAN strdie: 1 }} }}
layer {{ name: "last" type: "Squash" bottom: "c" top: "y" }}
"""


def test_net_error_lists_all_unknown_names_with_python_layer_remedy(tmp_path):
    assert get_net_error(tmp_path, FORK_NET).split("\n") == [
        f"{tmp_path / 'net.prototxt'} has 7 unknown layer types, fields or values:",
        '  line 2: unknown layer type "Correlate" in layer "first" (and 1 more).',
        '  line 3: unknown field "correlate_param" in layer "first".',
        '  line 5: unknown field "is_frozen" in param in layer "pool".',
        '  line 6: unknown field "kernel_d" in pooling_param in layer "pool".',
        '  line 6: unknown pool value "MEDIAN" in pooling_param in layer "pool".',
        '  line 6: unknown field "strdie" in pooling_param in layer "pool". Did you mean "stride"?',
        '  line 7: unknown layer type "Squash" in layer "last".',
        PYTHON_LAYER_REMEDY,
    ]


def test_solver_error_lists_unknown_names_of_its_net(tmp_path):
    solver_path = write_solver(tmp_path / "solver.prototxt", net=write_net(tmp_path, FORK_NET))
    with pytest.raises(caffe.CaffeError, match=r"(?s)Correlate.*correlate_param.*Squash"):
        caffe.get_solver(solver_path)


def test_net_without_unknown_fields_lists_unknown_types_of_its_phase(tmp_path):
    layers = format_layer("Correlate", "x", "a") + format_layer("Squash", "a", "y")
    message = get_net_error(tmp_path, INPUT + layers + format_layer("Evaluate", "y", "z", "include { phase: TEST }"))
    assert 'line 2: unknown layer type "Correlate"' in message and 'line 3: unknown layer type "Squash"' in message
    assert "Evaluate" not in message and PYTHON_LAYER_REMEDY in message


def test_v1_net_error_lists_unknown_enumerated_types(tmp_path):
    message = get_net_error(tmp_path, 'layers { name: "a" type: CORRELATE }\nlayers { name: "b" type: SQUASH }')
    assert 'unknown layer type "CORRELATE" in layer "a"' in message and '"SQUASH" in layer "b"' in message


def test_typo_error_has_no_python_layer_remedy(tmp_path):
    message = get_net_error(tmp_path, INPUT + format_layer("Sigmod"))
    assert message.endswith('line 2: unknown layer type "Sigmod" in layer "Sigmod". Did you mean "Sigmoid"?')


def test_net_error_is_truncated_after_limit(tmp_path):
    message = get_net_error(tmp_path, "".join(f"field_{index}: 1\n" for index in range(MAX_LISTED_NAMES + 5)))
    assert message.count("unknown field") == MAX_LISTED_NAMES and message.endswith("5 more are omitted.")


@pytest.mark.parametrize(
    ("name", "known_name"),
    [
        ("Relu", "ReLU"), ("RLeU", "ReLU"), ("Convolutoin", "Convolution"), ("Convulution", "Convolution"),
        ("inner_product", "InnerProduct"), ("Poolling", "Pooling"), ("oPoling", "Pooling"), ("botom", "bottom"),
        ("tpo", "top"), ("num_outputs", "num_output"), ("kernelsize", "kernel_size"), ("pading_param", "padding_param"),
        ("convolution_parm", "convolution_param"), ("padh", "pad_h"),
    ],
)  # fmt: skip
def test_typo_hint_names_misspelled_name(name, known_name):
    assert format_typo_hint(name, ["Bias", known_name]) == f' Did you mean "{known_name}"?'


@pytest.mark.parametrize(
    ("name", "known_name"),
    [
        ("Flip", "Clip"), ("permute_param", "parameter_param"), ("flip_param", "clip_param"), ("ReLU6", "ReLU"),
        ("CReLU", "ReLU"), ("RReLU", "PReLU"), ("SELU", "ELU"), ("Unpooling", "Pooling"), ("LCN", "LRN"),
        ("Convolution3D", "Convolution"), ("PoolingND", "Pooling"), ("HSigmoid", "Sigmoid"), ("Mish", "Swish"),
        ("kernel_d", "kernel_h"), ("pad_l", "pad"), ("bn_param", "mvn_param"), ("roi_pooling_param", "pooling_param"),
    ],
)  # fmt: skip
def test_typo_hint_is_empty_for_similar_name_from_fork(name, known_name):
    assert format_typo_hint(name, [known_name]) == ""


@pytest.mark.parametrize("name", ["RReLU", "PELU", "LN", "BRN", "BNN", "GRU", "ROIAlign", "Resize"])
def test_typo_hint_is_empty_for_fork_layer_among_all_types(name):
    assert format_typo_hint(name, caffe.layer_type_list()) == ""
