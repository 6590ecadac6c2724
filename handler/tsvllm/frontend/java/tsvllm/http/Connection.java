package tsvllm.http;

import io.netty.buffer.CompositeByteBuf;
import io.netty.buffer.Unpooled;
import io.netty.channel.Channel;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelOutboundBuffer;
import io.netty.channel.ChannelPromise;
import io.netty.channel.socket.ChannelInputShutdownEvent;
import io.netty.handler.codec.CodecException;
import io.netty.handler.codec.http.DefaultFullHttpRequest;
import io.netty.handler.codec.http.DefaultFullHttpResponse;
import io.netty.handler.codec.http.EmptyHttpHeaders;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpContent;
import io.netty.handler.codec.http.HttpObject;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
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
import tsvllm.routing.Router;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;

/**
 * Serves one client's requests, one at a time. Each has its head checked before any of its body is
 * kept, and then goes to the controller, to one of our models, or on to TorchServe.
 */
final class Connection extends ChannelDuplexHandler {
    /** The event that comes once a second. */
    static final Object TICK = new Object();
    /** How long a client may stall while sending a request, or while reading a reply. */
    static final int TIMEOUT_S = 30;
    /** Longer than the minute for which most proxies keep a connection, so that they close it. */
    private static final int IDLE_TIMEOUT_S = Integer.parseInt(
            System.getenv().getOrDefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "120").trim());
    private static final int MAX_UNREAD_PIECES = 16;
    /** Netty copies a body together each time that it has this many pieces. */
    private static final int MAX_BODY_PIECES = 1 << 16;

    private final Client client;
    private final Channel channel;
    /** Null unless the port had too many connections when this one opened. */
    private final Refusal overLimit;
    private final SlowReader slowReader = new SlowReader();
    /** What the client has sent ahead of its turn, or faster than the controller takes it. */
    private final Queue<HttpObject> unread = new ArrayDeque<>(4);
    private ChannelHandlerContext context;
    private boolean isNew = true;
    private boolean inputClosed;
    private boolean closing;
    private int silentSeconds;

    /** Null between requests. The fields below it belong to this request. */
    Exchange current;
    private QueryStringDecoder uri;
    /** Null unless the controller serves it. */
    private ControllerProxy proxy;
    private BodyBudget budget;
    private CompositeByteBuf body;

    Connection(Client client, Refusal overLimit) {
        this.client = client;
        this.channel = client.channel;
        this.overLimit = overLimit;
    }

    @Override
    public void handlerAdded(ChannelHandlerContext ctx) {
        context = ctx;
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object piece) {
        if (closing) {
            ReferenceCountUtil.release(piece);
        } else {
            silentSeconds = 0;
            unread.add((HttpObject) piece);
            readOn();
        }
    }

    /** Whether it is the client's turn, to begin a request or to send more of one. */
    private boolean awaitsClient() {
        return current == null || !current.hasWholeRequest && (proxy == null || proxy.takesMore());
    }

    private void readOn() {
        while (!unread.isEmpty() && awaitsClient()) {
            HttpObject piece = unread.remove();
            if (current == null) {
                isNew = false;
                current = new Exchange(client, (HttpRequest) piece, this::finished);
            }
            Exchange exchange = current;
            try {
                if (piece instanceof HttpRequest) {
                    takeHead((HttpRequest) piece);
                } else {
                    takeBody((HttpContent) piece);
                }
            } catch (Refusal refusal) {
                exchange.fail(refusal);
            } catch (RuntimeException e) {
                exchange.crash(e);
            } finally {
                ReferenceCountUtil.release(piece);
            }
        }
        channel.config().setAutoRead(!inputClosed && unread.size() < MAX_UNREAD_PIECES);
        if (inputClosed && awaitsClient()) {
            context.writeAndFlush(Unpooled.EMPTY_BUFFER).addListener(ChannelFutureListener.CLOSE);
        }
    }

    private void takeHead(HttpRequest head) throws Refusal {
        uri = RequestHead.prepare(head, client.port);
        String path = uri.path();
        if (overLimit != null) {
            current.keepAlive = false;
            if (!Access.isProbe(head, path)) {
                throw overLimit;
            }
        }
        WebPageGuard.check(head, path, client);
        current.caller = Access.identify(head, path, client.port);
        Access.checkHead(current.caller, head, path, client.port);
        boolean asksToContinue = HttpUtil.is100ContinueExpected(head);
        head.headers().remove("expect");
        if (ControllerProxy.claims(head, path, client.port)) {
            proxy = new ControllerProxy(client, current, this::readOn);
        } else {
            budget = new BodyBudget(HttpUtil.getContentLength(head, 0L));
            body = channel.alloc().compositeBuffer(MAX_BODY_PIECES);
        }
        if (asksToContinue) {
            context.writeAndFlush(
                    new DefaultFullHttpResponse(HttpVersion.HTTP_1_1, HttpResponseStatus.CONTINUE));
        }
    }

    private void takeBody(HttpContent piece) throws Refusal {
        if (piece.decoderResult().isFailure()) {
            throw new Refusal(400, "bad_http", "The body's chunks are malformed.");
        }
        current.hasWholeRequest = piece instanceof LastHttpContent;
        if (proxy != null) {
            proxy.send(piece.retain());
            return;
        }
        budget.take(piece.content().readableBytes());
        body.addComponent(true, piece.content().retain());
        if (current.hasWholeRequest) {
            HttpRequest head = current.request;
            head.headers().remove("transfer-encoding").set("content-length", body.readableBytes());
            FullHttpRequest request = new DefaultFullHttpRequest(head.protocolVersion(),
                    head.method(), head.uri(), body, head.headers(), EmptyHttpHeaders.INSTANCE);
            body = null;
            try {
                dispatch(request);
            } finally {
                request.release();
            }
        }
    }

    private void dispatch(FullHttpRequest request) throws Refusal {
        ConnectorType port = client.port;
        boolean isInference =
                port == ConnectorType.INFERENCE_CONNECTOR || port == ConnectorType.ALL;
        if (isInference && Cors.isPreflight(request)) {
            current.reply(200, "text/plain", "");
            return;
        }
        if (port != ConnectorType.INFERENCE_CONNECTOR) {
            ClosedRoutes.check(request, uri);
        }
        if (!isInference || !new Router(current, request, uri).claim(port == ConnectorType.ALL)) {
            current.leaveToTorchServe();
            channel.attr(Caller.OF_CHANNEL).set(current.caller);
            context.fireChannelRead(request.retain());
        }
    }

    /** TorchServe's replies pass here too, which is how we learn that it has answered. */
    @Override
    public void write(ChannelHandlerContext ctx, Object message, ChannelPromise promise) {
        if (current == null || !current.isLeftToTorchServe) {
            ctx.write(message, promise);
            return;
        }
        if (message instanceof HttpResponse) {
            current.noteTorchServesHead((HttpResponse) message);
        }
        if (current.headSent && message instanceof LastHttpContent) {
            current.finish(ctx.writeAndFlush(message, promise.unvoid()));
        } else {
            ctx.write(message, promise);
        }
    }

    private void finished() {
        closing |= !current.keepAlive;
        forgetRequest();
        silentSeconds = 0;
        if (inputClosed || !unread.isEmpty() || !channel.config().isAutoRead()) {
            context.executor().execute(this::readOn);
        }
    }

    private void forgetRequest() {
        if (proxy != null) {
            proxy.close();
        }
        if (budget != null) {
            budget.release();
        }
        ReferenceCountUtil.release(body);
        while (closing && !unread.isEmpty()) {
            ReferenceCountUtil.release(unread.remove());
        }
        current = null;
        proxy = null;
        budget = null;
        body = null;
    }

    @Override
    public void userEventTriggered(ChannelHandlerContext ctx, Object event) {
        if (event == TICK) {
            checkTimeouts();
        } else if (event instanceof ChannelInputShutdownEvent) {
            inputClosed = true;
            readOn();
        }
    }

    private void checkTimeouts() {
        ChannelOutboundBuffer unsent = channel.unsafe().outboundBuffer();
        boolean isSending = unsent != null && unsent.current() != null;
        if (isSending && slowReader.isStuck(unsent)) {
            Counters.add("refusals", "slow_reader");
            // This bypasses the TLS handler, which would wait to send its close_notify.
            channel.pipeline().firstContext().close();
        }
        silentSeconds = awaitsClient() && !isSending ? silentSeconds + 1 : 0;
        boolean isIdle = current == null && !isNew && !closing;
        if (silentSeconds <= (isIdle ? IDLE_TIMEOUT_S : TIMEOUT_S)) {
            return;
        }
        if (current != null) {
            String problem = "No more of the body came for " + TIMEOUT_S + " s.";
            current.fail(new Refusal(408, "slow_sender", problem));
            return;
        }
        if (isNew) {
            Counters.add("refusals", "slow_sender");
        }
        channel.close();
    }

    @Override
    public void channelWritabilityChanged(ChannelHandlerContext ctx) {
        if (proxy != null) {
            proxy.readReply(channel.isWritable());
        }
    }

    @Override
    public void channelInactive(ChannelHandlerContext ctx) {
        if (current != null) {
            current.clientLeft();
        }
        closing = true;
        forgetRequest();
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
