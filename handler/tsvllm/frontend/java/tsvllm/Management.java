package tsvllm;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.io.File;
import java.util.List;
import java.util.Map;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.TokenAuthorization;

/** Our two routes on the management port, and the doors that we close there. */
final class Management {
    static final boolean CLOSED = Boolean.parseBoolean(Plugin.setting("tsvllm_closed", "false"));

    private Management() {}

    /** TorchServe checks its tokens on its own routes, but never sees ours. */
    static boolean oursNeedsToken(String rawPath) {
        return TokenAuthorization.isEnabled() && rawPath.startsWith("/tsvllm/");
    }

    static boolean claim(Exchange exchange, FullHttpRequest request, QueryStringDecoder uri)
            throws Refusal {
        HttpMethod method = request.method();
        if (CLOSED && method != HttpMethod.GET) {
            checkChange(request, uri);
        }
        if (uri.rawPath().equals("/tsvllm/drain") && method == HttpMethod.POST) {
            Fleet.draining = true;
            if (uri.parameters().containsKey("cut")) {
                Fleet.cut();
            }
        } else if (!uri.rawPath().equals("/tsvllm/status") || method != HttpMethod.GET) {
            return false;
        }
        exchange.reply(200, "application/json", status().toString());
        return true;
    }

    private static void checkChange(FullHttpRequest request, QueryStringDecoder uri)
            throws Refusal {
        String[] segments = uri.path().split("/");
        String first = segments.length > 1 ? segments[1] : "";
        if (first.equals("workflows")) {
            throw closed("Workflows are turned off.");
        }
        if (!first.equals("models") && !first.equals("tsvllm")) {
            return;
        }
        if (request.headers().contains("origin")) {
            throw closed("A web page may not change the models.");
        }
        Map<String, List<String>> parameters = uri.parameters();
        if (request.content().isReadable()) {
            throw closed("Give the parameters in the query string, not in a body.");
        }
        if (parameters.containsKey("handler") || parameters.containsKey("runtime")) {
            throw closed("A model's handler and runtime come from its package.");
        }
        for (String url : parameters.getOrDefault("url", List.of())) {
            // TorchServe would also take a URL, or a folder of that name anywhere on the disk.
            if (!url.matches("[A-Za-z0-9][\\w.-]*") || new File(url).exists()) {
                throw closed("Only a name in the model store can be registered.");
            }
        }
    }

    private static Refusal closed(String message) {
        return new Refusal(403, "closed", message);
    }

    private static JsonObject status() {
        Fleet.look();
        JsonArray models = new JsonArray();
        Fleet.ours(false).forEach(deployment -> models.add(deployment.describe()));
        JsonObject json = new JsonObject();
        json.addProperty("format_version", 1);
        json.addProperty("healthy", Fleet.healthy());
        json.addProperty("unsent", Exchange.UNSENT.get() - 1); // all but this one
        json.addProperty("model_store", ConfigManager.getInstance().getModelStore());
        json.add("models", models);
        return json;
    }
}
