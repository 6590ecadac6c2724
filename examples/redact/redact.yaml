handler:
  entry: redact.py
  custom:
    word: Paris
  vllm_engine_config:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: smollm2
    max_model_len: 4096
