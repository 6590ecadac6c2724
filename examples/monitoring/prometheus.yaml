# Make the key with: tsvllm keys add prometheus --keys keys.yaml --role metrics > tsvllm.key
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tsvllm
    scrape_interval: 15s
    authorization: {credentials_file: tsvllm.key}
    static_configs:
      - targets: ["127.0.0.1:8080"]
