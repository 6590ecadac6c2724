package tsvllm.torchserve;

import java.io.IOException;
import java.io.OutputStream;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.util.ConfigManager;
import tsvllm.workers.Registry;

/** TorchServe loads this before it opens a port. It claims no endpoint: those cannot stream. */
public final class Plugin extends ModelServerEndpoint {
    static {
        String version = ConfigManager.getInstance().getVersion();
        if (!"0.12.0".equals(version)) {
            throw new IllegalStateException("tsvllm needs TorchServe 0.12.0, not " + version);
        }
        ClassReplacer.install();
        Registry.watch();
        if (Jvm.SUPERVISED) {
            Jvm.daemon("tsvllm-supervisor-watch", Plugin::exitWithSupervisor);
        }
    }

    /** `tsvllm serve` holds our standard input open for as long as it lives. */
    private static void exitWithSupervisor() {
        try {
            System.in.transferTo(OutputStream.nullOutputStream());
        } catch (IOException e) {
            Jvm.LOG.warn("lost the supervisor: {}", e.toString());
        }
        Runtime.getRuntime().halt(1);
    }
}
