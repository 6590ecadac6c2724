package tsvllm.http;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.google.gson.JsonPrimitive;
import io.netty.handler.codec.http.HttpResponseStatus;
import java.io.InputStreamReader;
import java.util.HashMap;
import java.util.Map;
import java.util.regex.Pattern;

/** An error that the front end gives by itself. `reason` labels it in the metrics. */
public final class Refusal extends Exception {
    public static final String SPENT_BUDGET = "key_budget";

    private static final long serialVersionUID = 1;
    private static final Pattern TRITON =
            Pattern.compile("/v2(/health/.*|/models/.*(?<!/infer|/explain))?");
    private static final Pattern ANTHROPIC =
            Pattern.compile(".*/messages(/count_tokens|/batches.*)?/?");
    /** The names of errors by their status, from the file that `errors.py` reads too. */
    private static final JsonObject TYPES =
            JsonParser
                    .parseReader(new InputStreamReader(
                            Refusal.class.getResourceAsStream("/tsvllm/error_types.json"), UTF_8))
                    .getAsJsonObject();

    public final int status;
    public final String reason;
    final transient Map<String, String> headers = new HashMap<>();

    public Refusal(int status, String reason, String message) {
        super(message, null, false, false);
        this.status = status;
        this.reason = reason;
        if (status == 503 || status == 429) {
            headers.put("retry-after", "5");
        } else if (status == 401) {
            headers.put("www-authenticate", "Bearer");
        }
    }

    public static Refusal workerDied() {
        return new Refusal(503, "worker_died", "The model's worker stopped during this request.");
    }

    public static Refusal noModels() {
        return new Refusal(503, "not_ready", "No tsvllm model is loaded yet.");
    }

    public static Refusal draining() {
        return new Refusal(503, "draining", "The server is shutting down.");
    }

    public static Refusal cutByShutdown() {
        return new Refusal(503, "draining", "The server shut down before this request finished.");
    }

    /** Adds a header to the reply. */
    public Refusal with(String header, Object value) {
        headers.put(header, String.valueOf(value));
        return this;
    }

    /** In Triton's and Anthropic's shapes on their routes, and OpenAI's on all others. */
    public String json(String path) {
        JsonObject body = new JsonObject();
        if (TRITON.matcher(path).matches()) {
            body.addProperty("error", getMessage());
            return body.toString();
        }
        JsonObject error = new JsonObject();
        error.addProperty("message", getMessage());
        // Clients retry a rate limit, so a spent budget gets each API's error type for billing,
        // which they do not retry.
        boolean isSpent = reason.equals(SPENT_BUDGET);
        if (ANTHROPIC.matcher(path).matches()) {
            error.addProperty("type", isSpent ? "billing_error" : type("anthropic"));
            body.addProperty("type", "error");
            body.add("error", error);
            return body.toString();
        }
        error.addProperty("type", isSpent ? "insufficient_quota" : type("openai"));
        error.addProperty("param", reason.equals("unknown_model") ? "model" : null);
        error.add("code", isSpent ? error.get("type") : new JsonPrimitive(status));
        body.add("error", error);
        return body.toString();
    }

    private String type(String api) {
        JsonObject types = TYPES.getAsJsonObject(api);
        JsonElement listed = types.get(types.has("" + status) ? "" + status : status / 100 + "xx");
        String phrase = HttpResponseStatus.valueOf(status).reasonPhrase();
        return listed != null ? listed.getAsString() : phrase.replace(" ", "") + "Error";
    }

    /** The same error, for a stream that has begun. */
    public String event(String path) {
        return event(path, json(path));
    }

    /** Anthropic's and the Responses API's clients skip an event that has no name. */
    static String event(String path, String json) {
        boolean named = path.endsWith("/messages") || path.contains("/responses");
        return (named ? "event: error\n" : "") + "data: " + json.replaceAll("[\r\n]", " ") + "\n\n";
    }
}
