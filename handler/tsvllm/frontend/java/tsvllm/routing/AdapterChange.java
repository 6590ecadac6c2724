package tsvllm.routing;

import java.util.List;
import java.util.Map;
import tsvllm.auth.Role;
import tsvllm.http.Exchange;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.workers.Adapters;
import tsvllm.workers.Deployment;
import tsvllm.workers.Refusals;
import tsvllm.workers.Registry;

/** Answers a request to load or unload an adapter, which every replica of a model has to hear. */
public final class AdapterChange {
    private AdapterChange() {}

    /** `path` is one of the two in {@link Adapters}. */
    public static void make(Exchange exchange, Deployment deployment, String path, String name,
            Map<String, String> headers, byte[] body) throws Refusal {
        if (exchange.caller.name != null && exchange.caller.role != Role.ADMIN) {
            throw new Refusal(
                    403, "key_role", "Changing adapters needs a key with the role admin.");
        }
        boolean loads = path.equals(Adapters.LOAD);
        for (Deployment other : loads ? Registry.ours(true) : List.<Deployment>of()) {
            if (other.ownNames().contains(name)
                    || other != deployment && other.status.names.contains(name)) {
                throw new Refusal(400, "name_taken", "The name '" + name + "' is in use already.");
            }
        }
        headers.remove(Header.REST);
        headers.put(Header.PATH, path);
        deployment.adapters.change(name, headers, body).whenCompleteAsync((answer, error) -> {
            if (error != null) {
                exchange.crash(error);
            } else if (answer == null) {
                exchange.fail(Refusals.notReady(deployment));
            } else {
                if (answer.status == 200) {
                    String change = loads ? "add" : "remove";
                    exchange.caller.logChange(
                            change + " adapter " + name + " of " + deployment.name());
                }
                exchange.reply(answer.status, answer.contentType, answer.text());
            }
        }, exchange.executor());
    }
}
