package tsvllm.routing;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Exchange;
import tsvllm.http.HttpMetrics;
import tsvllm.http.Pipeline;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.workers.Deployment;
import tsvllm.workers.Receiver;
import tsvllm.workers.Registry;
import tsvllm.workers.WorkerChannel;
import tsvllm.workers.WorkerMetrics;

/** Asks several workers for one page, and merges what they say. */
final class MergedPages implements Receiver {
    private static final int PATIENCE_S = 5;

    private final ByteArrayOutputStream page = new ByteArrayOutputStream();
    private final CompletableFuture<String> result = new CompletableFuture<>();
    private int status;

    static void models(Exchange exchange, List<Deployment> serving) {
        List<WorkerChannel> connections = new ArrayList<>();
        for (Deployment deployment : serving) {
            deployment.readySlots().stream().limit(1).forEach(
                    slot -> connections.add(slot.connection));
        }
        ask(connections, "/v1/models", pages -> {
            JsonArray data = new JsonArray();
            for (String page : pages.values()) {
                JsonObject list = Message.JSON.fromJson(page, JsonObject.class);
                data.addAll(list.getAsJsonArray("data"));
            }
            String body = "{\"object\":\"list\",\"data\":" + data + "}";
            String type = "application/json";
            exchange.executor().execute(() -> exchange.reply(200, type, body));
        });
    }

    static void metrics(Exchange exchange) {
        List<WorkerChannel> connections = new ArrayList<>();
        for (Deployment deployment : Registry.ours(false)) {
            deployment.replicas.forEach(replica -> connections.add(replica.connection));
        }
        boolean several = connections.size() > 1;
        connections.removeIf(connection -> connection == null || !connection.answers());
        ask(connections, "/metrics", pages -> {
            Map<String, StringBuilder> families = new LinkedHashMap<>();
            for (WorkerChannel connection : pages.keySet()) {
                String worker = several ? connection.replica.worker.getWorkerId() : null;
                merge(pages.get(connection), worker, families);
            }
            String body =
                    String.join("", families.values()) + WorkerMetrics.text() + HttpMetrics.text();
            String type = "text/plain; version=0.0.4; charset=utf-8";
            exchange.executor().execute(() -> exchange.reply(200, type, body));
        });
    }

    /** Prometheus wants a family's samples together, under one pair of comments. */
    private static void merge(String page, String worker, Map<String, StringBuilder> families) {
        StringBuilder family = new StringBuilder();
        boolean isNew = false;
        for (String line : page.split("\n")) {
            if (line.startsWith("# HELP ")) {
                String name = line.split(" ", 4)[2];
                isNew = !families.containsKey(name);
                family = families.computeIfAbsent(name, any -> new StringBuilder());
            }
            if (!line.startsWith("#")) {
                family.append(worker == null ? line : labelled(line, worker)).append('\n');
            } else if (isNew) {
                family.append(line).append('\n');
            }
        }
    }

    private static String labelled(String sample, String worker) {
        String label = "{worker=\"" + worker + "\"";
        int brace = sample.indexOf('{');
        return brace < 0 ? sample.replaceFirst(" ", label + "} ")
                         : sample.substring(0, brace) + label + "," + sample.substring(brace + 1);
    }

    /** A worker that fails or takes too long is left out. */
    private static void ask(List<WorkerChannel> connections, String path,
            Consumer<Map<WorkerChannel, String>> then) {
        Map<WorkerChannel, CompletableFuture<String>> asked = new LinkedHashMap<>();
        for (WorkerChannel connection : connections) {
            RequestInput input = new RequestInput(WorkerChannel.newJobId());
            input.getHeaders().putAll(Map.of(Header.METHOD, "GET", Header.PATH, path));
            MergedPages reader = new MergedPages();
            connection.send(input, reader, connection.slots.get(0));
            asked.put(
                    connection, reader.result.completeOnTimeout("", PATIENCE_S, TimeUnit.SECONDS));
        }
        Runnable merge = () -> {
            Map<WorkerChannel, String> pages = new LinkedHashMap<>();
            asked.forEach((connection, page) -> pages.put(connection, page.join()));
            pages.values().removeIf(String::isEmpty);
            then.accept(pages);
        };
        CompletableFuture.allOf(asked.values().toArray(new CompletableFuture<?>[0]))
                .thenRunAsync(merge, Pipeline.SLOW_WORK);
    }

    @Override
    public Executor executor() {
        return Runnable::run;
    }

    @Override
    public void receive(Predictions part, boolean last) {
        status = status == 0 ? part.getStatusCode() : status;
        page.writeBytes(part.getResp());
        if (last) {
            result.complete(status == 200 ? page.toString(UTF_8) : "");
        }
    }

    @Override
    public void fail(Refusal refusal) {
        result.complete("");
    }
}
