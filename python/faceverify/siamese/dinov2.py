"""Initial embeddings from DINOv2 (Oquab et al., 2023), a self-supervised model."""

from collections.abc import Sequence
from contextlib import closing
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

from caffe.system.float32 import use_ieee_float32
from caffe.system.optional_libraries import is_installed, require_libraries
from caffe.system.parallel import map_in_threads
from caffe.system.runtime import PRECISIONS, resolve_device, resolve_precision
from faceverify.models.siamese_config import DINOV2_MODEL_ID, LARGE_CROP_SIZE
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.siamese.face_store import ImageEntry

REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
TOKEN_SIZE = 384
# With these gains the two blocks have similar variances, and the class token a much smaller one.
TOKEN_GAIN = 0.25
BLOCK_GAINS = {6: 1.5, 12: 1.0}
PATCH_GRID = (8, 8)
FACE_COLUMNS = slice(2, 6)
BATCH_SIZE = 32
IMAGENET_MEAN = (0.485, 0.456, 0.406)  # RGB
IMAGENET_STD = (0.229, 0.224, 0.225)


def is_model_cached() -> bool:
    """Return whether the model can be loaded without a download."""
    if not is_installed("transformers"):
        return False
    from huggingface_hub import try_to_load_from_cache  # type: ignore[import-not-found, unused-ignore]

    names = ("config.json", "model.safetensors")
    return all(isinstance(try_to_load_from_cache(DINOV2_MODEL_ID, name, revision=REVISION), str) for name in names)


class Dinov2Encoder:
    """The pinned DINOv2 model on device `gpu`. It is read from the local cache unless `download` is true."""

    def __init__(self, gpu: int | None, *, download: bool) -> None:
        require_libraries(DINOV2_MODEL_ID, "transformers")
        from transformers import AutoModel

        self.device = resolve_device(gpu)
        self.dtype = PRECISIONS[resolve_precision("auto", self.device)]
        model = AutoModel.from_pretrained(DINOV2_MODEL_ID, revision=REVISION, local_files_only=not download)
        self.model = model.to(self.device, self.dtype).eval()

    def __call__(self, entries: Sequence[ImageEntry], cropper: FaceCropper) -> np.ndarray:
        """Return a float16 vector for each of `entries`, whose faces are cropped by `cropper`.

        A vector is the class token, followed by the row means of the patch tokens of two transformer blocks.
        """
        cropper = cropper.with_stored_size(LARGE_CROP_SIZE)
        batches = list(batched(entries, BATCH_SIZE, strict=False))

        def crop_batch(batch: Sequence[ImageEntry]) -> np.ndarray:
            return np.stack([entry.crop_face(cropper) for entry in batch])

        with closing(map_in_threads(crop_batch, batches, buffer_size=8)) as crops:
            progress = tqdm(crops, DINOV2_MODEL_ID, len(batches), leave=False, unit="batch", disable=None)
            return np.concatenate([self._embed_batch(batch) for batch in progress])

    @torch.inference_mode()
    def _embed_batch(self, faces: np.ndarray) -> np.ndarray:
        mean, std = (torch.tensor(values, device=self.device) for values in (IMAGENET_MEAN, IMAGENET_STD))
        pixels = (torch.from_numpy(faces).to(self.device).flip(3) / 255 - mean) / std
        with use_ieee_float32(self.device):
            output = self.model(pixels.permute(0, 3, 1, 2).to(self.dtype), output_hidden_states=True)
        features = [TOKEN_GAIN * output.pooler_output]
        for block, gain in BLOCK_GAINS.items():
            patches = F.layer_norm(output.hidden_states[block][:, 1:], (TOKEN_SIZE,)).unflatten(1, PATCH_GRID)
            features.append(gain * patches[:, :, FACE_COLUMNS].mean(2).flatten(1))
        return torch.cat(features, 1).half().cpu().numpy()
