package tsvllm.workers;

import com.google.gson.JsonObject;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import java.util.List;
import org.pytorch.serve.util.codec.ModelResponseDecoder;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;
import tsvllm.protocol.Message;
import tsvllm.protocol.Status;
import tsvllm.torchserve.Jvm;

/** One of TorchServe's workers, through all the processes that it starts. */
public final class Replica {
    public final Deployment deployment;
    public final WorkerThread worker;
    public volatile WorkerChannel connection;

    private Thread thread;
    private Process exited;
    private volatile int failures;
    private volatile Status lastFailure;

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
            connection.cancelAbandoned();
        } else if (channel != null && deployment.ours && thread != null) {
            // During a load, TorchServe swallows the interrupt that should restart the worker.
            thread.interrupt();
        }
        Process process = worker.getLifeCycle().getProcess();
        if (process != null && process != exited && !process.isAlive()) {
            exited = process;
            if (connection != null && connection.answers()) {
                connection.channel.close(); // a child that the worker forked would hold it open
            }
            recordExit(process.exitValue());
        }
    }

    private void attach(Channel channel) {
        connection = new WorkerChannel(this, channel);
        ChannelHandlerContext decoder = channel.pipeline().context(ModelResponseDecoder.class);
        channel.pipeline().addAfter(decoder.name(), "tsvllm", connection);
    }

    private void recordExit(int exitCode) {
        if (!deployment.ours || Registry.draining
                || worker.getState() == WorkerState.WORKER_SCALED_DOWN) {
            return;
        }
        Status failure = connection != null ? connection.status : null;
        if (failure == null || !failure.state.equals("failed") || failure == lastFailure) {
            failure = new Status();
            // TorchServe kills a worker whose socket closes, so 137 says little.
            failure.cause = exitCode == 137
                    ? "the worker crashed, or was killed (as when memory runs out)"
                    : "the worker exited with code " + exitCode;
            Jvm.LOG.warn("{}: {}", deployment.model.getModelName(), failure.cause);
        }
        lastFailure = failure;
        failures++;
        WorkerMetrics.workerDied();
    }

    void onStatus(Status news) {
        deployment.onStatus(news);
        if (news.state.equals("ready")) {
            failures = 0;
        }
    }

    List<Slot> readySlots() {
        WorkerChannel current = connection;
        return current != null && current.ready() ? current.slots : List.of();
    }

    String state() {
        WorkerChannel current = connection;
        if (current != null && current.answers()) {
            return current.status.state;
        }
        boolean abandoned = worker.getState() == WorkerState.WORKER_STOPPED && !worker.isHealthy();
        if (abandoned || failures > deployment.status.retries) {
            return "gave_up";
        }
        return failures == 0 ? "loading" : deployment.everReady ? "restarting" : "failed";
    }

    JsonObject describe() {
        WorkerChannel current = connection;
        Status why = current != null && current.answers() ? current.status : lastFailure;
        JsonObject json = new JsonObject();
        json.addProperty("state", state());
        json.addProperty("pid", worker.getPid());
        json.addProperty("open", current != null ? current.open() : 0);
        json.addProperty("cause", why != null ? why.cause : "");
        json.addProperty("cause_is_guess", why != null && !why.state.equals("failed"));
        json.add("key", Message.JSON.toJsonTree(why != null ? why.key : List.of()));
        return json;
    }
}
