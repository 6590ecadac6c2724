package tsvllm.http;

import java.util.Map;
import java.util.concurrent.ConcurrentSkipListMap;
import tsvllm.auth.KeyUsage;

/** The series about clients and their keys. */
public final class HttpMetrics {
    private static final Map<String, Long> REFUSALS = new ConcurrentSkipListMap<>();

    private HttpMetrics() {}

    public static void refused(String reason) {
        REFUSALS.merge(reason, 1L, Long::sum);
    }

    public static String text() {
        MetricsPage page = new MetricsPage();
        page.family("tsvllm_frontend_refusals_total", "counter",
                "Requests that the front end refused or cut off.");
        REFUSALS.forEach((reason, count) -> page.sample(count, "reason", reason));
        KeyUsage.addTo(page);
        return page.toString();
    }
}
