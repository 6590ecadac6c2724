package tsvllm.http;

import static java.nio.charset.StandardCharsets.US_ASCII;

import io.netty.buffer.ByteBuf;
import io.netty.buffer.Unpooled;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;
import io.netty.channel.socket.ChannelInputShutdownEvent;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;

/**
 * Tells a client that has left from one that has only finished sending. Both look the same until
 * something is written to them, so this writes the bytes that every reply starts with, one at a
 * time. A client that has left answers with a reset, and the next write closes the connection.
 */
final class HalfClose extends ChannelDuplexHandler {
    private static final byte[] START_OF_REPLY = "HTTP/1.1 ".getBytes(US_ASCII);
    private static final long FIRST_PAUSE_MS = 10;

    private final Connection connection;
    private int sentEarly;

    HalfClose(Connection connection) {
        this.connection = connection;
    }

    @Override
    public void userEventTriggered(ChannelHandlerContext ctx, Object event) {
        ctx.fireUserEventTriggered(event);
        if (event instanceof ChannelInputShutdownEvent) {
            probe(ctx, FIRST_PAUSE_MS);
        }
    }

    private void probe(ChannelHandlerContext ctx, long pauseMs) {
        Exchange exchange = connection.current;
        if (!ctx.channel().isActive()) {
            return;
        }
        if (exchange != null && exchange.headSent) {
            exchange.sendComment(); // a stream gets a comment in place of those bytes
        } else if (exchange != null && sentEarly < START_OF_REPLY.length) {
            ctx.writeAndFlush(
                    Unpooled.wrappedBuffer(START_OF_REPLY, sentEarly++, 1), ctx.voidPromise());
        }
        Future<?> next = ctx.executor().schedule(
                () -> probe(ctx, 4 * pauseMs), pauseMs, TimeUnit.MILLISECONDS);
        ctx.channel().closeFuture().addListener(closed -> next.cancel(false));
    }

    @Override
    public void write(ChannelHandlerContext ctx, Object message, ChannelPromise promise) {
        if (sentEarly > 0 && ((ByteBuf) message).isReadable()) {
            ((ByteBuf) message).skipBytes(sentEarly);
            sentEarly = 0;
        }
        ctx.write(message, promise);
    }
}
