package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Collections;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.torchserve.Jvm;

/**
 * The adapters that were added to or removed from one model while it ran. Each change goes to every
 * worker, and again to a worker that starts later. Changes take turns.
 */
public final class Adapters {
    public static final String LOAD = "/v1/load_lora_adapter";
    public static final String UNLOAD = "/v1/unload_lora_adapter";
    private static final int PATIENCE_S = 600; // an adapter may have to be downloaded

    private final Deployment deployment;
    /** For each name, the body that loaded it, or null if it was unloaded. */
    private final Map<String, byte[]> changes = Collections.synchronizedMap(new LinkedHashMap<>());
    private CompletableFuture<?> lastTurn = CompletableFuture.completedFuture(null);

    Adapters(Deployment deployment) {
        this.deployment = deployment;
    }

    /** A new version of a model starts with the adapters that were added to the old. */
    void inherit(Adapters old) {
        changes.putAll(old.snapshot());
        changes.values().removeIf(Objects::isNull);
    }

    /** `headers` name one of the two paths. The answer is null if no worker gave one. */
    public CompletableFuture<OwnRequest> change(
            String name, Map<String, String> headers, byte[] body) {
        boolean loads = LOAD.equals(headers.get(Header.PATH));
        return inTurn(() -> {
            List<WorkerChannel> workers = deployment.answering();
            boolean isNew = !deployment.status.names.contains(name);
            return OwnRequest.askAll(workers, headers, body, PATIENCE_S).thenCompose(answers -> {
                OwnRequest verdict = verdict(answers);
                if (verdict != null && verdict.status == 200) {
                    changes.put(name, loads ? body : null);
                } else if (loads && isNew) { // all replicas have it, or none
                    return OwnRequest.askAll(workers, own(UNLOAD), naming(name), PATIENCE_S)
                            .thenApply(any -> verdict);
                }
                return CompletableFuture.completedFuture(verdict);
            });
        });
    }

    /** A refusal if there is one. A worker that died has the change made when it is back. */
    private static OwnRequest verdict(List<OwnRequest> answers) {
        return answers.stream()
                .max(Comparator.comparing(each -> each.status))
                .filter(worst -> worst.status != 0)
                .orElse(null);
    }

    /** Makes every change in a worker that has just started, and runs `then` before any other. */
    void replay(WorkerChannel worker, Runnable then) {
        inTurn(() -> {
            CompletableFuture<?> done = CompletableFuture.completedFuture(null);
            for (Map.Entry<String, byte[]> change : snapshot().entrySet()) {
                done = done.thenCompose(any -> replay(worker, change.getKey(), change.getValue()));
            }
            return done.thenRun(then);
        });
    }

    private CompletableFuture<?> replay(WorkerChannel worker, String name, byte[] load) {
        // The model's config may have an adapter of this name.
        CompletableFuture<OwnRequest> gone =
                OwnRequest.ask(worker, own(UNLOAD), naming(name), PATIENCE_S);
        if (load == null) {
            return gone;
        }
        return gone.thenCompose(any -> OwnRequest.ask(worker, own(LOAD), load, PATIENCE_S))
                .thenAccept(answer -> {
                    if (answer.status >= 400) {
                        Jvm.LOG.warn("{}: a new worker could not load the adapter {}: {}",
                                deployment.name(), name, answer.text());
                    }
                });
    }

    private Map<String, byte[]> snapshot() {
        synchronized (changes) {
            return new LinkedHashMap<>(changes);
        }
    }

    private synchronized<T> CompletableFuture<T> inTurn(Supplier<CompletableFuture<T>> work) {
        CompletableFuture<T> turn = lastTurn.thenCompose(any -> work.get());
        lastTurn = turn.exceptionally(error -> null);
        return turn;
    }

    private static Map<String, String> own(String path) {
        return Map.of(Header.METHOD, "POST", Header.PATH, path, Header.ADMIN, "true",
                "content-type", "application/json");
    }

    private static byte[] naming(String name) {
        return Message.JSON.toJson(Map.of("lora_name", name)).getBytes(UTF_8);
    }
}
