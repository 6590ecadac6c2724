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

    public static volatile boolean draining;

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
                    found.add(known != null ? known : new Deployment(model, name.getValue()));
                    ARRIVAL.putIfAbsent(name.getKey(), ARRIVAL.size());
                }
            }
        }
        found.sort(Comparator.comparing(each -> ARRIVAL.get(each.model.getModelName())));
        all = found;
        found.forEach(Deployment::refresh);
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

    /** Our models in the order of their arrival, each in all its versions or only the default. */
    public static List<Deployment> ours(boolean defaultsOnly) {
        List<Deployment> ours = new ArrayList<>(all);
        ours.removeIf(each -> !each.ours || defaultsOnly && !each.isDefault());
        return ours;
    }

    /** False until every model has loaded. From then on, one model's crash spares the others. */
    public static boolean healthy() {
        List<Deployment> serving = ours(true);
        if (!started) {
            started = serving.size() >= EXPECTED && serving.stream().allMatch(d -> d.everReady);
        }
        return started && !draining && serving.stream().anyMatch(d -> !d.readySlots().isEmpty());
    }

    /** Ends every open request with an error. */
    public static void cut() {
        for (Deployment deployment : ours(false)) {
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
            if (each.model.getModelName().equals(modelName)) {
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
