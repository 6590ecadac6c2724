package tsvllm.auth;

import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpUtil;
import java.time.Instant;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import tsvllm.http.Cors;
import tsvllm.http.Refusal;
import tsvllm.protocol.Listing;
import tsvllm.torchserve.Jvm;

/** Decides who may do what: by the route, and by the model that will run the request. */
public final class Access {
    private static final Set<String> PROBES =
            Set.of("/health", "/live", "/ping", "/v2/health/live", "/v2/health/ready");
    private static final String OF_A_MODEL = "(/(predictions|explanations)/[^/]+/[^/]+)?/+";
    /** vLLM answers with its metrics on every path that starts with /metrics. */
    private static final Pattern ANY_METRICS = Pattern.compile(OF_A_MODEL + "metrics");
    private static final Pattern ADAPTERS =
            Pattern.compile(OF_A_MODEL + "(v1/)?(un)?load_lora_adapter/*");
    /** The page's own files hold no data, and are how a person comes to enter a key. */
    private static final Pattern PAGE = Pattern.compile("/|/ui(/(?!api/)[\\w./-]*)?");

    /** Under `torchserve`, one port may serve both inference and management. */
    public static boolean isManagement(String path, ConnectorType port) {
        return port == ConnectorType.MANAGEMENT_CONNECTOR
                || port == ConnectorType.ALL && path.startsWith("/tsvllm/");
    }

    public static Caller identify(HttpRequest head, String path, ConnectorType port) {
        String bearer = head.headers().get("authorization");
        String apiKey = head.headers().get("x-api-key");
        TokenType type = isManagement(path, port) ? TokenType.MANAGEMENT : TokenType.INFERENCE;
        Caller caller = Keys.identify(bearer, apiKey, type);
        // On a port that serves both, TorchServe tells its two tokens apart on its own routes.
        boolean mayBeOther = caller == Caller.VISITOR && port == ConnectorType.ALL;
        return mayBeOther ? Keys.identify(bearer, null, TokenType.MANAGEMENT) : caller;
    }

    /**
     * Checks all that the head of a request can decide, so that a refusal comes before the body.
     */
    public static void checkHead(Caller caller, HttpRequest head, String path, ConnectorType port)
            throws Refusal {
        if (isManagement(path, port)) {
            // TorchServe renews its tokens there, and checks a third token of its own for that.
            if (!(TokenAuthorization.isEnabled() && path.equals("/token"))) {
                require(caller, path.equals("/tsvllm/requests") ? Role.USER : Role.ADMIN);
            }
        } else if (port != ConnectorType.METRICS_CONNECTOR && !isProbe(head, path)
                && !(Cors.isPreflight(head) && isBodyless(head)) && !isPage(head, path)) {
            require(caller, roleFor(path, caller));
        }
    }

    /** Each request for one of our models passes here, over HTTP or not, and again after a wait. */
    public static void authorize(Caller caller, String route, Listing model) throws Refusal {
        if (caller == Caller.VISITOR && PROBES.contains(route)) {
            return;
        }

        require(Keys.isRevoked(caller) ? Caller.VISITOR : caller,
                model.adminRoutes.matcher(route).matches() ? Role.ADMIN : roleFor(route, caller));
        checkModel(caller, model.ownNames);
    }

    /** This also guards the models that other handlers serve. */
    public static void checkModel(Caller caller, List<String> modelNames) throws Refusal {
        if (!caller.mayUse(modelNames)) {
            String allowed = String.join(", ", new TreeSet<>(caller.models));
            throw new Refusal(403, "key_models",
                    "The key '" + caller + "' may use only these models: " + allowed + ".");
        }
    }

    public static boolean changesAdapters(String path) {
        return ADAPTERS.matcher(path).matches();
    }

    /**
     * The metrics name every key and model, so a user's key may not read them, even for one model.
     */
    private static Role roleFor(String path, Caller caller) {
        boolean scrape = path.equals("/metrics") || path.equals("/metrics/")
                || caller.role == Role.USER && ANY_METRICS.matcher(path).lookingAt();
        return scrape ? Role.METRICS : changesAdapters(path) ? Role.ADMIN : Role.USER;
    }

    static void require(Caller caller, Role role) throws Refusal {
        if (caller == Caller.VISITOR) {
            throw new Refusal(401, "key",
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.");
        }
        if (caller.expiresAt > 0 && caller.expiresAt * 1000 <= System.currentTimeMillis()) {
            Instant end = Instant.ofEpochSecond((long) caller.expiresAt);
            throw new Refusal(
                    401, "key_expired", "The key '" + caller + "' expired at " + end + ".");
        }
        if (caller.role != role && caller.role != Role.ADMIN) {
            String problem = "The key '%s' has the role %s, and this needs a key with the role %s.";
            throw new Refusal(403, "key_role", String.format(problem, caller, caller.role, role));
        }
    }

    public static boolean isProbe(HttpRequest head, String path) {
        return isRead(head) && PROBES.contains(path);
    }

    public static boolean isPage(HttpRequest head, String path) {
        return isRead(head) && PAGE.matcher(path).matches()
                && (!path.equals("/") || isBrowser(head));
    }

    /** Whether a request for `/` is to be led to the page, which only `tsvllm serve` has. */
    public static boolean isBrowser(HttpRequest head) {
        return Jvm.SUPERVISED && head.headers().get("accept", "").contains("text/html");
    }

    private static boolean isRead(HttpRequest head) {
        return (head.method() == HttpMethod.GET || head.method() == HttpMethod.HEAD)
                && isBodyless(head);
    }

    private static boolean isBodyless(HttpRequest head) {
        return HttpUtil.getContentLength(head, 0L) == 0
                && !HttpUtil.isTransferEncodingChunked(head);
    }
}
