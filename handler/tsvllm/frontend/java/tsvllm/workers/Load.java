package tsvllm.workers;

/**
 * Counts open requests. Batch requests are counted apart from interactive ones, so that
 * they never use up an interactive request's limit.
 */
public final class Load {
    public volatile int interactive;
    volatile int batch;

    synchronized void add(boolean isBatch, int change) {
        if (isBatch) {
            batch += change;
        } else {
            interactive += change;
        }
    }

    /** How many requests a new one competes with. The engine runs interactive ones first. */
    int rivals(boolean isBatch) {
        return isBatch ? interactive + batch : interactive;
    }
}
