package tsvllm.torchserve;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.util.ConfigManager;
import tsvllm.auth.Keys;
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
            Jvm.daemon("tsvllm-supervisor-watch", Plugin::followSupervisor);
        }
    }

    /** `tsvllm serve` sends the keys on our standard input, which closes when it dies. */
    private static void followSupervisor() {
        try {
            new BufferedReader(new InputStreamReader(System.in, UTF_8))
                    .lines()
                    .forEach(Keys::update);
        } catch (RuntimeException e) {
            Jvm.LOG.error("lost the supervisor", e);
        }
        Runtime.getRuntime().halt(1);
    }
}
