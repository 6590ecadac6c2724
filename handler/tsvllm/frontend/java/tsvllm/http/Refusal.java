package tsvllm.http;

import com.google.gson.JsonObject;
import io.netty.handler.codec.http.HttpResponseStatus;
import java.util.HashMap;
import java.util.Map;

/** An error that the front end gives by itself. `reason` labels it in the metrics. */
public final class Refusal extends Exception {
    private static final long serialVersionUID = 1;
    private static final Map<Integer, String> TYPES =
            Map.of(401, "AuthenticationError", 429, "RateLimitError", 500, "InternalServerError");
    private static final Map<Integer, String> ANTHROPIC_TYPES =
            Map.of(401, "authentication_error", 403, "permission_error", 404, "not_found_error",
                    413, "request_too_large", 429, "rate_limit_error", 503, "overloaded_error");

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

    /** Adds a header to the reply. */
    public Refusal with(String header, Object value) {
        headers.put(header, String.valueOf(value));
        return this;
    }

    /** In Triton's and Anthropic's shapes on their routes, and OpenAI's on all others. */
    String json(String path) {
        JsonObject body = new JsonObject();
        if (path.matches("/v2(/health/.*|/models/.*(?<!/infer|/explain))?")) {
            body.addProperty("error", getMessage());
            return body.toString();
        }
        JsonObject error = new JsonObject();
        error.addProperty("message", getMessage());
        if (path.matches(".*/messages(/count_tokens)?/?")) {
            String other = status < 500 ? "invalid_request_error" : "api_error";
            error.addProperty("type", ANTHROPIC_TYPES.getOrDefault(status, other));
            body.addProperty("type", "error");
            body.add("error", error);
            return body.toString();
        }
        String phrase = HttpResponseStatus.valueOf(status).reasonPhrase();
        error.addProperty("type", TYPES.getOrDefault(status, phrase.replace(" ", "") + "Error"));
        error.add("param", null);
        error.addProperty("code", status);
        body.add("error", error);
        return body.toString();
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
