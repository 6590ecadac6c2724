minWorkers: 1
startupTimeout: 900
handler:
  format_version: 1
  model_path: tiny
  entry: hooks.py
  access_log: yes
  fast_path: true
  custom: {team: blue}
  limits: {max_in_flight: 7, engine_stall_s: 250, engine-retries: "2"}
  vllm_engine_config:
    served_model_name: old
    dtype: float32
    kv-cache-memory-bytes: 268435456
    gpu_memory_utilization: 0.05
