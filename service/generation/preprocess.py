"""Validates a request against the loaded model, and builds one engine request for each choice.

Rendering and tokenizing may take long, so all of this runs off the event loop.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tailrace.engine.errors import RequestError
from tailrace.engine.limits import Limits
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import noise_stream
from tailrace.service.generation.output import Choice
from tailrace.service.generation.prompts import ChatImages, PromptBuilder
from tailrace.service.generation.request import GenerationRequest
from tailrace.service.structured.constraints import GrammarWriter, is_constrained
from tailrace.service.structured.grammars import Grammars
from tailrace.service.structured.token_filter import TokenFilter, TokenRules
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.conversation import Conversation
from tailrace.service.text.detokenizer import Detokenizer, FixedTexts, StopFilter
from tailrace.service.text.output_parser import OutputParser
from tailrace.service.text.reply_start import ReplyStart
from tailrace.service.text.tokenizer import Tokenizer

MAX_BIASES = 1 << 18


@dataclass(frozen=True, slots=True)
class Prepared:
    """A validated request, ready for the engine once any grammar has been compiled."""

    choices: list[Choice]  # `n` consecutive choices for each prompt.
    n: int = 1
    grammar: str | None = None
    grammar_param: str = "tools"  # The request field that an error in the grammar names.
    grammar_given: str = ""  # Text that the grammar has already consumed when the reply starts.
    image_files: Sequence[bytes] = ()  # One for each of the prompt's images.
    adapter: str | None = None  # Its name.


@dataclass(frozen=True, slots=True)
class Preprocessor:
    """Renders, tokenizes and validates requests for one model."""

    tokenizer: Tokenizer
    template: ChatTemplate
    prompts: PromptBuilder
    grammars: Grammars
    limits: Limits
    end_tokens: frozenset[int]
    _fixed_texts: FixedTexts = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_fixed_texts", FixedTexts(self.tokenizer))

    def prepare(
        self,
        asked: GenerationRequest,
        request_id: str,
        parse_output: bool,
        images: ChatImages | None = None,
    ) -> Prepared:
        """With `parse_output`, a chat's reply is parsed into reasoning, text and tool calls."""
        chat = asked.input if isinstance(asked.input, Conversation) else None
        form = self.template.tool_format
        tool_policy = chat.tool_policy(form) if chat else None
        constrained = is_constrained(asked.output_format, tool_policy)
        self.prompts.check_ids(dict(asked.sampling.logit_bias), "logit_bias")
        self.prompts.check_ids(asked.stop_token_ids, "stop_token_ids")
        # A grammar can finish only with an end token, so it overrides `ignore_eos`.
        model_ends = self.end_tokens if constrained or not asked.ignore_eos else ()
        end_tokens = frozenset((*model_ends, *asked.stop_token_ids))

        prompts = self.prompts.build(asked, images)
        answer, so_far, start = asked.output_format, prompts[0].reply_so_far, None
        if chat:
            template, rendered = self.template.source or "", prompts[0].text or ""
            start = ReplyStart.of(form, template, rendered, so_far, constrained)

        def new_parser() -> OutputParser | None:
            """Stop strings must skip reasoning, so a chat that has any is always parsed."""
            if not (start and (parse_output or asked.stop)):
                return None
            return start.parser(tool_policy, asked.stop, bool(answer), not parse_output)

        if len(prompts) * asked.n * len(asked.sampling.logit_bias) > MAX_BIASES:
            message = f"over all choices, `logit_bias` has more than {MAX_BIASES} entries"
            raise RequestError(message, "logit_bias")

        markers = [*form.thoughts.markers, *(form.markers if tool_policy else ())] if chat else []
        decode = self.tokenizer.decode
        if asked.skip_special_tokens:
            hidden = self.tokenizer.hidden_unless_in([*asked.stop, *markers])
            decode = partial(decode, hidden=hidden)
        rules = self._token_rules(asked, end_tokens)
        seed = secrets.randbits(64) if asked.seed is None else asked.seed
        choices: list[Choice] = []
        for prompt in prompts:
            for number in range(asked.n):
                request = Request(
                    f"{request_id}/{len(choices)}",
                    prompt.tokens,
                    self._max_tokens(asked, len(prompt.tokens)),
                    replace(asked.sampling, stream=noise_stream(seed, number)),
                    end_tokens,
                    min_tokens=asked.min_tokens,
                    grammar=TokenFilter(rules) if rules else None,
                    logprobs=asked.logprobs,
                    prompt_logprobs=None if chat and number else asked.prompt_logprobs,
                    use_prefix_cache=asked.use_prefix_cache,
                    images=prompt.images,
                    salt=asked.cache_salt,
                    priority=asked.priority,
                )
                choice = Choice(
                    len(choices),
                    request,
                    Detokenizer(
                        decode, () if chat and not so_far else prompt.tokens, self._fixed_texts
                    ),
                    StopFilter(asked.stop, asked.include_stop),
                    new_parser(),
                    prompt.text,
                    scores_only=asked.max_tokens == 0,
                )
                choices.append(choice)

        files = [images.files[image.digest] for image in prompts[0].images] if images else ()
        if not constrained:
            return Prepared(choices, asked.n, image_files=files)
        thinking, given = start.for_grammar(tool_policy) if start else ("never", "")
        if not answer or answer.is_json:  # Leading whitespace matters only to a regex or a choice.
            given = given.lstrip()
        writer = GrammarWriter(self.grammars.special_token, form, continued=bool(given))
        grammar = writer.write(answer, tool_policy, thinking)
        param = answer.param if answer else "tools"
        return Prepared(choices, asked.n, grammar, param, given, files)

    def _token_rules(self, asked: GenerationRequest, ends: frozenset[int]) -> TokenRules | None:
        if not (asked.allowed_token_ids or asked.bad_words):
            return None
        self.prompts.check_ids(asked.allowed_token_ids, "allowed_token_ids")
        words = (word.lstrip() or word for word in asked.bad_words)
        spellings = (space + word for word in words for space in ("", " "))
        bad = (self.tokenizer.encode(text, "bad_words", False) for text in spellings)
        rules = TokenRules(self.prompts.vocab, asked.allowed_token_ids, filter(None, bad), ends)
        if not rules.after(()):
            raise RequestError("`bad_words` rules out every token that is allowed", "bad_words")
        return rules

    def _max_tokens(self, asked: GenerationRequest, prompt_tokens: int) -> int:
        if asked.max_tokens is not None:
            return max(asked.max_tokens, 1)  # The engine samples once even to score a prompt.
        room = self.limits.context - prompt_tokens
        return min(asked.default_max_tokens or room, room)
