package tsvllm.controller;

import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import org.pytorch.serve.archive.model.ModelVersionNotFoundException;
import org.pytorch.serve.wlm.ModelManager;
import tsvllm.auth.Caller;
import tsvllm.auth.Keys;
import tsvllm.protocol.Listing;
import tsvllm.workers.Deployment;
import tsvllm.workers.Registry;
import tsvllm.workers.Replica;
import tsvllm.workers.WorkerChannel;

/** One call from the controller. `controller/plugin.py` says what each of them does. */
final class Call {
    long id;
    private String action;
    private String name;
    private String version;
    private String worker;
    private String key;
    private long other;
    private boolean cut;
    private Listing listing;
    private List<Caller> keys;
    private Map<String, String> headers;
    private String body;

    CompletableFuture<?> run() throws Exception {
        switch (action) {
            case "report":
                return CompletableFuture.completedFuture(Report.now());
            case "ask_model":
                return new ControllerRequest(id, headers, body).toModel(name, Keys.named(key));
            case "ask_worker":
                WorkerChannel asked = worker();
                return new ControllerRequest(id, headers, body).toWorker(asked);
            default:
                change(ModelManager.getInstance());
                return CompletableFuture.completedFuture(true);
        }
    }

    private void change(ModelManager torchServe) throws Exception {
        switch (action) {
            case "keys":
                Keys.update(keys);
                break;
            case "list":
                Registry.list(name, version, listing);
                break;
            case "open":
                Registry.opening = false;
                break;
            case "ready":
                Registry.started = true;
                break;
            case "register":
                torchServe.registerModel(name, null);
                Registry.refresh();
                break;
            case "unregister":
                torchServe.unregisterModel(name, version);
                Registry.refresh();
                break;
            case "set_default":
                torchServe.setDefaultVersion(name, version);
                break;
            case "start_workers":
                deployment().startWorkers();
                break;
            case "stop_workers":
                deployment().stopWorkersIfUnused();
                break;
            case "tell":
                worker().tell(WorkerChannel.newJobId(), headers);
                break;
            case "cancel":
                ControllerRequest.cancel(other);
                break;
            case "drain":
                Registry.drain(cut);
                break;
            default:
                throw new IllegalArgumentException("unknown call " + action);
        }
    }

    private Deployment deployment() throws ModelVersionNotFoundException {
        Deployment found = Registry.of(ModelManager.getInstance().getModel(name, version));
        return Objects.requireNonNull(found, "the model is not registered");
    }

    private WorkerChannel worker() throws ModelVersionNotFoundException {
        return deployment()
                .replicas.stream()
                .map(Replica::connected)
                .filter(each -> each != null && each.id.equals(worker))
                .findFirst()
                .orElseThrow(() -> new IllegalStateException("the worker is gone"));
    }
}
