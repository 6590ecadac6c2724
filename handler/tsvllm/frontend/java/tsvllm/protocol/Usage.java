package tsvllm.protocol;

import java.util.Map;

/** Tokens since the last such message. `protocol.py` explains the fields. */
public final class Usage extends Message {
    public Map<String, long[]> tokens = Map.of();
    public Map<Long, Long> reservations = Map.of();
}
