"""API keys. Past the command line they travel only as digests, so no log or child can leak one."""

import hashlib
import hmac
import os
import re
from collections.abc import Iterable, Mapping

KEYS_VARIABLE = "VLLM_API_KEY"
DIGESTS_VARIABLE = "TSVLLM_KEY_DIGESTS"
NAMED_PREFIX = "tsv-"  # of each key that `tsvllm keys add` makes
# The plugin gives the keys from VLLM_API_KEY and --api-key such names. They are one team.
FIXED_NAME = re.compile(r"api-key-\d+")
FIXED_TEAM = "api-keys"


def listed(variable: str) -> list[str]:
    return [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]


def digest(key: str, encoding: str = "utf-8") -> str:
    return hashlib.sha256(key.strip().encode(encoding, "replace")).hexdigest()


def digests_from_environment() -> list[str]:
    return [*map(digest, listed(KEYS_VARIABLE)), *listed(DIGESTS_VARIABLE)]


def admits(digests: Iterable[str], headers: Mapping[str, str]) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    # The front end reads a header's bytes as Latin-1.
    return any(
        hmac.compare_digest(known, digest(key, "latin-1")) for known in digests for key in given
    )
