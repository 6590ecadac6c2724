package tsvllm.workers;

import com.google.gson.JsonParser;
import io.netty.channel.Channel;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Map;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;
import tsvllm.protocol.Message;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;

/** One of TorchServe's workers, through all the processes that it starts. */
final class Replica {
    final Deployment deployment;
    final WorkerThread thread;
    /** Its latest process, or null before the first has opened its socket. */
    volatile WorkerChannel worker;
    volatile boolean hasStarted;
    /** Why its last process could not start, in that process's own words, or null. */
    volatile Message failure;
    /** How many processes have died since one was ready or had a request. */
    volatile int failures;

    /** TorchServe adds each new process's socket to this list before it sends the first message. */
    private final ArrayList<Channel> sockets = new ArrayList<>() {
        @Override
        public boolean add(Channel socket) {
            worker = new WorkerChannel(Replica.this, socket);
            return super.add(socket);
        }
    };
    private Thread running;
    private Process exited;
    private Process hung;
    private Map<String, Object> lastExit;
    private double silentS;
    private double refreshedAt;

    Replica(Deployment deployment, WorkerThread thread) {
        this.deployment = deployment;
        this.thread = thread;
        TorchServeFields.replaceSockets(thread, sockets);
    }

    void refresh() {
        Thread current = TorchServeFields.thread(thread);
        running = current != null ? current : running;
        Process process = thread.getLifeCycle().getProcess();
        if (worker != null && worker.isConnected()) {
            worker.refresh();
            killIfHung(process);
        } else if (!sockets.isEmpty() && !worker.channel.isActive() && deployment.isOurs
                && running != null) {
            // During a load, TorchServe swallows the interrupt that should restart the worker.
            running.interrupt();
        }
        if (process != null && process != exited && !process.isAlive()) {
            exited = process;
            recordExit(process);
        }
    }

    /**
     * Kills a worker that has been silent for too long. A long gap between calls counts as one
     * second, since the whole machine may have been paused.
     */
    private void killIfHung(Process process) {
        double now = Jvm.now();
        silentS = Math.min(silentS + Math.min(now - refreshedAt, 1), now - worker.heardAt);
        refreshedAt = now;
        if (silentS > deployment.listing.workerStallS && process != null) {
            hung = process;
            process.toHandle().destroyForcibly(); // Process's own would close its output unread
        }
    }

    private void recordExit(Process process) {
        if (worker != null && worker.isConnected()) {
            worker.channel.close(); // a child that the worker forked would hold it open
        }
        if (deployment.isOurs && !wasStopped()) {
            lastExit = Map.of(
                    "pid", process.pid(), "code", process.exitValue(), "hung", process == hung);
            failures++;
            Counters.add("worker_deaths", "");
            Registry.reportSoon();
        }
    }

    /** Whether its process was meant to end. */
    boolean wasStopped() {
        return Registry.table.cutting || thread.getState() == WorkerState.WORKER_SCALED_DOWN;
    }

    /** Python's `WorkerReport`. */
    Map<String, Object> report() {
        Map<String, Object> json = new HashMap<>();
        json.put("torchserve_id", thread.getWorkerId());
        json.put("pid", thread.getPid());
        json.put("has_started", hasStarted);
        json.put("failures", failures);
        json.put("last_exit", lastExit);
        Message said = failure;
        json.put("failure", said == null ? null : JsonParser.parseString(said.json));
        WorkerChannel current = worker;
        if (current != null && current.isConnected()) {
            json.put("id", current.id);
            json.put("status", JsonParser.parseString(current.status.json));
            json.put("open", current.ranks.stream().mapToInt(each -> each.open.rivals(true)).sum());
            json.put("is_awaited", deployment.waitsFor(current));
        }
        return json;
    }
}
