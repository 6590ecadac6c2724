package tsvllm.routing;

import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.Arrays;
import java.util.Set;
import java.util.regex.Pattern;
import org.pytorch.serve.servingsdk.impl.PluginsManager;
import org.pytorch.serve.util.NettyUtils;

/** A path that is TorchServe's own, and the model that it names, if any. */
final class StockRoute {
    private static final Set<String> OTHERS = Set.of("api-description", "wfpredict");
    private static final Set<String> MANAGEMENT = Set.of("models", "workflows", "token");
    private static final Pattern KSERVE =
            Pattern.compile("/v1/models/[^/]+:(predict|explain)|/v2/models/[^/]+/(infer|explain)");
    private static final StockRoute NO_MODEL = new StockRoute(null, null, "");

    /** SageMaker's route with no `model_name`, where the body chooses the model. */
    static final StockRoute BY_BODY = new StockRoute(null, null, "");

    final String name;
    final String version;
    final String rest;

    private StockRoute(String name, String version, String rest) {
        this.name = name;
        this.version = version;
        this.rest = rest;
    }

    /** Null for a path that TorchServe does not have. */
    static StockRoute parse(QueryStringDecoder uri, boolean withManagement) {
        String[] at = uri.path().split("/");
        int length = at.length;
        if (length < 2) {
            return null;
        }
        String first = at[1];
        String last = at[length - 1];
        if (length > 2 && (first.equals("predictions") || first.equals("explanations"))) {
            String rest = String.join("/", Arrays.asList(at).subList(Math.min(4, length), length));
            return new StockRoute(at[2], length > 3 ? at[3] : null, rest);
        }
        if (length == 2 && first.equals("invocations")) {
            String name = NettyUtils.getParameter(uri, "model_name", null);
            return name == null ? BY_BODY : new StockRoute(name, null, "");
        }
        if (length == 4 && first.equals("models") && last.equals("invoke")) {
            return new StockRoute(at[2], null, "");
        }
        if ((length == 3 || length == 4) && last.equals("predict")) {
            return new StockRoute(first, length == 4 ? at[2] : null, "");
        }
        if (KSERVE.matcher(uri.path()).matches()) {
            return new StockRoute(at[3].split(":", -1)[0], null, "");
        }
        boolean theirs = OTHERS.contains(first) || withManagement && MANAGEMENT.contains(first)
                || PluginsManager.getInstance().getInferenceEndpoints().containsKey(first);
        return theirs ? NO_MODEL : null;
    }
}
