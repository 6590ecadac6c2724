package tsvllm.http;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.netty.buffer.Unpooled;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.socket.ChannelInputShutdownEvent;
import io.netty.handler.codec.http.DefaultFullHttpResponse;
import io.netty.handler.codec.http.HttpClientCodec;
import io.netty.handler.codec.http.HttpObject;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
import io.netty.handler.codec.http.LastHttpContent;
import io.netty.handler.codec.http.QueryStringDecoder;
import io.netty.handler.timeout.IdleStateEvent;
import io.netty.handler.timeout.IdleStateHandler;
import io.netty.util.ReferenceCountUtil;
import java.util.ArrayDeque;
import java.util.HashMap;
import java.util.Map;
import java.util.Queue;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.auth.Access;
import tsvllm.auth.Caller;
import tsvllm.controller.Link;
import tsvllm.protocol.Header;
import tsvllm.torchserve.VllmSwitch;
import tsvllm.workers.Registry;

/**
 * Streams one request to the controller and its reply back, and then closes the connection. Each
 * side is read only as fast as the other takes it, so an upload is never held in memory.
 */
final class ControllerProxy extends ChannelInboundHandlerAdapter {
    private static final int PATIENCE_S = 30;
    private static final Pattern OPEN_ROUTES =
            Pattern.compile("/(ui|v1/files|v1/batches|v1/messages/batches)(/.*)?|/metrics/?");
    /** With this set, vLLM lets its clients change adapters. */
    private static final boolean ADAPTERS_OPEN =
            VllmSwitch.isOn("VLLM_ALLOW_RUNTIME_LORA_UPDATING");

    private final Client client;
    private final HttpRequest head;
    private final Queue<Object> early = new ArrayDeque<>();
    private Channel controller;
    private boolean requestEnded;
    private boolean replyBegun;
    private boolean replyEnded;

    private ControllerProxy(Client client, HttpRequest head) {
        this.client = client;
        this.head = head;
    }

    static boolean claims(HttpRequest head, ConnectorType port) {
        String path = new QueryStringDecoder(head.uri()).path();
        if (port != ConnectorType.INFERENCE_CONNECTOR && path.startsWith("/tsvllm/")) {
            return true;
        }
        // With just one model, its worker gives the list.
        boolean listsModels = path.equals("/v1/models") && Registry.hasStarted()
                && Registry.ours(true).size() != 1;
        boolean changesAdapters = ADAPTERS_OPEN && Access.changesAdapters(path);
        return port != ConnectorType.MANAGEMENT_CONNECTOR && !Cors.isPreflight(head)
                && (changesAdapters || listsModels || OPEN_ROUTES.matcher(path).matches());
    }

    /** Takes the place of the handler `guard`, which has checked the head. */
    static void takeOver(ChannelHandlerContext guard, Connection connection, Client client,
            HttpRequest head, Caller caller) {
        Map<String, String> ours = new HashMap<>();
        client.writeHeaders(head, ours);
        // A header's bytes are written as Latin-1.
        String who = new String(caller.json().getBytes(UTF_8), ISO_8859_1);
        head.headers()
                .set("x-tsvllm-caller", who)
                .set("x-forwarded-proto", ours.get(Header.SCHEME))
                .set("x-forwarded-prefix", RequestHead.ROOT_PATH)
                .remove("connection");
        ControllerProxy proxy = new ControllerProxy(client, head);
        if (guard.pipeline().get("half-close") != null) {
            guard.pipeline().remove("half-close");
        }
        guard.pipeline().addBefore(guard.name(), "idle", new IdleStateHandler(PATIENCE_S, 0, 0));
        guard.pipeline().replace(guard.name(), "controller", proxy);
        client.channel.config().setAutoRead(false);
        connection.afterLastReply(proxy::connect);
    }

    private void connect() {
        ChannelFuture opened = Link.connect("http", new HttpClientCodec(), new FromController());
        opened.addListener(any -> client.channel.eventLoop().execute(() -> {
            controller = opened.channel();
            client.channel.closeFuture().addListener(closed -> controller.close());
            controller.closeFuture().addListener(
                    closed -> client.channel.eventLoop().execute(this::controllerLeft));
            controller.writeAndFlush(head);
            early.forEach(controller::writeAndFlush);
            client.channel.config().setAutoRead(true);
        }));
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object piece) {
        if (requestEnded || replyEnded) {
            ReferenceCountUtil.release(piece);
        } else if (((HttpObject) piece).decoderResult().isFailure()) {
            ctx.close(); // the controller must not take half a body for a whole one
        } else if (controller == null) {
            early.add(piece);
        } else {
            client.channel.config().setAutoRead(false);
            controller.writeAndFlush(piece).addListener(
                    sent -> client.channel.config().setAutoRead(true));
        }
        requestEnded |= piece instanceof LastHttpContent;
    }

    @Override
    public void channelWritabilityChanged(ChannelHandlerContext ctx) {
        if (controller != null) {
            controller.config().setAutoRead(client.channel.isWritable());
        }
        ctx.fireChannelWritabilityChanged();
    }

    @Override
    public void userEventTriggered(ChannelHandlerContext ctx, Object event) {
        boolean silent = event instanceof IdleStateEvent && client.channel.config().isAutoRead();
        if ((silent || event instanceof ChannelInputShutdownEvent)
                && (!requestEnded || replyEnded)) {
            ctx.close();
        }
    }

    private void reply(Object part) {
        if (part instanceof HttpResponse && ((HttpResponse) part).status().code() >= 200) {
            replyBegun = true;
            HttpUtil.setKeepAlive((HttpResponse) part, false);
            Cors.allow(head, ((HttpResponse) part).headers());
        }
        ChannelFuture written = client.channel.writeAndFlush(part);
        if (replyBegun && part instanceof LastHttpContent) {
            replyEnded = true;
            controller.close();
            // Closing under a client that still sends would reset it before it has read this.
            written.addListener(sent
                    -> client.channel.eventLoop().schedule(
                            () -> client.channel.close(), requestEnded ? 0 : PATIENCE_S, SECONDS));
        }
    }

    private void controllerLeft() {
        if (!replyBegun) {
            Refusal refusal = new Refusal(503, "no_controller", "The controller is not running.");
            byte[] body = refusal.json(head.uri()).getBytes(UTF_8);
            HttpResponse whole = new DefaultFullHttpResponse(HttpVersion.HTTP_1_1,
                    HttpResponseStatus.SERVICE_UNAVAILABLE, Unpooled.wrappedBuffer(body));
            HttpUtil.setContentLength(whole, body.length);
            reply(whole);
        } else if (!replyEnded) {
            client.channel.close();
        }
    }

    private final class FromController extends ChannelInboundHandlerAdapter {
        @Override
        public void channelRead(ChannelHandlerContext ctx, Object part) {
            client.channel.eventLoop().execute(() -> reply(part));
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext ctx, Throwable cause) {
            ctx.close();
        }
    }
}
