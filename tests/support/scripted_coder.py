"""A logits processor that makes any model with Qwen3's chat template act as a coding model.

It thinks, and runs `./step` with the agent's shell tool until that prints FINISHED. It then
answers. An agent that asks for a summary gets one.
"""

import json

from tokenizers import Tokenizer
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

# Each agent's shell tool, with the name of its argument.
SHELLS = {"exec_command": "cmd", "bash": "command", "Bash": "command"}
ASKS_FOR_SUMMARY = ("CONTEXT CHECKPOINT COMPACTION", "create a detailed summary")


def reply_to(prompt):
    last_turn = prompt.rpartition("<|im_start|>user")[2]
    shell = next((name for name in SHELLS if f'"name": "{name}"' in prompt), None)
    if shell is None or any(words in last_turn for words in ASKS_FOR_SUMMARY):
        text = "Some steps have run."
    elif "FINISHED" in last_turn:
        text = "All done."
    else:
        call = {"name": shell, "arguments": {SHELLS[shell]: "./step"}}
        text = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    thought = "<think>\nPondering.\n</think>\n\n" * (not prompt.endswith("</think>\n\n"))
    return f"{thought}{text}<|im_end|>"


class Coder(AdapterLogitsProcessor):
    def __init__(self, vllm_config, *rest):
        super().__init__(vllm_config, *rest)
        self.tokenizer = Tokenizer.from_file(f"{vllm_config.model_config.model}/tokenizer.json")

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        script = []

        def say_next(prompt_ids, said, logits):
            if not script:
                prompt = self.tokenizer.decode(prompt_ids, skip_special_tokens=False)
                script.extend(self.tokenizer.encode(reply_to(prompt)).ids)
            if len(said) < len(script):
                logits[script[len(said)]] += 1000
            return logits

        return say_next
