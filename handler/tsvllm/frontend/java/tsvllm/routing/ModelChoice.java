package tsvllm.routing;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.function.Predicate;
import tsvllm.auth.Caller;
import tsvllm.http.Refusal;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Deployment;
import tsvllm.workers.Registry;

/** Chooses among the models for a request to a root route. */
public final class ModelChoice {
    /** As in vLLM, this lets a request name any model. */
    private static final boolean ANY_NAME = Jvm.isSwitchedOn("VLLM_SKIP_MODEL_NAME_VALIDATION");
    private static final int SHOWN_CHARS = 200;

    /** The models that take requests. Those that the caller may use come first. */
    static List<Deployment> serving(Caller caller) {
        List<Deployment> serving = new ArrayList<>(Registry.serving);
        serving.sort(Comparator.comparing(each -> !caller.mayUse(each.listing.ownNames)));
        return serving;
    }

    public static Deployment choose(Caller caller, String name, String path, boolean posts)
            throws Refusal {
        List<Deployment> serving = serving(caller);
        Predicate<Deployment> hasRoute = each -> each.listing.routes.contains(path);
        Predicate<Deployment> ready = each -> each.readyRanks() > 0;
        if (name != null && !name.isEmpty()) {
            Predicate<Deployment> named = each -> each.listing.names.contains(name);
            Predicate<Deployment> unknownYet = each -> !each.isListed();
            // vLLM may resolve a name that we do not know, but no model is loaded to find that out.
            Predicate<Deployment> mayResolve = each
                    -> ANY_NAME
                    || !each.listing.onDemand && each.listing.hasWorkers
                            && caller.mayUse(each.listing.ownNames);
            return first(serving,
                    List.of(named, unknownYet, mayResolve.and(ready).and(hasRoute),
                            mayResolve.and(ready), mayResolve))
                    .orElseThrow(() -> unknown(name, caller));
        }
        Predicate<Deployment> routesUnknown = each -> each.listing.routes.isEmpty();
        Predicate<Deployment> hasWorkers = each -> each.listing.hasWorkers;
        List<Predicate<Deployment>> preferences = posts
                ? List.of(hasRoute, routesUnknown, ready, hasWorkers, any -> true)
                : List.of(hasRoute.and(ready), hasRoute, ready, hasWorkers, any -> true);
        return first(serving, preferences).orElseThrow(Refusal::noModels);
    }

    static Refusal unknown(String name, Caller caller) {
        String shown = name.substring(0, Math.min(name.length(), SHOWN_CHARS));
        String hint = nearest(name, caller).map(near -> " Did you mean `" + near + "`?").orElse("");
        return new Refusal(
                404, "unknown_model", "The model `" + shown + "` does not exist." + hint);
    }

    /** Null unless the name is near one that we know. vLLM's own 404 would give no hint. */
    static Refusal misspelt(String name, Caller caller) {
        boolean isNear = name != null && !nearest(name, caller).orElse(name).equals(name);
        return isNear ? unknown(name, caller) : null;
    }

    /**
     * Of the names that the caller may use, the shortest that contains this one, leaving aside case
     * and punctuation. So "llama3-8b" finds "meta-llama/Meta-Llama-3-8B-Instruct".
     */
    private static Optional<String> nearest(String name, Caller caller) {
        String typed = name.length() > SHOWN_CHARS ? "" : plain(name);
        return Registry.serving.stream()
                .filter(each -> caller.mayUse(each.listing.ownNames))
                .flatMap(each -> each.listing.names.stream())
                .filter(known -> !typed.isEmpty() && plain(known).contains(typed))
                .min(Comparator.comparing(known -> known.equals(name) ? 0 : known.length()));
    }

    private static String plain(String name) {
        return name.toLowerCase(Locale.ROOT).replaceAll("[\\p{Punct} ]", "");
    }

    /** Tries the preferences in order, and gives the first model that satisfies one. */
    private static Optional<Deployment> first(
            List<Deployment> serving, List<Predicate<Deployment>> preferences) {
        return preferences.stream().flatMap(each -> serving.stream().filter(each)).findFirst();
    }
}
