package tsvllm.workers;

import io.netty.channel.Channel;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicReference;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.messages.ModelInferenceRequest;
import org.pytorch.serve.util.messages.ModelWorkerResponse;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.util.messages.WorkerCommands;
import org.pytorch.serve.wlm.WorkerState;
import tsvllm.auth.KeyUsage;
import tsvllm.auth.QueuedCallers;
import tsvllm.controller.Link;
import tsvllm.protocol.Control;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;
import tsvllm.protocol.Usage;
import tsvllm.torchserve.Jvm;

/**
 * Sits on the socket to one worker process. It stays out of the way until
 * the load reply shows that the handler is ours.
 */
public final class WorkerChannel extends ChannelDuplexHandler {
    /** A worker sends its status every second, so one that is silent for this long is stuck. */
    private static final double RESPONSIVE_S = 3;

    /** Unlike TorchServe's id, this is new for each process. */
    public final String id = newJobId();
    public final Replica replica;
    public final Channel channel;
    public volatile Status status = new Status();
    public volatile List<Slot> slots = List.of();

    volatile double heardAt = Clock.now();

    public final OpenJobs jobs = new OpenJobs();
    private final AtomicReference<Forwarding> suspect = new AtomicReference<>();
    /** Requests whose clients left a stuck worker. One of them may be why it is stuck. */
    private final Set<Fingerprint> leftWhileSilent = ConcurrentHashMap.newKeySet();
    /** Whether the worker has loaded and has been given the model's adapters. */
    private volatile boolean joined;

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
        return joined && channel.isActive();
    }

    boolean isConnected() {
        return !slots.isEmpty() && channel.isActive();
    }

    boolean ready() {
        return answers() && status.state == State.READY;
    }

    public boolean isResponsive() {
        return Clock.now() - heardAt < RESPONSIVE_S;
    }

    /** Whether its requests would do better elsewhere. While it drains, those that run go on. */
    boolean isStranding() {
        return !isServing() && status.holdS > 0;
    }

    private boolean isServing() {
        State state = status.state;
        return state == State.READY || state == State.DRAINING;
    }

    boolean takesSuspect(Forwarding request) {
        return isResponsive() && suspect.compareAndSet(null, request);
    }

    /** If so, the request must not go on to hang another worker. */
    boolean mayBeHungBy(Forwarding request) {
        return suspect.get() == request && !onlyWaits();
    }

    /** Whether its requests just wait for an engine. Their hooks run first, even during a load. */
    private boolean onlyWaits() {
        return !isServing() && jobs.arePastHooks;
    }

    void releaseSuspect(Forwarding request) {
        suspect.compareAndSet(request, null);
    }

    /** `slot` is null for a request that gives the engine no work. */
    public void send(RequestInput input, Receiver receiver, Slot slot) {
        jobs.add(input.getRequestId(), receiver, slot);
        write(input);
        if (!channel.isActive()) {
            failAll();
        }
    }

    /** Ends a job from our side, unless it has ended. `control` says why. */
    void takeBack(String id, String control) {
        OpenJobs.Open job = jobs.remove(id);
        if (job != null) {
            if (job.slot != null && !isResponsive()) {
                job.receiver.fingerprint().digest();
                leftWhileSilent.add(job.receiver.fingerprint());
            }
            tell(id, Map.of(Header.CONTROL, control));
        }
    }

    /** Sends a message that gets no reply. */
    public void tell(String id, Map<String, String> headers) {
        RequestInput input = new RequestInput(id);
        input.getHeaders().putAll(headers);
        write(input);
    }

    void poll() {
        boolean stranded = isStranding()
                && (replica.deployment.refusal() != null
                        || !replica.deployment.readySlots().isEmpty());
        jobs.forEach(receiver -> receiver.poll(stranded));
    }

    /** For a stop, which cannot wait until a killed worker's socket closes. */
    void failAll() {
        channel.eventLoop().execute(jobs::failAll);
    }

    private void write(RequestInput input) {
        ModelInferenceRequest request = new ModelInferenceRequest("");
        request.addRequest(input);
        channel.writeAndFlush(request);
    }

    /** Takes over each job that TorchServe's worker thread sends. That thread waits meanwhile. */
    @Override
    public void write(ChannelHandlerContext ctx, Object message, ChannelPromise promise) {
        if (message instanceof ModelInferenceRequest && !slots.isEmpty()) {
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
        Job job = TorchServeFields.takeJob(replica.worker, input.getRequestId());
        if (job == null) {
            return;
        }

        if (job.getCmd() == WorkerCommands.STREAMPREDICT) {
            input.getHeaders().put(Header.GRPC_STREAM, "true");
        }
        Sender sender = new QueuedJob(job, channel.eventLoop());
        if (job.getCmd() == WorkerCommands.DESCRIBE) {
            send(input, sender, null);
        } else {
            Destination destination = new Destination(replica.deployment, false);
            new Forwarding(sender, QueuedCallers.of(job), input, destination).place();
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
            KeyUsage.add(replica.deployment.servedName(), (Usage) news);
        } else if (news != null) {
            Link.relay(replica.deployment.name(), news);
        }
        heardAt = Clock.now();
        if (!leftWhileSilent.isEmpty()) {
            leftWhileSilent.clear();
        }
        if (!loaded) {
            ctx.fireChannelRead(message);
            return;
        }
        jobs.receive(response.getPredictions());
    }

    private void update(Status news, boolean justLoaded) {
        replica.deployment.ours = true;
        if ((justLoaded || !slots.isEmpty()) && slots.size() != news.ranks) {
            List<Slot> ranks = new ArrayList<>();
            for (int rank = 0; rank < news.ranks; rank++) {
                ranks.add(new Slot(this, rank));
            }
            slots = ranks;
        }
        boolean isNews = justLoaded || news.state != status.state || news.order != status.order
                || news.wantsRoom != status.wantsRoom;
        jobs.notePastHooks(news.waiting + news.running);
        status = news;
        if (justLoaded) {
            heardAt = Clock.now();
            tell(newJobId(),
                    Map.of(Header.CONTROL, Control.HELLO, Header.METRICS_MODE,
                            Jvm.setting("metrics_mode", "log")));
        }
        joined |= !slots.isEmpty() && (news.order > 0 || !replica.deployment.needsOrder());
        if (joined) {
            replica.onStatus(news);
        }
        if (isNews) {
            Link.mentionNews();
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
        if (status.holdS > 0 && !onlyWaits()
                && replica.worker.getState() != WorkerState.WORKER_SCALED_DOWN) {
            List<Fingerprint> present = new ArrayList<>(leftWhileSilent);
            jobs.forEach(receiver -> present.add(receiver.fingerprint()));
            present.removeIf(Objects::isNull);
            replica.deployment.fatalRequests.workerDied(present);
            replica.failures = 0; // a request may be the cause, and must not fail the replica
        }
        jobs.failAll();
        ctx.fireChannelInactive();
    }
}
