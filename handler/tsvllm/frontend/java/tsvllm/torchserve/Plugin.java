package tsvllm.torchserve;

import java.io.IOException;
import java.nio.file.Path;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.util.ConfigManager;
import tsvllm.controller.ChildController;
import tsvllm.controller.Link;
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
            Link.keepOpen(Path.of(Jvm.CONTROLLER));
            Jvm.daemon("tsvllm-supervisor-watch", Plugin::exitWithSupervisor);
        } else {
            Jvm.daemon("tsvllm-controller", ChildController::run);
        }
    }

    /** Our standard input closes when `tsvllm serve` dies. */
    private static void exitWithSupervisor() {
        try {
            System.in.readAllBytes();
        } catch (IOException e) {
            Jvm.LOG.error("lost the supervisor", e);
        }
        Runtime.getRuntime().halt(1);
    }
}
