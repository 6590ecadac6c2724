package tsvllm.http;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.netty.channel.Channel;
import io.netty.channel.socket.DuplexChannel;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.io.ByteArrayOutputStream;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.Executor;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.messages.Predictions;
import tsvllm.auth.Caller;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Registry;
import tsvllm.workers.WorkerChannel;

/**
 * One HTTP request, and the reply to it. Everything here runs on `executor()`, the client's network
 * thread.
 */
public final class Exchange {
    static final String EVENT_STREAM = "text/event-stream";

    private static final AtomicInteger UNSENT = new AtomicInteger();
    private static final Pattern PLAIN_ID = Pattern.compile("[\\w.:-]{1,128}");
    /** A blank line after it would end an event with no data, on which some clients fail. */
    private static final byte[] COMMENT = ": waiting\n".getBytes(UTF_8);

    /** The id under which a worker knows the request. */
    public final String jobId = WorkerChannel.newJobId();
    /** The id in the reply and the logs: the client's own, if it sent a plain one. */
    public final String id;
    public final Caller caller;
    final HttpRequest request;

    private final Client client;
    private final Channel channel;
    private final ReplyWriter writer;
    private Runnable onClientLeft = () -> {};
    private boolean begun;
    private boolean done;
    private boolean settled;
    /** A reply that is no event stream, though the head that we sent has promised one. */
    private ByteArrayOutputStream lateReply;

    Exchange(Client client, HttpRequest request, Caller caller, Runnable finished) {
        this.client = client;
        this.channel = client.channel;
        this.request = request;
        this.caller = caller;
        String given = request.headers().get("x-request-id");
        this.id = given != null && PLAIN_ID.matcher(given).matches() ? given : jobId;
        this.writer = new ReplyWriter(client, request, id, written -> {
            end();
            written.addListener(sent -> settle());
            finished.run();
        });
        UNSENT.incrementAndGet();
    }

    /** Requests taken whose replies are not yet all with the kernel. A stop waits for them. */
    public static int unsent() {
        return UNSENT.get();
    }

    public Executor executor() {
        return channel.eventLoop();
    }

    /** Sets headers for the reply, whoever gives it. */
    public void addHeaders(Map<String, String> headers) {
        writer.addedHeaders = headers;
    }

    /** Writes the client's headers and all of ours but the path, which routing chooses. */
    public void writeHeaders(Map<String, String> headers) {
        for (Map.Entry<String, String> header : request.headers()) {
            String name = header.getKey().toLowerCase(Locale.ROOT);
            headers.merge(name, header.getValue(),
                    (a, b) -> a + (name.equals("cookie") ? "; " : ", ") + b);
        }
        headers.put(Header.METHOD, request.method().name());
        headers.put(Header.QUERY, new QueryStringDecoder(request.uri()).rawQuery());
        headers.put(Header.ID, id);
        if (!RequestHead.ROOT_PATH.isEmpty()) {
            headers.put(Header.ROOT_PATH, new QueryStringDecoder(RequestHead.ROOT_PATH).path());
        }
        client.writeHeaders(request, headers);
        caller.writeHeaders(headers);
    }

    private boolean isManagement() {
        return client.port == ConnectorType.MANAGEMENT_CONNECTOR;
    }

    /** False while the client has had nothing but comments, so that any worker can still answer. */
    public boolean hasBegun() {
        return begun;
    }

    /** Whether the reply has ended, or the client has left. */
    public boolean isDone() {
        return done;
    }

    /** Whether the client will send no more. Unlike the other methods, any thread may ask. */
    public boolean hasClosedItsSide() {
        return !channel.isActive() || ((DuplexChannel) channel).isInputShutdown();
    }

    /** Sets what to do if the client leaves before the reply ends, in place of what was set. */
    public void onClientLeft(Runnable action) {
        onClientLeft = action;
    }

    /** Sends a comment, so that proxies keep the connection. Only for a request for a stream. */
    public void keepWaiting() {
        if (done) {
            return;
        }
        if (!writer.headSent) {
            writer.begin(200, EVENT_STREAM + "; charset=utf-8", Map.of(), COMMENT, false);
        } else if (writer.betweenEvents) {
            writer.chunk(COMMENT, false);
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
        end();
        settle();
        onClientLeft.run();
    }

    void end() {
        done = true;
    }

    boolean keepsAlive() {
        return writer.keepAlive;
    }

    /** For a request that routing left to TorchServe, which ignores "Connection: close". */
    void torchServeAnswers(HttpResponse head) {
        writer.keepAlive &= HttpUtil.isKeepAlive(head);
        if (!writer.keepAlive) {
            HttpUtil.setKeepAlive(head, false);
        }
        if (isManagement() && request.method() != HttpMethod.GET
                && request.method() != HttpMethod.OPTIONS) {
            caller.logChange(
                    request.method() + " " + request.uri() + " status=" + head.status().code());
        }
    }

    /** Passes on one part of a worker's reply. */
    public void receive(Predictions part, boolean last) {
        Map<String, String> headers = part.getHeaders();
        if (headers.containsKey(Header.KEEP_ALIVE)) {
            keepWaiting();
        } else if (headers.containsKey(Header.CUT_SHORT)) {
            channel.close();
        } else {
            send(part.getStatusCode(), part.getContentType(), headers, part.getResp(), last);
        }
    }

    public void reply(int status, String contentType, String body) {
        send(status, contentType, Map.of(), body.getBytes(UTF_8), true);
    }

    private void send(int status, String contentType, Map<String, String> headers, byte[] body,
            boolean last) {
        if (done) {
            return;
        }
        if (writer.headSent && !begun && !contentType.startsWith(EVENT_STREAM)) {
            lateReply = new ByteArrayOutputStream();
        }
        begun = true;
        if (!writer.headSent) {
            writer.begin(status, contentType, headers, body, last);
        } else if (lateReply == null) {
            writer.chunk(body, last);
        } else {
            lateReply.writeBytes(body);
            if (last) {
                writer.chunk(
                        Refusal.event(path(), lateReply.toString(UTF_8)).getBytes(UTF_8), true);
            }
        }
    }

    /** Ends the request with an error, in whatever way the client can still be told. */
    public void fail(Refusal refusal) {
        if (done) {
            return;
        }
        Counters.add("refusals", refusal.reason);
        if (Registry.logsAccess()) {
            String address = Objects.requireNonNullElse(client.address(request), "-").split(" ")[0];
            Jvm.LOG.info("access id={} status={} refused={} key={} client={}", id, refusal.status,
                    refusal.reason, caller, address);
        }
        if (!writer.headSent) {
            byte[] body = refusal.json(path()).getBytes(UTF_8);
            send(refusal.status, "application/json", refusal.headers, body, true);
        } else if (writer.betweenEvents) {
            writer.chunk(refusal.event(path()).getBytes(UTF_8), true);
        } else {
            channel.close(); // with no last chunk, the client sees that the body was cut
        }
    }

    private String path() {
        return new QueryStringDecoder(request.uri()).rawPath();
    }

    public void crash(Throwable cause) {
        Jvm.LOG.error("request {} failed in the front end", id, cause);
        fail(new Refusal(500, "internal", "The front end failed; see its log."));
    }

    /** Refuses before the body has been read. */
    void refuseEarly(Refusal refusal) {
        writer.keepAlive = false;
        writer.lingering = true;
        fail(refusal);
    }
}
