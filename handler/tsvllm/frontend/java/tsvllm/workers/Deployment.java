package tsvllm.workers;

import com.google.common.base.Ticker;
import java.io.File;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.Predicate;
import org.pytorch.serve.archive.model.ModelVersionNotFoundException;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.ModelVersionedRefs;
import org.pytorch.serve.wlm.WorkerInitializationException;
import org.pytorch.serve.wlm.WorkerThread;
import tsvllm.protocol.Listing;
import tsvllm.protocol.Table;
import tsvllm.torchserve.Jvm;

/** One version of one model: its replicas, and the requests that wait for one to be ready. */
public final class Deployment {
    /** A held request checks this often whether it has timed out, or its key has been revoked. */
    private static final double RETRY_HELD_EVERY_S = 0.5;

    public final Model model;
    public final List<Replica> replicas = new CopyOnWriteArrayList<>();
    /** Its requests, whether they wait here or are with a worker. */
    public final Load open = new Load();
    public volatile Listing listing = new Listing();

    /** Whether the handler is tsvllm's. Other models are left to TorchServe. */
    volatile boolean isOurs;
    volatile boolean isDefault;
    volatile boolean isRegistered = true;
    /** When an interactive request last ended, and when one last timed out while it was held. */
    volatile double usedAt = Jvm.now();
    volatile double timedOutAt;
    final Balancer balancer = new Balancer();
    final FatalRequests fatalRequests = new FatalRequests(Ticker.systemTicker());

    private final ModelVersionedRefs versions;
    private final Set<Forwarding> held = new LinkedHashSet<>();
    private volatile double queueNeedsWorkersUntil;
    private volatile double retryAt;

    Deployment(Model model, ModelVersionedRefs versions) {
        this.model = model;
        this.versions = versions;
        this.isOurs = new File(model.getModelDir(), "tsvllm-package.json").exists()
                || "openai_handler.py".equals(model.getModelArchive().getHandler());
        listing.names = listing.ownNames = List.of(name());
    }

    /** Carries out the table. Returns false once TorchServe no longer has this version. */
    boolean refresh(Table table) {
        isRegistered = versions.getAllVersions().stream().anyMatch(v -> v.getValue() == model);
        isDefault = model.getVersion().equals(versions.getDefaultVersion());
        if (!isRegistered) {
            retryHeld();
            Registry.reportSoon();
            return false;
        }
        for (Listing each : table.models) {
            if (each.name.equals(name()) && each.version.equals(model.getVersion())) {
                retryAt = each == listing && isDefault ? retryAt : 0;
                listing = each;
            }
        }
        setHasWorkers(listing.hasWorkers || model.getPendingRequestsInJobQueue() > 0
                || Jvm.now() < queueNeedsWorkersUntil);
        List<WorkerThread> threads =
                ModelManager.getInstance().getWorkers(model.getModelVersionName());
        replicas.removeIf(replica -> !threads.contains(replica.thread));
        for (WorkerThread thread : threads) {
            if (replicas.stream().noneMatch(replica -> replica.thread == thread)) {
                replicas.add(new Replica(this, thread));
            }
        }
        replicas.forEach(Replica::refresh);
        return true;
    }

    /** For a request on its way to TorchServe's own queue, which takes none without a worker. */
    public void startWorkersForQueue() {
        queueNeedsWorkersUntil = Jvm.now() + 1;
        setHasWorkers(true);
        Registry.reportSoon();
    }

    /**
     * Starts or stops all the workers. If they already run, their number is left alone, since
     * someone may have set it through TorchServe's own API.
     */
    private void setHasWorkers(boolean wanted) {
        int count = wanted ? listing.workers : 0;
        synchronized (model.getModelVersionName()) {
            try {
                if (isListed() && wanted != model.getMinWorkers() > 0) {
                    ModelManager.getInstance().updateModel(
                            name(), model.getVersion(), count, count);
                }
            } catch (ModelVersionNotFoundException | WorkerInitializationException
                    | AssertionError e) {
                Jvm.LOG.warn("{}: cannot have {} workers: {}", name(), count, e.getMessage());
            }
        }
    }

    public String name() {
        return model.getModelName();
    }

    /** Whether the controller has said what the model is. */
    public boolean isListed() {
        return listing.name != null;
    }

    /** The workers whose processes run, whatever their engines are doing. */
    List<WorkerChannel> workers() {
        List<WorkerChannel> workers = new ArrayList<>();
        replicas.forEach(replica -> workers.add(replica.worker));
        workers.removeIf(worker -> worker == null || !worker.isUp());
        return workers;
    }

    List<Rank> ranks(Predicate<WorkerChannel> isFit) {
        List<Rank> ranks = new ArrayList<>();
        for (WorkerChannel worker : workers()) {
            ranks.addAll(isFit.test(worker) ? worker.ranks : List.of());
        }
        return ranks;
    }

    public int readyRanks() {
        return ranks(WorkerChannel::isReady).size();
    }

    /** Whether a request would be served, if only after a load. */
    boolean canServe() {
        return readyRanks() > 0 || listing.onDemand && !listing.refuses;
    }

    synchronized void hold(Forwarding request) {
        if (held.isEmpty() || !request.isBatch && open.interactive == 1) {
            Registry.reportSoon();
        }
        held.add(request);
    }

    synchronized void release(Forwarding request) {
        held.remove(request);
    }

    void retryHeldIfDue() {
        if (Jvm.now() > retryAt) {
            retryHeld();
        }
    }

    /**
     * Tries each held request again: interactive ones before batch requests, and the oldest first.
     */
    synchronized void retryHeld() {
        retryAt = Jvm.now() + RETRY_HELD_EVERY_S;
        held.stream().sorted(Comparator.comparing(each -> each.isBatch)).forEach(Forwarding::retry);
    }

    /** The held requests that need an engine, and not just a worker's process. */
    synchronized Load waiting() {
        Load waiting = new Load();
        held.forEach(each -> waiting.add(each.isBatch, each.needsEngine ? 1 : 0));
        return waiting;
    }

    /** Whether a held request needs a stored Response that only this worker has. */
    synchronized boolean waitsFor(WorkerChannel worker) {
        return held.stream().anyMatch(each -> each.home == worker);
    }

    /** Python's `ModelReport`. */
    Map<String, Object> report() {
        Map<String, Object> json = new HashMap<>();
        json.put("name", name());
        json.put("version", model.getVersion());
        json.put("folder", model.getModelDir().getPath());
        json.put("config_file", model.getModelArchive().getManifest().getModel().getConfigFile());
        json.put("default", isDefault);
        json.put("open", open);
        json.put("waiting", waiting());
        json.put("queued", model.getPendingRequestsInJobQueue());
        json.put("idle_s", open.interactive > 0 ? 0 : Jvm.now() - usedAt);
        json.put("timed_out_at", timedOutAt);
        json.put("workers", replicas.stream().map(Replica::report).toArray());
        return json;
    }
}
