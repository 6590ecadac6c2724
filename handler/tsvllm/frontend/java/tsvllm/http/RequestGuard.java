package tsvllm.http;

import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.handler.codec.http.HttpContent;
import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.LastHttpContent;
import io.netty.util.ReferenceCountUtil;
import java.util.Set;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import tsvllm.auth.ClosedRoutes;
import tsvllm.auth.Keys;
import tsvllm.torchserve.Jvm;

/** Checks a request's key before any of its body is kept, and its size and pace as it comes. */
final class RequestGuard extends ChannelInboundHandlerAdapter {
    /** Passed down the pipeline in place of a request, so that replies keep their order. */
    static final class Refused {
        final HttpRequest head;
        final Refusal refusal;

        Refused(HttpRequest head, Refusal refusal) {
            this.head = head;
            this.refusal = refusal;
        }
    }

    private static final Set<String> PROBES =
            Set.of("/health", "/live", "/ping", "/v2/health/live", "/v2/health/ready");
    static final int MAX_BYTES = Integer.parseInt(Jvm.setting("max_request_size", "6553500"));
    private static final int PATIENCE_S = 30;
    private static final int LOOK_EVERY_S = 5;

    private final ConnectorType port;
    private final BodyBudget budget;
    private Future<?> timer;
    private HttpRequest head;
    private long received;
    private boolean shut;
    /** Whether the client owes us bytes: its first request, or the rest of a body. */
    private boolean awaited = true;

    private int silentSeconds;

    RequestGuard(ConnectorType port, BodyBudget budget) {
        this.port = port;
        this.budget = budget;
    }

    @Override
    public void handlerAdded(ChannelHandlerContext ctx) {
        timer = ctx.executor().scheduleWithFixedDelay(
                () -> refresh(ctx), LOOK_EVERY_S, LOOK_EVERY_S, TimeUnit.SECONDS);
    }

    @Override
    public void handlerRemoved(ChannelHandlerContext ctx) {
        timer.cancel(false);
    }

    private void refresh(ChannelHandlerContext ctx) {
        silentSeconds += LOOK_EVERY_S;
        if (shut || !awaited || silentSeconds <= PATIENCE_S) {
            return;
        }
        if (head == null) {
            HttpMetrics.refused("slow_sender");
            ctx.close();
        } else {
            String problem = "No more of the body came for " + PATIENCE_S + " s.";
            refuseEarly(ctx, new Refusal(408, "slow_sender", problem));
        }
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object message) {
        silentSeconds = 0;
        awaited = !(message instanceof LastHttpContent);
        Refusal refusal = shut ? null : check(message);
        if (refusal != null) {
            refuseEarly(ctx, refusal);
        }
        if (shut) {
            ReferenceCountUtil.release(message);
        } else {
            ctx.fireChannelRead(message);
        }
    }

    private void refuseEarly(ChannelHandlerContext ctx, Refusal refusal) {
        shut = true;
        ctx.pipeline().remove("aggregator"); // frees the body so far
        budget.release(received);
        ctx.fireChannelRead(new Refused(head, refusal));
    }

    private Refusal check(Object message) {
        if (message instanceof HttpRequest) {
            head = (HttpRequest) message;
            received = 0;
            if (head.decoderResult().isFailure()) {
                return new Refusal(400, "bad_http", "The HTTP head is malformed or too long.");
            }
            if (!mayEnter()) {
                return new Refusal(401, "key", Keys.ADVICE);
            }
        }
        if (message instanceof HttpContent) {
            int bytes = ((HttpContent) message).content().readableBytes();
            received += bytes;
            if (!budget.take(bytes, received)) {
                String problem =
                        "Large requests fill the " + BodyBudget.BUDGET + " bytes for bodies.";
                return new Refusal(429, "body_memory", problem);
            }
        }
        if (Math.max(received, HttpUtil.getContentLength(head, 0L)) > MAX_BYTES) {
            String limit = MAX_BYTES + " bytes (limits.max_body_bytes, max_request_size).";
            return new Refusal(413, "too_large", "The body is over " + limit);
        }
        return null;
    }

    private boolean mayEnter() {
        boolean bodyless = HttpUtil.getContentLength(head, 0L) == 0
                && !HttpUtil.isTransferEncodingChunked(head);
        String path = head.uri().split("\\?", 2)[0];
        boolean get = head.method() == HttpMethod.GET || head.method() == HttpMethod.HEAD;
        HttpHeaders headers = head.headers();
        String bearer = headers.get("authorization");
        if (port == ConnectorType.MANAGEMENT_CONNECTOR) {
            // Listing is open, as far as TorchServe's own tokens let it be.
            return bodyless && get && !ClosedRoutes.needsToken(path)
                    || Keys.admit(bearer, headers.get("x-api-key"), TokenType.MANAGEMENT);
        }
        return bodyless && (get && PROBES.contains(path) || Cors.isPreflight(head))
                || Keys.admit(bearer, headers.get("x-api-key"), TokenType.INFERENCE)
                || port == ConnectorType.ALL && Keys.admit(bearer, null, TokenType.MANAGEMENT);
    }
}
