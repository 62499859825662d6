"""caffe.proto against BVLC Caffe's schema, and against the code that is generated from it."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

import caffe
from caffe.proto import caffe_pb2 as pb
from support.bvlc import call_in_bvlc

BVLC_MASTER_FIELDS = {
    "LayerParameter.swish_param", "LayerParameter.clip_param", "SolverParameter.weights", "PoolingParameter.round_mode",
}  # fmt: skip
NVIDIA_FIELDS = {"BlobProto.raw_data_type", "BlobProto.raw_data"}  # read from binary files, so not renumbered
MIN_EXTENSION_NUMBER = 1000


def get_serialized_schema():
    return caffe.proto.caffe_pb2.DESCRIPTOR.serialized_pb


def iterate_definitions(messages, enums, prefix=""):
    """Yield the name, qualified with `prefix`, and the definition of each field of `messages` and value of `enums`.

    Nested messages and enums are included.
    """
    for enum in enums:
        yield from ((f"{prefix}{enum.name}.{value.name}", (value.number,)) for value in enum.value)
    for message in messages:
        for field in message.field:
            is_number = field.type == field.TYPE_FLOAT and field.default_value
            default = pytest.approx(float(field.default_value)) if is_number else field.default_value
            definition = field.number, field.label, field.type, field.type_name, field.options.packed, default
            yield f"{prefix}{message.name}.{field.name}", definition
        yield from iterate_definitions(message.nested_type, message.enum_type, f"{prefix}{message.name}.")


def parse_schema(serialized_schema):
    schema = descriptor_pb2.FileDescriptorProto.FromString(serialized_schema)
    return dict(iterate_definitions(schema.message_type, schema.enum_type))


def test_schema_fields_match_bvlc(bvlc_prefix):
    actual = parse_schema(get_serialized_schema())
    expected = parse_schema(call_in_bvlc(bvlc_prefix, get_serialized_schema))
    assert {name: actual.get(name) for name in expected} == expected
    bvlc_types = {name.rpartition(".")[0] for name in expected}
    added_names = {name for name in actual.keys() - expected if name.rpartition(".")[0] in bvlc_types}
    assert {
        name for name in added_names if actual[name][0] < MIN_EXTENSION_NUMBER
    } == BVLC_MASTER_FIELDS | NVIDIA_FIELDS


def test_generated_code_matches_proto_file(tmp_path):
    pytest.importorskip("grpc_tools")
    options = [f"-I{Path(pb.__file__).parent}", f"--descriptor_set_out={tmp_path / 'schema'}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, "caffe.proto"], check=True)
    (schema,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "schema").read_bytes()).file
    assert parse_schema(schema.SerializeToString()) == parse_schema(get_serialized_schema()), "run `make proto`"
