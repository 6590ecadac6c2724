"""`tsvllm bench`: measures a server, alone or beside its peers."""
