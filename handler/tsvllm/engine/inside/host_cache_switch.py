"""Keeps vLLM's host cache out of the scheduler's way until conversations outgrow the device.

Its bookkeeping can take several times as long as all the rest of a step's scheduling.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Set for an engine whose host cache was our idea. One that the user asked for is always in use.
ONLY_WHEN_NEEDED = "TSVLLM_HOST_CACHE_WHEN_NEEDED"
_UNUSED_S = 600


class HostCacheSwitch:
    def __init__(self, scheduler: Any, has_host_cache: bool) -> None:
        self._scheduler = scheduler
        self._is_optional = has_host_cache and ONLY_WHEN_NEEDED in os.environ
        self.is_bypassed = self._is_optional
        self._used_at = -math.inf

    @contextmanager
    def bypassing(self) -> Iterator[None]:
        """While it is bypassed, vLLM's scheduler sees no connector within the block."""
        scheduler = self._scheduler
        connector = scheduler.connector
        scheduler.connector = None if self.is_bypassed else connector
        try:
            yield
        finally:
            scheduler.connector = connector

    def note_step(self, output: Any, now: float) -> None:
        if self.is_bypassed:  # the model's side of the connector expects orders with every step
            nothing = type(output).make_empty()
            output.kv_connector_metadata = self._scheduler.connector.build_connector_meta(nothing)
        elif self._is_optional and output.kv_connector_metadata.load_jobs:
            self._used_at = now

    def start_using(self, now: float) -> None:
        """The connector must see each request start. They start again from the device's cache."""
        scheduler = self._scheduler
        self.is_bypassed, self._used_at = False, now
        while scheduler.running:
            scheduler._preempt_request(scheduler.running.pop(), now)
        for request in scheduler.requests.values():
            if not request.is_finished():
                scheduler.connector.on_new_request(request)

    def bypass_if_unused(self, now: float) -> None:
        is_unused = self._is_optional and now - self._used_at > _UNUSED_S
        if is_unused and not (self.is_bypassed or self._scheduler.has_requests()):
            self.is_bypassed = True
