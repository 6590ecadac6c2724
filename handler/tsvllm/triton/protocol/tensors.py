"""The inputs and outputs of Triton's vLLM backend, which our server and our exports share."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    many: bool = False
    optional: bool = False

    @property
    def dims(self) -> list[int]:
        return [-1 if self.many else 1]

    def metadata(self) -> dict[str, Any]:
        datatype = "BYTES" if self.kind == "STRING" else self.kind
        return {"name": self.name, "datatype": datatype, "shape": self.dims}

    def config(self) -> dict[str, Any]:
        entry = {"name": self.name, "data_type": f"TYPE_{self.kind}", "dims": self.dims}
        return entry | ({"optional": True} if self.optional else {})


TEXT_OUTPUT = Tensor("text_output", "STRING", many=True)
# Each is sent only if the request sets return_NAME.
EXTRAS = (
    Tensor("finish_reason", "STRING", many=True),
    Tensor("cumulative_logprob", "FP32", many=True),
    Tensor("logprobs", "STRING", many=True),
    Tensor("num_input_tokens", "UINT32"),
    Tensor("num_output_tokens", "UINT32", many=True),
)
OUTPUTS = (TEXT_OUTPUT, *EXTRAS)

TEXT_INPUT = Tensor("text_input", "STRING", optional=True)
# Our one addition: a chat, as JSON, in place of text_input.
MESSAGES = Tensor("messages", "STRING", optional=True)
INPUTS = (
    TEXT_INPUT,
    MESSAGES,
    Tensor("image", "STRING", many=True, optional=True),
    Tensor("stream", "BOOL", optional=True),
    Tensor("sampling_parameters", "STRING", optional=True),
    Tensor("exclude_input_in_output", "BOOL", optional=True),
    *(Tensor(f"return_{extra.name}", "BOOL", optional=True) for extra in EXTRAS),
)

# Between the steps of an ensemble.
INPUT_IDS = Tensor("input_ids", "INT32", many=True)
OUTPUT_IDS = Tensor("output_ids", "INT32", many=True)
PROGRESS = Tensor("progress", "STRING")
# A parameter of the steps, which says that `progress` may hold a probe for cancellation.
PROBES = "CANCELLATION_PROBES"

# Our YAML, in an exported model's version folder.
SETTINGS_FILE = "model_config.yaml"


def model_config(
    name: str,
    inputs: tuple[Tensor, ...] = INPUTS,
    outputs: tuple[Tensor, ...] = OUTPUTS,
    is_decoupled: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """A Triton ModelConfig, in the form that its JSON has.

    A decoupled model may send any number of replies to one request.
    """
    return {
        "name": name,
        **settings,
        **({"model_transaction_policy": {"decoupled": True}} if is_decoupled else {}),
        "max_batch_size": 0,
        "input": [tensor.config() for tensor in inputs],
        "output": [tensor.config() for tensor in outputs],
    }
