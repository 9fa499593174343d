"""The kinds of locust user. Importing locust patches the standard library for gevent."""

import random
import time
from collections import defaultdict
from dataclasses import dataclass

from locust import User, task
from locust.env import Environment

from loadtest.goodput import Objectives, first_token_ms, gaps_ms
from loadtest.streams import Endpoint, Message, Patience, Reply

_TEXT = (
    "the river turns a wheel and water runs from mill to sea under stone bridge past field where "
    "people work all day with grain wood iron rope while rain falls on old roof near small town"
)
_WORDS = _TEXT.split()
_QUESTION_WORDS = 20
_SYSTEM_WORDS = 200
_TURNS = 4
_RETRY_SECONDS = 0.5
_NEVER_HANG_UP = Patience()


@dataclass(frozen=True)
class Load:
    """The settings of a load test: the server, the objectives and the shape of the requests."""

    endpoint: Endpoint
    model: str
    objectives: Objectives
    seconds: float
    think_seconds: float
    reply_tokens: int
    long_words: int


def _random_message(role: str, words: int) -> Message:
    """A message of random words. It is unseeded, so a second run misses the prefix cache."""
    return {"role": role, "content": " ".join(random.choices(_WORDS, k=words))}


class ScenarioEnvironment(Environment):
    """The locust environment of one scenario, which its users share and record replies in."""

    def __init__(self, name: str, load: Load, kinds: list[type[User]]) -> None:
        endpoint = load.endpoint
        super().__init__(
            user_classes=kinds,
            locustfile=name,
            host=endpoint.url,
            stop_timeout=endpoint.timeout + 1,
        )
        self.load = load
        self.system_prompt = _random_message("system", _SYSTEM_WORDS)
        self.replies: defaultdict[str, list[Reply]] = defaultdict(list)

    def record(self, kind: str, reply: Reply) -> None:
        self.replies[kind].append(reply)
        name = f"{kind}: {'until it hung up' if reply.hung_up else 'whole reply'}"
        whole_ms = round(1000 * (reply.ended - reply.sent))
        self.stats.log_request("POST", name, whole_ms, len(reply.text.encode()))
        if reply.failure:
            self.stats.log_error("POST", name, reply.failure)
        # These bypass locust's total, so that its charts count requests alone.
        if reply.arrivals:
            self.stats.get(f"{kind}: first token", "SSE").log(round(first_token_ms(reply)), 0)
        for gap in gaps_ms(reply):
            self.stats.get(f"{kind}: gap between tokens", "SSE").log(round(gap), 0)


class StreamingUser(User):
    """The base of every kind of user. It streams chat replies, with pauses between them."""

    abstract = True
    environment: ScenarioEnvironment

    def on_start(self) -> None:
        time.sleep(random.uniform(0, self.environment.load.seconds / 10))

    def wait_time(self) -> float:
        return random.uniform(0, 2 * self.environment.load.think_seconds)

    def ask(self, messages: list[Message], patience: Patience = _NEVER_HANG_UP) -> Reply:
        load = self.environment.load
        # Replies of one length would keep the users in step with each other.
        tokens = round(load.reply_tokens * random.uniform(0.5, 1.5)) or 1
        reply = load.endpoint.chat(load.model, messages, tokens, patience)
        self.environment.record(type(self).__name__, reply)
        if reply.failure:
            time.sleep(_RETRY_SECONDS)
        return reply


class Chat(StreamingUser):
    """Holds multi-turn chats, whose turns share a prefix. All users share one system prompt."""

    def on_start(self) -> None:
        super().on_start()
        self._turns: list[Message] = []

    @task
    def take_turn(self) -> None:
        turns = [*self._turns, _random_message("user", _QUESTION_WORDS)]
        reply = self.ask([self.environment.system_prompt, *turns])
        turns.append({"role": "assistant", "content": reply.text})
        self._turns = [] if reply.failure or len(turns) == 2 * _TURNS else turns


class Short(StreamingUser):
    """Sends short prompts."""

    @task
    def ask_briefly(self) -> None:
        self.ask([_random_message("user", _QUESTION_WORDS)])


class Long(StreamingUser):
    """Sends long prompts."""

    @task
    def ask_at_length(self) -> None:
        self.ask([_random_message("user", self.environment.load.long_words)])


class Impatient(StreamingUser):
    """Disconnects in the first half of a reply, or earlier if the first token is slow."""

    @task
    def ask_and_leave(self) -> None:
        load = self.environment.load
        patience = Patience(
            chunks=random.randint(1, max(1, load.reply_tokens // 2)),
            seconds=random.uniform(0, load.objectives.first_token_ms / 1000),
        )
        self.ask([_random_message("user", _QUESTION_WORDS)], patience)


class Eager(Short):
    """Never pauses, so the number of users is the number of open requests."""

    def wait_time(self) -> float:
        return 0
