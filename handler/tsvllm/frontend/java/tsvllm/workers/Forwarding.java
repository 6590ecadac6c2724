package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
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
import tsvllm.protocol.Control;
import tsvllm.protocol.Header;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;
import tsvllm.torchserve.StockMetrics;

/**
 * One client's request, until it has its reply. While the client has had nothing, the request
 * leaves a replica that cannot serve it for one that can, and waits here if no worker answers.
 *
 * <p>All but `poll` runs on the client's executor.
 */
public final class Forwarding {
    private static final double COMMENT_EVERY_S = 10;
    private static final String RANK = "x-data-parallel-rank";
    /** These say how things stand now, so they never wait. */
    private static final Pattern PROBE = Pattern.compile("(.*/)?(health|live|ready|metrics)");

    private final Sender sender;
    private final Caller caller;
    private final RequestInput input;
    private final Destination destination;
    private final String path;
    private final Fingerprint fingerprint;
    private final Admission admission;
    private final long began = System.nanoTime();

    /** Null while the request is with no worker. */
    private Attempt attempt;
    /** Null unless the request waits in the plugin. */
    private Deployment heldBy;
    private boolean ended;
    private boolean sentBefore;
    private int engineDeaths;
    private double waitedS;
    private double countedUntil;
    private double nextCommentAt;

    public Forwarding(Sender sender, Caller caller, RequestInput input, Destination destination) {
        this.sender = sender;
        this.caller = caller;
        this.input = input;
        this.destination = destination;
        Map<String, String> headers = input.getHeaders();
        // TorchServe's own routes give the rest of a path as `url_path`, and so may their clients.
        String rest = headers.getOrDefault(Header.REST, headers.getOrDefault("url_path", ""));
        this.path = headers.getOrDefault(Header.PATH, "/" + rest);
        caller.writeHeaders(headers);
        this.admission = new Admission(caller, input, sender, this::place);
        List<byte[]> parts = new ArrayList<>(List.of(path.getBytes(UTF_8)));
        input.getParameters().forEach(parameter -> parts.add(parameter.getValue()));
        this.fingerprint = new Fingerprint(parts);
    }

    /** Sends the request to a worker, or holds it, or refuses it. */
    public void place() {
        if (ended || sender.hasLeft()) {
            end();
            return;
        }
        try {
            if (Registry.cutting) {
                throw Refusals.cutByShutdown();
            }
            destination.followUpgrade();
            Access.authorize(caller, path, destination.deployment());
            if (destination.deployment().isAdminRoute(path)) {
                input.getHeaders().put(Header.ADMIN, "true");
            }
            if (!admission.ask()) {
                return;
            }
            boolean suspect = isSuspect();
            Slot slot = destination.pick();
            if (slot != null && (!suspect || slot.connection.takesSuspect(this))) {
                send(slot);
            } else {
                hold(slot == null);
            }
        } catch (Refusal refusal) {
            fail(refusal);
        }
    }

    /** Takes the request from wherever it is, and tells the client nothing. */
    public void end() {
        ended = true;
        admission.release();
        stopHolding();
        leaveWorker(Control.CANCEL);
    }

    /** For a request that waits in the plugin. Any thread may call this. */
    void poll() {
        sender.executor().execute(() -> {
            if (heldBy != null) {
                place();
            }
        });
    }

    private void fail(Refusal refusal) {
        end();
        sender.fail(refusal);
    }

    private boolean isSuspect() throws Refusal {
        try {
            return destination.deployment().fatalRequests.check(fingerprint);
        } catch (Refusal fatal) {
            if (sentBefore) {
                String id = input.getHeaders().getOrDefault(Header.ID, input.getRequestId());
                Jvm.LOG.warn("request {} is refused from now on: {}", id, fatal.getMessage());
                Counters.add("given_up", destination.deployment().name());
            }
            throw fatal;
        }
    }

    /** `hold_s` limits the wait for a worker, but not a suspect's wait for its turn. */
    private void hold(boolean forWorker) throws Refusal {
        Deployment deployment = destination.deployment();
        double now = Clock.now();
        if (heldBy != deployment) {
            if (PROBE.matcher(path).matches()) {
                throw Refusals.notReady(deployment);
            }
            stopHolding();
            deployment.hold(this, sentBefore);
            heldBy = deployment;
            countedUntil = now;
            nextCommentAt = now + COMMENT_EVERY_S;
        }
        if (forWorker) {
            deployment.startWorkers();
            waitedS += now - countedUntil;
        }
        countedUntil = now;
        if (forWorker && !deployment.isStartingWorkers() && waitedS >= deployment.status.holdS) {
            Counters.add("given_up", deployment.name());
            throw Refusals.notReady(deployment);
        }
        if (now >= nextCommentAt) {
            nextCommentAt = now + COMMENT_EVERY_S;
            sender.keepWaiting();
        }
    }

    private void stopHolding() {
        if (heldBy != null) {
            heldBy.release(this);
            heldBy = null;
        }
    }

    private void send(Slot slot) throws Refusal {
        attempt = new Attempt(slot.connection);
        BodyBudget.checkBacklog(slot.connection.channel);
        boolean hasRanks = slot.connection.slots.size() > 1;
        RequestInput sent = input;
        if (sentBefore || heldBy != null || hasRanks) {
            sent = new RequestInput(attempt.jobId);
            sent.setParameters(input.getParameters());
            sent.getHeaders().putAll(input.getHeaders());
            sent.getHeaders().put(Header.DEATHS, String.valueOf(engineDeaths));
            sent.getHeaders().put(Header.WAITED_S, String.valueOf(waitedS));
        }
        if (hasRanks) {
            sent.getHeaders().putIfAbsent(RANK, String.valueOf(slot.rank));
        }
        if (sentBefore) {
            Counters.add("moved", destination.deployment().name());
        }
        sentBefore = true;
        slot.connection.send(sent, attempt, slot);
        stopHolding(); // only now, so that it is never missing from the count of open requests
    }

    private void leaveWorker(String control) {
        if (attempt != null) {
            WorkerChannel worker = attempt.worker;
            worker.takeBack(attempt.jobId, control);
            worker.releaseSuspect(this);
            engineDeaths += worker.status.engineDeaths - attempt.statusAtSend.engineDeaths;
            waitedS += attempt.statusAtSend.state == State.READY ? 0 : Clock.now() - attempt.sentAt;
            attempt = null;
        }
    }

    /** The request's stay with one worker. What that worker says after the stay is ignored. */
    private final class Attempt implements Receiver {
        final WorkerChannel worker;
        final Status statusAtSend;
        final double sentAt = Clock.now();
        /** A worker that gets the request a second time must not mix the two up. */
        final String jobId = sentBefore ? WorkerChannel.newJobId() : input.getRequestId();
        boolean toldOfRevocation;
        boolean seeksResponseId = path.endsWith("responses");

        Attempt(WorkerChannel worker) {
            this.worker = worker;
            this.statusAtSend = worker.status;
        }

        @Override
        public Executor executor() {
            return sender.executor();
        }

        @Override
        public Fingerprint fingerprint() {
            return fingerprint;
        }

        @Override
        public void receive(Predictions part, boolean last) {
            if (attempt != this) {
                return;
            }
            Deployment deployment = destination.deployment();
            Map<String, String> headers = part.getHeaders();
            if (seeksResponseId && part.getResp().length > 0
                    && !headers.containsKey(Header.KEEP_ALIVE)) {
                seeksResponseId = false;
                StoredResponses.note(part.getResp(), worker);
            }
            if (last) {
                deployment.fatalRequests.answered(fingerprint);
                StockMetrics.inferred(deployment.model, System.nanoTime() - began);
                end();
            }
            sender.receive(part, last);
        }

        @Override
        public void fail(Refusal workerGone) {
            if (attempt != this) {
                return;
            }
            if (sender.hasBegun() || worker.status.holdS == 0) {
                Forwarding.this.fail(workerGone);
            } else {
                leaveWorker(Control.CANCEL);
                place();
            }
        }

        @Override
        public void poll(boolean stranded) {
            if (!toldOfRevocation && Keys.isRevoked(caller)) {
                toldOfRevocation = true;
                worker.tell(jobId, Map.of(Header.CONTROL, Control.REVOKED));
            }
            if (sender.hasLeft() || stranded && !sender.hasBegun()) {
                executor().execute(this::reconsider);
            }
        }

        private void reconsider() {
            Deployment deployment = destination.deployment();
            if (attempt != this) {
                return;
            }
            if (sender.hasLeft()) {
                end();
            } else if (!sender.hasBegun() && worker.isStranding()) {
                Refusal cannotLoad = deployment.refusal();
                if (!deployment.readySlots().isEmpty() && !destination.isTiedToHome()
                        && !worker.mayBeHungBy(Forwarding.this)) {
                    leaveWorker(Control.WITHDRAW);
                    place();
                } else if (cannotLoad != null) {
                    Forwarding.this.fail(cannotLoad);
                }
            }
        }
    }
}
