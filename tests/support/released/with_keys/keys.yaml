# API keys for `tsvllm serve --keys`. A running server follows changes to this file.
format_version: 1
keys:
  ann:
    sha256: 49915e0d7d4b402e3017d010bc1c0e83cac6c797d6c16e66340fe3268693a6a1
    role: admin
  bob:
    sha256: 81b637d8fcd2c6da6359e6963113a1170de795e4b725b84d1e0b4cfd9ec58ce9
    models:
    - second
    max_in_flight: 2
    tokens_per_minute: 5000
    weight: 2.0
