package tsvllm.admin;

import java.util.LinkedHashMap;
import java.util.Map;
import org.pytorch.serve.util.ConfigManager;
import tsvllm.auth.KeyUsage;
import tsvllm.http.Exchange;
import tsvllm.protocol.Message;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Deployment;
import tsvllm.workers.Registry;
import tsvllm.workers.Replica;
import tsvllm.workers.Room;
import tsvllm.workers.WorkerChannel;

/** The reply of `GET /tsvllm/status`. The commands' side is `controller/status.py`. */
final class StatusReport {
    private static final boolean ON_DEMAND =
            Boolean.parseBoolean(Jvm.setting("tsvllm_on_demand", "false"));

    private StatusReport() {}

    static String json() {
        Registry.refresh();
        Map<String, Object> json = new LinkedHashMap<>();
        json.put("format_version", 1);
        json.put("healthy", Registry.healthy());
        json.put("unsent", Exchange.unsent() - 1); // all but this one
        json.put("model_store", ConfigManager.getInstance().getModelStore());
        json.put("on_demand", ON_DEMAND);
        json.put("max_loaded", Room.MAX_LOADED);
        json.put("models", Registry.ours(false).stream().map(StatusReport::model).toArray());
        json.put("usage", KeyUsage.json());
        return Message.JSON.toJson(json);
    }

    private static Map<String, Object> model(Deployment deployment) {
        Map<String, Object> json = new LinkedHashMap<>();
        json.put("name", deployment.name());
        json.put("version", deployment.model.getVersion());
        json.put("url", deployment.model.getModelUrl());
        json.put("default", deployment.isDefault());
        json.put("state", deployment.retiring ? State.DRAINING : deployment.state());
        json.put("on_demand", deployment.status.onDemand);
        json.put("names", deployment.status.names);
        json.put("adapters", deployment.status.adapters);
        json.put("routes", deployment.routes);
        json.put("open", deployment.open());
        json.put("drain_timeout_s", deployment.status.drainTimeoutS);
        json.put("workers", deployment.replicas.stream().map(StatusReport::replica).toArray());
        return json;
    }

    private static Map<String, Object> replica(Replica replica) {
        WorkerChannel worker = replica.answering();
        Status now = worker != null ? worker.status : replica.lastDeath;
        Map<String, Object> json = new LinkedHashMap<>();
        json.put("state", replica.state());
        json.put("started", replica.started);
        json.put("pid", replica.worker.getPid());
        json.put("open", worker != null ? worker.open() : 0);
        json.put("waiting", now.waiting);
        json.put("idle_s", worker != null ? worker.idleS() : 0);
        json.put("cause", replica.cause());
        json.put("key", now.key);
        json.put("step", now.step);
        json.put("last_fault", now.lastFault.isEmpty() ? replica.lastDeath.cause : now.lastFault);
        json.put("shares", replica.lastStatus.shares);
        json.put("memory_bytes", now.memoryBytes);
        json.put("standby", now.standby);
        return json;
    }
}
