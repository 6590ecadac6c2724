"""The file to give to `torch-model-archiver --handler`."""

try:
    from tsvllm import OpenAIHandler
except ImportError as error:
    # TorchServe answers an ImportError by trying a built-in handler, which buries the cause.
    raise RuntimeError(f"tsvllm is not usable in TorchServe's Python: {error}") from error


class Handler(OpenAIHandler):
    """Serves the model that the YAML names. Override the hooks that you need here."""
