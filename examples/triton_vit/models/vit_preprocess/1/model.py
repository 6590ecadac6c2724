"""From image files to ViT's input, with neither torch nor Transformers."""

import io
import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb
from PIL import Image


class TritonPythonModel:
    def initialize(self, args):
        self.recipe = json.loads(Path(pb.get_model_dir(), "preprocessor_config.json").read_bytes())

    def execute(self, requests):
        return [self.prepare(request) for request in requests]

    def prepare(self, request):
        files = pb.get_input_tensor_by_name(request, "image").as_numpy().ravel()
        try:
            batch = np.stack([self.pixels(file) for file in files])
        except (OSError, Image.DecompressionBombError) as error:
            problem = f"input 'image' is not an image file: {error}"
            return pb.InferenceResponse(error=pb.TritonError(problem, pb.TritonError.INVALID_ARG))
        return pb.InferenceResponse([pb.Tensor("pixel_values", batch)])

    def pixels(self, file):
        recipe = self.recipe
        size = recipe["size"]["width"], recipe["size"]["height"]
        image = Image.open(io.BytesIO(file)).convert("RGB").resize(size, recipe["resample"])
        scaled = np.asarray(image) * recipe["rescale_factor"]
        normal = (scaled - recipe["image_mean"]) / recipe["image_std"]
        return np.ascontiguousarray(normal.transpose(2, 0, 1), np.float32)
