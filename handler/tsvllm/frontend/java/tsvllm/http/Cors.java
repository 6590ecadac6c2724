package tsvllm.http;

import com.google.common.base.Splitter;
import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import java.util.List;
import tsvllm.torchserve.Jvm;

/** TorchServe's cors_* settings, except that they may list several origins. */
public final class Cors {
    private static final List<String> ORIGINS = split(Jvm.setting("cors_allowed_origin", ""));
    private static final String METHODS = Jvm.setting("cors_allowed_methods", "*");
    private static final String HEADERS = Jvm.setting("cors_allowed_headers", "*");
    private static final boolean CREDENTIALS =
            Boolean.parseBoolean(Jvm.setting("tsvllm_cors_credentials", "false"));

    /** The items of a setting that has commas between them. */
    public static List<String> split(String setting) {
        return Splitter.on(',').trimResults().omitEmptyStrings().splitToList(setting);
    }

    public static boolean isPreflight(HttpRequest request) {
        return request.method() == HttpMethod.OPTIONS
                && request.headers().contains("access-control-request-method");
    }

    /** People paste an origin from the address bar, which adds a slash. */
    static boolean allows(String origin) {
        return ORIGINS.stream().anyMatch(
                each -> each.equals("*") || each.replaceFirst("/$", "").equalsIgnoreCase(origin));
    }

    static void allow(HttpRequest request, HttpHeaders reply) {
        String origin = request.headers().get("origin", "");
        if (origin.isEmpty() || !allows(origin)) {
            return;
        }
        boolean anyone = ORIGINS.contains("*") && !CREDENTIALS;
        reply.set("access-control-expose-headers", String.join(", ", reply.names()));
        reply.set("access-control-allow-origin", anyone ? "*" : origin);
        reply.add("vary", "Origin");
        if (CREDENTIALS) {
            reply.set("access-control-allow-credentials", "true");
        }
        if (isPreflight(request)) {
            // To a browser, "*" does not cover Authorization; what it asked for does.
            reply.set("access-control-allow-methods", orAsked(METHODS, request, "method"));
            reply.set("access-control-allow-headers", orAsked(HEADERS, request, "headers"));
            reply.set("access-control-max-age", 600);
        }
    }

    private static String orAsked(String allowed, HttpRequest request, String what) {
        String asked = request.headers().get("access-control-request-" + what, "*");
        return allowed.equals("*") ? asked : allowed;
    }
}
