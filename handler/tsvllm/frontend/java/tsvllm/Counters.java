package tsvllm;

import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentSkipListMap;
import java.util.concurrent.atomic.AtomicLong;
import org.pytorch.serve.metrics.IMetric;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.wlm.Model;

/** The front end's own series, and those of TorchServe's that our routes would bypass. */
final class Counters {
    private static final String HOST = ConfigManager.getInstance().getHostName();
    private static final Map<String, Long> REFUSALS = new ConcurrentSkipListMap<>();
    private static final AtomicLong WORKER_DEATHS = new AtomicLong();

    private Counters() {}

    static void refused(String reason) {
        REFUSALS.merge(reason, 1L, Long::sum);
    }

    static void workerDied() {
        WORKER_DEATHS.incrementAndGet();
    }

    static void answered(int status) {
        String name = status < 400 ? "Requests2XX" : status < 500 ? "Requests4XX" : "Requests5XX";
        add(name, List.of("Host", HOST), 1);
    }

    static void inferred(Model model, long nanos) {
        List<String> labels = List.of(model.getModelName(), model.getVersion(), HOST);
        add("ts_inference_requests_total", labels, 1);
        add("ts_inference_latency_microseconds", labels, nanos / 1000.0);
    }

    private static void add(String name, List<String> labels, double value) {
        IMetric metric = MetricCache.getInstance().getMetricFrontend(name);
        if (metric != null) {
            metric.addOrUpdate(labels, value);
        }
    }

    static String page() {
        StringBuilder page = new StringBuilder();
        String refusals = "tsvllm_frontend_refusals_total";
        head(page, refusals, "counter", "Requests that the front end refused or cut off.");
        REFUSALS.forEach(
                (why, n) -> page.append(refusals + "{reason=\"" + why + "\"} " + n + "\n"));
        head(page, "tsvllm_worker_deaths_total", "counter", "Worker processes that died.");
        page.append("tsvllm_worker_deaths_total " + WORKER_DEATHS + "\n");
        head(page, "tsvllm_ready_replicas", "gauge", "Replicas that can serve a request.");
        for (Deployment each : Fleet.ours(true)) {
            String name = each.model.getModelName().replaceAll("[\"\\\\\n]", "_");
            int ready = each.readySlots().size();
            page.append("tsvllm_ready_replicas{model=\"" + name + "\"} " + ready + "\n");
        }
        return page.toString();
    }

    private static void head(StringBuilder page, String name, String type, String help) {
        page.append("# HELP " + name + " " + help + "\n# TYPE " + name + " " + type + "\n");
    }
}
