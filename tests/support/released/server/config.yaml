handler:
  format_version: 1
  on_demand: true
  keep_alive_s: 120
  limits: {hold_s: 200}
  vllm_engine_config:
    model: tiny
    served_model_name: [second, alias]
    dtype: float32
    kv_cache_memory_bytes: 256M
    gpu_memory_utilization: 0.05
