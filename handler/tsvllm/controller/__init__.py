"""The one owner of what a server runs. `tsvllm serve` is this process."""
