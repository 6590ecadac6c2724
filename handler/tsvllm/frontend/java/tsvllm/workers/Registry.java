package tsvllm.workers;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.ModelVersionedRefs;
import tsvllm.torchserve.Jvm;

/** Follows what TorchServe has registered. */
public final class Registry {
    private static final long REFRESH_EVERY_NS = 50_000_000;
    /** `tsvllm serve` registers its models one by one, and says here how many will come. */
    private static final int EXPECTED = Integer.parseInt(Jvm.setting("tsvllm_models", "1"));

    /** The server is stopping, and takes no new request. */
    public static volatile boolean draining;
    /** The time for its open requests is over too. */
    static volatile boolean cutting;

    private static volatile List<Deployment> all = List.of();
    private static volatile boolean started;
    private static final Map<String, Integer> ARRIVAL = new HashMap<>();

    private Registry() {}

    public static void watch() {
        Jvm.daemon("tsvllm-registry", () -> {
            while (true) {
                try {
                    refresh();
                } catch (RuntimeException e) {
                    Jvm.LOG.warn("could not look at the workers", e);
                }
                LockSupport.parkNanos(REFRESH_EVERY_NS);
            }
        });
    }

    public static synchronized void refresh() {
        ModelManager manager = ModelManager.getInstance();
        if (manager == null) {
            return;
        }
        List<Deployment> found = new ArrayList<>();
        for (Map.Entry<String, ModelVersionedRefs> name : manager.getAllModels()) {
            for (Map.Entry<String, Model> version : name.getValue().getAllVersions()) {
                Model model = version.getValue();
                if (model.isAsyncCommunication()) {
                    Deployment known = of(model);
                    found.add(known != null ? known : arrived(model, name.getValue()));
                    ARRIVAL.putIfAbsent(name.getKey(), ARRIVAL.size());
                }
            }
        }
        found.sort(Comparator.comparing(each -> ARRIVAL.get(each.name())));
        all.stream().filter(each -> !found.contains(each)).forEach(Deployment::unregistered);
        all = found;
        boolean healthy = healthy();
        found.forEach(each -> each.refresh(healthy));
        if (started) { // until then, models that are not on demand may have yet to take their room
            Room.refresh();
        }
    }

    private static Deployment arrived(Model model, ModelVersionedRefs versions) {
        Deployment deployment = new Deployment(model, versions);
        for (Deployment old : ours(true)) {
            if (old.name().equals(deployment.name())) {
                deployment.adapters.inherit(old.adapters);
            }
        }
        return deployment;
    }

    /** Null for a model that is not followed. */
    public static Deployment of(Model model) {
        for (Deployment deployment : all) {
            if (deployment.model == model) {
                return deployment;
            }
        }
        return null;
    }

    /** Our models in the order of their arrival: every version, or those that take requests. */
    public static List<Deployment> ours(boolean servingOnly) {
        List<Deployment> ours = new ArrayList<>(all);
        ours.removeIf(each -> !each.ours || servingOnly && (!each.isDefault() || each.retiring));
        return ours;
    }

    /** False until every model has started. From then on, one model's crash spares the others. */
    public static boolean healthy() {
        List<Deployment> serving = ours(true);
        if (!started) {
            started = serving.size() >= EXPECTED && serving.stream().allMatch(d -> d.started);
        }
        return started && !draining && serving.stream().anyMatch(Deployment::canServe);
    }

    /** Ends every open request with an error. */
    public static void cut() {
        cutting = true;
        for (Deployment deployment : ours(false)) {
            deployment.pollHeld();
            for (Replica replica : deployment.replicas) {
                if (replica.connection != null) {
                    replica.connection.failAll();
                }
            }
        }
    }

    /** `Deployment.ownNames` of a registered name, which may be another handler's model. */
    public static List<String> namesOf(String modelName) {
        for (Deployment each : ours(true)) {
            if (each.name().equals(modelName)) {
                return each.ownNames();
            }
        }
        return List.of(modelName);
    }

    /** The largest body that any model takes, or 0 if none has said. */
    public static long maxBodyBytes() {
        long largest = 0;
        for (Deployment each : all) {
            largest = Math.max(largest, each.status.maxBodyBytes);
        }
        return largest;
    }

    public static boolean logsAccess() {
        return all.stream().anyMatch(deployment -> deployment.status.accessLog);
    }
}
