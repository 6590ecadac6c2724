asyncCommunication: true
minWorkers: 1
startupTimeout: 900
maxWorkers: 1
maxRetryTimeoutInSec: 2700
handler:
  format_version: 1
  vllm_engine_config:
    served_model_name:
    - old
    dtype: float32
    kv_cache_memory_bytes: 268435456
    gpu_memory_utilization: 0.05
    model: files/model/tiny
  limits:
    max_in_flight: 7
    engine_stall_s: 250.0
    engine_retries: 2
  access_log: true
  custom:
    team: blue
