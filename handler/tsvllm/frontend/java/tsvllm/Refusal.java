package tsvllm;

import com.google.gson.JsonObject;
import io.netty.handler.codec.http.HttpResponseStatus;
import java.util.Map;

/** An error that the front end gives by itself. `reason` labels it in the metrics. */
final class Refusal extends Exception {
    private static final long serialVersionUID = 1;
    private static final Map<Integer, String> TYPES =
            Map.of(401, "AuthenticationError", 429, "RateLimitError", 500, "InternalServerError");

    final int status;
    final String reason;

    Refusal(int status, String reason, String message) {
        super(message, null, false, false);
        this.status = status;
        this.reason = reason;
    }

    static Refusal workerDied() {
        return new Refusal(503, "worker_died", "The model's worker stopped during this request.");
    }

    static Refusal draining() {
        return new Refusal(503, "draining", "The server is shutting down.");
    }

    static Refusal cutByShutdown() {
        return new Refusal(503, "draining", "The server shut down before this request finished.");
    }

    /** In Triton's shape on its routes, and OpenAI's on all others. */
    String json(String path) {
        JsonObject body = new JsonObject();
        if (path.matches("/v2(/health/.*|/models/.*(?<!/infer|/explain))?")) {
            body.addProperty("error", getMessage());
            return body.toString();
        }
        String phrase = HttpResponseStatus.valueOf(status).reasonPhrase();
        JsonObject error = new JsonObject();
        error.addProperty("message", getMessage());
        error.addProperty("type", TYPES.getOrDefault(status, phrase.replace(" ", "") + "Error"));
        error.add("param", null);
        error.addProperty("code", status);
        body.add("error", error);
        return body.toString();
    }

    /** Anthropic's and the Responses API's clients skip an event that has no name. */
    String event(String path) {
        boolean named = path.endsWith("/messages") || path.contains("/responses");
        return (named ? "event: error\n" : "") + "data: " + json(path) + "\n\n";
    }
}
