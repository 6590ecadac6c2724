"""`tsvllm tune`: finds the fastest settings within latency targets."""
