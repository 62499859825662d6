"""Validation of a solver's settings, and loading of the nets that they specify."""

import copy
from pathlib import Path

from caffe.errors import CaffeError
from caffe.formats.prototxt import read_directive
from caffe.formats.upgrade import read_net, upgrade_net
from caffe.layer_types.base import LAYER_TYPES, require
from caffe.layer_types.validation import require_choice, require_field, require_positive, require_value_count
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.lr_policy import POLICIES
from caffe.solvers.update_rules import UPDATE_RULES
from caffe.system.atomic_write import StrPath

TRAIN_NET_FIELDS = ["net", "net_param", "train_net", "train_net_param"]

type NetSource = tuple[pb.NetParameter, str | None]  # a net with its state set, and its file path


def validate_settings(settings: pb.SolverParameter) -> None:
    """Raise CaffeError if a field of `settings` is invalid for its solver type or its learning-rate policy."""
    require_choice("type", settings.type, UPDATE_RULES)
    require_choice("regularization_type", settings.regularization_type, ("L1", "L2"))
    if not UPDATE_RULES[settings.type].supports_momentum:
        require_field(settings, "momentum", not settings.momentum, f"0 for {settings.type}")
    require_field(settings, "rms_decay", settings.type != "RMSProp" or 0 <= settings.rms_decay < 1, "a value in [0, 1)")
    if settings.type in ("Adam", "AdamW", "Muon"):
        for name in ("momentum", "momentum2"):
            require_field(settings, name, getattr(settings, name) < 1, f"a value below 1 for {settings.type}")
    require_positive(settings, "iter_size", "average_loss")
    require_field(settings, "test_iter", min(settings.test_iter, default=0) >= 0, "non-negative values")
    if settings.test_iter:
        require_positive(settings, "test_interval")
    require_choice("lr_policy", settings.lr_policy, POLICIES)
    if field := {"step": "stepsize", "poly": "max_iter", "cosine": "max_iter"}.get(settings.lr_policy):
        require_field(settings, field, getattr(settings, field) > 0, f"a positive {field} for this lr_policy")


def read_patience(path: StrPath, settings: pb.SolverParameter) -> int | None:
    """Return N from the directive `# early_stopping: N` in the solver file `path`, or None if it is absent."""
    text = read_directive(path, "early_stopping")
    if text is None:
        return None
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise CaffeError(f'"# early_stopping:" is "{text[:40]}"; expected a number of tests from 1 to 999999999')
    problem = '"# early_stopping:" requires a test net with a positive test_iter'
    require(any(settings.test_iter[:1]), f"{problem}; got {settings.test_iter}")
    return int(text)


def read_train_net(settings: pb.SolverParameter) -> NetSource:
    """Return the training net that `settings` specifies, with `train_state` applied."""
    fields = list(filter(settings.HasField, TRAIN_NET_FIELDS))
    require(len(fields) == 1, f"the train net is specified by {fields}; expected exactly one of {TRAIN_NET_FIELDS}")
    return _read_net_with_state(getattr(settings, fields[0]), pb.TRAIN, settings.train_state)


def read_test_nets(settings: pb.SolverParameter) -> list[NetSource]:
    """Return one test net per `test_iter` value of `settings`, each with its file path.

    The explicit test nets come first, followed by copies of `net` or `net_param`.
    """
    sources: list[pb.NetParameter | str] = [*settings.test_net_param, *settings.test_net]
    generic_sources = [getattr(settings, name) for name in filter(settings.HasField, ("net", "net_param"))]
    net_count = len(settings.test_iter)
    sources += generic_sources * (net_count - len(sources))
    require_value_count("test_iter", settings.test_iter, [len(sources)], "test net")
    require_value_count("test_state", settings.test_state, (0, net_count), "test net")
    states = list(settings.test_state) or [pb.NetState()] * net_count
    return [_read_net_with_state(source, pb.TEST, state) for source, state in zip(sources, states, strict=True)]


def _read_net_with_state(source: pb.NetParameter | str, phase: pb.Phase, solver_state: pb.NetState) -> NetSource:
    """Return the net `source`, a path or a message, with its state set, and its path or None.

    The state is `phase`, overridden by the net's own state and then by `solver_state`.
    """
    if isinstance(source, str) and not Path(source).exists():
        raise CaffeError(f"the net {source} does not exist (as in Caffe, paths are relative to the working directory)")
    net = read_net(source, layer_types=LAYER_TYPES) if isinstance(source, str) else upgrade_net(copy.deepcopy(source))
    state = pb.NetState(phase=phase)
    state.MergeFrom(net.state)
    state.MergeFrom(solver_state)
    net.state.CopyFrom(state)
    return net, source if isinstance(source, str) else None
