"""Measures servers: `tsvllm bench` and `tsvllm tune`."""
