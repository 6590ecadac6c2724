package tsvllm.torchserve;

/** Reads a variable of the environment that turns something on in vLLM, as vLLM reads it. */
public final class VllmSwitch {
    private VllmSwitch() {}

    public static boolean isOn(String variable) {
        return System.getenv().getOrDefault(variable, "").strip().matches("1|(?i)true");
    }
}
