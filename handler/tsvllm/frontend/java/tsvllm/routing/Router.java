package tsvllm.routing;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import io.netty.buffer.ByteBuf;
import io.netty.buffer.ByteBufUtil;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.Comparator;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Exchange;
import tsvllm.http.Pipeline;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Balancer;
import tsvllm.workers.Deployment;
import tsvllm.workers.Refusals;
import tsvllm.workers.Registry;
import tsvllm.workers.Slot;

/** Finds the model and the replica for one request to the inference port. */
public final class Router {
    private static final int INLINE_BYTES = 128 << 10;

    private final Exchange exchange;
    private final FullHttpRequest request;
    private final QueryStringDecoder uri;
    private final String path;
    private final boolean multipart;

    public Router(Exchange exchange, FullHttpRequest request, QueryStringDecoder uri) {
        this.exchange = exchange;
        this.request = request;
        this.uri = uri;
        this.path = uri.path();
        String type = request.headers().get("content-type", "");
        this.multipart = type.toLowerCase(Locale.ROOT).startsWith("multipart/");
    }

    /** False leaves the request to TorchServe. */
    public boolean claim(boolean sharesManagementPort) throws Refusal {
        switch (path) {
            case "/live":
            case "/v2/health/live":
                exchange.reply(200, "", "");
                return true;
            case "/health":
            case "/v2/health/ready":
                if (!Registry.healthy()) {
                    throw new Refusal(503, "unhealthy", "No request can be served now.");
                }
                exchange.reply(200, "", "");
                return true;
            case "/ping":
                if (Registry.healthy() || !Jvm.SUPERVISED && Registry.ours(true).isEmpty()) {
                    return false;
                }
                exchange.reply(503, "application/json", "{\n  \"status\": \"Unhealthy\"\n}\n");
                return true;
            case "/metrics":
                MergedPages.metrics(exchange);
                return true;
            default:
                break;
        }
        if (Registry.draining) {
            throw Refusals.draining();
        }
        StockRoute stock = StockRoute.parse(uri, sharesManagementPort);
        return stock != null ? claimStock(stock) : claimRoot();
    }

    private boolean claimStock(StockRoute route) throws Refusal {
        Deployment deployment = route.deployment();
        if (route.name != null) {
            exchange.admit(Registry.namesOf(route.name));
        }
        // During the first load, TorchServe's queue holds the request, as its users expect.
        if (deployment == null || !deployment.everReady || request.method() == HttpMethod.OPTIONS) {
            return false;
        }
        int sniffed = Math.min(5, request.content().readableBytes());
        String start = request.content().toString(0, sniffed, ISO_8859_1);
        if (multipart && !route.rest.contains("audio/") || start.matches("(body|data)=")) {
            deployment.pick(Balancer.NO_CONVERSATION);
            return false; // a real form, which TorchServe takes apart
        }
        dispatch(List.of(deployment), Header.REST, route.rest);
        return true;
    }

    private boolean claimRoot() throws Refusal {
        List<Deployment> serving = Registry.ours(true);
        if (serving.isEmpty()) {
            throw new Refusal(503, "not_ready", "No tsvllm model is loaded yet.");
        }
        // A request that names no model goes to one that its key may use.
        serving.sort(Comparator.comparing(each -> !exchange.caller.mayUse(each.ownNames())));
        if (path.equals("/v1/models") && request.method() == HttpMethod.GET && serving.size() > 1) {
            serving.removeIf(each -> !exchange.caller.mayUse(each.ownNames()));
            MergedPages.models(exchange, serving);
            return true;
        }
        String[] segments = path.split("/");
        if (path.startsWith("/v2/models/") && segments.length > 3) {
            serving = List.of(byTritonName(serving, segments[3]));
        }
        dispatch(serving, Header.PATH, path);
        return true;
    }

    private static Deployment byTritonName(List<Deployment> serving, String name) throws Refusal {
        for (Deployment each : serving) {
            if (each.model.getModelName().equals(name) || each.status.names.contains(name)) {
                return each;
            }
        }
        throw new Refusal(404, "unknown_model", "Request for unknown model: '" + name + "'");
    }

    private void dispatch(List<Deployment> candidates, String pathHeader, String target)
            throws Refusal {
        RequestInput input = new RequestInput(exchange.jobId);
        exchange.writeHeaders(input.getHeaders());
        input.getHeaders().put(pathHeader, target);

        Deployment first = candidates.get(0);
        boolean hasChoice = candidates.size() > 1 || first.replicas.size() * first.status.ranks > 1;
        ByteBuf content = request.content().retain();
        boolean large = content.readableBytes() > INLINE_BYTES;
        Executor reader = large ? Pipeline.SLOW_WORK : Runnable::run;
        Executor sender = large ? exchange.executor() : Runnable::run;
        CompletableFuture.supplyAsync(() -> read(content, input, hasChoice), reader)
                .whenCompleteAsync((fields, error) -> {
                    if (error == null) {
                        choose(candidates, fields, input);
                    } else {
                        exchange.crash(error);
                    }
                }, sender);
    }

    private BodyFields read(ByteBuf content, RequestInput input, boolean hasChoice) {
        byte[] body;
        try {
            body = ByteBufUtil.getBytes(content);
        } finally {
            content.release();
        }
        input.addParameter(new InputParameter("body", body));
        return hasChoice ? new BodyFields(body, multipart) : BodyFields.NOTHING;
    }

    private void choose(List<Deployment> candidates, BodyFields fields, RequestInput input) {
        try {
            Deployment chosen = byModel(candidates, fields.model);
            exchange.admit(chosen.ownNames());
            Slot slot = chosen.pick(fields.conversation());
            if (slot.connection.slots.size() > 1) {
                input.getHeaders().putIfAbsent("x-data-parallel-rank", String.valueOf(slot.rank));
            }
            Forwarding.start(exchange, slot, input);
        } catch (Refusal refusal) {
            exchange.fail(refusal);
        } catch (RuntimeException e) {
            exchange.crash(e);
        }
    }

    private Deployment byModel(List<Deployment> candidates, String model) throws Refusal {
        boolean unnamed = model == null || model.isEmpty();
        for (Deployment each : candidates) {
            if (unnamed ? each.status.routes.contains(path) : each.status.names.contains(model)) {
                return each;
            }
        }
        // A model that is still loading may be the one; any other gives vLLM's own 404.
        return candidates.stream()
                .filter(each -> !each.everReady)
                .findFirst()
                .orElseGet(() -> fallback(candidates));
    }

    private Deployment fallback(List<Deployment> candidates) {
        return candidates.stream()
                .filter(each -> each.status.routes.contains(path) && !each.readySlots().isEmpty())
                .findFirst()
                .orElse(candidates.get(0));
    }
}
