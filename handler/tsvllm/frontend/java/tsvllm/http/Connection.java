package tsvllm.http;

import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.handler.codec.CodecException;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.QueryStringDecoder;
import io.netty.util.ReferenceCountUtil;
import java.io.IOException;
import java.util.ArrayDeque;
import java.util.Queue;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.admin.AdminRoutes;
import tsvllm.auth.Caller;
import tsvllm.auth.ClosedRoutes;
import tsvllm.routing.Router;
import tsvllm.torchserve.Jvm;

/** Takes one client's requests in turn. Those that are not ours go on to TorchServe. */
final class Connection extends ChannelInboundHandlerAdapter {
    private static final int MAX_PIPELINED = 16;

    private final ConnectorType port;
    private final BodyBudget budget;
    private final Queue<Object> waiting = new ArrayDeque<>(2);
    private Exchange current;

    Connection(ConnectorType port, BodyBudget budget) {
        this.port = port;
        this.budget = budget;
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object message) {
        waiting.add(message);
        if (waiting.size() > MAX_PIPELINED) {
            ctx.close();
        } else {
            takeNext(ctx);
        }
    }

    private void takeNext(ChannelHandlerContext ctx) {
        while (current == null && !waiting.isEmpty()) {
            Object message = waiting.remove();
            if (message instanceof RequestGuard.Refused) {
                RequestGuard.Refused refused = (RequestGuard.Refused) message;
                new Exchange(ctx.channel(), refused.head, Caller.VISITOR, false, () -> {
                }).refuseEarly(refused.refusal);
            } else {
                take(ctx, (FullHttpRequest) message);
            }
        }
    }

    private void take(ChannelHandlerContext ctx, FullHttpRequest request) {
        int bytes = request.content().readableBytes();
        Exchange exchange = new Exchange(ctx.channel(), request, Caller.ANYONE,
                port == ConnectorType.MANAGEMENT_CONNECTOR, () -> finished(ctx, bytes));
        current = exchange;
        try {
            if (!claim(exchange, request)) {
                current = null;
                exchange.settle();
                budget.release(bytes);
                ctx.fireChannelRead(request.retain());
            }
        } catch (Refusal refusal) {
            exchange.fail(refusal);
        } catch (RuntimeException e) {
            exchange.crash(e);
        } finally {
            request.release();
        }
    }

    private boolean claim(Exchange exchange, FullHttpRequest request) throws Refusal {
        QueryStringDecoder uri = new QueryStringDecoder(request.uri());
        try {
            uri.path();
        } catch (IllegalArgumentException e) {
            throw new Refusal(400, "bad_http", "The path has a broken %-escape.");
        }
        if (request.decoderResult().isFailure()) {
            throw new Refusal(400, "bad_http", "The body's chunks are malformed.");
        }
        if (port != ConnectorType.MANAGEMENT_CONNECTOR && Cors.isPreflight(request)) {
            exchange.reply(200, "text/plain", "");
            return true;
        }
        if (port != ConnectorType.INFERENCE_CONNECTOR) {
            ClosedRoutes.check(request, uri);
            if (AdminRoutes.claim(exchange, request, uri)) {
                return true;
            }
        }
        return port != ConnectorType.MANAGEMENT_CONNECTOR
                && new Router(exchange, request, uri).claim(port == ConnectorType.ALL);
    }

    private void finished(ChannelHandlerContext ctx, int bodyBytes) {
        current = null;
        budget.release(bodyBytes);
        if (!waiting.isEmpty()) {
            ctx.executor().execute(() -> takeNext(ctx));
        }
    }

    @Override
    public void channelInactive(ChannelHandlerContext ctx) {
        waiting.forEach(ReferenceCountUtil::release);
        waiting.clear();
        budget.releaseAll();
        if (current != null) {
            current.clientLeft();
        }
        ctx.fireChannelInactive();
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext ctx, Throwable cause) {
        // A client's hang-up or broken TLS is no news, and its text must not reach the log.
        if (!(cause instanceof IOException || cause instanceof CodecException)) {
            Jvm.LOG.error("closing a connection", cause);
        }
        ctx.close();
    }
}
