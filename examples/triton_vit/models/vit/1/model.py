"""From image files to logits, with Transformers."""

import io

import triton_python_backend_utils as pb
from PIL import Image

MODEL = "google/vit-base-patch16-224"


class TritonPythonModel:
    def initialize(self, args):
        from transformers import AutoModelForImageClassification, ViTImageProcessorPil

        self.processor = ViTImageProcessorPil.from_pretrained(MODEL)
        self.model = AutoModelForImageClassification.from_pretrained(MODEL).requires_grad_(False)

    def execute(self, requests):
        return [self.classify(request) for request in requests]

    def classify(self, request):
        files = pb.get_input_tensor_by_name(request, "image").as_numpy().ravel()
        try:
            images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        except (OSError, Image.DecompressionBombError) as error:
            problem = f"input 'image' is not an image file: {error}"
            return pb.InferenceResponse(error=pb.TritonError(problem, pb.TritonError.INVALID_ARG))
        logits = self.model(**self.processor(images, return_tensors="pt")).logits
        return pb.InferenceResponse([pb.Tensor("logits", logits.numpy())])

    def finalize(self):
        del self.model
