package tsvllm.protocol;

import com.google.gson.JsonObject;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;

/**
 * One version of one model in the {@link Table}. The defaults are for a model that the stock
 * `torchserve` command has registered, until the controller has heard of it.
 */
public final class Listing {
    public String name;
    public String version;
    public List<String> names = List.of();
    public List<String> ownNames;
    public List<String> routes = List.of();
    public Pattern adminRoutes = Pattern.compile("");
    public Pattern engineRoutes = Pattern.compile(".*");
    public Map<String, String> pages = Map.of();
    public boolean hidden;
    public boolean onDemand;
    public int workers;
    public boolean hasWorkers;
    public Map<String, JsonObject> orders = Map.of();
    public int maxInFlight = 1024;
    public double workerStallS = 60;
    public double holdS = 300;
    public boolean holdIsPaused;
    public String whyNotReady = "The model is loading.";
    public boolean refuses;
    public boolean refusalLasts;
    public List<String> fallbacks = List.of();
    public boolean isRebuilding;
}
