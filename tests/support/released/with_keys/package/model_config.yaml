asyncCommunication: true
minWorkers: 1
startupTimeout: 1200
maxWorkers: 1
maxRetryTimeoutInSec: 7200
handler:
  format_version: 1
  vllm_engine_config:
    model: files/0/tiny
    served_model_name:
    - second
    - alias
    dtype: float32
    kv_cache_memory_bytes: 256M
    gpu_memory_utilization: 0.05
  limits:
    hold_s: 200.0
  on_demand: true
  keep_alive_s: 120.0
