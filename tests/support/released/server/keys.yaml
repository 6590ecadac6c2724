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
  cat:
    sha256: 5795e787197a8a65a17fda17e173c780956c3f601610a3e7c58fcc8b1fd1aa0d
    models:
      - second
    tokens_per_day: 9000
    tokens_per_month: 90000
    expires: '2200-01-01T00:00:00Z'
