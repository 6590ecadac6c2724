package tsvllm.protocol;

import com.google.gson.JsonObject;
import java.util.List;
import java.util.Map;

/** Tokens and ended requests since the last such message. `protocol.py` explains the fields. */
public final class Usage extends Message {
    public Map<String, long[]> tokens = Map.of();
    public Map<Long, Long> reservations = Map.of();
    public List<JsonObject> rows = List.of();
}
