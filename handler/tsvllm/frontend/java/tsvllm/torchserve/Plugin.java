package tsvllm.torchserve;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.util.ConfigManager;
import tsvllm.controller.Link;
import tsvllm.workers.Registry;

/** TorchServe loads this before it opens a port. It claims no endpoint: those cannot stream. */
public final class Plugin extends ModelServerEndpoint {
    private static final long RESTART_AFTER_MS = 3000;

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
            Jvm.daemon("tsvllm-controller", Plugin::runController);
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

    /** Under the stock `torchserve` command, the plugin runs the controller as its child. */
    private static void runController() {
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
