package tsvllm.workers;

/** Seconds that only move forward. */
final class Clock {
    private Clock() {}

    static double now() {
        return System.nanoTime() / 1e9;
    }
}
