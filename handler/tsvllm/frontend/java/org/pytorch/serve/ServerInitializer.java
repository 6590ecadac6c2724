package org.pytorch.serve;

import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelInitializer;
import io.netty.handler.ssl.SslContext;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.http.Ipv6Listener;
import tsvllm.http.Pipeline;
import tsvllm.torchserve.ClassReplacer;

/** Takes the name of TorchServe's class, lets that class build its pipeline, then adds to it. */
public final class ServerInitializer extends ChannelInitializer<Channel> {
    private final ChannelHandler original;
    private final Pipeline ours;

    public ServerInitializer(SslContext tls, ConnectorType port) {
        this.original =
                (ChannelHandler) ClassReplacer.newOriginal(ServerInitializer.class, tls, port);
        this.ours = new Pipeline(port);
        if (port == ConnectorType.INFERENCE_CONNECTOR) {
            Ipv6Listener.openIfAsked(this);
        }
    }

    @Override
    public void initChannel(Channel channel) {
        channel.pipeline().addLast(original);
        ours.extend(channel);
    }
}
