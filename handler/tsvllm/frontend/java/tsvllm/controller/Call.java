package tsvllm.controller;

import java.util.List;
import java.util.Map;
import org.pytorch.serve.wlm.ModelManager;
import tsvllm.auth.Caller;
import tsvllm.auth.KeyUsage;
import tsvllm.auth.Keys;
import tsvllm.protocol.Table;
import tsvllm.workers.Registry;

/** One message from the controller. `controller/models/messages.py` explains each field. */
final class Call {
    private static final class Version {
        String name;
        String version;
    }

    long id;
    private Table table;
    private List<Caller> keys;
    private String register;
    private Version unregister;
    private Version setDefault;
    private ControllerRequest request;
    private Long cancel;

    void run() throws Exception {
        if (request != null) {
            request.start(id);
        } else if (cancel != null) {
            ControllerRequest.cancel(cancel);
        } else {
            change(ModelManager.getInstance());
            KeyUsage.releaseFailures(keys == null);
            Registry.refresh(keys == null); // the controller sees the effect ahead of the answer
            Link.send(Map.of("id", id));
        }
    }

    private void change(ModelManager torchServe) throws Exception {
        if (table != null) {
            Registry.table = table;
        } else if (keys != null) {
            Keys.update(keys);
        } else if (register != null) {
            torchServe.registerModel(register, null);
        } else if (unregister != null) {
            torchServe.unregisterModel(unregister.name, unregister.version);
        } else if (setDefault != null) {
            torchServe.setDefaultVersion(setDefault.name, setDefault.version);
        }
    }
}
