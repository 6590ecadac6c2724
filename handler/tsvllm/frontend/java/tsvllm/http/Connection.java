package tsvllm.http;

import io.netty.buffer.Unpooled;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;
import io.netty.handler.codec.CodecException;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.LastHttpContent;
import io.netty.handler.codec.http.QueryStringDecoder;
import io.netty.util.ReferenceCountUtil;
import java.io.IOException;
import java.util.ArrayDeque;
import java.util.Queue;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.auth.Access;
import tsvllm.auth.Caller;
import tsvllm.auth.ClosedRoutes;
import tsvllm.auth.QueuedCallers;
import tsvllm.routing.Router;
import tsvllm.torchserve.Jvm;

/** Takes one client's requests in turn. Those that are not ours go on to TorchServe. */
final class Connection extends ChannelDuplexHandler {
    /** With this many requests waiting their turn, we stop reading. */
    private static final int MAX_PIPELINED = 16;

    private final Client client;
    private final BodyBudget budget;
    private final Queue<Object> waiting = new ArrayDeque<>(2);
    private ChannelHandlerContext context;
    private Exchange current;
    private int bodyBytes;
    private boolean leftToTorchServe;
    private boolean headWritten;
    private Runnable atEnd;
    private boolean closing;

    Connection(Client client, BodyBudget budget) {
        this.client = client;
        this.budget = budget;
    }

    @Override
    public void handlerAdded(ChannelHandlerContext ctx) {
        context = ctx;
    }

    boolean isIdle() {
        return current == null && waiting.isEmpty() && client.channel.isWritable();
    }

    boolean owesHead() {
        return current != null && !headWritten;
    }

    boolean answersHeadRequest() {
        return current != null && current.request.method() == HttpMethod.HEAD;
    }

    /** Adds a comment to the reply, if that is a stream of events. */
    void sendComment() {
        if (current != null && !leftToTorchServe) {
            current.keepWaiting();
        }
    }

    /** The client will send no more. */
    void closeWhenIdle() {
        afterLastReply(this::closeAfterReplies);
    }

    /** No more requests will come here. */
    void afterLastReply(Runnable action) {
        atEnd = action;
        takeNext();
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object message) {
        if (closing) {
            ReferenceCountUtil.release(message);
        } else {
            waiting.add(message);
            takeNext();
        }
    }

    private void takeNext() {
        while (current == null && !waiting.isEmpty()) {
            headWritten = false;
            leftToTorchServe = false;
            Object message = waiting.remove();
            if (message instanceof RequestGuard.Refused) {
                RequestGuard.Refused refused = (RequestGuard.Refused) message;
                bodyBytes = 0;
                current = new Exchange(client, refused.head, refused.caller, this::finished);
                current.refuseEarly(refused.refusal);
            } else {
                take((FullHttpRequest) message);
            }
        }
        client.channel.config().setAutoRead(atEnd == null && waiting.size() < MAX_PIPELINED);
        if (atEnd != null && current == null) {
            Runnable action = atEnd;
            atEnd = null;
            action.run();
        }
    }

    private void take(FullHttpRequest request) {
        bodyBytes = request.content().readableBytes();
        // The key is looked up again, since it may have been revoked while the request waited.
        Caller caller = Access.identify(request, client.port);
        Exchange exchange = new Exchange(client, request, caller, this::finished);
        current = exchange;
        try {
            Access.checkHead(caller, request, client.port);
            if (!claim(exchange, request)) {
                leftToTorchServe = true;
                exchange.settle();
                client.channel.attr(QueuedCallers.OF_CHANNEL).set(caller);
                context.fireChannelRead(request.retain());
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
        ConnectorType port = client.port;
        if (port == ConnectorType.METRICS_CONNECTOR) {
            return false;
        }
        QueryStringDecoder uri = new QueryStringDecoder(request.uri());
        if (port != ConnectorType.MANAGEMENT_CONNECTOR && Cors.isPreflight(request)) {
            exchange.reply(200, "text/plain", "");
            return true;
        }
        if (port != ConnectorType.INFERENCE_CONNECTOR) {
            ClosedRoutes.check(request, uri);
        }
        return port != ConnectorType.MANAGEMENT_CONNECTOR
                && new Router(exchange, request, uri).claim(port == ConnectorType.ALL);
    }

    /** TorchServe's replies pass here too, which is how we learn that it has answered. */
    @Override
    public void write(ChannelHandlerContext ctx, Object message, ChannelPromise promise) {
        if (message instanceof HttpResponse) {
            headWritten = true;
            if (leftToTorchServe) {
                current.torchServeAnswers((HttpResponse) message);
            }
        }
        boolean ends = leftToTorchServe && headWritten && message instanceof LastHttpContent;
        ctx.write(message, promise);
        if (ends && current != null) {
            if (!current.keepsAlive()) {
                closeAfterReplies();
            }
            current.end();
            finished();
        }
    }

    private void finished() {
        if (current != null && !current.keepsAlive()) {
            dropWaiting();
        }
        current = null;
        leftToTorchServe = false;
        budget.release(bodyBytes);
        if (atEnd != null || !waiting.isEmpty()) {
            context.executor().execute(this::takeNext);
        }
    }

    private void closeAfterReplies() {
        context.writeAndFlush(Unpooled.EMPTY_BUFFER).addListener(ChannelFutureListener.CLOSE);
    }

    private void dropWaiting() {
        closing = true;
        waiting.forEach(ReferenceCountUtil::release);
        waiting.clear();
    }

    @Override
    public void channelInactive(ChannelHandlerContext ctx) {
        dropWaiting();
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
