"""Launch lines in the forms that vLLM's and llama.cpp's documentation give."""

import shlex

import pytest
from click.testing import CliRunner

from tailrace.engine.errors import StartupError
from tailrace.service.cli import main, other_flags
from tailrace.service.cli.flags import gather_settings
from tailrace.service.cli.spellings import NOTES
from tailrace.service.settings import build_settings


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    """conftest.py sets this one on hosts whose best kernel set rounds to bfloat16."""
    monkeypatch.delenv("TAILRACE_CPU_KERNELS", raising=False)


def read(line):
    """The settings that a line gives, and the flags that it was told were not needed."""
    ctx = main.serve.make_context("serve", shlex.split(line))
    settings = build_settings(gather_settings(ctx.params.pop("config"), ctx.params))
    given = {name: getattr(settings, name) for name in settings.origins}
    return given, [note.split()[0] for note in ctx.meta[NOTES]]


STARTING = [
    (
        "m --dtype auto --max-model-len 4096 --trust-remote-code --api-key token-abc123",
        {"max_model_len": 4096, "api_key": "token-abc123"},
        ["--dtype", "--trust-remote-code"],
    ),
    (
        "--model m --tensor-parallel-size 4 --enable-prefix-caching --max-model-len 8k",
        {"tensor_parallel": 4, "prefix_cache": True, "max_model_len": 8000},
        [],
    ),
    (
        "m -tp 8 --enable_expert_parallel --max_model_len=32K --kv-cache-dtype fp8_e4m3",
        {
            "tensor_parallel": 8,
            "expert_parallel": 8,
            "max_model_len": 32768,
            "kv_cache_dtype": "fp8",
        },
        [],
    ),
    (
        "m --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
        "--tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice "
        "--served-model-name glm",
        {"speculate": "mtp", "draft_tokens": 1, "served_model_name": "glm"},
        ["--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice"],
    ),
    (
        """m --speculative-config '{"model": "small", "num_speculative_tokens": 5}' -q fp8""",
        {"speculate": "draft", "draft_model": "small", "draft_tokens": 5, "weights": "fp8"},
        [],
    ),
    (
        """m --speculative_config '{"method": "ngram", "prompt_lookup_max": 4}' -q awq""",
        {"speculate": "ngram"},
        ["-q", "'prompt_lookup_max'"],
    ),
    (
        "m --enforce-eager --generation-config vllm --load-format dummy --runner pooling -pp 1 "
        """--allowed-origins '["https://a.example"]' --api-key one two""",
        {"graphs": "off", "generation_config": "none", "load_format": "random", "task": "auto"}
        | {"cors_origins": "https://a.example", "api_key": ["one", "two"]},
        ["-pp"],
    ),
    (
        "--lora-modules a=x b=y --api-key one two --model m",
        {"lora": {"a": "x", "b": "y"}, "api_key": ["one", "two"]},
        [],
    ),
    (
        "m --override-generation-config.temperature 0.6 --override-generation-config.top_k=20 "
        "--limit-mm-per-prompt.video 0 --tokenizer_mode mistral --load_format mistral -O3",
        {"override_generation_config": {"temperature": 0.6, "top_k": 20}, "load_format": "auto"},
        ["--limit-mm-per-prompt", "--tokenizer-mode", "-O3"],
    ),
    ("""m --limit-mm-per-prompt '{"image": 0, "video": 0}'""", {"images": "off"}, []),
    (
        "-m m -n -1 --presence-penalty 0.0 --fit off -dev none",
        {"device": "cpu"},
        ["-n", "--presence-penalty", "--fit"],
    ),
    ("--api-key key m --port 1", {"api_key": "key", "port": 1}, []),
    ("--served-model-name -t -- m", {"served_model_name": "-t"}, []),
    ("-m m -c 2048", {"kv_cache_tokens": 2048}, []),
    (
        "-m m -c 16384 -np 4 -t 8 --host 0.0.0.0 --port 8080 -ngl 0",
        {"kv_cache_tokens": 16384, "max_num_seqs": 4, "threads": 8}
        | {"host": "0.0.0.0", "port": 8080, "device": "cpu"},
        [],
    ),
    (
        "-hf m --ctx-size 0 --jinja -ub 2048 -b 2048 -fa on -ngl 99",
        {"kv_cache_tokens": None, "max_num_batched_tokens": 2048},
        ["--jinja", "-b", "-fa", "-ngl"],
    ),
    (
        "-fa -m m -md draft.gguf --draft-max 16 -ctk q8_0 -ctv q8_0 --temp 0.6 --top-k 20 -a name",
        {"speculate": "draft", "draft_model": "draft.gguf", "draft_tokens": 16}
        | {"kv_cache_dtype": "int8", "served_model_name": "name"}
        | {"override_generation_config": {"temperature": 0.6, "top_k": 20}},
        ["-fa"],
    ),
]


@pytest.mark.parametrize(("line", "settings", "unneeded"), STARTING)
def test_a_line_gives_our_settings_and_names_what_it_did_not_need(line, settings, unneeded):
    assert read(line) == ({"model": "m", **settings}, unneeded)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "m --data-parallel-size 4 -tp 2",
            "--data-parallel-size 4 is not supported; start that many",
        ),
        ("m --pipeline-parallel-size=2", "use --tensor-parallel"),
        (
            """m -sc '{"method": "eagle3", "model": "e"}'""",
            "eagle3 is not supported; use --speculate",
        ),
        ("m --speculative-config ngram", "must be a JSON object"),
        ("m --quantization bitsandbytes", "use --weights int8, int4 or fp8"),
        ("m --dtype int8", "use --weights"),
        ("""m --hf-overrides '{"a": 1}'""", "edit the config files"),
        ("m --limit-mm-per-prompt.image 2", "--images off"),
        ("m --served-model-name a b", "give one name"),
        ("m --kv-cache-dtype fp8_e5m2", "must be auto, int8 or fp8"),
        ("m --allowed-media-domains a.example *.b.example", "no scheme or wildcard"),
        ("-m m --mmproj p.gguf", "serve the model's safetensors"),
        ("-m m -n 512", "-n 512 is not supported; send `max_tokens`"),
        ("m -sc.num_speculative_tokens 2", "drafting without a model is not supported; use"),
        ("-m m --n-cpu-moe 12", "use --device cpu"),
        ("-m m -ctk q4_0", "--kv-cache-dtype int8"),
        ("-m m --temp warm", "--temp is 'warm', but must be a number"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_nearest_way(line, words):
    with pytest.raises(StartupError, match=words):
        read(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --max-num-seq 4", "--max-num-seqs"),
        ("m -to 600", "No such option '-to'. Either leave it out"),
        ("m --enable-prefix-caching=false", "does not take a value"),
        ("m -np", "'-np' requires an argument"),
        ("m --model other", "unexpected extra argument (other)"),
    ],
)
def test_a_slip_is_a_usage_error(line, words):
    done = CliRunner().invoke(main.main, ["serve", *line.split()])
    assert (done.exit_code, words in done.output) == (2, True)


def test_the_shell_completes_after_a_flag_that_has_no_value_yet():
    line = {"_MAIN_COMPLETE": "bash_complete", "COMP_WORDS": "main serve m --port --hos"}
    done = CliRunner().invoke(main.main, env=line | {"COMP_CWORD": "4"})
    assert done.output.split() == ["plain,--host"]


def test_the_tables_name_each_flag_once_and_only_real_flags_of_ours():
    ours = {name for option in main.batch.params for name in (*option.opts, *option.secondary_opts)}
    tables = "RENAMED", "SWITCHES", "SAMPLING", "UNNEEDED", "REFUSED", "ONLY_DEFAULT"
    theirs = [
        n.rstrip("?").partition("=")[0]
        for t in tables
        for names in getattr(other_flags, t)
        for n in names.split()
    ]
    assert len({*theirs, *ours}) == len(theirs) + len(ours)
    meant = (*other_flags.RENAMED.values(), *other_flags.SWITCHES.values(), *other_flags.VALUES)
    assert {flag.partition("=")[0] for flag in meant} <= ours
