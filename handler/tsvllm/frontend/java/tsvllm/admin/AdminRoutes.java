package tsvllm.admin;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import tsvllm.http.Exchange;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.routing.AdapterChange;
import tsvllm.workers.Adapters;
import tsvllm.workers.Deployment;
import tsvllm.workers.Registry;
import tsvllm.workers.Room;

/** Our routes on the management port. The caller has been checked before these are reached. */
public final class AdminRoutes {
    private static final String JSON = "application/json";

    private final Exchange exchange;
    private final Map<String, List<String>> query;

    private AdminRoutes(Exchange exchange, QueryStringDecoder uri) {
        this.exchange = exchange;
        this.query = uri.parameters();
    }

    public static boolean claim(Exchange exchange, FullHttpRequest request, QueryStringDecoder uri)
            throws Refusal {
        return uri.rawPath().startsWith("/tsvllm/")
                && new AdminRoutes(exchange, uri).serve(request.method() + " " + uri.rawPath());
    }

    private boolean serve(String route) throws Refusal {
        switch (route) {
            case "GET /tsvllm/status":
                break;
            case "POST /tsvllm/drain":
                drain();
                break;
            case "POST /tsvllm/retire":
            case "DELETE /tsvllm/retire":
                boolean retiring = route.startsWith("POST");
                versions().forEach(each -> each.retiring = retiring);
                break;
            case "POST /tsvllm/reserve":
                reserve();
                return true;
            case "POST /tsvllm/adapters":
                changeAdapter(
                        Adapters.LOAD, Map.of("lora_name", get("name"), "lora_path", get("path")));
                return true;
            case "DELETE /tsvllm/adapters":
                changeAdapter(Adapters.UNLOAD, Map.of("lora_name", get("name")));
                return true;
            default:
                return false;
        }
        exchange.reply(200, JSON, StatusReport.json());
        return true;
    }

    private void drain() {
        Registry.draining = true;
        if (query.containsKey("cut")) {
            Registry.cut();
        } else {
            exchange.caller.logChange("drain");
        }
    }

    private void reserve() throws Refusal {
        Map<String, Double> shares = new HashMap<>();
        try {
            JsonObject given = JsonParser.parseString(get("shares")).getAsJsonObject();
            given.keySet().forEach(device -> shares.put(device, given.get(device).getAsDouble()));
        } catch (RuntimeException e) {
            throw new Refusal(400, "bad_query", "'shares' must be a JSON object of numbers.");
        }
        boolean free = Room.reserve(get("model"), get("version"), shares);
        exchange.reply(200, JSON, "{\"free\":" + free + "}");
    }

    private void changeAdapter(String path, Map<String, String> body) throws Refusal {
        List<Deployment> versions = versions();
        Deployment serving =
                versions.stream().filter(Deployment::isDefault).findFirst().orElse(versions.get(0));
        Map<String, String> headers = new HashMap<>();
        exchange.writeHeaders(headers);
        headers.putAll(Map.of(Header.METHOD, "POST", Header.QUERY, "", "content-type", JSON));
        headers.remove("content-length");
        byte[] bytes = Message.JSON.toJson(body).getBytes(UTF_8);
        AdapterChange.make(exchange, serving, path, get("name"), headers, bytes);
    }

    private List<Deployment> versions() throws Refusal {
        String name = get("model");
        List<Deployment> versions = Registry.ours(false);
        versions.removeIf(each -> !each.name().equals(name));
        if (versions.isEmpty()) {
            throw new Refusal(404, "unknown_model", "There is no model '" + name + "'.");
        }
        return versions;
    }

    private String get(String parameter) throws Refusal {
        if (!query.containsKey(parameter)) {
            throw new Refusal(400, "bad_query", "The query has no '" + parameter + "'.");
        }
        return query.get(parameter).get(0);
    }
}
