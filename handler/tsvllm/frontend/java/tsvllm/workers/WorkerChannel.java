package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.common.collect.Iterables;
import com.google.gson.JsonObject;
import io.netty.channel.Channel;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;
import java.io.IOException;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.codec.ModelResponseDecoder;
import org.pytorch.serve.util.messages.ModelInferenceRequest;
import org.pytorch.serve.util.messages.ModelWorkerResponse;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.util.messages.WorkerCommands;
import tsvllm.auth.KeyUsage;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.protocol.Message.Status;
import tsvllm.protocol.Message.Usage;
import tsvllm.torchserve.Jvm;

/**
 * Sits on the socket to one worker process, and hands each part of a reply to its receiver. It
 * stays out of the way until the load reply shows that the handler is ours.
 */
public final class WorkerChannel extends ChannelDuplexHandler {
    /** A worker sends its status every second, so one that is silent for this long is stuck. */
    private static final double RESPONSIVE_S = 3;

    public final Deployment deployment;
    /** Unlike TorchServe's id, this is new for each process. */
    final String id = newJobId();
    final Channel channel;
    final AtomicReference<Forwarding> suspect = new AtomicReference<>();
    volatile Status status = new Status();
    volatile List<Rank> ranks = List.of();
    volatile double heardAt = Jvm.now();

    private final Replica replica;
    private final Map<String, Receiver> jobs = new ConcurrentHashMap<>();
    private final Map<Executor, List<Runnable>> deliveries = new IdentityHashMap<>();
    /** Requests whose clients left a stuck worker. One of them may be why it is stuck. */
    private final Set<Fingerprint> leftWhileSilent = ConcurrentHashMap.newKeySet();
    private JsonObject order;
    private volatile boolean isToServe;

    WorkerChannel(Replica replica, Channel channel) {
        this.replica = replica;
        this.deployment = replica.deployment;
        this.channel = channel;
        String decoder = channel.pipeline().context(ModelResponseDecoder.class).name();
        channel.pipeline().addAfter(decoder, "tsvllm", this);
    }

    public static String newJobId() {
        ThreadLocalRandom random = ThreadLocalRandom.current();
        return new UUID(random.nextLong(), random.nextLong()).toString();
    }

    boolean isConnected() {
        return !ranks.isEmpty() && channel.isActive();
    }

    /** It has obeyed its first order, and so has the model's adapters. */
    boolean isUp() {
        return isConnected() && status.order > 0;
    }

    /**
     * Whether it may be sent requests. This turns false before an order to unload is written, so no
     * request can follow that order on the socket.
     */
    boolean isReady() {
        return isToServe && status.state.equals("ready");
    }

    boolean isResponsive() {
        return Jvm.now() - heardAt < RESPONSIVE_S;
    }

    /** Passes on a new order from the table, and has each open request check that it may go on. */
    void refresh() {
        JsonObject latest = deployment.listing.orders.get(id);
        if (latest != null && !latest.equals(order)) {
            order = latest;
            isToServe = order.get("load").getAsBoolean();
            tell(id, order.toString());
            deployment.retryHeld();
        }
        if (Registry.table.cutting) {
            failAll();
        }
        requests().forEach(Forwarding::review);
    }

    /** The clients' requests, without the controller's and TorchServe's own. */
    private Iterable<Forwarding> requests() {
        return Iterables.filter(jobs.values(), Forwarding.class);
    }

    public void send(RequestInput input, Receiver receiver) {
        jobs.put(input.getRequestId(), receiver);
        write(input);
        if (!channel.isActive()) {
            failAll();
        }
    }

    /** Does nothing if the job has ended. */
    void cancel(String jobId, Fingerprint request) {
        if (jobs.remove(jobId) != null) {
            if (!isResponsive()) {
                request.digest();
                leftWhileSilent.add(request);
            }
            tell(jobId, "{\"type\":\"cancel\"}");
        }
    }

    /** Sends one of Python's `Control` messages, which get no reply. */
    void tell(String jobId, String json) {
        RequestInput input = new RequestInput(jobId);
        input.getHeaders().put(Header.CONTROL, json);
        write(input);
    }

    private void write(RequestInput input) {
        ModelInferenceRequest request = new ModelInferenceRequest("");
        request.addRequest(input);
        channel.writeAndFlush(request);
    }

    /** This runs on the socket's thread, so that the error follows every part that has come. */
    private void failAll() {
        Refusal cause = Registry.table.cutting ? Refusal.cutByShutdown() : Refusal.workerDied();
        channel.eventLoop().execute(() -> jobs.forEach((jobId, receiver) -> {
            if (jobs.remove(jobId) != null) {
                receiver.executor().execute(() -> receiver.fail(cause));
            }
        }));
    }

    /** Takes over each job that TorchServe's worker thread sends. That thread waits meanwhile. */
    @Override
    public void write(ChannelHandlerContext ctx, Object message, ChannelPromise promise) {
        if (message instanceof ModelInferenceRequest && !ranks.isEmpty()) {
            ModelInferenceRequest request = (ModelInferenceRequest) message;
            if (!request.getModelName().isEmpty()) {
                request.getRequestBatch().forEach(this::adopt);
                promise.setSuccess();
                return;
            }
        }
        ctx.write(message, promise);
    }

    private void adopt(RequestInput input) {
        Job job = TorchServeFields.takeJob(replica.thread, input.getRequestId());
        if (job == null) {
            return;
        }
        if (job.getCmd() == WorkerCommands.STREAMPREDICT) {
            input.getHeaders().put(Header.GRPC_STREAM, "true");
        }
        Sender sender = new QueuedJob(job, channel.eventLoop());
        if (job.getCmd() == WorkerCommands.DESCRIBE) {
            send(input, sender);
        } else {
            new Forwarding(sender, TorchServeFields.callerOf(job), input, deployment).dispatch();
        }
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object frame) {
        ModelWorkerResponse response = (ModelWorkerResponse) frame;
        boolean isLoadReply = ranks.isEmpty();
        heardAt = Jvm.now();
        Message message = Message.parse(response.getMessage());
        if (message instanceof Status) {
            onStatus((Status) message, response.getCode() == 200);
        } else if (message instanceof Usage) {
            KeyUsage.add(deployment.listing.names.get(0), (Usage) message);
        } else if (message instanceof Message.Fatal) {
            Receiver job = jobs.get(((Message.Fatal) message).job);
            if (job instanceof Forwarding) {
                deployment.fatalRequests.refuse(((Forwarding) job).fingerprint, "kills_engines",
                        "makes the model's engine crash");
            }
        }
        if (!leftWhileSilent.isEmpty()) {
            leftWhileSilent.clear();
        }
        if (isLoadReply) {
            ctx.fireChannelRead(frame);
        } else {
            deliver(response.getPredictions());
        }
    }

    private void onStatus(Status news, boolean hasStarted) {
        Status before = status;
        status = news;
        deployment.isOurs = true;
        replica.failure = hasStarted ? null : news;
        if (hasStarted && ranks.isEmpty()) {
            String mode = Jvm.setting("metrics_mode", "log");
            tell(id, Message.JSON.toJson(Map.of("type", "hello", "metrics_mode", mode)));
            replica.hasStarted = true;
            // TorchServe would give a worker up for good. The controller decides when to do that.
            deployment.model.setMaxRetryTimeoutInMill(Long.MAX_VALUE);
        }
        if (hasStarted && ranks.size() != news.ranks) {
            ranks = IntStream.range(0, news.ranks)
                            .mapToObj(rank -> new Rank(this, rank))
                            .collect(Collectors.toList());
        }
        replica.failures = isReady() ? 0 : replica.failures;
        if (!news.state.equals(before.state) || news.order != before.order
                || news.waiting != before.waiting) {
            deployment.retryHeld();
            Registry.reportSoon();
        }
    }

    private void deliver(List<Predictions> parts) {
        for (Predictions part : parts) {
            boolean last = "false".equals(part.getHeaders().get(RequestInput.TS_STREAM_NEXT));
            Receiver job = last ? jobs.remove(part.getRequestId()) : jobs.get(part.getRequestId());
            String key = part.getHeaders().get(Header.ROW);
            if (key != null) {
                KeyUsage.addRow(key, part.getStatusCode(), new String(part.getResp(), UTF_8));
            } else if (job != null) {
                deliveries.computeIfAbsent(job.executor(), any -> new ArrayList<>())
                        .add(() -> job.receive(part, last));
            }
        }
        // Each executor gets one task for all its streams in this frame, where TorchServe would
        // submit one for each token.
        deliveries.forEach((executor, batch) -> executor.execute(() -> runEach(batch)));
        deliveries.clear();
    }

    private static void runEach(List<Runnable> batch) {
        for (Runnable delivery : batch) {
            try {
                delivery.run();
            } catch (RuntimeException e) {
                Jvm.LOG.warn("a reply could not be delivered", e);
            }
        }
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext ctx, Throwable cause) {
        if (cause instanceof IOException && deployment.isOurs) {
            ctx.close(); // the worker's death is logged once, with its exit code
        } else {
            ctx.fireExceptionCaught(cause);
        }
    }

    @Override
    public void channelInactive(ChannelHandlerContext ctx) {
        if (deployment.isOurs) {
            TorchServeFields.forgetLoad(replica.thread);
        }
        Set<Fingerprint> open = new HashSet<>(leftWhileSilent);
        requests().forEach(request -> open.add(request.fingerprint));
        if (!open.isEmpty() && deployment.listing.holdS > 0 && !replica.wasStopped()) {
            deployment.fatalRequests.workerDied(open);
            replica.failures = 0; // a request may be the cause, and must not fail the replica
        }
        failAll();
        Registry.reportSoon();
        ctx.fireChannelInactive();
    }
}
