"""Layer groups of the Siamese nets and the HOG net. All are stock Caffe layers, except the training-time Augment."""

from dataclasses import dataclass
from typing import Any

from caffe.proto import caffe_pb2 as pb
from faceverify.config import Preprocessing
from faceverify.models.builder import NetBuilder
from faceverify.models.siamese_config import BATCH_SIZE, EMBEDDING_SIZE, EncoderShape

HEAD_SIZE = 256
COSINE_SCALE = 7.0  # inverse temperature of the InfoNCE loss
SECOND_BRANCH = "_p"  # suffix of the second branch's layer names, as in Caffe's Siamese example
BRANCHES = ("", SECOND_BRANCH)
# MSRA initialisation gives large initial outputs, and the first updates then cause dead ReLUs in the encoder.
OUTPUT_FILLER = pb.FillerParameter(type="gaussian", std=0.01)
CONTRASTIVE_AUGMENTATION = pb.AugmentParameter(
    shift=0.04, zoom=0.1, stretch=0.05, rotation=10, brightness=0.3, contrast=0.3, tint=0.1, saturation=0.3, erase=0.3
)
_PARAMETER_COUNTS = {"Convolution": 2, "InnerProduct": 2, "BatchNorm": 3, "Scale": 2}


@dataclass(frozen=True)
class SiameseBuilder(NetBuilder):
    """A NetBuilder with the encoder, decoder, pair heads and losses of the Siamese nets."""

    def add_encoder(
        self, top: str, shape: EncoderShape, branch: str = "", *, batch_norm: bool = False, final_relu: bool = True
    ) -> str:
        """Append the encoder of Section II-D, sized by `shape`, to the blob `top`, and return its top blob's name.

        Layer names end in `branch`; parameter names do not, so the branches share their weights. `batch_norm` adds
        BatchNorm layers, and `final_relu` a ReLU after fc7.
        """
        first_layer_index = len(self.net.layer)
        for block, count in enumerate(shape.channel_counts, 1):
            convolution = pb.ConvolutionParameter(
                num_output=count, kernel_size=[3], pad=[1], **self._get_filler_fields()
            )
            fields = {"convolution_param": convolution, "param": self._build_param_specs()}
            for index in (1, 2):
                top = self.add_layer(f"conv{block}_{index}{branch}", "Convolution", [top], None, **fields)
                top = self._add_activation(top, batch_norm)
            pooling = pb.PoolingParameter(pool=pb.PoolingParameter.MAX, kernel_size=2, stride=2)
            top = self.add_layer(f"pool{block}{branch}", "Pooling", [top], pooling_param=pooling)
        top = self._add_activation(self.add_inner_product(f"fc6{branch}", top, shape.fc), batch_norm)
        top = self.add_inner_product(f"fc7{branch}", top, EMBEDDING_SIZE)
        if batch_norm:
            self._add_batch_norm(top)
        for layer in self.net.layer[first_layer_index:]:
            for index in range(_PARAMETER_COUNTS.get(layer.type, 0)):
                param = layer.param[index] if index < len(layer.param) else layer.param.add()
                param.name = f"{layer.name.removesuffix(branch)}_{index}"
        return self.add_relu(top) if final_relu else top

    def _add_batch_norm(self, top: str) -> str:
        batch_norm = pb.BatchNormParameter(moving_average_fraction=0.95)
        frozen_params = [pb.ParamSpec(lr_mult=0, decay_mult=0)] * 3
        return self.add_layer(f"bn_{top}", "BatchNorm", [top], top, batch_norm_param=batch_norm, param=frozen_params)

    def _add_activation(self, top: str, batch_norm: bool) -> str:
        if batch_norm:
            self._add_batch_norm(top)
            self.add_layer(f"scale_{top}", "Scale", [top], top, scale_param=pb.ScaleParameter(bias_term=True))
        return self.add_relu(top)

    def add_decoder(self, top: str, shape: EncoderShape) -> str:
        """Append a decoder, sized by `shape`, to the embedding blob `top`, and return the image blob's name.

        The decoder has three deconvolutions of stride 2.
        """
        channels_1, channels_2, channels_3 = shape.channel_counts
        side = shape.input_size // 8
        top = self.add_relu(self.add_inner_product("decode_fc", top, channels_3 * side * side))
        top = self.add_reshape("decode_map", top, 0, channels_3, side, side)
        for index, output_count in enumerate((channels_2, channels_1, 3), 1):
            fillers = self._get_filler_fields(OUTPUT_FILLER) if index == 3 else self._get_filler_fields()
            settings = pb.ConvolutionParameter(num_output=output_count, kernel_size=[4], stride=[2], pad=[1], **fillers)
            top = self.add_layer(f"decode{index}", "Deconvolution", [top], convolution_param=settings)
            top = top if index == 3 else self.add_relu(top)
        return top

    def add_pair_head(self, embeddings: list[str]) -> str:
        """Append the pair head of Section II-C to the two `embeddings`, and return the name of its logit blob."""
        top = self.add_layer("concat", "Concat", embeddings)
        top = self.add_relu(self.add_inner_product("fc8", top, HEAD_SIZE))
        return self.add_inner_product("fc9", top, 1, OUTPUT_FILLER)

    def add_cosine_head(self, embeddings: list[str]) -> str:
        first_unit, second_unit = map(self.add_l2_normalization, embeddings)
        return self.add_reduction("score", self.add_scale("products", first_unit, second_unit, axis=0), 1)

    def add_classifier_losses(self, logits: str, class_count: int) -> None:
        """Append the losses of the blob `logits`, which has `class_count` classes.

        The training loss is cross-entropy. The test loss, which early stopping monitors, is the top-1% error rate.

        The validation cross-entropy rises while accuracy still improves, and top-1 accuracy is too low to monitor.
        """
        train_only, test_only = ([pb.NetStateRule(phase=phase)] for phase in (pb.TRAIN, pb.TEST))
        self.add_layer("loss", "SoftmaxWithLoss", [logits, "label"], include=train_only)
        top_k = pb.AccuracyParameter(top_k=max(1, class_count // 100))
        accuracy = self.add_layer("accuracy", "Accuracy", [logits, "label"], accuracy_param=top_k, include=test_only)
        complement = pb.PowerParameter(scale=-1, shift=1)
        self.add_layer("error", "Power", [accuracy], power_param=complement, loss_weight=[1], include=test_only)

    def add_contrastive_loss(self, inputs: list[str], shape: EncoderShape, preprocessing: Preprocessing) -> None:
        """Append an encoder of `shape` and the InfoNCE loss (van den Oord, Li and Vinyals, 2018).

        The two `inputs` are encoded as one batch, so that they share BatchNorm's statistics.
        """
        top = self.add_layer("faces", "Concat", inputs, concat_param=pb.ConcatParameter(axis=0))
        self.add_augmentation(top, CONTRASTIVE_AUGMENTATION, preprocessing)
        top = self.add_l2_normalization(self.add_encoder(top, shape, batch_norm=True, final_relu=False))
        halves = pb.SliceParameter(axis=0)
        self.net.layer.add(name="branches", type="Slice", bottom=[top], top=["first", "second"], slice_param=halves)
        top = self.add_reshape("rows", "first", -1, 1, EMBEDDING_SIZE)
        top = self.add_layer("grid", "Tile", [top], tile_param=pb.TileParameter(axis=1, tiles=BATCH_SIZE))
        logits = self.add_reduction("cosines", self.add_scale("products", top, "second", axis=1), 2, coeff=COSINE_SCALE)
        self.add_layer("loss", "SoftmaxWithLoss", [logits, self._add_batch_indices()])

    def _add_batch_indices(self) -> str:
        """Append layers that compute the labels 0 to BATCH_SIZE - 1, and return the name of their top blob.

        They rely on ArgMax ranking equal values in descending index order.

        The labels cannot come from an image list, because multi-GPU training shards its lines.
        """
        shape = pb.DummyDataParameter(shape=[pb.BlobShape(dim=[BATCH_SIZE])])
        zeros = self.add_layer("zeros", "DummyData", [], dummy_data_param=shape)
        ranks = self.add_layer("ranks", "ArgMax", [zeros], argmax_param=pb.ArgMaxParameter(axis=0, top_k=BATCH_SIZE))
        return self.add_layer("places", "Power", [ranks], power_param=pb.PowerParameter(scale=-1, shift=BATCH_SIZE - 1))

    def add_l2_normalization(self, top: str) -> str:
        squares = self.add_reduction(f"{top}_squares", top, 1, operation=pb.ReductionParameter.SUMSQ)
        inverse_root = pb.PowerParameter(power=-0.5, shift=1e-6)
        factor = self.add_layer(f"{top}_factor", "Power", [squares], power_param=inverse_root)
        return self.add_scale(f"{top}_unit", top, factor, axis=0)

    def add_scale(self, name: str, bottom: str, factor: str, axis: int) -> str:
        return self.add_layer(name, "Scale", [bottom, factor], scale_param=pb.ScaleParameter(axis=axis))

    def add_reduction(self, name: str, bottom: str, axis: int, **fields: Any) -> str:
        return self.add_layer(name, "Reduction", [bottom], reduction_param=pb.ReductionParameter(axis=axis, **fields))

    def add_reshape(self, name: str, bottom: str, *shape: int) -> str:
        reshape = pb.ReshapeParameter(shape=pb.BlobShape(dim=shape))
        return self.add_layer(name, "Reshape", [bottom], reshape_param=reshape)
