"""Runs model.onnx where Triton has no ONNX backend."""

from pathlib import Path

import onnxruntime
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.session = onnxruntime.InferenceSession(Path(pb.get_model_dir(), "model.onnx"))

    def execute(self, requests):
        return [self.run(request) for request in requests]

    def run(self, request):
        pixels = pb.get_input_tensor_by_name(request, "pixel_values").as_numpy()
        (logits,) = self.session.run(["logits"], {"pixel_values": pixels})
        return pb.InferenceResponse([pb.Tensor("logits", logits)])
