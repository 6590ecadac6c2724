package tsvllm.torchserve;

import io.netty.util.concurrent.DefaultThreadFactory;
import java.util.concurrent.ThreadFactory;
import org.pytorch.serve.util.ConfigManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The log, the settings, the clock and the threads of the TorchServe process that we live in. */
public final class Jvm {
    public static final Logger LOG = LoggerFactory.getLogger("tsvllm");
    /** Whether `tsvllm serve` started it. */
    public static final boolean SUPERVISED = System.getenv("TSVLLM_SUPERVISED") != null;

    /** The folder with the sockets of `tsvllm serve`, or empty. */
    public static final String CONTROLLER = setting("tsvllm_controller", "");

    /** A key of config.properties. Unit tests have no such file, and get the fallback. */
    public static String setting(String key, String fallback) {
        ConfigManager config = ConfigManager.getInstance();
        return config == null ? fallback : config.getProperty(key, fallback);
    }

    /** Reads a variable of the environment that turns something on in vLLM, as vLLM reads it. */
    public static boolean isSwitchedOn(String variable) {
        return System.getenv().getOrDefault(variable, "").strip().matches("1|(?i)true");
    }

    /** Seconds that only move forward. */
    public static double now() {
        return System.nanoTime() / 1e9;
    }

    public static void daemon(String name, Runnable task) {
        threads(name).newThread(task).start();
    }

    public static ThreadFactory threads(String name) {
        return new DefaultThreadFactory(name, true);
    }
}
