"""GGUF tokenizer metadata for tests, and varied texts to try it on."""

import json
import random
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tailrace.engine.loading.gguf.tokenizer import metadata_files
from tailrace.service.text.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SOURCE = Path("/models/model.gguf")

SAMPLES = [
    "The mill's wheel turns; WE'LL see what they've built, and I'D say it isn't slow.",
    "def flow(q: int = 1_000) -> float:\n\tif q >= 12345:\r\n\t\treturn q**0.5  # m³/s\n\n\n",
    '{"parseHTTPResponse": [3.14159, -2e10], "url": "a/b/c.html?x=1&y=`2`"}/\n/ $HOME|~^',
    "水车在河边转动。水は高い所から流れる、カタカナ々〇 강물이 흐른다 123456789円",
    "Привет, МирВоды! Ελληνικά ÉcoleÉté naïve straße cafe\u0301 İstanbul ǅ ქართული",
    "नदी का पानी बहता है น้ำไหลลงที่ต่ำ مَرْحَبًا ١٢٣٤٥ ½ Ⅷ ² שָׁלוֹם",
    "🌊🚣\u200d♀️ 👍🏽 🇳🇴 ©™ → ∑ “quoted” … — ＡＢ１２！ 𝐀𝐛",  # noqa: RUF001
    " a  b   c \n d\n\n  e\t\tf \u00a0g\u2003\u2003h\u3000i\u2028j\x85k\x0b\x0c \x1c\x7f\u200b  ",
]


def varied_texts(count, extra=()):
    """The samples, runs of whitespace, and `count` seeded mixes of their parts and of `extra`."""
    rng = random.Random(0)

    def part():
        if extra and rng.random() < 0.15:
            return rng.choice(extra)
        if rng.random() < 0.2:
            return rng.choice(" \n\t7=") * rng.choice([1, 1, 2, 3, 5, 18, 40])
        start = rng.randrange(len(sample := rng.choice(SAMPLES)))
        return sample[start : start + rng.choice([1, 2, 4, 12])]

    runs = [f"a{space * length}b" for space in " \n" for length in range(1, 70, 3)]
    mixes = ["".join(part() for _ in range(rng.randint(1, 12))) for _ in range(count)]
    return [*SAMPLES, *runs, *mixes]


def trained_bpe(texts, size):
    """Byte-level BPE whose merges cross every kind of word boundary, so a wrong cut shows."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|begin|>", "<|stop|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def ggml(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def bpe_metadata(backend, pre, **more):
    """What a converter writes for a byte-level tokenizer of the `tokenizers` library."""
    added = backend.get_added_tokens_decoder()
    kinds = {token: CONTROL if t.special else USER_DEFINED for token, t in added.items()}
    ids = range(backend.get_vocab_size())
    return ggml(
        model="gpt2",
        pre=pre,
        tokens=[backend.id_to_token(token) for token in ids],
        token_type=[kinds.get(token, NORMAL) for token in ids],
        merges=[" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
        **more,
    )


def load_tokenizer(metadata, folder):
    folder.mkdir(exist_ok=True)
    for name, content in metadata_files(metadata, SOURCE).items():
        (folder / name).write_bytes(content)
    return Tokenizer(folder)
