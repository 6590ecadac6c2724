package tsvllm.routing;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import com.google.common.base.Supplier;
import com.google.common.base.Suppliers;
import io.netty.buffer.ByteBuf;
import io.netty.buffer.ByteBufUtil;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.Executor;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.auth.Access;
import tsvllm.http.Exchange;
import tsvllm.http.Pipeline;
import tsvllm.http.Refusal;
import tsvllm.http.RequestHead;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Deployment;
import tsvllm.workers.Forwarding;
import tsvllm.workers.Registry;
import tsvllm.workers.StoredResponses;
import tsvllm.workers.WorkerChannel;

/** Finds the model and the replica for one request to the inference port. */
public final class Router {
    private static final int INLINE_BYTES = 128 << 10;
    private static final String ONE_MODEL = "/v1/models/";
    private static final Pattern ONE_RESPONSE = Pattern.compile("/v1/responses/([^/]+)(/cancel)?");

    private final Exchange exchange;
    private final FullHttpRequest request;
    private final QueryStringDecoder uri;
    private final String path;
    private final boolean multipart;
    /** Null unless the path is one of TorchServe's. */
    private StockRoute stock;
    /** The path of the route, whether it is asked for at the root or under /predictions. */
    private String route;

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
            case "/load":
                int open = Registry.ours.stream().mapToInt(each -> each.open.interactive).sum();
                exchange.reply(200, "application/json", "{\"server_load\":" + open + "}");
                return true;
            case "/ping":
                if (Registry.healthy() || !Jvm.SUPERVISED && Registry.serving.isEmpty()) {
                    return false;
                }
                exchange.reply(503, "application/json", "{\n  \"status\": \"Unhealthy\"\n}\n");
                return true;
        }
        if (path.equals("/") && Access.isBrowser(request)) {
            exchange.addHeaders(Map.of("location", RequestHead.ROOT_PATH + "/ui/"));
            exchange.reply(302, "", "");
            return true;
        }
        if (Registry.table.draining) {
            throw Refusal.draining();
        }
        stock = StockRoute.parse(uri, sharesManagementPort);
        route = stock == null ? path : "/" + stock.rest;
        return stock != null ? claimStock() : claimRoot();
    }

    private boolean claimStock() throws Refusal {
        List<Deployment> candidates = ModelChoice.serving(exchange.caller);
        if (stock != StockRoute.BY_BODY) {
            Deployment named = Registry.find(stock.name, stock.version);
            if (stock.name != null) {
                Access.checkModel(exchange.caller, Registry.namesOf(stock.name));
            }
            if (named != null && named.listing.hidden) {
                throw ModelChoice.unknown(stock.name, exchange.caller);
            }
            candidates = named == null ? List.of() : List.of(named);
        }
        // TorchServe's queue holds the requests for a model that the controller has yet to list.
        if (candidates.stream().noneMatch(Deployment::isListed)
                || request.method() == HttpMethod.OPTIONS) {
            return false;
        }
        int sniffed = Math.min(5, request.content().readableBytes());
        String start = request.content().toString(0, sniffed, ISO_8859_1);
        if (multipart && !route.contains("audio/") || start.matches("(body|data)=")) {
            // TorchServe takes a real form apart, and queues it only for a model that has workers.
            candidates.stream()
                    .filter(each -> stock.name != null || namesInForm(each))
                    .forEach(Deployment::startWorkersForQueue);
            return false;
        }
        read(candidates);
        return true;
    }

    private boolean namesInForm(Deployment deployment) {
        return request.content().toString(ISO_8859_1).contains(deployment.name());
    }

    private boolean claimRoot() throws Refusal {
        if (path.equals("/v1/models") && !Registry.table.started) {
            throw new Refusal(503, "not_ready", "The server is starting.");
        }
        if (!Registry.OPENED.isDone()) {
            claimRootOnceOpen();
            return true;
        }
        List<Deployment> serving = ModelChoice.serving(exchange.caller);
        if (serving.isEmpty()) {
            throw Refusal.noModels();
        }
        if (path.startsWith("/v2/models/") && path.split("/").length > 3) {
            serving = List.of(byTritonName(serving, path.split("/")[3]));
        }
        read(serving);
        return true;
    }

    private void claimRootOnceOpen() {
        request.retain();
        Registry.OPENED.thenRunAsync(() -> {
            try {
                claimRoot();
            } catch (Refusal refusal) {
                exchange.fail(refusal);
            } finally {
                request.release();
            }
        }, exchange.executor());
    }

    private static Deployment byTritonName(List<Deployment> serving, String name) throws Refusal {
        for (Deployment each : serving) {
            if (each.name().equals(name) || each.listing.names.contains(name)) {
                return each;
            }
        }
        throw new Refusal(404, "unknown_model", "Request for unknown model: '" + name + "'");
    }

    /** Reads the body, off the network's thread if it is large, and goes on to `forward`. */
    private void read(List<Deployment> candidates) {
        Deployment first = candidates.get(0);
        boolean needsFields = candidates.size() > 1 || first.listing.onDemand
                || first.replicas.size() > 1 || first.readyRanks() != 1;
        ByteBuf content = request.content().retain();
        boolean large = content.readableBytes() > INLINE_BYTES;
        Executor reader = large ? Pipeline.SLOW_WORK : Runnable::run;
        Executor then = large ? exchange.executor() : Runnable::run;
        reader.execute(() -> {
            try {
                byte[] body = ByteBufUtil.getBytes(content);
                BodyFields fields =
                        needsFields ? new BodyFields(body, multipart) : BodyFields.NOTHING;
                then.execute(() -> forward(candidates, body, fields));
            } catch (RuntimeException | OutOfMemoryError e) {
                then.execute(() -> exchange.crash(e));
            } finally {
                content.release();
            }
        });
    }

    private void forward(List<Deployment> candidates, byte[] body, BodyFields fields) {
        try {
            Matcher response = ONE_RESPONSE.matcher(route);
            WorkerChannel home = StoredResponses.makerOf(
                    response.matches() ? response.group(1) : fields.previousResponseId);
            exchange.row.model = fields.model;
            Deployment chosen = choose(candidates, fields, home);
            String page = chosen.listing.pages.get(route);
            if (page != null && request.method() == HttpMethod.GET) {
                Access.authorize(exchange.caller, route, chosen.listing);
                exchange.reply(200, "application/json", page);
                return;
            }
            RequestInput input = new RequestInput(exchange.row.job);
            exchange.writeHeaders(input.getHeaders());
            input.getHeaders().put(
                    stock == null ? Header.PATH : Header.REST, stock == null ? path : stock.rest);
            input.addParameter(new InputParameter("body", body));
            Supplier<BodyFields> read = Suppliers.memoize(() -> new BodyFields(body, multipart));
            exchange.asksForStream = () -> path.endsWith("/generate_stream") || read.get().stream;
            exchange.betterNotFound = () -> ModelChoice.misspelt(read.get().model, exchange.caller);
            Forwarding forwarding = new Forwarding(exchange, exchange.caller, input, chosen);
            forwarding.namesVersion = stock != null && stock.version != null;
            forwarding.conversation = fields.conversation();
            forwarding.home = home;
            exchange.onClientLeft(forwarding::end);
            forwarding.dispatch();
        } catch (Refusal refusal) {
            exchange.fail(refusal);
        } catch (RuntimeException e) {
            exchange.crash(e);
        }
    }

    private Deployment choose(List<Deployment> candidates, BodyFields fields, WorkerChannel home)
            throws Refusal {
        if (stock != null && stock.name != null || path.startsWith("/v2/models/")) {
            return candidates.get(0); // the path has named it
        }
        String name =
                path.startsWith(ONE_MODEL) ? path.substring(ONE_MODEL.length()) : fields.model;
        if (name == null && home != null && candidates.contains(home.deployment)) {
            return home.deployment;
        }
        if (name == null && (stock != null || candidates.size() == 1)) {
            return candidates.get(0);
        }
        return ModelChoice.choose(exchange.caller, name, path, request.method() == HttpMethod.POST);
    }
}
