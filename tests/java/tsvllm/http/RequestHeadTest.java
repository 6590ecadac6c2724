package tsvllm.http;

import static org.junit.Assert.assertEquals;

import org.junit.Test;

public class RequestHeadTest {
    @Test
    public void theRootPathIsTakenOffOnceAndOnlyAsAWholeSegment() {
        assertEquals("/v1/models?a", RequestHead.target("/llm/v1/models?a", "/llm"));
        assertEquals("/llm/x", RequestHead.target("/llm/llm/x", "/llm"));
        assertEquals("/llmx", RequestHead.target("/llmx", "/llm"));
        assertEquals("/?a", RequestHead.target("/llm?a", "/llm"));
    }

    @Test
    public void doubledSlashesCountOnceExceptInAModelsNameAndTheQuery() {
        assertEquals("/v1/models", RequestHead.singleSlashes("//v1//models"));
        assertEquals("/v1/models//data/m", RequestHead.singleSlashes("/v1//models//data/m"));
        assertEquals("/a/b?to=http://c", RequestHead.singleSlashes("/a//b?to=http://c"));
    }

    @Test
    public void anAbsoluteUrlLosesItsHost() {
        assertEquals("/x", RequestHead.target("http://[::1]:80/llm/x", "/llm"));
        assertEquals("/?to=http://b/c", RequestHead.target("HTTPS://a?to=http://b/c", ""));
    }
}
