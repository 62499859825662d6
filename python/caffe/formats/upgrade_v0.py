"""Upgrading the V0 layer format of 2013 to the V1 format."""

from collections.abc import Sequence

from caffe.errors import CaffeError
from caffe.proto import caffe_pb2 as pb

# The V0 types whose V1 name is not their upper-case form.
_RENAMED_TYPES = {"conv": "CONVOLUTION", "images": "IMAGE_DATA", "innerproduct": "INNER_PRODUCT", "pool": "POOLING"}
_RENAMED_FIELDS = {
    "batchsize": "batch_size", "biasterm": "bias_term", "cropsize": "crop_size", "kernelsize": "kernel_size",
    "meanfile": "mean_file", "shuffle_images": "shuffle",
}  # fmt: skip
_COMMON_FIELDS = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")
_TRANSFORM_FIELDS = ("scale", "meanfile", "cropsize", "mirror")


def upgrade_v0_layers(layers: Sequence[pb.V1LayerParameter]) -> list[pb.V1LayerParameter]:
    """Return `layers` in the V1 format. A "padding" layer becomes the `pad` of the layers that read its top."""
    upgraded_layers = []
    padding_by_top: dict[str, pb.V1LayerParameter] = {}
    for layer in layers:
        paddings = [padding_by_top[name] for name in layer.bottom if name in padding_by_top]
        for name in layer.top:
            padding_by_top.pop(name, None)
        if paddings:
            _absorb_padding(layer, paddings[0])
        if layer.layer.type == "padding":
            padding_by_top.update(dict.fromkeys(layer.top, layer))
        else:
            upgraded_layers.append(_upgrade_layer(layer) if layer.HasField("layer") else layer)
    return upgraded_layers


def _absorb_padding(layer: pb.V1LayerParameter, padding: pb.V1LayerParameter) -> None:
    if layer.layer.type not in ("conv", "pool") or not len(layer.bottom) == len(padding.bottom) == 1:
        raise CaffeError(
            f'the padding layer "{padding.layer.name}" feeds the "{layer.layer.type}" layer "{layer.layer.name}"; '
            'expected a "conv" or "pool" layer, and one bottom in each'
        )
    layer.layer.pad = padding.layer.pad
    layer.bottom[0] = padding.bottom[0]


def _upgrade_layer(connection: pb.V1LayerParameter) -> pb.V1LayerParameter:
    fields = {field.name: value for field, value in connection.layer.ListFields()}
    v0_type = fields.pop("type", "")
    location = f'the V0 layer "{connection.layer.name}"'
    v1_type = _RENAMED_TYPES.get(v0_type, v0_type.upper())
    if v1_type not in pb.V1LayerParameter.LayerType.keys():  # noqa: SIM118 (not a dict)
        raise CaffeError(f'{location} has the unknown type "{v0_type}"')
    common_fields = {name: fields.pop(name) for name in _COMMON_FIELDS if name in fields}
    layer = pb.V1LayerParameter(type=v1_type, bottom=connection.bottom, top=connection.top, **common_fields)
    for v0_name, value in fields.items():
        settings_field = "transform_param" if v0_name in _TRANSFORM_FIELDS else f"{v1_type.lower()}_param"
        settings = getattr(layer, settings_field, None)
        name = _RENAMED_FIELDS.get(v0_name, v0_name.removeprefix("det_"))
        if settings is None or name not in settings.DESCRIPTOR.fields_by_name:
            raise CaffeError(f'{location} has the field {v0_name}, which type "{v0_type}" does not use; remove it')
        is_repeated = settings.DESCRIPTOR.fields_by_name[name].is_repeated
        settings.MergeFrom(type(settings)(**{name: [value] if is_repeated else value}))
    return layer
