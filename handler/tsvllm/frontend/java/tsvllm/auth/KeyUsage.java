package tsvllm.auth;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import tsvllm.http.MetricsPage;

/** Tokens by key and model, since the server started. */
public final class KeyUsage {
    private static final List<String> KINDS = List.of("prompt", "cached", "output");
    private static final Map<String, Map<String, long[]>> BY_KEY = new TreeMap<>();

    private KeyUsage() {}

    /** For each entry of a worker's usage message. The cached tokens are part of the prompt's. */
    public static synchronized void add(
            String model, String key, long prompt, long cached, long output) {
        if (key.isEmpty()) {
            return;
        }
        Map<String, long[]> byModel = BY_KEY.computeIfAbsent(key, any -> new TreeMap<>());
        long[] tokens = byModel.computeIfAbsent(model, any -> new long[KINDS.size()]);
        tokens[0] += prompt;
        tokens[1] += cached;
        tokens[2] += output;
        Allowance.of(key).spend(prompt + output);
    }

    /** One object for each key and model, with `key`, `model`, `prompt`, `cached` and `output`. */
    public static synchronized JsonArray json() {
        JsonArray rows = new JsonArray();
        for (String key : BY_KEY.keySet()) {
            BY_KEY.get(key).forEach((model, tokens) -> {
                JsonObject row = new JsonObject();
                row.addProperty("key", key);
                row.addProperty("model", model);
                KINDS.forEach(kind -> row.addProperty(kind, tokens[KINDS.indexOf(kind)]));
                rows.add(row);
            });
        }
        return rows;
    }

    public static void addTo(MetricsPage page) {
        page.family("tsvllm_key_tokens_total", "counter", "Tokens by API key and model.");
        for (JsonElement each : json()) {
            JsonObject row = each.getAsJsonObject();
            String key = row.get("key").getAsString();
            String model = row.get("model").getAsString();
            for (String kind : KINDS) {
                page.sample(
                        row.get(kind).getAsLong(), "key", key, "model_name", model, "kind", kind);
            }
        }
    }
}
