package tsvllm.http;

import io.netty.channel.AdaptiveRecvByteBufAllocator;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandler;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelPipeline;
import io.netty.handler.codec.http.HttpObjectAggregator;
import io.netty.util.concurrent.DefaultEventExecutorGroup;
import io.netty.util.concurrent.DefaultThreadFactory;
import io.netty.util.concurrent.EventExecutorGroup;
import org.pytorch.serve.util.ConnectorType;

/** Adds our handlers to a client's connection. */
public final class Pipeline {
    /** For work that would stall every stream if it ran on the network thread. */
    public static final EventExecutorGroup SLOW_WORK =
            new DefaultEventExecutorGroup(2, new DefaultThreadFactory("tsvllm-work", true));

    private static final EventExecutorGroup MANAGEMENT =
            new DefaultEventExecutorGroup(16, new DefaultThreadFactory("tsvllm-admin", true));

    private Pipeline() {}

    public static void extend(Channel channel, ConnectorType port) {
        if (port == ConnectorType.METRICS_CONNECTOR) {
            return;
        }
        // TorchServe resets a connection to close it, which loses the end of a reply.
        channel.config().setOption(ChannelOption.SO_LINGER, -1);
        channel.config().setRecvByteBufAllocator(new AdaptiveRecvByteBufAllocator());
        ChannelPipeline pipeline = channel.pipeline();
        ChannelHandler torchServe = pipeline.get("handler");
        // By default it copies the whole body so far for every 1,024 pieces.
        HttpObjectAggregator aggregator = new HttpObjectAggregator(RequestGuard.MAX_BYTES);
        aggregator.setMaxCumulationBufferComponents(1 << 16);
        pipeline.replace("aggregator", "aggregator", aggregator);
        BodyBudget budget = new BodyBudget();
        pipeline.addBefore("aggregator", "request-guard", new RequestGuard(port, budget));
        pipeline.addBefore("handler", "slow-reader", new SlowReaderGuard());
        pipeline.addBefore("handler", "connection", new Connection(port, budget));
        if (port != ConnectorType.INFERENCE_CONNECTOR) {
            // Registering a model blocks until it has loaded.
            pipeline.remove(torchServe);
            pipeline.addLast(MANAGEMENT, "handler", new Moved(torchServe));
        }
    }

    /** Netty adds a handler to a pipeline only once, so the second time it needs a wrapper. */
    private static final class Moved extends ChannelInboundHandlerAdapter {
        private final ChannelInboundHandler inner;

        Moved(ChannelHandler inner) {
            this.inner = (ChannelInboundHandler) inner;
        }

        @Override
        public void channelRead(ChannelHandlerContext ctx, Object message) throws Exception {
            inner.channelRead(ctx, message);
        }
    }
}
