"""On the PYTHONPATH of the tests' servers, to shorten their import of vLLM."""

import gc
import os
import sys

gc.set_threshold(50_000, 20, 20)
# vLLM imports optional packages whenever they are installed. With None here, they are not.
sys.modules.update(dict.fromkeys(os.environ.get("TSVLLM_TEST_HIDE", "").split()))
