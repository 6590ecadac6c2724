package tsvllm.workers;

/** Open requests. Those of batches are counted apart, so that they cost a person nothing. */
public final class Load {
    public volatile int people;
    volatile int batch;

    synchronized void add(boolean isBatch, int change) {
        if (isBatch) {
            batch += change;
        } else {
            people += change;
        }
    }

    /** Those that a new request would compete with. The engine runs people's requests first. */
    int rivals(boolean isBatch) {
        return isBatch ? people + batch : people;
    }
}
