package tsvllm.workers;

import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import java.util.List;
import org.pytorch.serve.util.codec.ModelResponseDecoder;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;

/** One of TorchServe's workers, through all the processes that it starts. */
public final class Replica {
    public final Deployment deployment;
    public final WorkerThread worker;
    /** Whether a worker of this replica has ever answered. */
    public volatile boolean started;

    /** Its `cause` says why the last process ended. */
    public volatile Status lastDeath = new Status();

    volatile WorkerChannel connection;
    /** How many starts in a row have failed. */
    volatile int failures;
    private Thread thread;
    private Process exited;
    private Process hung;
    private double silentS;
    private double refreshedAt;

    Replica(Deployment deployment, WorkerThread worker) {
        this.deployment = deployment;
        this.worker = worker;
    }

    /** Called many times a second, since TorchServe announces none of this. */
    void refresh() {
        Thread running = TorchServeFields.thread(worker);
        thread = running != null ? running : thread;
        Channel channel = TorchServeFields.channel(worker);
        if (channel != null && channel.isActive()) {
            if (connection == null || connection.channel != channel) {
                attach(channel);
            }
            connection.poll();
            killIfHung();
        } else if (channel != null && deployment.ours && thread != null) {
            // During a load, TorchServe swallows the interrupt that should restart the worker.
            thread.interrupt();
        }
        Process process = worker.getLifeCycle().getProcess();
        if (process != null && process != exited && !process.isAlive()) {
            exited = process;
            if (connection != null && !connection.slots.isEmpty()) {
                connection.channel.close(); // a child that the worker forked would hold it open
            }
            recordExit(process);
        }
    }

    /**
     * Counts only the time that we were there to listen: the whole machine may have been paused.
     */
    private void killIfHung() {
        double now = Clock.now();
        silentS = Math.min(silentS + Math.min(now - refreshedAt, 1), now - connection.heardAt);
        refreshedAt = now;
        double limitS = connection.status.workerStallS;
        Process process = worker.getLifeCycle().getProcess();
        if (!connection.slots.isEmpty() && limitS > 0 && silentS > limitS && process != null) {
            hung = process;
            process.toHandle().destroyForcibly(); // Process's own would close its output unread
        }
    }

    private void attach(Channel channel) {
        connection = new WorkerChannel(this, channel);
        ChannelHandlerContext decoder = channel.pipeline().context(ModelResponseDecoder.class);
        channel.pipeline().addAfter(decoder.name(), "tsvllm", connection);
    }

    private void recordExit(Process process) {
        if (!deployment.ours || Registry.cutting
                || worker.getState() == WorkerState.WORKER_SCALED_DOWN) {
            return;
        }
        Status said = connection != null && connection.slots.isEmpty() ? connection.status : null;
        if (said == null || said.state != State.FAILED || said == lastDeath) {
            said = new Status();
            said.cause = causeOfExit(process);
            Jvm.LOG.warn("{}: {}", deployment.name(), said.cause);
        }
        lastDeath = said;
        failures++;
        Counters.add("worker_deaths", "");
    }

    private String causeOfExit(Process process) {
        if (process == hung) {
            long limitS = Math.round(connection.status.workerStallS);
            return "the worker was silent for " + limitS
                    + " s (limits.worker_stall_s), and was killed";
        }
        // TorchServe kills a worker whose socket closes, so 137 says little.
        return process.exitValue() == 137
                ? "the worker crashed, or was killed (as when memory runs out)"
                : "the worker exited with code " + process.exitValue();
    }

    void onStatus(Status news) {
        deployment.onStatus(news);
        failures = news.state == State.READY ? 0 : failures;
        started = true;
    }

    /** Null unless a worker has started, whether or not it may have requests yet. */
    public WorkerChannel connected() {
        WorkerChannel current = connection;
        return current != null && current.isConnected() ? current : null;
    }

    /** Null unless a worker answers. */
    public WorkerChannel answering() {
        WorkerChannel current = connection;
        return current != null && current.answers() ? current : null;
    }

    List<Slot> readySlots() {
        WorkerChannel current = connection;
        return current != null && current.ready() ? current.slots : List.of();
    }

    public State state() {
        WorkerChannel current = connected();
        if (current != null) {
            return current.status.state;
        }
        boolean abandoned = worker.getState() == WorkerState.WORKER_STOPPED && !worker.isHealthy()
                && TorchServeFields.thread(worker) == null;
        // A model on demand has waiting requests, for which a killed worker is started again.
        boolean isFinal = lastDeath.state == State.FAILED || !deployment.status.onDemand;
        if (abandoned || failures > deployment.status.retries
                || failures > 0 && !started && isFinal) {
            return State.FAILED;
        }
        return started ? State.REBUILDING : State.LOADING;
    }

    /** Why it is not ready, or empty if nothing is wrong. */
    public String cause() {
        WorkerChannel current = answering();
        if (current == null) {
            return failures > 0 ? lastDeath.cause : "";
        }
        return current.status.cause;
    }
}
