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
import tsvllm.protocol.Listing;
import tsvllm.torchserve.Jvm;

/** Follows what TorchServe has registered. */
public final class Registry {
    private static final long REFRESH_EVERY_NS = 50_000_000;
    /** `tsvllm serve` has yet to register its models, so a request waits. */
    public static volatile boolean opening = !Jvm.CONTROLLER.isEmpty();
    /** Every model has been loaded or checked once. */
    public static volatile boolean started;
    /** The server is stopping, and takes no new request. */
    public static volatile boolean draining;
    /** The time for its open requests is over too. */
    static volatile boolean cutting;

    private static volatile List<Deployment> all = List.of();
    /** By name and version. The controller lists a model before it registers it. */
    private static final Map<List<String>, Listing> LISTINGS = new HashMap<>();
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
    }

    private static Deployment arrived(Model model, ModelVersionedRefs versions) {
        Deployment deployment = new Deployment(model, versions);
        Listing listing = LISTINGS.get(List.of(model.getModelName(), model.getVersion()));
        if (listing != null) {
            deployment.onListing(listing);
        }
        return deployment;
    }

    /** A listing of null is for a model that is gone. */
    public static synchronized void list(String name, String version, Listing listing) {
        LISTINGS.compute(List.of(name, version), (key, old) -> listing);
        for (Deployment each : all) {
            if (listing != null && each.name().equals(name)
                    && each.model.getVersion().equals(version)) {
                each.onListing(listing);
            }
        }
    }

    /** For a request that goes through TorchServe's queue, which takes none without a worker. */
    public static void startWorkersOf(String modelName) {
        ours(true)
                .stream()
                .filter(each -> each.name().equals(modelName))
                .forEach(Deployment::startWorkers);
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
        ours.removeIf(each -> !each.ours || servingOnly && (!each.isDefault() || each.isHidden()));
        return ours;
    }

    /** `tsvllm serve` says when. Under the stock command, it is when each model has answered. */
    public static boolean hasStarted() {
        if (!started && !Jvm.SUPERVISED) {
            List<Deployment> serving = ours(true);
            started = !serving.isEmpty()
                    && serving.stream().allMatch(
                            each -> each.replicas.stream().anyMatch(replica -> replica.started));
        }
        return started;
    }

    /** Once the server has started, one model's crash spares the others. */
    public static boolean healthy() {
        return hasStarted() && !draining && ours(true).stream().anyMatch(Deployment::canServe);
    }

    /** Refuses new requests. With `cut`, it ends the open ones with an error too. */
    public static void drain(boolean cut) {
        draining = true;
        cutting = cut;
        for (Deployment deployment : cut ? ours(false) : List.<Deployment>of()) {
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
