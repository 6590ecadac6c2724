handler:
  vllm_engine_config:
    model: sentence-transformers/all-MiniLM-L6-v2
    served_model_name: [embedder]
    kv_cache_memory_bytes: 16M
    gpu_memory_utilization: 0.1
