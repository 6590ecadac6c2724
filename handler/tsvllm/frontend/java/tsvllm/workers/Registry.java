package tsvllm.workers;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.stream.Collectors.toList;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.ModelVersionedRefs;
import tsvllm.auth.KeyUsage;
import tsvllm.controller.Link;
import tsvllm.http.Exchange;
import tsvllm.http.Refusal;
import tsvllm.protocol.Table;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;

/**
 * Joins what TorchServe has registered with the controller's table, and reports to the controller.
 * TorchServe announces neither a new model nor a dead worker, so this also runs on a timer.
 */
public final class Registry {
    /** Every change happens on this thread, in the order of the controller's calls. */
    public static final ScheduledExecutorService THREAD =
            Executors.newSingleThreadScheduledExecutor(Jvm.threads("tsvllm-registry"));
    /** It completes when `tsvllm serve` has registered its models. */
    public static final CompletableFuture<Void> OPENED = new CompletableFuture<>();
    private static final double HEARTBEAT_S = 0.45;
    /**
     * While an interactive request is held, reports go out this often, so that the controller soon
     * sees that another model is idle and can be evicted.
     */
    private static final double QUICK_HEARTBEAT_S = 0.08;

    public static volatile Table table = new Table();
    /** Every version of our models. */
    public static volatile List<Deployment> ours = List.of();
    /** The versions that take new requests, in the order of the table. */
    public static volatile List<Deployment> serving = List.of();

    /**
     * This includes other handlers' models, since only a worker's load reply shows whether its
     * handler is ours.
     */
    private static final List<Deployment> ALL = new ArrayList<>();
    private static double reportedAt;

    public static void watch() {
        THREAD.scheduleWithFixedDelay(() -> refreshOrWarn(false), 0, 50, MILLISECONDS);
    }

    /** Any thread may call this. */
    static void reportSoon() {
        THREAD.execute(() -> refreshOrWarn(Link.isReading()));
    }

    private static void refreshOrWarn(boolean reports) {
        try {
            refresh(reports);
        } catch (RuntimeException e) {
            Jvm.LOG.warn("could not look at the workers", e);
        }
    }

    public static void refresh(boolean reports) {
        if (ModelManager.getInstance() == null) {
            return;
        }
        for (Map.Entry<String, ModelVersionedRefs> name :
                ModelManager.getInstance().getAllModels()) {
            for (Map.Entry<String, Model> version : name.getValue().getAllVersions()) {
                Model model = version.getValue();
                if (model.isAsyncCommunication()
                        && ALL.stream().noneMatch(each -> each.model == model)) {
                    ALL.add(new Deployment(model, name.getValue()));
                    reportSoon();
                }
            }
        }
        ALL.removeIf(each -> !each.refresh(table));
        ours = ALL.stream().filter(each -> each.isOurs).collect(toList());
        serving = ours.stream()
                          .filter(each -> each.isDefault && !each.listing.hidden)
                          .sorted(Comparator.comparing(each -> table.models.indexOf(each.listing)))
                          .collect(toList());
        if (!table.opening) {
            OPENED.complete(null);
        }
        ours.forEach(Deployment::retryHeldIfDue);
        boolean isUrgent = ours.stream().anyMatch(each -> each.waiting().interactive > 0);
        double quietS = Jvm.now() - reportedAt;
        if (reports || Link.isReading() && quietS > (isUrgent ? QUICK_HEARTBEAT_S : HEARTBEAT_S)) {
            report();
        }
    }

    private static void report() {
        reportedAt = Jvm.now();
        Object[] models = ours.stream().map(Deployment::report).toArray();
        KeyUsage usage = KeyUsage.takeNew();
        Link.sendRows(usage.rows);
        Link.send(Map.of("report",
                Map.of("healthy", healthy(), "started", table.started, "unsent", Exchange.unsent(),
                        "models", models, "usage", usage, "counters", Counters.ALL)));
    }

    /** One of our models, or null. With no version, this gives the default one. */
    public static Deployment find(String name, String version) {
        for (Deployment each : ours) {
            boolean fits =
                    version == null ? each.isDefault : version.equals(each.model.getVersion());
            if (fits && each.name().equals(name)) {
                return each;
            }
        }
        return null;
    }

    /** The version that takes the new requests for a registered name, or null. */
    static Deployment named(String name) {
        return serving.stream().filter(each -> each.name().equals(name)).findAny().orElse(null);
    }

    /** Requests to a worker that is stuck would pile up on its socket. */
    public static WorkerChannel responsiveWorker(String id) throws Refusal {
        return ours.stream()
                .flatMap(each -> each.workers().stream())
                .filter(each -> each.id.equals(id) && each.isResponsive())
                .findAny()
                .orElseThrow(Refusal::workerDied);
    }

    public static void startWorkersOf(String name) {
        if (named(name) != null) {
            named(name).startWorkersForQueue();
        }
    }

    /** The names by which a key can be given a registered model, which may be another handler's. */
    public static List<String> namesOf(String name) {
        Deployment found = named(name);
        return found == null ? List.of(name) : found.listing.ownNames;
    }

    /** True while any model can serve, so that one model's crash does not fail the server. */
    public static boolean healthy() {
        return table.started && !table.draining && serving.stream().anyMatch(Deployment::canServe);
    }
}
