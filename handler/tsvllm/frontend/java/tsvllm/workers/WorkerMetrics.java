package tsvllm.workers;

import java.util.concurrent.atomic.AtomicLong;
import tsvllm.http.MetricsPage;

/** The series about workers, which the workers cannot report themselves. */
public final class WorkerMetrics {
    private static final AtomicLong WORKER_DEATHS = new AtomicLong();

    private WorkerMetrics() {}

    static void workerDied() {
        WORKER_DEATHS.incrementAndGet();
    }

    public static String text() {
        MetricsPage page = new MetricsPage();
        page.family("tsvllm_worker_deaths_total", "counter", "Worker processes that died.");
        page.sample(WORKER_DEATHS);
        page.family("tsvllm_ready_replicas", "gauge", "Replicas that can serve a request.");
        for (Deployment each : Registry.ours(true)) {
            page.sample(each.readySlots().size(), "model", each.model.getModelName());
        }
        return page.toString();
    }
}
