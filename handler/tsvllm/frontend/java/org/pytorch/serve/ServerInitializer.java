package org.pytorch.serve;

import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelInitializer;
import io.netty.handler.ssl.SslContext;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.http.Ipv6Listener;
import tsvllm.http.Pipeline;
import tsvllm.torchserve.ClassReplacer;

/** Takes the name of TorchServe's class, so that each connection gets our handlers. */
public final class ServerInitializer extends ChannelInitializer<Channel> {
    private final Pipeline ours;

    public ServerInitializer(SslContext tls, ConnectorType port) {
        Object original = ClassReplacer.newOriginal(ServerInitializer.class, null, port);
        this.ours = new Pipeline(port, tls, (ChannelHandler) original);
        if (port == ConnectorType.INFERENCE_CONNECTOR) {
            Ipv6Listener.openIfAsked(this);
        }
    }

    @Override
    public void initChannel(Channel channel) {
        ours.setUp(channel);
    }
}
