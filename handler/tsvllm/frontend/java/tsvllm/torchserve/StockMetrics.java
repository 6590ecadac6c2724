package tsvllm.torchserve;

import java.util.ArrayList;
import java.util.List;
import org.pytorch.serve.metrics.IMetric;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.wlm.Model;

/** Keeps up the series of TorchServe's that our routes would bypass. */
public final class StockMetrics {
    public static void answered(int status) {
        String name = status < 400 ? "Requests2XX" : status < 500 ? "Requests4XX" : "Requests5XX";
        add(name, 1, "Host");
    }

    public static void inferred(Model model, long nanos) {
        String name = model.getModelName();
        add("ts_inference_requests_total", 1, name, model.getVersion());
        add("ts_inference_latency_microseconds", nanos / 1000.0, name, model.getVersion());
    }

    private static void add(String name, double value, String... labels) {
        MetricCache cache = MetricCache.getInstance();
        IMetric metric = cache == null ? null : cache.getMetricFrontend(name);
        if (metric != null) {
            List<String> all = new ArrayList<>(List.of(labels));
            all.add(ConfigManager.getInstance().getHostName());
            metric.addOrUpdate(all, value);
        }
    }
}
