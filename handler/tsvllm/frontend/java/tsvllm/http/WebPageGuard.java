package tsvllm.http;

import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.util.NetUtil;
import java.util.List;
import java.util.Locale;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.auth.Access;
import tsvllm.auth.Keys;
import tsvllm.torchserve.Jvm;

/**
 * Keeps web pages from using what needs no key. A page can send a request to any address, and it
 * can read the reply too if it points a name of its own at that address (DNS rebinding).
 */
final class WebPageGuard {
    private static final Pattern AROUND_NAME = Pattern.compile("^\\w+://|\\.?(:\\d*)?/?$");
    private static final List<String> HOSTS = Cors.split(Jvm.setting("tsvllm_allowed_hosts", ""));
    /** The server may have been told to listen on a name that stands for loopback. */
    private static final String OWN_HOST = nameIn(Jvm.setting("inference_address", ""));

    static void check(HttpRequest head, String path, Client client) throws Refusal {
        if (!Keys.areRequired() || client.port == ConnectorType.METRICS_CONNECTOR) {
            checkHost(head, client.cameToLoopbackListener());
            if (!Access.isPage(head, path)) {
                checkOrigin(head);
            }
        }
    }

    static void checkHost(HttpRequest head, boolean listensOnLoopback) throws Refusal {
        String host = nameIn(head.headers().get("host", ""));
        if ((listensOnLoopback || !HOSTS.isEmpty()) && isPublicName(host) && !host.equals(OWN_HOST)
                && HOSTS.stream().noneMatch(allowed -> covers(nameIn(allowed), host))) {
            throw refusal("host", "Requests for the host '" + host + "'",
                    Jvm.SUPERVISED ? "--allowed-hosts" : "tsvllm_allowed_hosts");
        }
    }

    static void checkOrigin(HttpRequest head) throws Refusal {
        HttpHeaders headers = head.headers();
        String origin = headers.get("origin");
        boolean isForeign = origin == null ? isEmbeddedElsewhere(head) : !isOwn(origin, headers);
        if (isForeign && !Cors.allows(origin)) {
            throw refusal("origin",
                    "Requests from " + (origin == null ? "another site" : "'" + origin + "'"),
                    Jvm.SUPERVISED ? "--allowed-origins" : "cors_allowed_origin");
        }
    }

    /** Takes the name out of a Host header, or out of a URL that was given as an allowed host. */
    private static String nameIn(String address) {
        return AROUND_NAME.matcher(address.toLowerCase(Locale.ROOT)).replaceAll("");
    }

    /**
     * Whether an attacker could own this name. Nobody can register an IP address, a name with no
     * dot, or one under .localhost or .internal, which containers and nginx's upstreams use.
     */
    private static boolean isPublicName(String host) {
        return host.contains(".") && !NetUtil.isValidIpV4Address(host) && !host.startsWith("[")
                && !host.endsWith(".localhost") && !host.endsWith(".internal");
    }

    private static boolean covers(String allowed, String host) {
        return allowed.startsWith("*") ? host.endsWith(allowed.substring(1)) : host.equals(allowed);
    }

    /**
     * A proxy may rewrite Host, so our page sends a header of its own too. Another site's page can
     * set none of these headers without a preflight request, which it fails.
     */
    private static boolean isOwn(String origin, HttpHeaders headers) {
        String address = origin.replaceFirst("^https?://", "");
        return address.equalsIgnoreCase(headers.get("host"))
                || address.equalsIgnoreCase(headers.get("x-forwarded-host"))
                || headers.contains("x-tsvllm-page")
                || headers.contains("sec-fetch-site", "same-origin", false);
    }

    /** An image's or a frame's GET has no Origin. A link with no query is harmless. */
    private static boolean isEmbeddedElsewhere(HttpRequest head) {
        return head.headers().get("sec-fetch-site", "").endsWith("-site")
                && (head.uri().contains("?")
                        || !head.headers().contains("sec-fetch-mode", "navigate", false));
    }

    private static Refusal refusal(String reason, String what, String setting) {
        return new Refusal(403, reason,
                what + " are refused, so that no web page can use this server without a key."
                        + " To allow them, add it to " + setting + ".");
    }
}
