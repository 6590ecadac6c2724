package tsvllm.auth;

import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.Set;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import tsvllm.http.Cors;
import tsvllm.http.Refusal;

/** Which routes need a key, and of which role. */
public final class Access {
    private static final Set<String> PROBES =
            Set.of("/health", "/live", "/ping", "/v2/health/live", "/v2/health/ready");
    /** vLLM answers with its metrics on every path that starts with /metrics. */
    private static final Pattern ANY_METRICS =
            Pattern.compile("(/(predictions|explanations)/[^/]+/[^/]+)?/+metrics");

    private Access() {}

    public static Caller identify(HttpRequest head, ConnectorType port) {
        String bearer = head.headers().get("authorization");
        String apiKey = head.headers().get("x-api-key");
        if (port == ConnectorType.MANAGEMENT_CONNECTOR
                || port == ConnectorType.ALL && isOurManagement(head)) {
            return Keys.identify(bearer, apiKey, TokenType.MANAGEMENT);
        }
        Caller caller = Keys.identify(bearer, apiKey, TokenType.INFERENCE);
        // On a port that serves both, TorchServe tells its two tokens apart on its own routes.
        boolean mayBeOther = caller == Caller.VISITOR && port == ConnectorType.ALL;
        return mayBeOther ? Keys.identify(bearer, null, TokenType.MANAGEMENT) : caller;
    }

    public static void checkRole(Caller caller, HttpRequest head, ConnectorType port)
            throws Refusal {
        if (caller.role == Role.ADMIN) {
            return;
        }
        if (port == ConnectorType.MANAGEMENT_CONNECTOR) {
            if (!isOpenListing(head)) {
                require(caller, Role.ADMIN);
            }
        } else if (!isProbe(head) && !(isBodyless(head) && Cors.isPreflight(head))) {
            require(caller, roleFor(new QueryStringDecoder(head.uri()).path(), caller));
        }
    }

    /** The metrics name every key and model, so a user gets them neither whole nor of one model. */
    private static Role roleFor(String path, Caller caller) {
        boolean scrape = path.equals("/metrics") || path.equals("/metrics/")
                || caller.role == Role.USER && ANY_METRICS.matcher(path).lookingAt();
        return scrape ? Role.METRICS : Role.USER;
    }

    static void require(Caller caller, Role role) throws Refusal {
        if (caller == Caller.VISITOR) {
            throw new Refusal(401, "key",
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.");
        }
        if (caller.role != role && caller.role != Role.ADMIN) {
            String problem = "The key '%s' has the role %s, and this needs a key with the role %s.";
            throw new Refusal(403, "key_role", String.format(problem, caller, caller.role, role));
        }
    }

    public static boolean isProbe(HttpRequest head) {
        return isRead(head) && PROBES.contains(new QueryStringDecoder(head.uri()).rawPath());
    }

    /**
     * Without a keys file, anyone on the machine may list the models. TorchServe checks its tokens
     * on its own routes, but never sees ours.
     */
    private static boolean isOpenListing(HttpRequest head) {
        return isRead(head) && !Keys.haveFile()
                && !(TokenAuthorization.isEnabled() && isOurManagement(head));
    }

    private static boolean isOurManagement(HttpRequest head) {
        return new QueryStringDecoder(head.uri()).path().startsWith("/tsvllm/");
    }

    private static boolean isRead(HttpRequest head) {
        return isBodyless(head)
                && (head.method() == HttpMethod.GET || head.method() == HttpMethod.HEAD);
    }

    public static boolean isBodyless(HttpRequest head) {
        return HttpUtil.getContentLength(head, 0L) == 0
                && !HttpUtil.isTransferEncodingChunked(head);
    }
}
