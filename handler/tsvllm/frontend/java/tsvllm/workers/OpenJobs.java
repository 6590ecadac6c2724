package tsvllm.workers;

import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Refusal;
import tsvllm.torchserve.Jvm;

/** The jobs that one worker has yet to finish, and who gets the parts of each reply. */
public final class OpenJobs {
    static final class Open {
        final Receiver receiver;
        final Slot slot;

        Open(Receiver receiver, Slot slot) {
            this.receiver = receiver;
            this.slot = slot;
        }
    }

    private final Map<String, Open> jobs = new ConcurrentHashMap<>();
    private final Map<Executor, List<Runnable>> deliveries = new IdentityHashMap<>();
    private final AtomicInteger count = new AtomicInteger();
    private volatile double usedAt = Clock.now();
    volatile boolean arePastHooks = true;

    /** Clients' requests, without the plugin's own. */
    public int count() {
        return count.get();
    }

    public double idleS() {
        return count() > 0 ? 0 : Clock.now() - usedAt;
    }

    /** This is judged when the worker speaks, since jobs may leave one that has hung since. */
    synchronized void notePastHooks(int requests) {
        arePastHooks = count() <= requests;
    }

    synchronized void add(String id, Receiver receiver, Slot slot) {
        if (slot != null) {
            slot.open.incrementAndGet();
            count.incrementAndGet();
            arePastHooks = false;
        }
        jobs.put(id, new Open(receiver, slot));
    }

    Open remove(String id) {
        Open job = jobs.remove(id);
        if (job != null && job.slot != null) {
            usedAt = Clock.now();
            job.slot.open.decrementAndGet();
            count.decrementAndGet();
        }
        return job;
    }

    void forEach(Consumer<Receiver> action) {
        jobs.values().forEach(job -> action.accept(job.receiver));
    }

    void failAll() {
        for (String id : jobs.keySet()) {
            Open job = remove(id);
            if (job != null) {
                Refusal cause = Registry.cutting ? Refusals.cutByShutdown() : Refusals.workerDied();
                job.receiver.executor().execute(() -> job.receiver.fail(cause));
            }
        }
    }

    void receive(List<Predictions> parts) {
        for (Predictions part : parts) {
            boolean last = "false".equals(part.getHeaders().get(RequestInput.TS_STREAM_NEXT));
            Open job = last ? remove(part.getRequestId()) : jobs.get(part.getRequestId());
            if (job != null) {
                deliveries.computeIfAbsent(job.receiver.executor(), any -> new ArrayList<>())
                        .add(() -> job.receiver.receive(part, last));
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
}
