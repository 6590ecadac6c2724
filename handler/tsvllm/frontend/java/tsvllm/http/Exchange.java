package tsvllm.http;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.netty.buffer.Unpooled;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.socket.DuplexChannel;
import io.netty.handler.codec.http.DefaultHttpContent;
import io.netty.handler.codec.http.DefaultHttpResponse;
import io.netty.handler.codec.http.DefaultLastHttpContent;
import io.netty.handler.codec.http.FullHttpResponse;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.io.ByteArrayOutputStream;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.Executor;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.BooleanSupplier;
import java.util.function.Supplier;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.auth.Caller;
import tsvllm.protocol.Header;
import tsvllm.protocol.Row;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;
import tsvllm.torchserve.StockMetrics;
import tsvllm.workers.Registry;
import tsvllm.workers.Sender;
import tsvllm.workers.WorkerChannel;

/**
 * One HTTP request, and the reply to it. Everything here runs on `executor()`, the client's network
 * thread.
 */
public final class Exchange implements Sender {
    static final String EVENT_STREAM = "text/event-stream";

    private static final AtomicInteger UNSENT = new AtomicInteger();
    private static final Pattern PLAIN_ID = Pattern.compile("[\\w.:-]{1,128}");
    /** TorchServe's own errors. One of the excepted type holds the words of a handler. */
    private static final Pattern STOCK_ERROR =
            Pattern.compile("\\{\\s+\"code\": \\d+,\\s+\"type\": \"(?!InternalServer)");
    /** A blank line after it would end an event with no data, on which some clients fail. */
    private static final byte[] COMMENT = ": waiting\n".getBytes(UTF_8);

    public final Row row;
    public Caller caller = Caller.VISITOR;
    /** This reads the body, so it is asked only once the request has had to wait. */
    public BooleanSupplier asksForStream;
    /** Gives an error that says more than a worker's 404 does, or null. */
    public Supplier<Refusal> betterNotFound = () -> null;
    final HttpRequest request;
    boolean hasWholeRequest;
    boolean keepAlive;
    boolean headSent;
    boolean isLeftToTorchServe;

    private final Client client;
    private final Channel channel;
    private final Runnable onFinished;
    private Runnable onClientLeft = () -> {};
    private Map<String, String> addedHeaders = Map.of();
    private boolean isEventStream;
    private boolean betweenEvents;
    private boolean begun;
    private boolean done;
    private boolean isUnsent = true;
    /** A reply that is no event stream, though the head that we sent has promised one. */
    private ByteArrayOutputStream lateReply;

    Exchange(Client client, HttpRequest request, Runnable onFinished) {
        this.client = client;
        this.channel = client.channel;
        this.request = request;
        this.onFinished = onFinished;
        this.keepAlive = HttpUtil.isKeepAlive(request);
        String given = request.headers().get("x-request-id");
        String job = WorkerChannel.newJobId();
        this.row = new Row(job, given != null && PLAIN_ID.matcher(given).matches() ? given : job);
        row.isClosed = Cors.isPreflight(request)
                || request.method() == HttpMethod.GET
                        && request.headers().contains("x-tsvllm-page");
        UNSENT.incrementAndGet();
    }

    /** The requests whose replies the kernel does not have in full yet. A stop waits for them. */
    public static int unsent() {
        return UNSENT.get();
    }

    /** Takes this request out of `unsent`. */
    void markSent() {
        if (isUnsent) {
            isUnsent = false;
            UNSENT.decrementAndGet();
        }
    }

    @Override
    public Executor executor() {
        return channel.eventLoop();
    }

    @Override
    public Row row(String job, String id) {
        return row;
    }

    void endRow(int status, String error) {
        row.end(caller, path(), status, error);
    }

    /** Sets headers for the reply, whoever gives it. */
    @Override
    public void addHeaders(Map<String, String> headers) {
        addedHeaders = headers;
    }

    /**
     * Writes the client's headers and ours for a worker. The key and the path are added elsewhere.
     */
    public void writeHeaders(Map<String, String> headers) {
        for (Map.Entry<String, String> header : request.headers()) {
            String name = header.getKey().toLowerCase(Locale.ROOT);
            headers.merge(name, header.getValue(),
                    (a, b) -> a + (name.equals("cookie") ? "; " : ", ") + b);
        }
        headers.put(Header.METHOD, request.method().name());
        headers.put(Header.QUERY, new QueryStringDecoder(request.uri()).rawQuery());
        headers.put(Header.ID, row.id);
        if (!RequestHead.ROOT_PATH.isEmpty()) {
            headers.put(Header.ROOT_PATH, new QueryStringDecoder(RequestHead.ROOT_PATH).path());
        }
        client.writeHeaders(request, headers);
    }

    /** False while the client has had nothing but comments, so that any worker can still answer. */
    @Override
    public boolean hasBegun() {
        return begun;
    }

    /** Whether the reply has ended, or the client has left. */
    @Override
    public boolean hasLeft() {
        return done;
    }

    /** Whether the client will send no more. Unlike the other methods, any thread may ask. */
    @Override
    public boolean mayHaveLeft() {
        return !channel.isActive() || ((DuplexChannel) channel).isInputShutdown();
    }

    /** Sets what to do if the client leaves before the reply ends, in place of what was set. */
    public void onClientLeft(Runnable action) {
        onClientLeft = action;
    }

    void clientLeft() {
        row.isClosed |= isLeftToTorchServe; // its worker reports it, under TorchServe's id
        endRow(499, "The connection closed before the reply was complete.");
        done = true;
        markSent();
        onClientLeft.run();
    }

    /** Sends a comment if the request is for a stream, so that proxies keep the connection. */
    @Override
    public void keepWaiting() {
        Pipeline.SLOW_WORK.execute(() -> {
            if (asksForStream.getAsBoolean()) {
                executor().execute(this::sendComment);
            }
        });
    }

    void sendComment() {
        if (!headSent) {
            sendHead(head(200, EVENT_STREAM + "; charset=utf-8", Map.of()));
        }
        if (betweenEvents) {
            chunk(COMMENT, false);
        }
    }

    /** Passes on one part of a worker's reply. */
    @Override
    public void receive(Predictions part, boolean last) {
        Map<String, String> headers = part.getHeaders();
        Refusal notFound = last && part.getStatusCode() == 404 ? betterNotFound.get() : null;
        row.isClosed |= last && notFound == null; // the worker has reported it
        if (notFound != null) {
            fail(notFound);
        } else if (headers.containsKey(Header.KEEP_ALIVE)) {
            sendComment();
        } else if (headers.containsKey(Header.CUT_SHORT)) {
            channel.close();
        } else {
            send(part.getStatusCode(), part.getContentType(), headers, part.getResp(), last);
        }
    }

    public void reply(int status, String contentType, String body) {
        endRow(status, body);
        send(status, contentType, Map.of(), body.getBytes(UTF_8), true);
    }

    private void send(int status, String contentType, Map<String, String> headers, byte[] body,
            boolean last) {
        if (!headSent) {
            HttpResponse head = head(status, contentType, headers);
            if (last) {
                HttpUtil.setContentLength(head, body.length);
            }
            sendHead(head);
        } else if (!begun && !contentType.startsWith(EVENT_STREAM)) {
            lateReply = new ByteArrayOutputStream();
        }
        begun = true;
        if (lateReply == null) {
            chunk(body, last);
            return;
        }
        lateReply.writeBytes(body);
        if (last) {
            chunk(Refusal.event(path(), lateReply.toString(UTF_8)).getBytes(UTF_8), true);
        }
    }

    private static HttpResponse head(int status, String contentType, Map<String, String> headers) {
        HttpResponse head =
                new DefaultHttpResponse(HttpVersion.HTTP_1_1, HttpResponseStatus.valueOf(status));
        headers.forEach((name, value) -> {
            if (!name.startsWith(":") && !name.equals(RequestInput.TS_STREAM_NEXT)) {
                head.headers().set(name, value);
            }
        });
        if (!contentType.isEmpty()) {
            head.headers().set("content-type", contentType);
        }
        return head;
    }

    /** Frames the reply by its length if the head has one. `chunk` sends the body. */
    void sendHead(HttpResponse head) {
        if (done) {
            return;
        }
        headSent = true;
        isEventStream = betweenEvents = Codec.isEventStream(head);
        addedHeaders.forEach(head.headers()::set);
        head.headers().set("x-request-id", row.id);
        Cors.allow(request, head.headers());
        if (!HttpUtil.isContentLengthSet(head)) {
            boolean knowsChunks = !request.protocolVersion().equals(HttpVersion.HTTP_1_0);
            head.headers().remove("transfer-encoding");
            HttpUtil.setTransferEncodingChunked(head, knowsChunks);
            keepAlive &= knowsChunks;
        }
        keepAlive &= hasWholeRequest;
        HttpUtil.setKeepAlive(head.headers(), request.protocolVersion(), keepAlive);
        StockMetrics.answered(head.status().code());
        channel.write(head, channel.voidPromise());
    }

    void chunk(byte[] body, boolean last) {
        if (done) {
            return;
        }
        if (last) {
            finish(channel.writeAndFlush(new DefaultLastHttpContent(Unpooled.wrappedBuffer(body))));
            return;
        }
        betweenEvents = isEventStream && (body.length == 0 || body[body.length - 1] == '\n');
        channel.writeAndFlush(
                new DefaultHttpContent(Unpooled.wrappedBuffer(body)), channel.voidPromise());
    }

    /** `written` is the write of the reply's last piece. */
    void finish(ChannelFuture written) {
        done = true;
        written.addListener(sent -> markSent());
        if (!keepAlive && hasWholeRequest) {
            written.addListener(ChannelFutureListener.CLOSE);
        } else if (!keepAlive && !client.tls) {
            // To close under a client that still sends would reset it before it has read the reply.
            // So the client closes, or else the connection's timeout does.
            written.addListener(sent -> ((DuplexChannel) channel).shutdownOutput());
        }
        onFinished.run();
    }

    /** Ends the request with an error, in whatever way the client can still be told. */
    @Override
    public void fail(Refusal refusal) {
        if (done) {
            return;
        }
        endRow(refusal.status, refusal.getMessage());
        Counters.add("refusals", refusal.reason);
        if (Registry.table.accessLog) {
            Jvm.LOG.info("access id={} status={} refused={} key={} client={}", row.id,
                    refusal.status, refusal.reason, caller, client.nameInLog(request));
        }
        if (!headSent) {
            byte[] body = refusal.json(path()).getBytes(UTF_8);
            send(refusal.status, "application/json", refusal.headers, body, true);
        } else if (betweenEvents) {
            chunk(refusal.event(path()).getBytes(UTF_8), true);
        } else {
            channel.close(); // with no last chunk, the client sees that the body was cut
        }
    }

    public void crash(Throwable cause) {
        Jvm.LOG.error("request {} failed in the front end", row.id, cause);
        fail(new Refusal(500, "internal", "The front end failed; see its log."));
    }

    private String path() {
        return new QueryStringDecoder(request.uri()).rawPath();
    }

    void leaveToTorchServe() {
        isLeftToTorchServe = true;
        markSent();
    }

    /** TorchServe would keep a connection open though its client has asked to close it. */
    void noteTorchServesHead(HttpResponse head) {
        if (head.status().code() >= 400 && head instanceof FullHttpResponse) {
            String body = ((FullHttpResponse) head).content().toString(UTF_8);
            if (STOCK_ERROR.matcher(body).lookingAt()) {
                endRow(head.status().code(), body);
                head.headers().set("x-request-id", row.id);
            }
        }
        headSent = true;
        keepAlive &= HttpUtil.isKeepAlive(head);
        HttpUtil.setKeepAlive(head.headers(), request.protocolVersion(), keepAlive);
        if (client.port == ConnectorType.MANAGEMENT_CONNECTOR && request.method() != HttpMethod.GET
                && request.method() != HttpMethod.OPTIONS) {
            caller.logChange(
                    request.method() + " " + request.uri() + " status=" + head.status().code());
        }
    }
}
