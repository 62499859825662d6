"""Parsing any prototxt returns a message or raises an error that names the cause."""

import random
import re

import pytest

from caffe.errors import CaffeError
from caffe.formats.prototxt import find_layer_lines, read_directive
from caffe.formats.upgrade import read_net, read_solver
from support.training import BODY_TEMPLATE, DROPOUT, format_data_layer

NET = f'# precision: auto\nname: "small"\n{format_data_layer()}{BODY_TEMPLATE % DROPOUT}'
V1_NET = """input: "data" input_dim: 1 input_dim: 3 input_dim: 8 input_dim: 8
layers { name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" blobs_lr: 1 weight_decay: 0 param: "shared"
  blob_share_mode: PERMISSIVE inner_product_param { num_output: 2 } }
layers { name: "images" type: DATA top: "images" data_param { source: "db" scale: 0.5 mirror: true } }
"""
SOLVER = 'net: "net.prototxt"\nbase_lr: 0.01\nsolver_type: ADAM\nstepvalue: [1, 2]\ntest_state { stage: "a" }\n'
TOKENS = [
    *"{}[]<>:,;#\"'\\=-./\r\n\0\u201c\u00a0\u0663",
    *["1e999", "nan", "0x", "08", "-1", "99", "9" * 5000, "true", "layer", "layers", "[a.b/c]", "x {" * 3000],
    *[r'"\xff"', r'"\N{x}"', r'"\ud800"', r'"\U99999999"', r'"\777"'],
]


@pytest.fixture
def prototxt_path(tmp_path):
    return tmp_path / "net.prototxt"


@pytest.mark.parametrize("line_end", ["\r", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_read_net_accepts_all_line_terminators(prototxt_path, line_end, ending):
    prototxt_path.write_text(NET)
    expected = read_net(prototxt_path), read_directive(prototxt_path, "precision"), find_layer_lines(prototxt_path)
    prototxt_path.write_text(NET.replace("\n", line_end) + ending, newline="")
    actual = read_net(prototxt_path), read_directive(prototxt_path, "precision"), find_layer_lines(prototxt_path)
    assert actual == expected


def test_read_net_ignores_carriage_return_in_comment(prototxt_path):
    prototxt_path.write_text(f"# before\rafter\n{NET}", newline="")
    assert read_net(prototxt_path).name == "small"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("scale: 0.02", "scale: 0,004", "line 4, .*a comma inside a number.*scale: 0,004"),
        ("scale: 0.02", "scale: 3,9e-3", "a comma inside a number"),
        ("mean_value: 100", "mean_value: 104, 117.5, 123", r"several values as \[1, 2\]"),
        ("num_output: 5", "num_output: 10,575", "no thousands separator"),
        ('"db"', "\u201cdb\u201d", "typographic quotation mark"),
        ("batch_size: 4", "batch_size = 4", "separated by a colon"),
        ("batch_size: 4", "batch_size: 4 // was 8\n", "must start with #"),
        ("stride: 2 } }", "stride: 2 }", "closing brace"),
        ("decay_mult: 0 }", "decay_mult: 0", "closing brace"),
    ],
)
def test_read_net_explains_syntax_errors_without_fork_hint(prototxt_path, old, new, cause):
    prototxt_path.write_text(NET.replace(old, new), encoding="utf-8")
    with pytest.raises(CaffeError, match=cause) as error:
        read_net(prototxt_path)
    assert "fork" not in str(error.value).removeprefix(str(prototxt_path))


def test_read_solver_reports_decimal_comma(prototxt_path):
    prototxt_path.write_text(SOLVER.replace("0.01", "0,01"))
    with pytest.raises(CaffeError, match=r"line 2, .*a comma inside a number"):
        read_solver(prototxt_path)


def mutate_text(text, generator):
    tokens = re.findall(r'"[^"]*"|[\w.]+|\s+|.', text)
    for _ in range(generator.randint(1, 3)):
        index = generator.choice([index for index, token in enumerate(tokens) if not token.isspace()])
        replacement = generator.choice([TOKENS, TOKENS, tokens, [""]])
        tokens[index : index + generator.randint(0, 1)] = [generator.choice(replacement)]
    content = "".join(tokens).encode(generator.choice(["utf-8"] * 8 + ["utf-16", "cp1252"]), errors="replace")
    return content[: generator.randrange(len(content))] if generator.random() < 0.1 else content


@pytest.mark.filterwarnings("ignore:.*invalid (octal )?escape sequence")
@pytest.mark.parametrize(
    ("text", "read"),
    [
        (NET, read_net),
        (V1_NET, read_net),
        (NET, lambda path: read_net(path, allow_unknown_fields=True)),
        (SOLVER, read_solver),
    ],
    ids=["net", "V1 net", "unknown fields", "solver"],
)
def test_mutated_prototxt_parses_or_raises_error_with_path(prototxt_path, text, read):
    generator = random.Random(0)
    outcomes = set()
    for _ in range(500):
        prototxt_path.write_bytes(mutate_text(text, generator))
        try:
            read(prototxt_path).SerializeToString()
            outcomes.add("parsed")
        except CaffeError as error:
            assert str(error).startswith(str(prototxt_path)) and len(str(error)) < 1000
            outcomes.add("rejected")
    assert outcomes == {"parsed", "rejected"}
