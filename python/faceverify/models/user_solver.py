"""A user's solver and nets, adapted to another training set, input size and training length."""

import copy
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from caffe.core.graph import Graph
from caffe.core.insert_splits import is_included
from caffe.errors import add_error_location
from caffe.formats.prototxt import read_directive
from caffe.formats.upgrade import read_solver
from caffe.proto import caffe_pb2 as pb
from caffe.solvers import settings
from caffe.system.log import suppress_info_logs
from faceverify.config import Preprocessing, ReadoutConfig
from faceverify.errors import InputError
from faceverify.models import builder, subnets
from faceverify.models.vgg import VggConfig

DIRECTIVES = ("precision", "sampling", "early_stopping")
NET_FIELDS = (*settings.TRAIN_NET_FIELDS, "test_net", "test_net_param", "train_state", "test_state", "test_iter")
CLASS_SCORE_READERS = ("SoftmaxWithLoss", "MultinomialLogisticLoss", "InfogainLoss", "HingeLoss", "Accuracy")
CLASS_DISTANCE_READERS = ("GeneralContrastiveLoss", "GeneralTripletLoss")
MAX_DISPLAY_INTERVAL = 10  # that of the paper's nets


@dataclass(frozen=True, eq=False)
class UserSolver:
    """A solver with its training net and its first test net, each reduced to the layers of its phase.

    The first layer of each net is its data layer. `embedding` is the blob to score.
    """

    path: Path
    solver: pb.SolverParameter
    directives: dict[str, str]
    train_net: pb.NetParameter
    test_net: pb.NetParameter | None
    embedding: str

    @classmethod
    def read(cls, path: Path) -> UserSolver:
        """Read the solver file `path` and its nets.

        Raises InputError or CaffeError if one is invalid, or is not a net that trains on labelled colour images.
        """
        solver = read_solver(path)
        with add_error_location(path):
            settings.validate_settings(solver)
            settings.read_patience(path, solver)
            sources = [settings.read_train_net(solver), *settings.read_test_nets(solver)[:1]]
        if solver.weights:
            raise InputError(
                f"{path} sets `weights`, which may be trained on test identities; remove it, or use --model"
            )
        if solver.max_iter < 1:
            raise InputError(f"{path}: max_iter is {solver.max_iter}; expected the length that its rate policy is for")
        train_net, *test_nets = (_select_layers(net, net_path or path) for net, net_path in sources)
        directives = {name: value for name in DIRECTIVES if (value := read_directive(path, name)) is not None}
        return cls(path, solver, directives, train_net, next(iter(test_nets), None), _find_embedding(train_net, path))

    @property
    def name(self) -> str:
        """The file's stem without the word "solver", or else the name of its directory, in letters, digits and "-"."""
        candidates = (
            re.sub(r"(^|[\W_])solver($|[\W_])", "-", self.path.stem),
            self.path.absolute().parent.name,
            "solver",
        )
        return next(filter(None, ("-".join(re.findall(r"[A-Za-z0-9]+", text)) for text in candidates)))

    @property
    def images_per_iteration(self) -> int:
        return _get_batch_size(self.train_net.layer[0]) * self.solver.iter_size

    def adapt_config(self, config: VggConfig) -> VggConfig:
        """Return `config` with this solver's batch size, and a schedule that shows as many images as before."""
        schedule, batch_size = config.schedule, self.images_per_iteration
        iterations = math.ceil(schedule.iterations * schedule.batch_size / batch_size)
        interval_ratio = iterations / schedule.iterations
        schedule = replace(
            schedule,
            batch_size=batch_size,
            iterations=iterations,
            drops=tuple(self._scale_iteration(step, iterations) for step in self.solver.stepvalue),
            test_interval=max(1, int(schedule.test_interval * interval_ratio)),
            snapshot_interval=max(1, int(schedule.snapshot_interval * interval_ratio)),
            clip_gradients=self.solver.clip_gradients if self.solver.HasField("clip_gradients") else None,
            draws_at_random=self.directives.get("sampling", "random" if schedule.draws_at_random else "") == "random",
        )
        return replace(config, schedule=schedule)

    def generate_prototxts(self, config: VggConfig) -> dict[str, str]:
        """Return the text of the prototxts by role, "solver" first and "deploy" last, for an `adapt_config` result."""
        directives = self.directives | ({"sampling": "random"} if config.schedule.draws_at_random else {})
        directive_lines = "".join(f"# {name}: {value}\n" for name, value in directives.items())
        texts = {"solver": directive_lines + text_format.MessageToString(self._build_solver(config))}
        for role, net in {"train": self.train_net, "test": self.test_net}.items():
            if net:
                texts[role] = text_format.MessageToString(self._build_net(net, config))
        deploy_lines = builder.format_deploy_directives(self._get_preprocessing(config), self.readout)
        return texts | {"deploy": deploy_lines + text_format.MessageToString(self._build_deploy_net(config))}

    @property
    def readout(self) -> ReadoutConfig:
        """The paper's fusion if the embedding is fc7 and fc6 has its size, and otherwise the embedding alone."""
        outputs = {layer.top[0]: _get_output_settings(layer) for layer in reversed(self.train_net.layer) if layer.top}
        sizes = [output.num_output if (output := outputs.get(name)) else None for name in ReadoutConfig.blobs]
        can_fuse = self.embedding == ReadoutConfig.blobs[1] and sizes[0] and sizes[0] == sizes[1]
        return ReadoutConfig() if can_fuse else ReadoutConfig().select_blobs([self.embedding])

    def build_graphs(self, config: VggConfig) -> list[Graph]:
        """Return the deploy net and the other nets for `config`, with Input layers in place of the databases.

        Raises CaffeError if a net does not accept the input size of `config`.
        """
        nets = [self._build_net(net, config) for net in (self.train_net, self.test_net) if net]
        for net in nets:
            inputs = builder.build_input_layer(config.shape.input_size)
            inputs.top[:] = net.layer[0].top
            inputs.input_param.shape[0].dim[0] = batch_size = _get_batch_size(net.layer[0])
            inputs.input_param.shape.add(dim=[batch_size])
            net.layer[0].CopyFrom(inputs)
        with suppress_info_logs(), add_error_location(f"{self.path}, at {config.shape.input_size} pixels"):
            return [Graph(net) for net in (self._build_deploy_net(config), *nets)]

    def _scale_iteration(self, iteration: int, iteration_count: int) -> int:
        """Return `iteration`, of a run of the solver's `max_iter`, for a run of `iteration_count`."""
        return -(-iteration * iteration_count // self.solver.max_iter)

    def _build_solver(self, config: VggConfig) -> pb.SolverParameter:
        schedule, directories = config.schedule, config.directories
        solver = copy.deepcopy(self.solver)
        for name in (*NET_FIELDS, "test_interval", "snapshot_format", "snapshot_after_train", "device_id"):
            solver.ClearField(name)
        solver.train_net = (directories.nets / builder.get_prototxt_name(self.name, "train")).as_posix()
        if self.test_net:
            solver.test_net.append((directories.nets / builder.get_prototxt_name(self.name, "test")).as_posix())
            solver.test_iter.append(schedule.test_iterations)
            solver.test_interval = schedule.test_interval
        solver.max_iter = schedule.iterations
        solver.stepvalue[:] = schedule.drops
        for name in filter(solver.HasField, ("stepsize", "warmup_iter")):
            setattr(solver, name, self._scale_iteration(getattr(solver, name), schedule.iterations))
        speedup = self.solver.max_iter / schedule.iterations
        if solver.lr_policy == "exp":
            solver.gamma **= speedup
        elif solver.lr_policy in ("inv", "sigmoid"):
            solver.gamma *= speedup
        solver.display = min(solver.display or MAX_DISPLAY_INTERVAL, MAX_DISPLAY_INTERVAL)
        solver.snapshot = schedule.snapshot_interval
        solver.snapshot_prefix = (directories.snapshots / self.name).as_posix()
        solver.solver_mode = pb.SolverParameter.GPU
        solver.random_seed = config.seed
        return solver

    def _build_net(self, original: pb.NetParameter, config: VggConfig) -> pb.NetParameter:
        """Return a copy of `original` that reads the databases of `config`, and has its class count."""
        net = copy.deepcopy(original)
        data_layer = net.layer[0]
        is_training = original is self.train_net
        batch_size = _get_batch_size(data_layer) if is_training else config.schedule.test_batch_size
        source = config.directories.data / (builder.TRAIN_LMDB if is_training else builder.VAL_LMDB)
        data_layer.type = "Data"
        data_layer.ClearField("image_data_param")
        data_layer.data_param.CopyFrom(
            pb.DataParameter(source=source.as_posix(), batch_size=batch_size, backend="LMDB")
        )
        data_layer.transform_param.crop_size = config.shape.input_size
        for layer in _find_classifiers(net):
            if output_settings := _get_output_settings(layer):
                output_settings.num_output = config.shape.classes
            if _has_weight_bottom(layer):
                _find_weight_source(net, layer, self.path).parameter_param.shape.dim[:1] = [config.shape.classes]
        for layer in net.layer:
            self._scale_margin_schedule(layer, config.schedule.iterations)
        return net

    def _scale_margin_schedule(self, layer: pb.LayerParameter, iteration_count: int) -> None:
        """Change the margin schedule of `layer`, if it has one, to keep its shape in a run of `iteration_count`."""
        for message, length_field, rate_field in (
            (layer.cosine_margin_param, "ramp", None),
            (layer.margin_inner_product_param, "iteration", "gamma"),
            (layer.label_specific_add_param, "iteration", "bias_gamma"),
        ):
            if length := getattr(message, length_field):
                setattr(message, length_field, self._scale_iteration(length, iteration_count))
            if rate_field and (rate := getattr(message, rate_field)):
                setattr(message, rate_field, rate * self.solver.max_iter / iteration_count)

    def _build_deploy_net(self, config: VggConfig) -> pb.NetParameter:
        source = next(
            net for net in (self.test_net, self.train_net) if net and self.embedding in subnets.list_blobs(net)
        )
        inputs = builder.build_input_layer(config.shape.input_size, source.layer[0].top[0])
        _, *layers = subnets.find_required_layers(source, self.readout.blobs)
        net = pb.NetParameter(name=source.name, layer=[inputs, *layers], state=pb.NetState(phase=pb.TEST))
        for layer in net.layer:
            layer.ClearField("phase")
            if layer.HasField("batch_norm_param"):  # a face's features must not depend on its batch
                layer.batch_norm_param.ClearField("use_global_stats")
        return net

    def _get_preprocessing(self, config: VggConfig) -> Preprocessing:
        transform = self.train_net.layer[0].transform_param
        mean = list(transform.mean_value) or [0.0]
        return replace(config.preprocessing, mean=tuple(mean * 3 if len(mean) == 1 else mean), scale=transform.scale)


def _select_layers(net: pb.NetParameter, path: Path | str) -> pb.NetParameter:
    """Return the layers that the state of `net` includes, without their rules. `path` appears in errors."""
    with add_error_location(path):
        layers = [layer for layer in net.layer if is_included(layer, net.state)]
    sources = [layer for layer in layers if layer.type.endswith("Data") or layer.type == "Input"]
    if sources != layers[:1] or [(layer.type in ("Data", "ImageData"), len(layer.top)) for layer in sources] != [
        (True, 2)
    ]:
        found = [f"{layer.type} with the tops {', '.join(layer.top)}" for layer in sources]
        expected = "one leading Data or ImageData layer with an image top and a label top"
        raise InputError(
            f"{path}: the {pb.Phase.Name(net.state.phase)} net has the inputs {found}; expected {expected}"
        )
    if layers[0].transform_param.HasField("mean_file"):
        raise InputError(f"{path}: mean_file is for one image size; use mean_value, as in 94, 105 and 129")
    if _get_batch_size(layers[0]) < 1:
        raise InputError(f'{path}: layer "{layers[0].name}" has no batch_size; expected a positive one')
    selected = pb.NetParameter(name=net.name, layer=layers, state=pb.NetState(phase=net.state.phase))
    for layer in selected.layer:
        layer.ClearField("include")
        layer.ClearField("exclude")
    return selected


def _get_batch_size(layer: pb.LayerParameter) -> int:
    return (layer.data_param if layer.type == "Data" else layer.image_data_param).batch_size


def _get_output_settings(layer: pb.LayerParameter) -> Any:
    """Return the parameter message of `layer` that has a `num_output` field, or None."""
    return next((value for _, value in layer.ListFields() if hasattr(value, "num_output")), None)


def _has_weight_bottom(layer: pb.LayerParameter) -> bool:
    return layer.type in ("InnerProduct", "InnerDistance") and len(layer.bottom) == 2


def _find_weight_source(net: pb.NetParameter, classifier: pb.LayerParameter, path: Path) -> pb.LayerParameter:
    """Return the Parameter layer of `net` that the second bottom of `classifier` derives from. `path` is for errors."""
    sources = [layer for layer in subnets.find_required_layers(net, classifier.bottom[1:]) if not layer.bottom]
    if (source_types := [layer.type for layer in sources]) != ["Parameter"]:
        raise InputError(
            f'{path}: the class weights of layer "{classifier.name}" derive from the layers {source_types}; '
            "expected one Parameter layer, whose first dim is set to the class count"
        )
    return sources[0]


def _find_classifiers(net: pb.NetParameter) -> list[pb.LayerParameter]:
    """Return the layers of `net` with one output per class, in order.

    For each class loss and accuracy, that is the nearest layer along the first bottoms that has `num_output` or takes
    its weights from a bottom. A layer with `num_output` that reads the labels, such as a centre loss, also counts.
    """
    label = net.layer[0].top[1]
    score_blobs: set[str] = set()
    classifiers = []
    for layer in reversed(net.layer[1:]):
        is_on_path = not score_blobs.isdisjoint(layer.top)
        score_blobs -= set(layer.top)
        if _get_output_settings(layer) is not None or _has_weight_bottom(layer):
            if is_on_path or label in layer.bottom:
                classifiers.append(layer)
        elif is_on_path or (label in layer.bottom and layer.type in CLASS_SCORE_READERS + CLASS_DISTANCE_READERS):
            score_blobs.update(layer.bottom[:1])
    return classifiers[::-1]


def _find_embedding(net: pb.NetParameter, path: Path) -> str:
    """Return fc7 if `net` computes it before a classifier, or else the input of the last one. `path` is for errors."""
    classifiers = _find_classifiers(net)
    if "fc7" in subnets.list_blobs(net) and all("fc7" not in layer.top for layer in classifiers):
        return "fc7"
    if not classifiers:
        raise InputError(f'{path}: the net has neither a classifier nor a blob "fc7"; name its embedding "fc7"')
    return classifiers[-1].bottom[0]
