package tsvllm;

import com.google.gson.JsonObject;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import java.util.List;
import org.pytorch.serve.util.codec.ModelResponseDecoder;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;

/** One of TorchServe's workers, through all the processes that it starts. */
final class Replica {
    final Deployment deployment;
    final WorkerThread worker;
    volatile Link link;

    private Thread thread;
    private Process mourned;
    private volatile int failures;
    private volatile Status lastFailure;

    Replica(Deployment deployment, WorkerThread worker) {
        this.deployment = deployment;
        this.worker = worker;
    }

    /** Called many times a second, since TorchServe announces none of this. */
    void look() {
        Thread running = Internals.thread(worker);
        thread = running != null ? running : thread;
        Channel channel = Internals.channel(worker);
        if (channel != null && channel.isActive()) {
            if (link == null || link.channel != channel) {
                attach(channel);
            }
            link.cancelAbandoned();
        } else if (channel != null && deployment.ours && thread != null) {
            // During a load, TorchServe swallows the interrupt that should restart the worker.
            thread.interrupt();
        }
        Process process = worker.getLifeCycle().getProcess();
        if (process != null && process != mourned && !process.isAlive()) {
            mourned = process;
            if (link != null && link.answers()) {
                link.channel.close(); // a child that the worker forked would hold it open
            }
            mourn(process.exitValue());
        }
    }

    private void attach(Channel channel) {
        link = new Link(this, channel);
        ChannelHandlerContext decoder = channel.pipeline().context(ModelResponseDecoder.class);
        channel.pipeline().addAfter(decoder.name(), "tsvllm", link);
    }

    private void mourn(int exitCode) {
        if (!deployment.ours
                || Fleet.draining
                || worker.getState() == WorkerState.WORKER_SCALED_DOWN) {
            return;
        }
        Status failure = link != null ? link.status : null;
        if (failure == null || !failure.state.equals("failed") || failure == lastFailure) {
            failure = new Status();
            // TorchServe kills a worker whose socket closes, so 137 says little.
            failure.cause =
                    exitCode == 137
                            ? "the worker crashed, or was killed (as when memory runs out)"
                            : "the worker exited with code " + exitCode;
            Plugin.LOG.warn("{}: {}", deployment.model.getModelName(), failure.cause);
        }
        lastFailure = failure;
        failures++;
        Counters.workerDied();
    }

    void heard(Status news) {
        deployment.heard(news);
        if (news.state.equals("ready")) {
            failures = 0;
        }
    }

    List<Slot> readySlots() {
        Link current = link;
        return current != null && current.ready() ? current.slots : List.of();
    }

    String state() {
        Link current = link;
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
        Link current = link;
        Status why = current != null && current.answers() ? current.status : lastFailure;
        JsonObject json = new JsonObject();
        json.addProperty("state", state());
        json.addProperty("pid", worker.getPid());
        json.addProperty("open", current != null ? current.open() : 0);
        json.addProperty("cause", why != null ? why.cause : "");
        json.addProperty("cause_is_guess", why != null && !why.state.equals("failed"));
        json.add("key", Status.JSON.toJsonTree(why != null ? why.key : List.of()));
        return json;
    }
}
