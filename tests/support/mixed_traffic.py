"""People with keys, who ask at random, hang up and run batches, and note what they were given."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field

from servers import Endpoint, endless, events, wait_for
from teams import keys

MOST_PROMPT, MOST_OUTPUT = 200, 40
MOST_TOKENS = MOST_PROMPT + MOST_OUTPUT


def random_body(rng, model):
    prompt = [rng.randrange(10, 20)] * rng.randint(1, MOST_PROMPT)
    return endless(model=model, prompt=prompt, max_tokens=rng.randint(2, MOST_OUTPUT))


@dataclass
class Person:
    name: str
    client: Endpoint
    usages: list = field(default_factory=list)  # of the replies that came whole
    hang_ups: list = field(default_factory=list)  # the last usage that each such stream gave
    refusals: list = field(default_factory=list)
    batches: list = field(default_factory=list)

    @classmethod
    def join(cls, server, name, *options):
        return cls(name, Endpoint(server.url, keys(server.keys_file, "add", name, *options)))

    def wait_until_known(self):
        wait_for(lambda: self.client.get("/v1/models").status_code == 200)

    def rotate_key(self, server):
        self.client = Endpoint(server.url, keys(server.keys_file, "rotate", self.name))
        self.wait_until_known()

    def ask(self, seed, models, times, hang_up_share):
        rng = random.Random(f"{seed} {self.name}")
        for _ in range(times):
            body, hangs_up = random_body(rng, rng.choice(models)), rng.random() < hang_up_share
            if hangs_up or rng.random() < 0.5:
                self._stream(body, hangs_up)
            elif self._is_served(reply := self.client.complete(**body)):
                self.usages.append(reply.json()["usage"])

    def _stream(self, body, hangs_up):
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        with self.client.stream("/v1/completions", body) as reply:
            if not self._is_served(reply):
                return
            if hangs_up:
                self.hang_ups.append(next(events(reply))["usage"])
            else:
                self.usages.append(list(events(reply))[-2]["usage"])

    def _is_served(self, reply):
        if reply.status_code != 200:
            self.refusals.append(json.loads(reply.read())["error"]["type"])
        return reply.status_code == 200

    def submit(self, bodies):
        lines = [json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies)]
        api = self.client.openai
        file = api.files.create(file="\n".join(lines).encode(), purpose="batch")
        options = {"endpoint": "/v1/completions", "completion_window": "24h"}
        self.batches.append(api.batches.create(input_file_id=file.id, **options).id)

    def batch(self):
        return self.client.openai.batches.retrieve(self.batches[-1])

    def cancel_batches(self):
        """Adds their results to `usages`."""
        api = self.client.openai
        for id in self.batches:
            api.batches.cancel(id)
            wait_for(lambda id=id: api.batches.retrieve(id).status == "cancelled")
            if file := api.batches.retrieve(id).output_file_id:
                results = map(json.loads, api.files.content(file).iter_lines())
                self.usages += [result["response"]["body"]["usage"] for result in results]

    def tokens_seen(self):
        seen = Counter(requests=len(self.usages) + len(self.hang_ups))
        for usage in self.usages + self.hang_ups:
            seen.update(prompt=usage["prompt_tokens"], output=usage["completion_tokens"])
        return seen
