# The team's server.
format_version: 1
server: {keys: keys.yaml, max_loaded: 1, batch_quota_gb: 2}
models:
  - config.yaml
