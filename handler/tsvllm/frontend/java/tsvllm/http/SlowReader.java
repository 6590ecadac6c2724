package tsvllm.http;

import io.netty.channel.ChannelOutboundBuffer;

/** Finds a client that has stopped reading, since the engine cannot be slowed down for it. */
final class SlowReader {
    private static final int TIMEOUT_WITH_BACKLOG_S = 3;
    private static final long BACKLOG_BYTES = 4 << 20;

    private Object message;
    private long sentOfMessage;
    private int stuckSeconds;

    /** To be called once a second while the connection has unsent bytes. */
    boolean isStuck(ChannelOutboundBuffer unsent) {
        boolean moved = unsent.current() != message || unsent.currentProgress() != sentOfMessage;
        message = unsent.current();
        sentOfMessage = unsent.currentProgress();
        stuckSeconds = moved ? 0 : stuckSeconds + 1;
        boolean hasBacklog = unsent.totalPendingWriteBytes() > BACKLOG_BYTES;
        return stuckSeconds >= (hasBacklog ? TIMEOUT_WITH_BACKLOG_S : Connection.TIMEOUT_S);
    }
}
