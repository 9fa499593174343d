"""Compiles grammars with llguidance, and follows them token by token."""

import functools
import re
import threading
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tailrace.engine.errors import RequestError, one_line
from tailrace.engine.request import GrammarError
from tailrace.service.constraints import MAX_GRAMMAR_CHARACTERS
from tailrace.service.tokenizer import Tokenizer

_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
# llguidance recurses along a schema's references, and running out of stack would end the process.
_STACK_BYTES = 1 << 30
_stack_size = threading.Lock()


def _on_a_deep_stack(work: Callable[[], LLMatcher]) -> LLMatcher:
    """On a thread of its own, so that whatever memory the stack takes is given back."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_size:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _cause(matcher: LLMatcher) -> str:
    # Without the place in our grammar, or its text, which follows.
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().strip().partition("\n")[0])


class Matcher:
    """The engine's `Grammar`."""

    def __init__(self, matcher: LLMatcher, allowed: bytes) -> None:
        self._matcher, self.allowed = matcher, allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(f"the constraint can't be followed further: {_cause(self._matcher)}")

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self.allowed)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Set[int]) -> None:
        """Builds the vocabulary's trie now, since doing so holds the GIL."""
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | str = "the model has no end token"
        self.compile = functools.lru_cache(16)(self._compile)
        try:
            if end_tokens:
                self._vocabulary = LLTokenizer(
                    tokenizer.backend.to_str(),
                    n_vocab=tokenizer.size,
                    eos_token=sorted(end_tokens),
                    slices=LLTokenizer.json_slices(),
                )
        except ValueError as error:
            self._vocabulary = one_line(error)

    def special_token(self, marker: str) -> int | None:
        token: int | None = self._tokenizer.backend.token_to_id(marker)
        if token is None or isinstance(self._vocabulary, str):
            return None
        return token if self._vocabulary.is_special_token(token) else None

    def _compile(self, grammar: str, param: str) -> Matcher:
        """The result is shared: a request follows a copy of it."""
        if isinstance(self._vocabulary, str):
            raise RequestError(
                f"this model's replies can't be constrained: {self._vocabulary}", param
            )
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            message = f"`{param}` makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters"
            raise RequestError(message, param)
        try:
            matcher = _on_a_deep_stack(
                functools.partial(LLMatcher, self._vocabulary, grammar, log_level=0, limits=_LIMITS)
            )
        except UnicodeError:
            raise RequestError(f"`{param}` is not valid Unicode text", param) from None
        allowed = matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise RequestError(f"`{param}` can't be enforced: {_cause(matcher)}", param)
        return Matcher(matcher, allowed)
