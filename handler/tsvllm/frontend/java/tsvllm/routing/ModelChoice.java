package tsvllm.routing;

import java.util.List;
import java.util.Optional;
import java.util.function.Predicate;
import tsvllm.http.Refusal;
import tsvllm.workers.Deployment;

/** Chooses among the models for a request to a root route. */
final class ModelChoice {
    /** As in vLLM, this lets a request name any model. */
    private static final boolean ANY_NAME = VllmSwitch.isOn("VLLM_SKIP_MODEL_NAME_VALIDATION");

    private ModelChoice() {}

    static Deployment choose(List<Deployment> serving, String name, String path, boolean posts)
            throws Refusal {
        Predicate<Deployment> hasRoute = each -> each.routes.contains(path);
        Predicate<Deployment> ready = each -> !each.readySlots().isEmpty();
        Predicate<Deployment> starting = each -> !each.started;
        if (name != null && !name.isEmpty()) {
            // A model that is starting may be the one. Any other words vLLM's own 404, but none is
            // loaded for that.
            Predicate<Deployment> pinned = each -> !each.status.onDemand || ANY_NAME;
            return first(serving,
                    List.of(each
                            -> each.status.names.contains(name),
                            starting, pinned.and(ready).and(hasRoute), pinned.and(ready), pinned))
                    .orElseThrow(() -> unknown(name));
        }
        // A model that has never been loaded may have the route.
        Predicate<Deployment> untried = each -> each.routes.isEmpty();
        Predicate<Deployment> answers = each -> !each.answering().isEmpty();
        List<Predicate<Deployment>> wishes = posts
                ? List.of(hasRoute, untried, ready, answers)
                : List.of(hasRoute.and(ready), hasRoute, ready, answers);
        return first(serving, wishes).orElse(serving.get(0));
    }

    static Refusal unknown(String name) {
        String shown = name.substring(0, Math.min(name.length(), 200));
        return new Refusal(404, "unknown_model", "The model `" + shown + "` does not exist.");
    }

    /** The first model that meets the first wish that any meets. */
    private static Optional<Deployment> first(
            List<Deployment> serving, List<Predicate<Deployment>> wishes) {
        for (Predicate<Deployment> wish : wishes) {
            for (Deployment each : serving) {
                if (wish.test(each)) {
                    return Optional.of(each);
                }
            }
        }
        return Optional.empty();
    }
}
