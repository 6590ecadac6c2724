package tsvllm.protocol;

import java.util.List;
import tsvllm.torchserve.Jvm;

/** All that the controller has decided. `controller/models/messages.py` explains each field. */
public final class Table {
    public boolean opening = !Jvm.CONTROLLER.isEmpty();
    public boolean started;
    public boolean draining;
    public boolean cutting;
    public long maxBodyBytes;
    public boolean accessLog;
    public List<Listing> models = List.of();
}
