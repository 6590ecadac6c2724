package tsvllm;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.ModelVersionedRefs;

/** Follows what TorchServe has registered. */
final class Fleet {
    private static final long LOOK_EVERY_NS = 50_000_000;
    /** `tsvllm serve` registers its models one by one, and says here how many will come. */
    private static final int EXPECTED = Integer.parseInt(Plugin.setting("tsvllm_models", "1"));

    static volatile boolean draining;

    private static volatile List<Deployment> all = List.of();
    private static volatile boolean started;
    private static final Map<String, Integer> ARRIVAL = new HashMap<>();

    private Fleet() {}

    static void watch() {
        Plugin.daemon(
                "tsvllm-fleet",
                () -> {
                    while (true) {
                        try {
                            look();
                        } catch (RuntimeException e) {
                            Plugin.LOG.warn("could not look at the workers", e);
                        }
                        LockSupport.parkNanos(LOOK_EVERY_NS);
                    }
                });
    }

    static synchronized void look() {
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
        found.forEach(Deployment::look);
    }

    /** Null for a model that is not followed. */
    static Deployment of(Model model) {
        for (Deployment deployment : all) {
            if (deployment.model == model) {
                return deployment;
            }
        }
        return null;
    }

    /** Our models in the order of their arrival, each in all its versions or only the default. */
    static List<Deployment> ours(boolean defaultsOnly) {
        List<Deployment> ours = new ArrayList<>(all);
        ours.removeIf(each -> !each.ours || defaultsOnly && !each.isDefault());
        return ours;
    }

    /** False until every model has loaded. From then on, one model's crash spares the others. */
    static boolean healthy() {
        List<Deployment> serving = ours(true);
        if (!started) {
            started = serving.size() >= EXPECTED && serving.stream().allMatch(d -> d.everReady);
        }
        return started && !draining && serving.stream().anyMatch(d -> !d.readySlots().isEmpty());
    }

    /** Ends every open request with an error. */
    static void cut() {
        for (Deployment deployment : ours(false)) {
            for (Replica replica : deployment.replicas) {
                if (replica.link != null) {
                    replica.link.failAll();
                }
            }
        }
    }

    static boolean logsAccess() {
        return all.stream().anyMatch(deployment -> deployment.status.accessLog);
    }
}
