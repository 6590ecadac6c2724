package tsvllm.controller;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import org.pytorch.serve.util.ConfigManager;
import tsvllm.torchserve.Jvm;

/** Under the stock `torchserve` command, the plugin runs the controller as its child. */
public final class ChildController {
    private static final long RESTART_AFTER_MS = 3000;

    private ChildController() {}

    public static void run() {
        ConfigManager config = ConfigManager.getInstance();
        try {
            Path folder = Files.createTempDirectory("tsvllm-"); // only its owner can enter it
            Link.keepOpen(folder);
            ProcessBuilder command = new ProcessBuilder(config.getPythonExecutable(), "-m",
                    "tsvllm.controller", folder.toString(), String.valueOf(config.getModelStore()),
                    Jvm.setting("tsvllm_max_loaded", "0"),
                    String.valueOf(config.isModelApiEnabled()));
            command.redirectErrorStream(true);
            while (true) {
                // It exits when its standard input closes, which is when we do.
                Process child = command.start();
                new BufferedReader(new InputStreamReader(child.getInputStream(), UTF_8))
                        .lines()
                        .forEach(line -> Jvm.LOG.info("controller: {}", line));
                Jvm.LOG.warn("the controller exited with code {}", child.waitFor());
                Thread.sleep(RESTART_AFTER_MS);
            }
        } catch (IOException | InterruptedException e) {
            Jvm.LOG.error("cannot run the controller, so no model will load on demand", e);
        }
    }
}
