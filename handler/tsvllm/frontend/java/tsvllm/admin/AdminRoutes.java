package tsvllm.admin;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.QueryStringDecoder;
import org.pytorch.serve.util.ConfigManager;
import tsvllm.auth.KeyUsage;
import tsvllm.http.Exchange;
import tsvllm.http.Refusal;
import tsvllm.workers.Registry;

/** Our routes on the management port. The caller has been checked before these are reached. */
public final class AdminRoutes {
    private AdminRoutes() {}

    public static boolean claim(Exchange exchange, FullHttpRequest request, QueryStringDecoder uri)
            throws Refusal {
        HttpMethod method = request.method();
        if (uri.rawPath().equals("/tsvllm/drain") && method == HttpMethod.POST) {
            exchange.caller.logChange("drain");
            Registry.draining = true;
            if (uri.parameters().containsKey("cut")) {
                Registry.cut();
            }
        } else if (!uri.rawPath().equals("/tsvllm/status") || method != HttpMethod.GET) {
            return false;
        }
        exchange.reply(200, "application/json", status().toString());
        return true;
    }

    private static JsonObject status() {
        Registry.refresh();
        JsonArray models = new JsonArray();
        Registry.ours(false).forEach(deployment -> models.add(deployment.describe()));
        JsonObject json = new JsonObject();
        json.addProperty("format_version", 1);
        json.addProperty("healthy", Registry.healthy());
        json.addProperty("unsent", Exchange.unsent() - 1); // all but this one
        json.addProperty("model_store", ConfigManager.getInstance().getModelStore());
        json.add("models", models);
        json.add("usage", KeyUsage.json());
        return json;
    }
}
