package tsvllm.http;

import io.netty.buffer.Unpooled;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.socket.DuplexChannel;
import io.netty.handler.codec.http.DefaultFullHttpResponse;
import io.netty.handler.codec.http.DefaultHttpContent;
import io.netty.handler.codec.http.DefaultHttpResponse;
import io.netty.handler.codec.http.DefaultLastHttpContent;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
import io.netty.handler.codec.http.LastHttpContent;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.torchserve.StockMetrics;

/** Frames one reply as HTTP, and then closes the connection unless it is to be kept. */
final class ReplyWriter {
    private static final int LINGER_S = 30;

    Map<String, String> addedHeaders = Map.of();
    boolean keepAlive;
    /** The client may still be sending, so closing at once would reset the reply unread. */
    boolean lingering;
    boolean headSent;
    boolean betweenEvents;
    private boolean eventStream;
    private final Channel channel;
    private final boolean tls;
    private final HttpRequest request;
    private final String id;
    private final Consumer<ChannelFuture> finished;

    ReplyWriter(Client client, HttpRequest request, String id, Consumer<ChannelFuture> finished) {
        this.channel = client.channel;
        this.tls = client.tls;
        this.request = request;
        this.id = id;
        this.finished = finished;
        this.keepAlive = HttpUtil.isKeepAlive(request);
    }

    void begin(
            int code, String contentType, Map<String, String> headers, byte[] body, boolean whole) {
        headSent = true;
        HttpResponseStatus status = HttpResponseStatus.valueOf(code);
        HttpResponse head = whole ? new DefaultFullHttpResponse(HttpVersion.HTTP_1_1, status,
                                            Unpooled.wrappedBuffer(body))
                                  : new DefaultHttpResponse(HttpVersion.HTTP_1_1, status);
        headers.forEach((name, value) -> {
            if (!name.startsWith(":")) {
                head.headers().set(name, value);
            }
        });
        addedHeaders.forEach(head.headers()::set);
        head.headers().remove(RequestInput.TS_STREAM_NEXT).set("x-request-id", id);
        if (!contentType.isEmpty()) {
            head.headers().set("content-type", contentType);
        }
        Cors.allow(request, head.headers());
        if (whole) {
            HttpUtil.setContentLength(head, body.length);
        } else if (request.protocolVersion().equals(HttpVersion.HTTP_1_0)) {
            keepAlive = false;
        } else {
            HttpUtil.setTransferEncodingChunked(head, true);
        }
        HttpUtil.setKeepAlive(head.headers(), request.protocolVersion(), keepAlive);
        StockMetrics.answered(code);
        if (whole) {
            finish((LastHttpContent) head);
        } else {
            eventStream = contentType.startsWith(Exchange.EVENT_STREAM);
            channel.write(head, channel.voidPromise());
            chunk(body, false);
        }
    }

    void chunk(byte[] body, boolean last) {
        if (last) {
            finish(new DefaultLastHttpContent(Unpooled.wrappedBuffer(body)));
            return;
        }
        betweenEvents = eventStream && (body.length == 0 || body[body.length - 1] == '\n');
        channel.writeAndFlush(
                new DefaultHttpContent(Unpooled.wrappedBuffer(body)), channel.voidPromise());
    }

    private void finish(LastHttpContent last) {
        ChannelFuture written = channel.writeAndFlush(last);
        if (lingering) {
            if (!tls && channel instanceof DuplexChannel) {
                written.addListener(sent -> ((DuplexChannel) channel).shutdownOutput());
            }
            channel.eventLoop().schedule(() -> channel.close(), LINGER_S, TimeUnit.SECONDS);
        } else if (!keepAlive) {
            written.addListener(ChannelFutureListener.CLOSE);
        }
        finished.accept(written);
    }
}
