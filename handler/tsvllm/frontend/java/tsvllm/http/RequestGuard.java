package tsvllm.http;

import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.handler.codec.http.HttpContent;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.LastHttpContent;
import io.netty.handler.codec.http.QueryStringDecoder;
import io.netty.util.ReferenceCountUtil;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.auth.Access;
import tsvllm.auth.Caller;
import tsvllm.auth.Keys;
import tsvllm.torchserve.Counters;

/** Checks a request's key before any of its body is kept, and its size and pace as it comes. */
final class RequestGuard extends ChannelInboundHandlerAdapter {
    /** Passed down the pipeline in place of a request, so that replies keep their order. */
    static final class Refused {
        final HttpRequest head;
        final Caller caller;
        final Refusal refusal;

        Refused(HttpRequest head, Caller caller, Refusal refusal) {
            this.head = head;
            this.caller = caller;
            this.refusal = refusal;
        }
    }

    private static final int PATIENCE_S = 30;
    /** Longer than the minute for which most proxies keep a connection, so that they close it. */
    private static final int IDLE_S = Integer.parseInt(
            System.getenv().getOrDefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "120").trim());
    private static final int LOOK_EVERY_S = Math.max(1, Math.min(5, IDLE_S));

    private final Client client;
    private final Connection connection;
    private final BodyBudget budget;
    private final boolean overLimit;
    private Future<?> timer;
    private HttpRequest head;
    private Caller caller;
    private long received;
    private boolean inBody;
    private boolean refused;
    private int silentSeconds;

    RequestGuard(Client client, Connection connection, BodyBudget budget, boolean overLimit) {
        this.client = client;
        this.connection = connection;
        this.budget = budget;
        this.overLimit = overLimit;
    }

    @Override
    public void handlerAdded(ChannelHandlerContext ctx) {
        timer = ctx.executor().scheduleWithFixedDelay(
                () -> checkSilence(ctx), LOOK_EVERY_S, LOOK_EVERY_S, TimeUnit.SECONDS);
    }

    @Override
    public void handlerRemoved(ChannelHandlerContext ctx) {
        timer.cancel(false);
    }

    private void checkSilence(ChannelHandlerContext ctx) {
        silentSeconds = refused || !connection.isIdle() ? 0 : silentSeconds + LOOK_EVERY_S;
        boolean owesBytes = head == null || inBody;
        if (silentSeconds <= (owesBytes ? PATIENCE_S : IDLE_S)) {
            return;
        }
        if (inBody) {
            String problem = "No more of the body came for " + PATIENCE_S + " s.";
            refuse(ctx, new Refusal(408, "slow_sender", problem));
            return;
        }
        if (head == null) {
            Counters.add("refusals", "slow_sender");
        }
        ctx.close();
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object message) {
        silentSeconds = 0;
        inBody = !(message instanceof LastHttpContent);
        if (!refused) {
            try {
                if (message instanceof HttpRequest) {
                    checkHead((HttpRequest) message);
                }
                if (message == head && client.port != ConnectorType.METRICS_CONNECTOR
                        && ControllerProxy.claims(head, client.port)) {
                    ControllerProxy.takeOver(ctx, connection, client, head, caller);
                } else {
                    checkSize(message);
                    ctx.fireChannelRead(message);
                }
                return;
            } catch (Refusal refusal) {
                refuse(ctx, refusal);
            }
        }
        ReferenceCountUtil.release(message);
    }

    private void refuse(ChannelHandlerContext ctx, Refusal refusal) {
        refused = true;
        ctx.pipeline().remove("aggregator"); // frees the body so far
        budget.release(received);
        ctx.fireChannelRead(new Refused(head, caller, refusal));
    }

    private void checkSize(Object message) throws Refusal {
        if (message == head) {
            BodyBudget.checkSize(HttpUtil.getContentLength(head, 0L));
        }
        if (message instanceof HttpContent) {
            HttpContent piece = (HttpContent) message;
            if (piece.decoderResult().isFailure()) {
                throw new Refusal(400, "bad_http", "The body's chunks are malformed.");
            }
            received += piece.content().readableBytes();
            budget.take(piece.content().readableBytes(), received);
        }
    }

    private void checkHead(HttpRequest request) throws Refusal {
        head = request;
        caller = Caller.VISITOR;
        received = 0;
        boolean management = client.port == ConnectorType.MANAGEMENT_CONNECTOR;
        RequestHead.prepare(head, management ? "" : RequestHead.ROOT_PATH);
        if (overLimit) {
            if (!Access.isProbe(head)) {
                throw ConnectionLimit.refusal();
            }
            HttpUtil.setKeepAlive(head, false);
        }
        caller = Access.identify(head, client.port);
        if (!Keys.areRequired() || client.port == ConnectorType.METRICS_CONNECTOR) {
            WebPageGuard.checkHost(head, client.listensOnLoopback());
            if (!Access.isPage(head, new QueryStringDecoder(head.uri()).path())) {
                WebPageGuard.checkOrigin(head);
            }
        }
        Access.checkHead(caller, head, client.port);
    }
}
