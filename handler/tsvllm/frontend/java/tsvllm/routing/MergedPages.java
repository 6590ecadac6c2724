package tsvllm.routing;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import tsvllm.http.Exchange;
import tsvllm.http.HttpMetrics;
import tsvllm.http.Pipeline;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.workers.Deployment;
import tsvllm.workers.OwnRequest;
import tsvllm.workers.Registry;
import tsvllm.workers.WorkerChannel;
import tsvllm.workers.WorkerMetrics;

/** Asks several workers for one page, and merges what they say. */
final class MergedPages {
    private static final int PATIENCE_S = 5;

    private MergedPages() {}

    static void models(Exchange exchange, List<Deployment> serving) {
        Map<Deployment, WorkerChannel> asked = new LinkedHashMap<>();
        serving.forEach(
                each -> responsive(each).forEach(worker -> asked.putIfAbsent(each, worker)));
        Map<String, String> headers = new HashMap<>(Map.of(Header.PATH, "/v1/models"));
        exchange.writeHeaders(headers);
        ask(exchange, new ArrayList<>(asked.values()), headers, answers -> {
            JsonArray data = new JsonArray();
            for (Deployment each : serving) {
                OwnRequest answer = answers.get(asked.get(each));
                if (answer == null || answer.status == 0 || answer.status >= 500) {
                    each.status.names.forEach(name -> data.add(bareEntry(name)));
                } else if (answer.status == 200) {
                    JsonObject list = Message.JSON.fromJson(answer.text(), JsonObject.class);
                    data.addAll(list.getAsJsonArray("data"));
                }
            }
            if (data.size() == 0 && !answers.isEmpty()) { // each model's middleware has refused
                OwnRequest first = answers.values().iterator().next();
                return () -> exchange.reply(first.status, first.contentType, first.text());
            }
            String body = "{\"object\":\"list\",\"data\":" + data + "}";
            return () -> exchange.reply(200, "application/json", body);
        });
    }

    /** A model stays in the list while its worker restarts, since its requests are taken. */
    private static JsonElement bareEntry(String name) {
        return Message.JSON.toJsonTree(
                Map.of("id", name, "object", "model", "created", 0, "owned_by", "vllm"));
    }

    static void metrics(Exchange exchange) {
        List<Deployment> all = Registry.ours(false);
        boolean several = all.stream().mapToInt(each -> each.replicas.size()).sum() > 1;
        List<WorkerChannel> workers = new ArrayList<>();
        all.forEach(each -> workers.addAll(responsive(each)));
        ask(exchange, workers, Map.of(Header.METHOD, "GET", Header.PATH, "/metrics"), answers -> {
            Map<String, StringBuilder> families = new LinkedHashMap<>();
            answers.forEach((worker, answer) -> {
                if (answer.status == 200) {
                    String label = several ? worker.replica.worker.getWorkerId() : null;
                    merge(answer.text(), label, families);
                }
            });
            String body =
                    String.join("", families.values()) + WorkerMetrics.text() + HttpMetrics.text();
            return () -> exchange.reply(200, "text/plain; version=0.0.4; charset=utf-8", body);
        });
    }

    /** Requests to a worker that is stuck would only pile up on its socket. */
    private static List<WorkerChannel> responsive(Deployment deployment) {
        List<WorkerChannel> workers = deployment.answering();
        workers.removeIf(worker -> !worker.isResponsive());
        return workers;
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

    /** `merge` runs off the network's thread, and returns what is to run on it. */
    private static void ask(Exchange exchange, List<WorkerChannel> workers,
            Map<String, String> headers, Function<Map<WorkerChannel, OwnRequest>, Runnable> merge) {
        OwnRequest.askAll(workers, headers, new byte[0], PATIENCE_S)
                .thenApplyAsync(
                        answers
                        -> {
                            Map<WorkerChannel, OwnRequest> byWorker = new LinkedHashMap<>();
                            workers.forEach(
                                    worker -> byWorker.put(worker, answers.get(byWorker.size())));
                            return merge.apply(byWorker);
                        },
                        Pipeline.SLOW_WORK)
                .exceptionally(error -> () -> exchange.crash(error))
                .thenAcceptAsync(Runnable::run, exchange.executor());
    }
}
