"""Everything that touches Triton's Python API: tensors, errors and the model's folder."""

import json
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from tsvllm.config import Config, load_config
from tsvllm.engine.generation.request import Values
from tsvllm.errors import RequestError
from tsvllm.triton.protocol.tensors import SETTINGS_FILE, Tensor

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
CANCELLED = 499
_DTYPES = {"STRING": object, "FP32": np.float32, "INT32": np.int32, "UINT32": np.uint32}


def settings(args: Mapping[str, str]) -> Config:
    """Loads the YAML of the model that Triton is starting. An ensemble's steps share one."""
    parameters = json.loads(args["model_config"])["parameters"]
    relative = parameters["SETTINGS"]["string_value"] if "SETTINGS" in parameters else SETTINGS_FILE
    return load_config((Path(pb.get_model_dir()) / relative).resolve())


def read_inputs(request: Any) -> Values:
    values: Values = {}
    for tensor in request.inputs():
        try:
            values[tensor.name()] = [
                item.decode() if isinstance(item, bytes) else item
                for item in tensor.as_numpy().ravel().tolist()
            ]
        except UnicodeError:
            raise RequestError(f"input '{tensor.name()}' is not valid UTF-8 text") from None
    return values


def read_parameters(request: Any) -> dict[str, Any]:
    try:
        return json.loads(request.parameters())
    except ValueError:
        raise RequestError(
            "Triton could not pass on the request's parameters; use 'sampling_parameters'"
        ) from None


def response(values: Values, outputs: Iterable[Tensor]) -> Any:
    tensors = []
    for output in outputs:
        if output.name in values:
            items = [x.encode() if isinstance(x, str) else x for x in values[output.name]]
            tensors.append(pb.Tensor(output.name, np.array(items, _DTYPES[output.kind])))
    return pb.InferenceResponse(tensors)


def error_for_client(error: Exception) -> RequestError:
    """The cause of an unexpected error goes to the log alone."""
    if isinstance(error, RequestError):
        return error
    pb.Logger.log_error("".join(traceback.format_exception(error)))
    return RequestError("internal error; Triton's log has the cause", 500)


def error_response(error: Exception) -> Any:
    error = error_for_client(error)
    if error.status == 504:  # its client may have left, and then nobody would learn of it
        pb.Logger.log_warn(f"A request was ended: {error}")
    codes = pb.TritonError
    special = {429: codes.UNAVAILABLE, 503: codes.UNAVAILABLE, CANCELLED: codes.CANCELLED}
    usual = codes.INVALID_ARG if error.status < 500 else codes.INTERNAL
    return pb.InferenceResponse(error=pb.TritonError(str(error), special.get(error.status, usual)))
