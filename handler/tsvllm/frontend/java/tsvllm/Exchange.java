package tsvllm;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.netty.buffer.Unpooled;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelFutureListener;
import io.netty.handler.codec.http.DefaultFullHttpResponse;
import io.netty.handler.codec.http.DefaultHttpContent;
import io.netty.handler.codec.http.DefaultHttpResponse;
import io.netty.handler.codec.http.DefaultLastHttpContent;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.regex.Pattern;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;

/** The reply to one HTTP request. Everything here runs on the client's network thread. */
final class Exchange implements Receiver {
    /** Requests taken whose replies are not yet all with the kernel. A stop waits for them. */
    static final AtomicInteger UNSENT = new AtomicInteger();

    private static final Pattern PLAIN_ID = Pattern.compile("[\\w.:-]{1,128}");
    private static final int LINGER_S = 30;

    final String jobId = Link.newJobId();
    /** The id in the reply and the logs: the client's own, if it sent a plain one. */
    final String id;

    private final Channel channel;
    private final HttpRequest request;
    private final Runnable finished;
    private final long began = System.nanoTime();
    private boolean keepAlive;
    private boolean lingering;
    private Link link;
    private boolean started;
    private boolean done;
    private boolean settled;
    private boolean betweenEvents;
    private boolean eventStream;

    Exchange(Channel channel, HttpRequest request, Runnable finished) {
        this.channel = channel;
        this.request = request;
        this.finished = finished;
        this.keepAlive = HttpUtil.isKeepAlive(request);
        String given = request.headers().get("x-request-id");
        this.id = given != null && PLAIN_ID.matcher(given).matches() ? given : jobId;
        UNSENT.incrementAndGet();
    }

    @Override
    public Executor executor() {
        return channel.eventLoop();
    }

    void forward(Slot slot, RequestInput input) {
        if (!done) {
            link = slot.link;
            link.send(input, this, slot);
        }
    }

    /** Nothing more is owed: the reply is out, the client left, or TorchServe will answer. */
    void settle() {
        if (!settled) {
            settled = true;
            UNSENT.decrementAndGet();
        }
    }

    void clientLeft() {
        done = true;
        settle();
        if (link != null) {
            link.cancel(jobId);
        }
    }

    @Override
    public void receive(Predictions part, boolean last) {
        if (done) {
            return;
        }
        byte[] body = part.getResp();
        if (part.getHeaders().containsKey(Link.CUT_SHORT)) {
            channel.close();
        } else if (started) {
            chunk(body, last);
        } else {
            begin(part.getStatusCode(), part.getContentType(), part.getHeaders(), body, last);
        }
        if (last && link != null) {
            Counters.inferred(link.replica.deployment.model, System.nanoTime() - began);
        }
    }

    void reply(int status, String contentType, String body) {
        if (!done) {
            begin(status, contentType, Map.of(), body.getBytes(UTF_8), true);
        }
    }

    @Override
    public void fail(Refusal refusal) {
        if (done) {
            return;
        }
        String path = request.uri().split("\\?", 2)[0];
        Counters.refused(refusal.reason);
        if (Fleet.logsAccess()) {
            Plugin.LOG.info(
                    "access id={} status={} refused={}", id, refusal.status, refusal.reason);
        }
        if (!started) {
            Map<String, String> headers = new HashMap<>();
            if (refusal.status == 503 || refusal.status == 429) {
                headers.put("retry-after", "5");
            } else if (refusal.status == 401) {
                headers.put("www-authenticate", "Bearer");
            }
            byte[] body = refusal.json(path).getBytes(UTF_8);
            begin(refusal.status, "application/json", headers, body, true);
        } else if (betweenEvents) {
            chunk(refusal.event(path).getBytes(UTF_8), true);
        } else {
            channel.close(); // with no last chunk, the client sees that the body was cut
        }
    }

    void crash(Throwable cause) {
        Plugin.LOG.error("request {} failed in the front end", id, cause);
        fail(new Refusal(500, "internal", "The front end failed; see its log."));
    }

    /** Refuses while the client may still be sending: closing at once would reset it unread. */
    void turnAway(Refusal refusal) {
        keepAlive = false;
        lingering = !refusal.reason.equals("bad_http");
        fail(refusal);
    }

    private void begin(
            int code, String contentType, Map<String, String> headers, byte[] body, boolean whole) {
        started = true;
        HttpResponseStatus status = HttpResponseStatus.valueOf(code);
        HttpResponse head =
                whole
                        ? new DefaultFullHttpResponse(
                                HttpVersion.HTTP_1_1, status, Unpooled.wrappedBuffer(body))
                        : new DefaultHttpResponse(HttpVersion.HTTP_1_1, status);
        headers.forEach(head.headers()::set);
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
        if (!request.uri().startsWith("/tsvllm/")) {
            Counters.answered(code);
        }
        if (whole) {
            finish(channel.writeAndFlush(head));
        } else {
            eventStream = contentType.startsWith("text/event-stream");
            channel.write(head, channel.voidPromise());
            chunk(body, false);
        }
    }

    private void chunk(byte[] body, boolean last) {
        if (last) {
            finish(channel.writeAndFlush(new DefaultLastHttpContent(Unpooled.wrappedBuffer(body))));
            return;
        }
        betweenEvents = eventStream && (body.length == 0 || body[body.length - 1] == '\n');
        channel.writeAndFlush(
                new DefaultHttpContent(Unpooled.wrappedBuffer(body)), channel.voidPromise());
    }

    private void finish(ChannelFuture written) {
        done = true;
        written.addListener(sent -> settle());
        if (lingering) {
            channel.eventLoop().schedule(() -> channel.close(), LINGER_S, TimeUnit.SECONDS);
        } else if (!keepAlive) {
            written.addListener(ChannelFutureListener.CLOSE);
        }
        finished.run();
    }
}
