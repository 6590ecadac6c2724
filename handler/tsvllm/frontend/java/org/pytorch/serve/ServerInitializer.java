package org.pytorch.serve;

import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelInitializer;
import io.netty.handler.ssl.SslContext;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.http.Pipeline;
import tsvllm.torchserve.ClassReplacer;

/** Takes the name of TorchServe's class, lets that class build its pipeline, then adds to it. */
public class ServerInitializer extends ChannelInitializer<Channel> {
    private final ChannelHandler original;
    private final ConnectorType port;

    public ServerInitializer(SslContext tls, ConnectorType port) {
        this.original =
                (ChannelHandler) ClassReplacer.newOriginal(ServerInitializer.class, tls, port);
        this.port = port;
    }

    @Override
    public void initChannel(Channel channel) {
        channel.pipeline().addLast(original);
        Pipeline.extend(channel, port);
    }
}
