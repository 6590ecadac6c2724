package tsvllm.http;

import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.ChannelOutboundBuffer;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import tsvllm.torchserve.Counters;

/** Hangs up on a client that has stopped reading, since the engine cannot be slowed for it. */
final class SlowReaderGuard extends ChannelInboundHandlerAdapter {
    private static final int PATIENCE_S = 30;
    private static final int PATIENCE_WITH_BACKLOG_S = 3;
    private static final long BACKLOG_BYTES = 4 << 20;

    private Future<?> timer;
    private Object stuckOn;
    private long stuckAt;
    private int stuckSeconds;

    @Override
    public void channelWritabilityChanged(ChannelHandlerContext ctx) {
        Channel channel = ctx.channel();
        if (timer == null && !channel.isWritable()) {
            stuckOn = null;
            timer = ctx.executor().scheduleAtFixedRate(
                    () -> refresh(channel), 1, 1, TimeUnit.SECONDS);
        }
        ctx.fireChannelWritabilityChanged();
    }

    private void refresh(Channel channel) {
        ChannelOutboundBuffer unsent = channel.unsafe().outboundBuffer();
        if (unsent == null || unsent.current() == null) {
            timer.cancel(false);
            timer = null;
            return;
        }
        boolean moved = unsent.current() != stuckOn || unsent.currentProgress() != stuckAt;
        stuckOn = unsent.current();
        stuckAt = unsent.currentProgress();
        stuckSeconds = moved ? 0 : stuckSeconds + 1;
        boolean backlog = unsent.totalPendingWriteBytes() > BACKLOG_BYTES;
        if (stuckSeconds >= (backlog ? PATIENCE_WITH_BACKLOG_S : PATIENCE_S)) {
            Counters.add("refusals", "slow_reader");
            // From the head of the pipeline: TLS would wait to say goodbye.
            channel.pipeline().firstContext().close();
        }
    }
}
