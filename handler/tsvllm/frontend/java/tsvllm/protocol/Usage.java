package tsvllm.protocol;

import java.util.Map;

/** Tokens since the last such message. */
public final class Usage extends Message {
    /** For each key's name: prompt, cached and output tokens, and finished requests. */
    public Map<String, long[]> tokens = Map.of();
}
