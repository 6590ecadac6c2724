# Llama 3 8B on one GPU of 24 GB or more. The model is gated: accept its licence and set HF_TOKEN,
# or put its folder beside this file under the same name.
minWorkers: 1
maxWorkers: 1
startupTimeout: 1200
asyncCommunication: true
handler:
  vllm_engine_config:
    model: meta-llama/Meta-Llama-3-8B-Instruct
    served_model_name: [llama3-8b]
    max_model_len: 8192
    max_num_seqs: 256 # `tsvllm tune` finds the best for your latency targets
    gpu_memory_utilization: 0.9
