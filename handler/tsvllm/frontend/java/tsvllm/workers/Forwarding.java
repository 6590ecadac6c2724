package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.Executor;
import java.util.regex.Pattern;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.auth.Access;
import tsvllm.auth.Admission;
import tsvllm.auth.Caller;
import tsvllm.auth.Keys;
import tsvllm.http.BodyBudget;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.protocol.Listing;
import tsvllm.protocol.Row;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;
import tsvllm.torchserve.StockMetrics;

/**
 * One client's request, from the choice of its model until `end`, which every request reaches. It
 * waits here until a worker is ready. If that worker dies before the client has had anything, it
 * goes to another. The death of an engine is for the worker to mend.
 *
 * <p>All but `retry` and `review` runs on the client's executor.
 */
public final class Forwarding implements Receiver {
    private static final double COMMENT_EVERY_S = 10;
    /** The reasons for which a model is refused, and not a request or its key. */
    private static final Set<String> UNAVAILABLE =
            Set.of("not_ready", "no_room", "max_in_flight", "worker_died", "worker_backlog");
    private static final String RANK = "x-data-parallel-rank";
    /** Health checks and metrics report the present state, so they are never held. */
    private static final Pattern PROBE = Pattern.compile("(.*/)?(health|live|ready|metrics)");
    /** These routes name their model in a path or a form, where a worker cannot replace it. */
    private static final Pattern NO_FALLBACK = Pattern.compile("/v2/models/.*|.*/audio/.*");

    public long conversation = Balancer.NO_CONVERSATION;
    /** The worker that holds a stored Response that the request needs, or null. */
    public WorkerChannel home;
    /** A request that names a version of its model does not follow an upgrade. */
    public boolean namesVersion;

    final Fingerprint fingerprint;
    final boolean isBatch;
    /** This is worked out only once the request finds no ready worker. */
    volatile boolean needsEngine;

    private final Sender sender;
    private final Caller caller;
    private final RequestInput input;
    private final String path;
    private final Admission admission;
    private final Row row;
    /** Those of the model that the client asked for. Their own are not followed, so none loops. */
    private final Iterator<String> fallbacks;
    private final long began = System.nanoTime();

    private Deployment deployment;
    /** Null while the request is with no worker. */
    private Rank rank;
    private boolean isHeld;
    private boolean hasEnded;
    private boolean wasSent;
    private boolean seeksResponseId;
    private boolean toldOfRevocation;
    /** How long it has been held in all, and how much of that counts against `hold_s`. */
    private double heldS;
    private double countedS;
    private double checkedAt;
    private double commentedAt;

    public Forwarding(Sender sender, Caller caller, RequestInput input, Deployment deployment) {
        this.sender = sender;
        this.caller = caller;
        this.input = input;
        this.deployment = deployment;
        Map<String, String> headers = input.getHeaders();
        // TorchServe's own routes give the rest of a path as `url_path`, and so may their clients.
        String rest = headers.getOrDefault(Header.REST, headers.getOrDefault("url_path", ""));
        this.path = headers.getOrDefault(Header.PATH, "/" + rest);
        this.isBatch = headers.containsKey(Header.BATCH);
        this.seeksResponseId = path.endsWith("responses");
        String job = input.getRequestId();
        this.row = sender.row(job, headers.getOrDefault(Header.ID, job));
        // A batch waits for its own model, or a busy one would spill all of it to a paid server.
        boolean mayFallBack = !isBatch && "POST".equals(headers.get(Header.METHOD))
                && !NO_FALLBACK.matcher(path).matches();
        this.fallbacks =
                (mayFallBack ? deployment.listing.fallbacks : List.<String>of()).iterator();
        caller.writeHeaders(headers);
        this.admission = new Admission(caller, input, sender, this::dispatch);
        List<byte[]> parts = new ArrayList<>(List.of(path.getBytes(UTF_8)));
        input.getParameters().forEach(parameter -> parts.add(parameter.getValue()));
        this.fingerprint = new Fingerprint(parts);
        deployment.open.add(isBatch, 1);
    }

    /** Sends the request to a worker, or holds it, or refuses it. */
    public void dispatch() {
        if (hasEnded || sender.hasLeft()) {
            end();
            return;
        }
        try {
            if (!namesVersion && !deployment.isDefault) {
                moveTo(Objects.requireNonNullElse(Registry.named(deployment.name()), deployment));
            }
            row.model = deployment.listing.names.get(0);
            check();
            if (admission.ask()) {
                sendOrHold();
            }
        } catch (Refusal refusal) {
            refuse(refusal);
        } catch (RuntimeException e) { // a request that never ended would hold up every drain
            Jvm.LOG.error("request {} failed in the front end", row.id, e);
            refuse(new Refusal(500, "internal", "The front end failed; see its log."));
        }
    }

    /** Takes the request from wherever it is, and tells the client nothing. */
    public void end() {
        if (!hasEnded) {
            hasEnded = true;
            admission.release();
            stopHolding();
            leaveWorker();
            deployment.usedAt = isBatch ? deployment.usedAt : Jvm.now();
            deployment.open.add(isBatch, -1);
        }
    }

    private void refuse(Refusal refusal) {
        if (!(UNAVAILABLE.contains(refusal.reason) && fallBack())) {
            row.end(caller, path, refusal.status, refusal.getMessage());
            end();
            sender.fail(refusal);
        }
    }

    /** Gives the request to the next fallback that its key may use. False if there is none. */
    private boolean fallBack() {
        while (home == null && !sender.hasBegun() && fallbacks.hasNext()) {
            String name = fallbacks.next();
            for (Deployment each : Registry.serving) {
                Listing model = each.listing;
                boolean hasRoute =
                        model.routes.isEmpty() || model.routes.contains(path) || path.equals("/");
                if (model.names.contains(name) && caller.mayUse(model.ownNames) && hasRoute) {
                    leaveWorker();
                    moveTo(each);
                    input.getHeaders().put(Header.FALLBACK, name);
                    input.getHeaders().remove(RANK);
                    wasSent = namesVersion = false;
                    countedS = 0;
                    dispatch();
                    return true;
                }
            }
        }
        return false;
    }

    private void moveTo(Deployment next) {
        if (next != deployment) {
            stopHolding();
            next.open.add(isBatch, 1);
            deployment.open.add(isBatch, -1);
            deployment = next;
        }
    }

    private void check() throws Refusal {
        if (Registry.table.cutting) {
            throw Refusal.cutByShutdown();
        }
        if (!deployment.isRegistered) {
            throw new Refusal(503, "removed", "The model " + deployment.name() + " was removed.");
        }
        Access.authorize(caller, path, deployment.listing);
        if (deployment.listing.adminRoutes.matcher(path).matches()) {
            input.getHeaders().put(Header.ADMIN, "true");
        }
        Refusal verdict = deployment.fatalRequests.verdicts.getIfPresent(fingerprint);
        if (verdict != null && wasSent) {
            Jvm.LOG.warn("request {} is refused from now on: {}", row.id, verdict.getMessage());
            Counters.add("given_up", deployment.name());
        }
        if (verdict != null) {
            throw verdict;
        }
    }

    private void sendOrHold() throws Refusal {
        if (home != null && (!home.isUp() || home.deployment != deployment)) {
            home = null;
        }
        List<Rank> ranks =
                deployment.ranks(each -> each.isReady() && (home == null || each == home));
        if (ranks.isEmpty()) {
            needsEngine = !"GET".equals(input.getHeaders().get(Header.METHOD))
                    && deployment.listing.engineRoutes.matcher(path).matches();
            ranks = deployment.ranks(each -> !needsEngine && (home == null || each == home));
        }
        if (ranks.size() > 1 && ranks.stream().anyMatch(each -> each.worker.isResponsive())) {
            ranks.removeIf(each -> !each.worker.isResponsive());
        }
        if (ranks.isEmpty()) {
            hold(true);
            return;
        }
        int limit = deployment.listing.maxInFlight / ranks.get(0).worker.ranks.size();
        Rank chosen = ranks.size() == 1
                ? ranks.get(0)
                : deployment.balancer.pick(ranks, conversation, isBatch, limit);
        if (!deployment.fatalRequests.isSuspect(fingerprint)
                || chosen.worker.isResponsive()
                        && chosen.worker.suspect.compareAndSet(null, this)) {
            send(chosen);
        } else {
            hold(false);
        }
    }

    /** `hold_s` limits the wait for a worker, but not a suspect's wait for its turn. */
    private void hold(boolean isTimed) throws Refusal {
        Listing model = deployment.listing;
        double now = Jvm.now();
        if (isTimed && model.refuses || PROBE.matcher(path).matches()) {
            throw notReady(model);
        }
        if (isTimed && model.isRebuilding && fallBack()) {
            return;
        }
        if (!isHeld) {
            int others = (isBatch ? deployment.open.batch : deployment.open.interactive) - 1;
            // A request that a worker had admitted is never turned away for those that came later.
            if (!wasSent && others >= (long) model.maxInFlight * Math.max(1, model.workers)) {
                String busy = "The model is busy with " + model.maxInFlight + " requests";
                throw new Refusal(429, "max_in_flight", busy + " (limits.max_in_flight).")
                        .with("retry-after", 1);
            }
            deployment.hold(this);
            Counters.add("held", deployment.name());
            isHeld = true;
            checkedAt = commentedAt = now;
            retry(); // a worker may have become ready just before the request was held
        }
        heldS += now - checkedAt;
        countedS += isTimed && !model.holdIsPaused ? now - checkedAt : 0;
        checkedAt = now;
        if (isTimed && !model.holdIsPaused && countedS >= model.holdS) {
            Counters.add("given_up", deployment.name());
            deployment.timedOutAt = isBatch || !needsEngine ? deployment.timedOutAt : now;
            throw notReady(model);
        }
        if (now - commentedAt >= COMMENT_EVERY_S) {
            commentedAt = now;
            sender.keepWaiting();
        }
    }

    private static Refusal notReady(Listing model) {
        return model.refusalLasts
                ? new Refusal(503, "no_room", model.whyNotReady).with("x-should-retry", false)
                : new Refusal(503, "not_ready", model.whyNotReady);
    }

    private void stopHolding() {
        if (isHeld) {
            isHeld = false;
            heldS += Jvm.now() - checkedAt;
            deployment.release(this);
        }
    }

    private void send(Rank chosen) throws Refusal {
        rank = chosen;
        rank.open.add(isBatch, 1);
        BodyBudget.checkBacklog(rank.worker.channel);
        stopHolding();
        if (heldS > 0) {
            input.getHeaders().put(Header.HELD_S, String.valueOf(heldS));
        }
        if (rank.worker.ranks.size() > 1) {
            input.getHeaders().putIfAbsent(RANK, String.valueOf(rank.number));
        }
        if (wasSent) {
            Counters.add("moved", deployment.name());
        }
        wasSent = true;
        rank.worker.send(input, this);
    }

    private void leaveWorker() {
        if (rank != null) {
            rank.worker.cancel(input.getRequestId(), fingerprint);
            rank.open.add(isBatch, -1);
            if (rank.worker.suspect.compareAndSet(this, null)) {
                deployment.retryHeld();
            }
            rank = null;
        }
    }

    /** Tries again to send a held request to a worker. Any thread may call this. */
    void retry() {
        executor().execute(() -> {
            if (isHeld) {
                dispatch();
            }
        });
    }

    /**
     * Checks whether a request that is with a worker has lost its client or its key, or is now
     * known to be fatal. This is polled, since nothing tells us that a gRPC client has left.
     */
    void review() {
        Refusal verdict = deployment.fatalRequests.verdicts.getIfPresent(fingerprint);
        if (sender.hasLeft()) {
            executor().execute(this::end);
        } else if (verdict != null) {
            executor().execute(() -> fail(verdict));
        } else if (!toldOfRevocation && Keys.isRevoked(caller)) {
            toldOfRevocation = true;
            deployment.workers().forEach(
                    worker -> worker.tell(input.getRequestId(), "{\"type\":\"revoked\"}"));
        }
    }

    @Override
    public Executor executor() {
        return sender.executor();
    }

    @Override
    public void receive(Predictions part, boolean last) {
        if (hasEnded || last && part.getHeaders().containsKey(Header.UNAVAILABLE) && fallBack()) {
            return;
        }
        if (seeksResponseId && part.getResp().length > 0
                && !part.getHeaders().containsKey(Header.KEEP_ALIVE)) {
            seeksResponseId = false;
            StoredResponses.note(part.getResp(), rank.worker);
        }
        if (last) {
            deployment.fatalRequests.answered(fingerprint);
            StockMetrics.inferred(deployment.model, System.nanoTime() - began);
            end();
        }
        sender.receive(part, last);
    }

    /** The worker has died. */
    @Override
    public void fail(Refusal cause) {
        if (!hasEnded && (sender.hasBegun() || deployment.listing.holdS == 0)) {
            refuse(cause);
        } else {
            leaveWorker();
            dispatch();
        }
    }
}
