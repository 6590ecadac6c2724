# Llama 3 8B, compiled for Rebellions NPUs into rbln_model/Meta-Llama-3-8B-Instruct beside this file.
# Batch size, length and device count were fixed by the compiler, so they are not set here.
minWorkers: 1
maxWorkers: 1
startupTimeout: 1200
asyncCommunication: true
handler:
  extra_files: [rbln_model]
  vllm_engine_config:
    model: Meta-Llama-3-8B-Instruct
    served_model_name: [llama3-8b]
