package tsvllm.workers;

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
import tsvllm.http.Refusal;
import tsvllm.protocol.Message;
import tsvllm.protocol.Status;

/** One version of one model, with its replicas. */
public final class Deployment {
    public final Model model;
    public final List<Replica> replicas = new CopyOnWriteArrayList<>();
    /** Whether the handler is tsvllm's. Other models are left to TorchServe. */
    volatile boolean ours;

    public volatile boolean everReady;
    /** The last word of a ready worker. It outlives the worker, so that routing does too. */
    public volatile Status status = new Status();

    private final ModelVersionedRefs versions;
    private final Balancer balancer = new Balancer();

    Deployment(Model model, ModelVersionedRefs versions) {
        this.model = model;
        this.versions = versions;
        this.ours = new File(model.getModelDir(), "tsvllm-package.json").exists()
                || "openai_handler.py".equals(model.getModelArchive().getHandler());
    }

    void refresh() {
        List<WorkerThread> workers =
                ModelManager.getInstance().getWorkers(model.getModelVersionName());
        replicas.removeIf(replica -> !workers.contains(replica.worker));
        for (WorkerThread worker : workers) {
            if (replicas.stream().noneMatch(replica -> replica.worker == worker)) {
                replicas.add(new Replica(this, worker));
            }
        }
        replicas.forEach(Replica::refresh);
    }

    void onStatus(Status news) {
        ours = true;
        if (news.state.equals("ready")) {
            status = news;
            everReady = true;
        }
    }

    /** The name that vLLM's own metrics give the model. */
    String servedName() {
        return status.names.isEmpty() ? model.getModelName() : status.names.get(0);
    }

    /** The names by which a key can be given this model. Those of adapters are not among them. */
    public List<String> ownNames() {
        List<String> names = new ArrayList<>(status.names);
        names.removeAll(status.adapters);
        names.add(0, model.getModelName());
        return names;
    }

    boolean isDefault() {
        return model.getVersion().equals(versions.getDefaultVersion());
    }

    public List<Slot> readySlots() {
        List<Slot> slots = new ArrayList<>();
        replicas.forEach(replica -> slots.addAll(replica.readySlots()));
        return slots;
    }

    public Slot pick(long conversation) throws Refusal {
        List<Slot> slots = readySlots();
        if (slots.isEmpty()) {
            String state = replicas.isEmpty() ? "no workers" : replicas.get(0).state();
            String name = model.getModelName();
            throw new Refusal(503, "not_ready", "The model " + name + " is not ready: " + state);
        }
        return slots.size() == 1 ? slots.get(0) : balancer.pick(slots, conversation);
    }

    public JsonObject describe() {
        JsonObject json = new JsonObject();
        json.addProperty("name", model.getModelName());
        json.addProperty("version", model.getVersion());
        json.addProperty("url", model.getModelUrl());
        json.addProperty("default", isDefault());
        json.addProperty("drain_timeout_s", status.drainTimeoutS);
        json.add("names", Message.JSON.toJsonTree(status.names));
        json.add("routes", Message.JSON.toJsonTree(status.routes));
        JsonArray workers = new JsonArray();
        replicas.forEach(replica -> workers.add(replica.describe()));
        json.add("workers", workers);
        return json;
    }
}
