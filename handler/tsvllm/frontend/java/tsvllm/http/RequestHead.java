package tsvllm.http;

import com.google.common.base.CharMatcher;
import io.netty.handler.codec.TooLongFrameException;
import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.List;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.torchserve.Jvm;

/** Checks the head of a request, and brings its target into the one form that later code reads. */
public final class RequestHead {
    /** With no slash at its end, and %-escaped as a client would send it. */
    public static final String ROOT_PATH = Jvm.setting("tsvllm_root_path", "");
    private static final int MAX_HEADERS =
            Integer.parseInt(Jvm.setting("tsvllm_max_headers", "65536"));
    private static final CharMatcher PRINTABLE = CharMatcher.inRange('!', '~');
    private static final Pattern SCHEME_AND_HOST = Pattern.compile("^(?i)https?://[^/?#]*/?");

    static QueryStringDecoder prepare(HttpRequest head, ConnectorType port) throws Refusal {
        Throwable failure = head.decoderResult().cause();
        if (failure instanceof TooLongFrameException) {
            String limit = Codec.MAX_HEAD_BYTES + " bytes (--h11-max-incomplete-event-size).";
            throw new Refusal(431, "bad_http", "The URL or the headers are over " + limit);
        }
        if (failure != null || !hasClearLength(head.headers())) {
            throw new Refusal(400, "bad_http", "The HTTP head is malformed.");
        }
        if (head.headers().size() > MAX_HEADERS) {
            String limit = MAX_HEADERS + " headers (--h11-max-header-count).";
            throw new Refusal(431, "bad_http", "The request has over " + limit);
        }
        String rootPath = port == ConnectorType.MANAGEMENT_CONNECTOR ? "" : ROOT_PATH;
        head.setUri(singleSlashes(target(head.uri(), rootPath)));
        QueryStringDecoder uri = new QueryStringDecoder(head.uri());
        if (!PRINTABLE.matchesAllOf(uri.rawPath())) {
            throw new Refusal(400, "bad_http", "The path has a character that needs a %-escape.");
        }
        try {
            uri.path();
        } catch (IllegalArgumentException e) {
            throw new Refusal(400, "bad_http", "The path has a broken %-escape.");
        }
        return uri;
    }

    /** Netty is more lenient than a proxy in front of us may be about where a body ends. */
    private static boolean hasClearLength(HttpHeaders headers) {
        String length = headers.get("content-length");
        List<String> codings = headers.getAll("transfer-encoding");
        if (length != null) {
            return codings.isEmpty() && CharMatcher.inRange('0', '9').matchesAllOf(length);
        }
        return codings.isEmpty() || String.join(",", codings).equalsIgnoreCase("chunked");
    }

    /**
     * Collapses the double slashes that come from a base URL with a trailing slash. A model's name
     * may begin with a slash, and keeps it.
     */
    static String singleSlashes(String target) {
        if (!target.contains("//")) {
            return target;
        }
        String[] parts = target.split("(?=\\?)|(?<=/models/)", 2);
        return parts[0].replaceAll("//+", "/") + (parts.length > 1 ? parts[1] : "");
    }

    static String target(String uri, String rootPath) {
        String target = SCHEME_AND_HOST.matcher(uri).replaceFirst("/");
        if (rootPath.isEmpty() || !target.startsWith(rootPath)) {
            return target;
        }
        String rest = target.substring(rootPath.length());
        if (rest.isEmpty() || rest.startsWith("?")) {
            return "/" + rest;
        }
        return rest.startsWith("/") ? rest : target;
    }
}
