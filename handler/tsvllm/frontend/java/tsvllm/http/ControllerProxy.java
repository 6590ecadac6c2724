package tsvllm.http;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import io.netty.buffer.ByteBufUtil;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.SimpleChannelInboundHandler;
import io.netty.handler.codec.http.HttpClientCodec;
import io.netty.handler.codec.http.HttpContent;
import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.HttpObject;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.LastHttpContent;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.auth.Access;
import tsvllm.controller.Link;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Registry;

/**
 * Streams one request to the controller, and its reply back. Each side is read only as fast as the
 * other takes it, so neither an upload nor a download is held in memory.
 */
final class ControllerProxy extends SimpleChannelInboundHandler<HttpObject> {
    private static final Pattern CLIENTS_ROUTES =
            Pattern.compile("/(ui|v1/files|v1/batches|v1/messages/batches)(/.*)?|/metrics/?");
    /** With this set, vLLM lets its clients change adapters. */
    private static final boolean ADAPTERS_OPEN =
            Jvm.isSwitchedOn("VLLM_ALLOW_RUNTIME_LORA_UPDATING");

    private final Exchange exchange;
    private final Channel controller;
    private final Runnable readOn;
    private boolean isWriting = true;
    private volatile int status;

    /** `readOn` runs on the client's thread whenever the controller can take more of the body. */
    ControllerProxy(Client client, Exchange exchange, Runnable readOn) {
        this.exchange = exchange;
        this.readOn = readOn;
        exchange.markSent(); // a drain does not wait for the controller's own replies
        HttpRequest head = exchange.request;
        // Netty writes a header's characters as Latin-1.
        String caller = new String(exchange.caller.json().getBytes(UTF_8), ISO_8859_1);
        HttpHeaders headers = head.headers().set("x-tsvllm-caller", caller).remove("connection");
        // These only shape the URLs in this client's own reply, so any proxy may set them.
        headers.set("x-forwarded-proto", headers.get("x-forwarded-proto", client.scheme(head)))
                .set("x-forwarded-prefix",
                        headers.get("x-forwarded-prefix", RequestHead.ROOT_PATH));
        ChannelFuture opened = Link.connect("http", new HttpClientCodec(), this);
        controller = opened.channel();
        opened.addListener(any -> exchange.executor().execute(() -> send(head)));
        Refusal gone = new Refusal(503, "no_controller", "The controller is not running.");
        controller.closeFuture().addListener(
                closed -> exchange.executor().execute(() -> exchange.fail(gone)));
    }

    static boolean claims(HttpRequest head, String path, ConnectorType port) {
        if (Access.isManagement(path, port)) {
            return path.startsWith("/tsvllm/");
        }
        // With just one model, its worker gives the list.
        boolean listsModels =
                path.equals("/v1/models") && Registry.table.started && Registry.serving.size() != 1;
        boolean changesAdapters = ADAPTERS_OPEN && Access.changesAdapters(path);
        return port != ConnectorType.METRICS_CONNECTOR && !Cors.isPreflight(head)
                && (changesAdapters || listsModels || CLIENTS_ROUTES.matcher(path).matches());
    }

    boolean takesMore() {
        return !isWriting;
    }

    void send(HttpObject piece) {
        isWriting = true;
        controller.writeAndFlush(piece).addListener(sent -> exchange.executor().execute(() -> {
            isWriting = false;
            readOn.run();
        }));
    }

    void readReply(boolean clientTakesMore) {
        controller.config().setAutoRead(clientTakesMore);
    }

    void close() {
        controller.close();
    }

    @Override
    protected void channelRead0(ChannelHandlerContext ctx, HttpObject piece) {
        if (piece instanceof HttpResponse) {
            status = ((HttpResponse) piece).status().code();
            exchange.executor().execute(() -> exchange.sendHead((HttpResponse) piece));
        } else {
            byte[] bytes = ByteBufUtil.getBytes(((HttpContent) piece).content());
            exchange.executor().execute(() -> {
                if (status >= 400 || piece instanceof LastHttpContent) {
                    exchange.endRow(status, new String(bytes, UTF_8));
                }
                exchange.chunk(bytes, piece instanceof LastHttpContent);
            });
        }
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext ctx, Throwable cause) {
        ctx.close();
    }
}
