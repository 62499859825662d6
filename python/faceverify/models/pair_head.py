"""The head of a two-branch deploy net. It runs separately from the encoder, so that every face is encoded once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from caffe.formats.upgrade import read_net
from caffe.proto import caffe_pb2 as pb
from faceverify.errors import InputError
from faceverify.models.subnets import find_required_layers, list_blobs, write_temporary_net

EMBEDDING_BLOBS = ("fc7", "fc7_p")
SCORE_BLOB = "score"


def is_pair_net(net: pb.NetParameter, model: Path) -> bool:
    """Return whether `net`, read from `model`, has two branches.

    Raises InputError if it has two branches but no SCORE_BLOB.
    """
    blobs = list_blobs(net)
    has_two_branches = EMBEDDING_BLOBS[1] in blobs
    if has_two_branches and SCORE_BLOB not in blobs:
        raise InputError(f'{model} has two branches but no blob "{SCORE_BLOB}"; pass the deploy net')
    return has_two_branches


@contextmanager
def open_pair_head(model: Path, embedding_size: int) -> Iterator[Path]:
    """Yield a temporary prototxt of the layers of `model` that score two embeddings of `embedding_size` dimensions."""
    shape = pb.InputParameter(shape=[pb.BlobShape(dim=[1, embedding_size])])
    head = pb.NetParameter()
    for top in EMBEDDING_BLOBS:
        head.layer.add(name=f"input_{top}", type="Input", top=[top], input_param=shape)
    head.layer.extend(find_required_layers(read_net(model), [SCORE_BLOB], input_blobs=EMBEDDING_BLOBS))
    with write_temporary_net(head, f"head of {model.name}") as path:
        yield path
