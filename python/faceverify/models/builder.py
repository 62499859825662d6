"""Building and formatting prototxts: the parts that all architectures share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from caffe.proto import caffe_pb2 as pb
from faceverify.config import PREPROCESSING_DIRECTIVE, READOUT_DIRECTIVE, Preprocessing, ReadoutConfig
from faceverify.models.schedule import Schedule

TRAIN_LMDB, VAL_LMDB = "train_lmdb", "val_lmdb"
HIDDEN_FILLER = pb.FillerParameter(type="msra")


@dataclass(frozen=True)
class TrainingDirectories:
    """The directories that generated prototxts refer to. The defaults are relative to the repository's root."""

    nets: Path = Path("prototxt")
    data: Path = Path("data")
    snapshots: Path = Path("snapshots")


def get_prototxt_name(architecture: str, role: str) -> str:
    return f"{architecture}_{role}.prototxt"


def format_prototxt(message: Message, directives: str = "") -> str:
    """Return `message` in text format, after a header comment and the comment lines `directives`."""
    body = text_format.MessageToString(message, as_utf8=True)
    return f"# Written by faceverify's net generator (make_nets, prepare_data).\n{directives}{body}"


def format_solver_directives(schedule: Schedule) -> str:
    sampling_line = "# sampling: random\n" if schedule.draws_at_random else ""
    return f"# precision: auto\n{sampling_line}"


def format_deploy_directives(preprocessing: Preprocessing, readout: ReadoutConfig | None = None) -> str:
    readout_line = f"# {READOUT_DIRECTIVE}: {readout.to_json()}\n" if readout else ""
    return f"# {PREPROCESSING_DIRECTIVE}: {preprocessing.to_json()}\n{readout_line}"


def build_solver(
    architecture: str, schedule: Schedule, directories: TrainingDirectories, seed: int, **fields: Any
) -> pb.SolverParameter:
    """Return a GPU solver for the train_val net of `architecture`, with the additional SolverParameter `fields`.

    `schedule` sets the iteration counts and intervals, `directories` the paths, and `seed` the random seed.
    """
    return pb.SolverParameter(
        net=(directories.nets / get_prototxt_name(architecture, "train_val")).as_posix(),
        test_iter=[schedule.test_iterations],
        test_interval=schedule.test_interval,
        test_initialization=False,
        momentum=0.9,
        max_iter=schedule.iterations,
        snapshot=schedule.snapshot_interval,
        snapshot_prefix=(directories.snapshots / architecture).as_posix(),
        solver_mode=pb.SolverParameter.GPU,
        random_seed=seed,
        **fields,
    )


def build_input_layer(input_size: int, name: str = "data") -> pb.LayerParameter:
    settings = pb.InputParameter(shape=[pb.BlobShape(dim=[1, 3, input_size, input_size])])
    return pb.LayerParameter(name=name, type="Input", top=[name], input_param=settings)


def build_data_layers(
    directories: TrainingDirectories, schedule: Schedule, crop_size: int, preprocessing: Preprocessing
) -> list[pb.LayerParameter]:
    """Return the `Data` layers of the TRAIN and TEST phases, which read the LMDBs in `directories.data`.

    They crop to `crop_size` pixels, with the batch sizes of `schedule` and the mean and scale of `preprocessing`.
    """
    layers = []
    sources = {pb.TRAIN: (TRAIN_LMDB, schedule.batch_size), pb.TEST: (VAL_LMDB, schedule.test_batch_size)}
    for phase, (database, batch_size) in sources.items():
        transform = pb.TransformationParameter(
            crop_size=crop_size, mean_value=preprocessing.mean, scale=preprocessing.scale
        )
        transform.mirror = phase == pb.TRAIN
        settings = pb.DataParameter(
            source=(directories.data / database).as_posix(), batch_size=batch_size, backend="LMDB"
        )
        layer = pb.LayerParameter(name="data", type="Data", transform_param=transform, data_param=settings)
        layer.top.extend(["data", "label"])
        layer.include.add(phase=phase)
        layers.append(layer)
    return layers


@dataclass(frozen=True)
class NetBuilder:
    """A builder whose methods append layers to `net` and return the name of the top blob.

    Weight fillers and learning-rate multipliers are set only if `is_training` is true.
    """

    net: pb.NetParameter
    is_training: bool

    def add_layer(
        self, name: str, layer_type: str, bottoms: Sequence[str], top: str | None = None, **fields: Any
    ) -> str:
        """Append the layer `name` of `layer_type`, with `bottoms` and the LayerParameter `fields`.

        Return the name of its top blob: `top`, which defaults to `name`.
        """
        return self.net.layer.add(name=name, type=layer_type, bottom=bottoms, top=[top or name], **fields).top[0]

    def add_convolution(self, suffix: str, bottom: str, channel_count: int, stride: int = 1) -> str:
        """Append a padded 3x3 convolution of `bottom` and a ReLU, and return the name of the top blob.

        The layer names end in `suffix`. The convolution has `channel_count` output channels and the given `stride`.
        """
        settings = pb.ConvolutionParameter(
            num_output=channel_count, kernel_size=[3], pad=[1], **self._get_filler_fields()
        )
        settings.stride[:] = [stride] if stride > 1 else []
        specs = self._build_param_specs()
        top = self.add_layer(f"conv{suffix}", "Convolution", [bottom], convolution_param=settings, param=specs)
        return self.add_layer(f"relu{suffix}", "ReLU", [top], top)

    def add_inner_product(
        self, name: str, bottom: str, output_size: int, filler: pb.FillerParameter = HIDDEN_FILLER
    ) -> str:
        settings = pb.InnerProductParameter(num_output=output_size, **self._get_filler_fields(filler))
        specs = self._build_param_specs()
        return self.add_layer(name, "InnerProduct", [bottom], inner_product_param=settings, param=specs)

    def add_relu(self, top: str) -> str:
        return self.add_layer(f"relu_{top}", "ReLU", [top], top)

    def add_augmentation(self, top: str, settings: pb.AugmentParameter, preprocessing: Preprocessing) -> str:
        """Append an in-place TRAIN-phase `Augment` layer with `settings` on the blob `top`, and return `top`.

        `preprocessing` determines the value of a black pixel.
        """
        rules = [pb.NetStateRule(phase=pb.TRAIN)]
        self.add_layer("augment", "Augment", [top], top, augment_param=settings, include=rules)
        self.net.layer[-1].augment_param.black.extend(-mean * preprocessing.scale for mean in preprocessing.mean)
        return top

    def add_classification_loss(self, scores: str) -> None:
        """Append the test accuracy and the softmax loss of the class scores `scores`."""
        self.add_layer("accuracy", "Accuracy", [scores, "label"], include=[pb.NetStateRule(phase=pb.TEST)])
        self.add_layer("loss", "SoftmaxWithLoss", [scores, "label"])

    def _get_filler_fields(self, filler: pb.FillerParameter = HIDDEN_FILLER) -> dict[str, Any]:
        return {"weight_filler": filler} if self.is_training else {}

    def _build_param_specs(self) -> list[pb.ParamSpec]:
        """Return the ParamSpecs of a layer's weights and biases, or an empty list for a deploy net.

        By Caffe's convention, biases have twice the weights' learning rate and no weight decay.
        """
        specs = [pb.ParamSpec(lr_mult=1, decay_mult=1), pb.ParamSpec(lr_mult=2, decay_mult=0)]
        return specs if self.is_training else []
