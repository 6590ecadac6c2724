package tsvllm.workers;

import java.io.File;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.regex.Pattern;
import org.pytorch.serve.archive.model.ModelVersionNotFoundException;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.ModelVersionedRefs;
import org.pytorch.serve.wlm.WorkerInitializationException;
import org.pytorch.serve.wlm.WorkerThread;
import tsvllm.http.Refusal;
import tsvllm.protocol.Listing;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;

/** One version of one model, with its replicas. */
public final class Deployment {
    /** When no replica is ready, the states in the order in which they are likely to be. */
    private static final List<State> SOONEST = List.of(State.READY, State.LOADING, State.REBUILDING,
            State.DRAINING, State.ASLEEP, State.UNLOADED, State.FAILED);
    private static final double POLL_HELD_EVERY_S = 0.5;

    public final Model model;
    public final List<Replica> replicas = new CopyOnWriteArrayList<>();

    /** Whether a worker or the controller has said what the model is. */
    public volatile boolean started;
    /** The controller's word on the model, or else the last word of any worker. */
    public volatile Status status = new Status();
    /** Empty until they are known. */
    public volatile List<String> routes = List.of();
    private volatile Pattern adminRoutes = Pattern.compile("");
    /** Whether the handler is tsvllm's. Other models are left to TorchServe. */
    volatile boolean ours;
    final Balancer balancer = new Balancer();
    final FatalRequests fatalRequests = new FatalRequests(Clock::now);

    private final ModelVersionedRefs versions;
    private final long maxRetryMs;
    private final Set<Forwarding> held = new LinkedHashSet<>();
    /** Null until the controller has listed the model. */
    private volatile Listing listing;
    private volatile boolean registered = true;
    private double polledAt;

    Deployment(Model model, ModelVersionedRefs versions) {
        this.model = model;
        this.versions = versions;
        this.maxRetryMs = model.getMaxRetryTimeoutInMill();
        this.ours = new File(model.getModelDir(), "tsvllm-package.json").exists()
                || "openai_handler.py".equals(model.getModelArchive().getHandler());
    }

    void refresh(boolean serverIsHealthy) {
        List<WorkerThread> workers =
                ModelManager.getInstance().getWorkers(model.getModelVersionName());
        replicas.removeIf(replica -> !workers.contains(replica.worker));
        for (WorkerThread worker : workers) {
            if (replicas.stream().noneMatch(replica -> replica.worker == worker)) {
                replicas.add(new Replica(this, worker));
            }
        }
        replicas.forEach(Replica::refresh);
        if (model.getPendingRequestsInJobQueue() > 0) {
            startWorkers();
        }
        // TorchServe would give a worker up for good, and nobody restarts a server that serves.
        boolean keepsTrying = started && (serverIsHealthy || status.onDemand);
        model.setMaxRetryTimeoutInMill(keepsTrying ? Long.MAX_VALUE : maxRetryMs);
        if (!answering().isEmpty() || Clock.now() - polledAt > POLL_HELD_EVERY_S) {
            pollHeld();
        }
    }

    void unregistered() {
        registered = false;
        pollHeld();
    }

    void onStatus(Status news) {
        status = listing != null ? listing.status : news;
        if (!news.routes.isEmpty()) {
            routes = news.routes;
            adminRoutes = Pattern.compile(news.adminRoutes);
        }
        started = true;
    }

    void onListing(Listing news) {
        listing = news;
        onStatus(news.status);
    }

    /** Does nothing if it has workers, or cannot be loaded. */
    public void startWorkers() {
        if (listing != null && model.getMinWorkers() == 0 && refusal() == null) {
            scale(listing.replicas);
        }
    }

    /** A request may have come since the controller last looked. */
    public void stopWorkersIfUnused() {
        if (open() == 0) {
            scale(0);
        }
    }

    private void scale(int workers) {
        synchronized (model.getModelVersionName()) {
            try {
                if (registered) {
                    ModelManager.getInstance().updateModel(
                            name(), model.getVersion(), workers, workers);
                }
            } catch (ModelVersionNotFoundException | WorkerInitializationException
                    | AssertionError e) {
                Jvm.LOG.warn("{}: cannot have {} workers: {}", name(), workers, e.getMessage());
            }
        }
    }

    /** Whether it has no workers yet but new ones. Their start is a part of the model's load. */
    boolean isStartingWorkers() {
        return listing != null
                && replicas.stream().allMatch(
                        each -> !each.started && each.state() != State.FAILED);
    }

    /** Whether this is a route of vLLM's that we do not know to be harmless. */
    public boolean isAdminRoute(String route) {
        return adminRoutes.matcher(route).matches();
    }

    boolean needsOrder() {
        return listing != null && listing.needsOrder;
    }

    public boolean isHidden() {
        return listing != null && listing.hidden;
    }

    /** Null unless the controller says that the model cannot be loaded now. */
    Refusal refusal() {
        Listing now = listing;
        return now == null || now.refusal.isEmpty() ? null : Refusals.cannotLoad(this, now);
    }

    /** The controller's reply to a GET, or null if it has none or a worker has vLLM's app. */
    public String pageWithoutWorker(String route) {
        Map<String, String> pages = listing == null ? Map.of() : listing.pages;
        String page =
                pages.getOrDefault(route, pages.get("/v1" + route)); // a version may be named v1
        return page == null || answering().stream().anyMatch(each -> !each.status.routes.isEmpty())
                ? null
                : page;
    }

    public String name() {
        return model.getModelName();
    }

    /** The name that vLLM's own metrics give the model. */
    String servedName() {
        return status.names.isEmpty() ? name() : status.names.get(0);
    }

    /** The names by which a key can be given this model. Those of adapters are not among them. */
    public List<String> ownNames() {
        List<String> names = new ArrayList<>(status.names);
        names.removeAll(status.adapters);
        names.add(0, name());
        return names;
    }

    public boolean isDefault() {
        return model.getVersion().equals(versions.getDefaultVersion());
    }

    /** The state of the replica that is nearest to serving. */
    public State state() {
        return replicas.stream()
                .map(Replica::state)
                .min(Comparator.comparing(SOONEST::indexOf))
                .orElse(State.UNLOADED);
    }

    /** Whether a request would be served, if only after a load. */
    boolean canServe() {
        return !readySlots().isEmpty() || (listing == null ? status.onDemand : listing.wakes);
    }

    public List<WorkerChannel> answering() {
        List<WorkerChannel> workers = new ArrayList<>();
        replicas.forEach(replica -> workers.add(replica.answering()));
        workers.removeIf(Objects::isNull);
        return workers;
    }

    public List<Slot> readySlots() {
        List<Slot> slots = new ArrayList<>();
        replicas.forEach(replica -> slots.addAll(replica.readySlots()));
        return slots;
    }

    /** Null if the request is to wait in the plugin, until a worker has started again. */
    Slot pick(long conversation) throws Refusal {
        if (!registered) {
            throw Refusals.removed(this);
        }
        List<Slot> slots = readySlots();
        if (slots.stream().anyMatch(slot -> slot.connection.isResponsive())) {
            slots.removeIf(slot -> !slot.connection.isResponsive());
        }
        if (!slots.isEmpty()) {
            return slots.size() == 1 ? slots.get(0) : balancer.pick(slots, conversation);
        }
        Refusal cannotLoad = refusal();
        if (cannotLoad != null) {
            throw cannotLoad;
        }
        // A worker has a gate of its own, and knows best what to answer if it has failed.
        Optional<WorkerChannel> soonest = answering().stream().min(Comparator
                        .<WorkerChannel, Integer>comparing(
                                worker -> SOONEST.indexOf(worker.status.state))
                        .thenComparing(worker -> - worker.jobs.count()));
        boolean mayWait = isStartingWorkers()
                || status.holdS > 0 && !replicas.isEmpty() && state() != State.FAILED;
        if (soonest.isPresent() && (soonest.get().status.state != State.FAILED || !mayWait)) {
            return soonest.get().slots.get(0);
        }
        if (!mayWait) {
            throw Refusals.notReady(this);
        }
        return null;
    }

    /** A request that a worker had admitted keeps its place, however many wait. */
    synchronized void hold(Forwarding request, boolean admitted) throws Refusal {
        if (!admitted && held.size() >= (long) status.maxInFlight * Math.max(1, replicas.size())) {
            throw Refusals.full(status.maxInFlight);
        }
        held.add(request);
        Counters.add("held", name());
        if (!registered) {
            request.poll();
        }
    }

    synchronized void release(Forwarding request) {
        held.remove(request);
    }

    synchronized void pollHeld() {
        polledAt = Clock.now();
        held.forEach(Forwarding::poll);
    }

    public synchronized int held() {
        return held.size();
    }

    /** Requests with its workers, and those that wait in the plugin or in TorchServe's queue. */
    public int open() {
        return held() + model.getPendingRequestsInJobQueue()
                + answering().stream().mapToInt(worker -> worker.jobs.count()).sum();
    }
}
