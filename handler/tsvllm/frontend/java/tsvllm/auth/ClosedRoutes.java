package tsvllm.auth;

import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.io.File;
import java.util.List;
import java.util.Map;
import tsvllm.http.Refusal;
import tsvllm.torchserve.Jvm;

/** Refuses the management calls that would let TorchServe run code from outside the store. */
public final class ClosedRoutes {
    static final boolean CLOSED = Boolean.parseBoolean(Jvm.setting("tsvllm_closed", "false"));

    public static void check(FullHttpRequest request, QueryStringDecoder uri) throws Refusal {
        if (!CLOSED || request.method() == HttpMethod.GET) {
            return;
        }
        String[] segments = uri.path().split("/");
        String first = segments.length > 1 ? segments[1] : "";
        if (first.equals("workflows")) {
            throw closed("Workflows are turned off.");
        }
        if (!first.equals("models")) {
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
}
