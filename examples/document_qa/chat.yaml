# Question answering over a folder of documents:
#   scripts/serve examples/document_qa/chat.yaml examples/document_qa/embedder.yaml
handler:
  entry: answer_from_documents.py
  extra_files: [documents]
  custom:
    embedder: embedder
    passages: 1
  vllm_engine_config:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: [assistant]
    max_model_len: 2048
    kv_cache_memory_bytes: 256M
    gpu_memory_utilization: 0.1 # the two models share one device
