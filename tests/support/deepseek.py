"""Checkpoints that, like DeepSeek-V3.2 and V4, have DeepSeek's tokens and no chat template."""

import functools

import transformers
from tokenizers import AddedToken

from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.tokenizer import Tokenizer
from tests.support.checkpoints import built, byte_tokenizer, randomize, tiny_config

# What the text layer reads of each config.
MODELS = {
    "v3.2": {"model_type": "deepseek_v32"},
    "v4": {"model_type": "deepseek_v4", "dspark_block_size": 5},
    "v4-preview": {"model_type": "deepseek_v4"},
}


def bars(text):
    """DeepSeek's tokens have full-width bars."""
    return text.replace("|", "\uff5c")


DSML, BOS, EOS, USER, ASSISTANT, *_ = TOKENS = bars(
    "|DSML| <|begin▁of▁sentence|> <|end▁of▁sentence|> <|User|> <|Assistant|> <|latest_reminder|> "
    "<think> </think>"
).split()


def save_tokenizer(folder, special=False):
    """As in V4's tokenizer, only BOS and EOS are flagged special, unless all are to be."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    flagged = TOKENS if special else (BOS, EOS)
    tokenizer.add_tokens([AddedToken(text, special=text in flagged) for text in TOKENS])
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_v32(folder, special=False):
    """A tiny random model. Only the template says that DeepSeek's EOS ends a reply."""
    config = tiny_config("deepseek-v32")
    config.vocab_size = len(save_tokenizer(folder, special))
    config.max_position_embeddings = 4096
    config.rope_parameters["original_max_position_embeddings"] = 1024
    randomize(built(config)).save_pretrained(folder)
    return folder


def tokenizer_folder(shared_folders, special=False):
    def save(folder):
        save_tokenizer(folder, special)
        return folder

    return shared_folders.get(f"deepseek-tokenizer-{special}", save)


def built_in(shared_folders, model, special=False):
    """The template and the tokenizer of one of the MODELS."""
    return _opened(tokenizer_folder(shared_folders, special), model)


@functools.cache
def _opened(folder, model):
    tokenizer = Tokenizer(folder, transformers.AutoConfig.for_model(**MODELS[model]))
    return ChatTemplate(tokenizer, folder, None), tokenizer
