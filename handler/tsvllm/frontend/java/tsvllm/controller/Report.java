package tsvllm.controller;

import com.google.gson.JsonParser;
import java.util.HashMap;
import java.util.Map;
import org.pytorch.serve.wlm.Model;
import tsvllm.auth.KeyUsage;
import tsvllm.http.Exchange;
import tsvllm.torchserve.Counters;
import tsvllm.workers.Deployment;
import tsvllm.workers.Registry;
import tsvllm.workers.Replica;
import tsvllm.workers.WorkerChannel;

/** How the models and their workers stand. The controller's side is `controller/plugin.py`. */
final class Report {
    private Report() {}

    static Map<String, Object> now() {
        Registry.refresh();
        return Map.of("healthy", Registry.healthy(), "started", Registry.hasStarted(), "unsent",
                Exchange.unsent(), "models",
                Registry.ours(false).stream().map(Report::model).toArray(), "usage",
                KeyUsage.takeNew(), "counters", Counters.ALL);
    }

    private static Map<String, Object> model(Deployment deployment) {
        Model model = deployment.model;
        Map<String, Object> json = new HashMap<>();
        json.put("name", deployment.name());
        json.put("version", model.getVersion());
        json.put("folder", model.getModelDir().getPath());
        json.put("config_file", model.getModelArchive().getManifest().getModel().getConfigFile());
        json.put("default", deployment.isDefault());
        json.put("open", deployment.open());
        json.put("held", deployment.held());
        json.put("workers", deployment.replicas.stream().map(Report::replica).toArray());
        return json;
    }

    private static Map<String, Object> replica(Replica replica) {
        Map<String, Object> json = new HashMap<>();
        json.put("slot", replica.worker.getWorkerId());
        json.put("state", replica.state());
        json.put("pid", replica.worker.getPid());
        json.put("death", replica.lastDeath.cause);
        json.put("death_key", replica.lastDeath.key);
        WorkerChannel worker = replica.connected();
        if (worker != null) {
            json.putAll(Map.of("id", worker.id, "open", worker.jobs.count(), "idle_s",
                    worker.jobs.idleS(), "status", JsonParser.parseString(worker.status.json)));
        }
        return json;
    }
}
