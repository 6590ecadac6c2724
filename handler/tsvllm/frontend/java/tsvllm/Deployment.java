package tsvllm;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.io.File;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.ModelVersionedRefs;
import org.pytorch.serve.wlm.WorkerThread;

/** One version of one model, with its replicas. */
final class Deployment {
    final Model model;
    final List<Replica> replicas = new CopyOnWriteArrayList<>();
    /** Whether the handler is tsvllm's. Other models are left to TorchServe. */
    volatile boolean ours;

    volatile boolean everReady;
    /** The last word of a ready worker. It outlives the worker, so that routing does too. */
    volatile Status status = new Status();

    private final ModelVersionedRefs versions;
    private final Balancer balancer = new Balancer();

    Deployment(Model model, ModelVersionedRefs versions) {
        this.model = model;
        this.versions = versions;
        this.ours =
                new File(model.getModelDir(), "tsvllm-package.json").exists()
                        || "openai_handler.py".equals(model.getModelArchive().getHandler());
    }

    void look() {
        List<WorkerThread> workers =
                ModelManager.getInstance().getWorkers(model.getModelVersionName());
        replicas.removeIf(replica -> !workers.contains(replica.worker));
        for (WorkerThread worker : workers) {
            if (replicas.stream().noneMatch(replica -> replica.worker == worker)) {
                replicas.add(new Replica(this, worker));
            }
        }
        replicas.forEach(Replica::look);
    }

    void heard(Status news) {
        ours = true;
        if (news.state.equals("ready")) {
            status = news;
            everReady = true;
        }
    }

    boolean isDefault() {
        return model.getVersion().equals(versions.getDefaultVersion());
    }

    List<Slot> readySlots() {
        List<Slot> slots = new ArrayList<>();
        replicas.forEach(replica -> slots.addAll(replica.readySlots()));
        return slots;
    }

    Slot pick(long conversation) throws Refusal {
        List<Slot> slots = readySlots();
        if (slots.isEmpty()) {
            String state = replicas.isEmpty() ? "no workers" : replicas.get(0).state();
            String name = model.getModelName();
            throw new Refusal(503, "not_ready", "The model " + name + " is not ready: " + state);
        }
        return slots.size() == 1 ? slots.get(0) : balancer.pick(slots, conversation);
    }

    JsonObject describe() {
        JsonObject json = new JsonObject();
        json.addProperty("name", model.getModelName());
        json.addProperty("version", model.getVersion());
        json.addProperty("url", model.getModelUrl());
        json.addProperty("default", isDefault());
        json.addProperty("drain_timeout_s", status.drainTimeoutS);
        json.add("names", Status.JSON.toJsonTree(status.names));
        json.add("routes", Status.JSON.toJsonTree(status.routes));
        JsonArray workers = new JsonArray();
        replicas.forEach(replica -> workers.add(replica.describe()));
        json.add("workers", workers);
        return json;
    }
}
