"""What runs inside TorchServe's worker process."""
