package tsvllm;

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

/** Asks several workers for one page, and merges what they say. */
final class Gather implements Receiver {
    private static final int PATIENCE_S = 5;

    private final ByteArrayOutputStream page = new ByteArrayOutputStream();
    private final CompletableFuture<String> result = new CompletableFuture<>();
    private int status;

    static void models(Exchange exchange, List<Deployment> serving) {
        List<Link> links = new ArrayList<>();
        for (Deployment deployment : serving) {
            deployment.readySlots().stream().limit(1).forEach(slot -> links.add(slot.link));
        }
        ask(
                links,
                "/v1/models",
                pages -> {
                    JsonArray data = new JsonArray();
                    for (String page : pages.values()) {
                        JsonObject list = Status.JSON.fromJson(page, JsonObject.class);
                        data.addAll(list.getAsJsonArray("data"));
                    }
                    String body = "{\"object\":\"list\",\"data\":" + data + "}";
                    String type = "application/json";
                    exchange.executor().execute(() -> exchange.reply(200, type, body));
                });
    }

    static void metrics(Exchange exchange) {
        List<Link> links = new ArrayList<>();
        for (Deployment deployment : Fleet.ours(false)) {
            deployment.replicas.forEach(replica -> links.add(replica.link));
        }
        boolean several = links.size() > 1;
        links.removeIf(link -> link == null || !link.answers());
        ask(
                links,
                "/metrics",
                pages -> {
                    Map<String, StringBuilder> families = new LinkedHashMap<>();
                    for (Link link : pages.keySet()) {
                        String worker = several ? link.replica.worker.getWorkerId() : null;
                        merge(pages.get(link), worker, families);
                    }
                    String body = String.join("", families.values()) + Counters.page();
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
        return brace < 0
                ? sample.replaceFirst(" ", label + "} ")
                : sample.substring(0, brace) + label + "," + sample.substring(brace + 1);
    }

    /** A worker that fails or dawdles is left out. */
    private static void ask(List<Link> links, String path, Consumer<Map<Link, String>> then) {
        Map<Link, CompletableFuture<String>> asked = new LinkedHashMap<>();
        for (Link link : links) {
            RequestInput input = new RequestInput(Link.newJobId());
            input.getHeaders().putAll(Map.of(":method", "GET", ":path", path));
            Gather gather = new Gather();
            link.send(input, gather, link.slots.get(0));
            asked.put(link, gather.result.completeOnTimeout("", PATIENCE_S, TimeUnit.SECONDS));
        }
        Runnable merge =
                () -> {
                    Map<Link, String> pages = new LinkedHashMap<>();
                    asked.forEach((link, page) -> pages.put(link, page.join()));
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
