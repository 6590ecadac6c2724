package tsvllm.workers;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Function;
import tsvllm.http.MetricsPage;

/** The series about workers, which the workers cannot report themselves. */
public final class WorkerMetrics {
    private static final AtomicLong WORKER_DEATHS = new AtomicLong();
    private static final Map<String, Long> MOVED = new ConcurrentHashMap<>();
    private static final Map<String, Long> HELD = new ConcurrentHashMap<>();
    private static final Map<String, Long> GIVEN_UP = new ConcurrentHashMap<>();

    private WorkerMetrics() {}

    static void workerDied() {
        WORKER_DEATHS.incrementAndGet();
    }

    static void moved(Deployment deployment) {
        MOVED.merge(deployment.name(), 1L, Long::sum);
    }

    static void held(Deployment deployment) {
        HELD.merge(deployment.name(), 1L, Long::sum);
    }

    static void gaveUp(Deployment deployment) {
        GIVEN_UP.merge(deployment.name(), 1L, Long::sum);
    }

    public static String text() {
        MetricsPage page = new MetricsPage();
        page.family("tsvllm_worker_deaths_total", "counter", "Worker processes that died.");
        page.sample(WORKER_DEATHS);
        page.family("tsvllm_ready_replicas", "gauge", "Replicas that can serve a request.");
        byModel(page, each -> each.readySlots().size());
        page.family("tsvllm_frontend_waiting", "gauge", "Requests that wait for a worker.");
        byModel(page, Deployment::held);
        page.family("tsvllm_frontend_moved_total", "counter", "Requests sent to another worker.");
        byModel(page, each -> MOVED.getOrDefault(each.name(), 0L));
        page.family("tsvllm_frontend_held_total", "counter", "Requests that waited for a worker.");
        byModel(page, each -> HELD.getOrDefault(each.name(), 0L));
        page.family("tsvllm_frontend_given_up_total", "counter",
                "Requests that outwaited hold_s for a worker, or were found to end workers.");
        byModel(page, each -> GIVEN_UP.getOrDefault(each.name(), 0L));
        return page.toString();
    }

    private static void byModel(MetricsPage page, Function<Deployment, Number> value) {
        Registry.ours(true).forEach(each -> page.sample(value.apply(each), "model", each.name()));
    }
}
