package tsvllm;

import java.io.IOException;
import java.io.OutputStream;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.util.ConfigManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** TorchServe loads this before it opens a port. It claims no endpoint: those cannot stream. */
public final class Plugin extends ModelServerEndpoint {
    static final Logger LOG = LoggerFactory.getLogger("tsvllm");

    static {
        String version = ConfigManager.getInstance().getVersion();
        if (!"0.12.0".equals(version)) {
            throw new IllegalStateException("tsvllm needs TorchServe 0.12.0, not " + version);
        }
        Shadows.install();
        Fleet.watch();
        if (System.getenv("TSVLLM_SUPERVISED") != null) {
            daemon("tsvllm-lifeline", Plugin::exitWithSupervisor);
        }
    }

    /** A key of config.properties. */
    static String setting(String key, String fallback) {
        return ConfigManager.getInstance().getProperty(key, fallback);
    }

    static void daemon(String name, Runnable task) {
        Thread thread = new Thread(task, name);
        thread.setDaemon(true);
        thread.start();
    }

    /** `tsvllm serve` holds our standard input open for as long as it lives. */
    private static void exitWithSupervisor() {
        try {
            System.in.transferTo(OutputStream.nullOutputStream());
        } catch (IOException e) {
            LOG.warn("lost the supervisor: {}", e.toString());
        }
        Runtime.getRuntime().halt(1);
    }
}
