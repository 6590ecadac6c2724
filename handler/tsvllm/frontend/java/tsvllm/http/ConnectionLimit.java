package tsvllm.http;

import com.sun.management.UnixOperatingSystemMXBean;
import io.netty.channel.Channel;
import java.lang.management.ManagementFactory;
import java.util.concurrent.TimeUnit;
import tsvllm.torchserve.Jvm;

/** Counts the open connections of one port. */
final class ConnectionLimit {
    enum Place {
        WITHIN,
        /** It has a moment to send one request, which is refused unless it is a probe. */
        OVER,
        /** It is closed at once. */
        FAR_OVER
    }

    static final int MAX = Math.min(
            Integer.parseInt(Jvm.setting("tsvllm_max_connections", "8192")), mostThatFilesAllow());
    private static final int SPARE = 256;
    private static final int MOMENT_S = 2;

    private final int max;
    private int within;
    private int over;

    ConnectionLimit(int max) {
        this.max = max;
    }

    /** Leaves a quarter of the file descriptors for the spare connections, workers and logs. */
    private static int mostThatFilesAllow() {
        UnixOperatingSystemMXBean system =
                (UnixOperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
        return (int) Math.min(
                Integer.MAX_VALUE, system.getMaxFileDescriptorCount() / 4 * 3 - SPARE);
    }

    synchronized Place add(Channel channel) {
        if (within < max) {
            within++;
            channel.closeFuture().addListener(closed -> remove(Place.WITHIN));
            return Place.WITHIN;
        }
        if (over < SPARE) {
            over++;
            channel.closeFuture().addListener(closed -> remove(Place.OVER));
            channel.eventLoop().schedule(() -> channel.close(), MOMENT_S, TimeUnit.SECONDS);
            return Place.OVER;
        }
        return Place.FAR_OVER;
    }

    private synchronized void remove(Place place) {
        if (place == Place.WITHIN) {
            within--;
        } else {
            over--;
        }
    }

    static Refusal refusal() {
        String problem = "The server has its " + MAX + " connections open (--max-connections).";
        return new Refusal(503, "connections", problem);
    }
}
