# A small chat model that runs on any machine, with or without a GPU.
# Top-level keys are TorchServe's; docs/configuration.md lists them all.
minWorkers: 1
maxWorkers: 1
startupTimeout: 1200
asyncCommunication: true
handler:
  vllm_engine_config: # any option of `vllm serve`
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name:
      - smollm2
    max_model_len: 4096
