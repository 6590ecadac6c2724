package tsvllm.workers;

import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import org.junit.Test;

public class OpenJobsTest {
    private final OpenJobs jobs = new OpenJobs();
    private final Slot slot = new Slot(null, 0);

    @Test
    public void aJobMayBeInItsHookUntilTheWorkerSaysOtherwiseThoughOthersLeave() {
        jobs.add("waits", null, slot);
        jobs.notePastHooks(1);
        assertTrue(jobs.arePastHooks);
        jobs.add("hangs", null, slot);
        assertFalse(jobs.arePastHooks);
        jobs.notePastHooks(1);
        jobs.remove("waits");
        assertFalse(jobs.arePastHooks);
        jobs.notePastHooks(1);
        assertTrue(jobs.arePastHooks);
    }
}
