package tsvllm.workers;

import io.netty.channel.Channel;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;
import java.io.IOException;
import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.ThreadLocalRandom;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.messages.ModelInferenceRequest;
import org.pytorch.serve.util.messages.ModelWorkerResponse;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.util.messages.WorkerCommands;
import tsvllm.auth.KeyUsage;
import tsvllm.auth.QueuedCallers;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.protocol.Status;
import tsvllm.protocol.Usage;
import tsvllm.torchserve.Jvm;

/**
 * Sits on the socket to one worker process, and owns its open jobs. It stays out of the way until
 * the load reply shows that the handler is ours.
 */
public final class WorkerChannel extends ChannelDuplexHandler {
    private static final class Open {
        final Receiver receiver;
        final Slot slot;

        Open(Receiver receiver, Slot slot) {
            this.receiver = receiver;
            this.slot = slot;
        }
    }

    public final Replica replica;
    public final Channel channel;
    public volatile Status status = new Status();
    public volatile List<Slot> slots = List.of();

    private final Map<String, Open> jobs = new ConcurrentHashMap<>();
    private final Map<Executor, List<Runnable>> deliveries = new IdentityHashMap<>();

    WorkerChannel(Replica replica, Channel channel) {
        this.replica = replica;
        this.channel = channel;
    }

    public static String newJobId() {
        ThreadLocalRandom random = ThreadLocalRandom.current();
        return new UUID(random.nextLong(), random.nextLong()).toString();
    }

    /** Whether the worker answers, even if only to say that its engine is down. */
    public boolean answers() {
        return !slots.isEmpty() && channel.isActive();
    }

    boolean ready() {
        return answers() && status.state.equals("ready");
    }

    int open() {
        return jobs.size();
    }

    public void send(RequestInput input, Receiver receiver, Slot slot) {
        track(input.getRequestId(), receiver, slot);
        write(input);
        if (!channel.isActive()) {
            fail(input.getRequestId());
        }
    }

    public void cancel(String id) {
        if (untrack(id) != null) {
            RequestInput input = new RequestInput(id);
            input.getHeaders().put(Header.CONTROL, "cancel");
            write(input);
        }
    }

    /** Jobs from TorchServe's queue do not tell us when their client leaves. */
    void cancelAbandoned() {
        jobs.forEach((id, open) -> {
            if (open.receiver instanceof QueuedJob
                    && TorchServeFields.clientLeft(((QueuedJob) open.receiver).job)) {
                cancel(id);
            }
        });
    }

    /** For a stop, which cannot wait until a killed worker's socket closes. */
    void failAll() {
        channel.eventLoop().execute(() -> jobs.keySet().forEach(this::fail));
    }

    private void write(RequestInput input) {
        ModelInferenceRequest request = new ModelInferenceRequest("");
        request.addRequest(input);
        channel.writeAndFlush(request);
    }

    private void track(String id, Receiver receiver, Slot slot) {
        slot.open.incrementAndGet();
        jobs.put(id, new Open(receiver, slot));
    }

    private Open untrack(String id) {
        Open open = jobs.remove(id);
        if (open != null) {
            open.slot.open.decrementAndGet();
        }
        return open;
    }

    private void fail(String id) {
        Open open = untrack(id);
        if (open != null) {
            Refusal cause = Registry.draining ? Refusals.cutByShutdown() : Refusals.workerDied();
            open.receiver.executor().execute(() -> open.receiver.fail(cause));
        }
    }

    /** Takes over each job that TorchServe's worker thread sends. That thread waits meanwhile. */
    @Override
    public void write(ChannelHandlerContext ctx, Object message, ChannelPromise promise) {
        if (message instanceof ModelInferenceRequest && !slots.isEmpty()) {
            ModelInferenceRequest request = (ModelInferenceRequest) message;
            if (!request.getModelName().isEmpty()) {
                request.getRequestBatch().forEach(this::adopt);
            }
        }
        ctx.write(message, promise);
    }

    private void adopt(RequestInput input) {
        Job job = TorchServeFields.takeJob(replica.worker, input.getRequestId());
        if (job != null) {
            QueuedCallers.writeHeaders(job);
            track(input.getRequestId(), new QueuedJob(job), slots.get(0));
            if (job.getCmd() == WorkerCommands.STREAMPREDICT) {
                input.getHeaders().put(Header.GRPC_STREAM, "true");
            }
        }
    }

    @Override
    public void channelRead(ChannelHandlerContext ctx, Object message) {
        ModelWorkerResponse response = (ModelWorkerResponse) message;
        boolean loaded = !slots.isEmpty();
        Message news = Message.parse(response.getMessage());
        if (news instanceof Status) {
            update((Status) news, !loaded && response.getCode() == 200);
        } else if (news instanceof Usage) {
            String model = replica.deployment.servedName();
            ((Usage) news).tokens.forEach((key, n) -> KeyUsage.add(model, key, n[0], n[1], n[2]));
        }
        if (!loaded) {
            ctx.fireChannelRead(message);
            return;
        }
        for (Predictions part : response.getPredictions()) {
            boolean last = "false".equals(part.getHeaders().get(RequestInput.TS_STREAM_NEXT));
            Open open = last ? untrack(part.getRequestId()) : jobs.get(part.getRequestId());
            if (open != null) {
                deliveries.computeIfAbsent(open.receiver.executor(), any -> new ArrayList<>())
                        .add(() -> open.receiver.receive(part, last));
            }
        }
        // One hand-over for all the streams of a frame, where TorchServe makes one a token.
        deliveries.forEach((executor, batch) -> executor.execute(() -> deliver(batch)));
        deliveries.clear();
    }

    private static void deliver(List<Runnable> batch) {
        for (Runnable delivery : batch) {
            try {
                delivery.run();
            } catch (RuntimeException e) {
                Jvm.LOG.warn("a reply could not be delivered", e);
            }
        }
    }

    private void update(Status news, boolean justLoaded) {
        status = news;
        replica.onStatus(news);
        if (justLoaded) {
            RequestInput hello = new RequestInput(newJobId());
            hello.getHeaders().put(Header.CONTROL, "hello");
            hello.getHeaders().put(Header.METRICS_MODE, Jvm.setting("metrics_mode", "log"));
            write(hello);
            List<Slot> ranks = new ArrayList<>();
            for (int rank = 0; rank < news.ranks; rank++) {
                ranks.add(new Slot(this, rank));
            }
            slots = ranks;
        }
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext ctx, Throwable cause) {
        if (cause instanceof IOException && replica.deployment.ours) {
            ctx.close(); // the worker's death is logged once, with its exit code
        } else {
            ctx.fireExceptionCaught(cause);
        }
    }

    @Override
    public void channelInactive(ChannelHandlerContext ctx) {
        if (replica.deployment.ours) {
            TorchServeFields.forgetLoad(replica.worker);
        }
        jobs.keySet().forEach(this::fail);
        ctx.fireChannelInactive();
    }
}
