from tsvllm.worker.pipeline.call import Handle

__all__ = ["Handle"]
