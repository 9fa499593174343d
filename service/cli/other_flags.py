"""What each of vLLM's and llama-server's flags means here. `spellings.py` applies these tables.

Each key lists one flag's names.
"""

RENAMED = {
    "--tensor-parallel-size -tp": "--tensor-parallel",
    "--api-server-count -asc": "--api-workers",
    "-t": "--threads",
    "-dev": "--device",
    "--runner": "--task",
    "-np --parallel": "--max-num-seqs",
    "-c --ctx-size": "--kv-cache-tokens",
    "-ub --ubatch-size": "--max-num-batched-tokens",
    "-a --alias": "--served-model-name",
    "--draft --draft-n --draft-max --spec-draft-n-max --num-speculative-tokens": "--draft-tokens",
    "--chat-template-file": "--chat-template",
    "--ssl-cert-file": "--ssl-certfile",
    "--ssl-key-file": "--ssl-keyfile",
}
"""Flags whose value means the same as that of ours."""

SWITCHES = {
    "--enable-prefix-caching --cache-prompt": "--prefix-cache",
    "--no-enable-prefix-caching --no-cache-prompt": "--no-prefix-cache",
    "--disable-frontend-multiprocessing": "--no-engine-process",
    "--enforce-eager": "--graphs=off",
    "--language-model-only --no-mmproj": "--images=off",
}
"""Flags without a value, and ours."""

VALUES = {
    "--threads": {"-1": "auto"},
    "--max-num-seqs": {"-1": "auto"},
    "--max-model-len": {"-1": "auto"},
    "--kv-cache-tokens": {"0": "auto"},
    "--kv-cache-dtype": {"fp8_e4m3": "fp8", "bfloat16": "auto", "float16": "auto"},
    "--task": dict.fromkeys(("pooling", "embed", "embedding", "score"), "auto"),
    "--generation-config": {"vllm": "none"},
    "--device": {"none": "cpu", "CUDA0": "cuda"},
    "--load-format": {
        "dummy": "random",
        **dict.fromkeys(("safetensors", "fastsafetensors", "runai_streamer"), "auto"),
        **dict.fromkeys(("gguf", "hf", "mistral"), "auto"),
    },
}
"""For flags that we have too: their values, and ours."""

SAMPLING = {
    "--temp --temperature": "temperature",
    "--top-k": "top_k",
    "--top-p": "top_p",
    "--min-p": "min_p",
    "--repeat-penalty": "repetition_penalty",
}
"""llama-server's defaults for requests, and their fields."""

# A name that ends in = takes a value, and one that ends in ? may have on, off or auto after it.
UNNEEDED = {
    "--tool-call-parser= --tool-parser-plugin= --enable-auto-tool-choice": (
        "tool calls are always parsed, in the format that the chat template shows"
    ),
    "--reasoning-parser= --reasoning-parser-plugin= --enable-reasoning --reasoning-format=": (
        "reasoning is always parsed, in the format that the chat template shows"
    ),
    "--jinja --chat-template-content-format=": "the model's own chat template is always used",
    "--trust-remote-code": "no code that ships with a model is ever run",
    "--tokenizer-mode= --config-format= --model-impl=": "the model's files decide that",
    "--convert= --embedding --embeddings --rerank --reranking": (
        "the model's files say whether it generates, embeds or reranks"
    ),
    "--enable-chunked-prefill -cb --cont-batching --async-scheduling -b= --batch-size=": (
        "batching is always continuous, with chunked prompts"
    ),
    "-fa? --flash-attn? --attention-backend= --compilation-config= -cc= --max-seq-len-to-capture= "
    "--max-cudagraph-capture-size= --disable-custom-all-reduce --block-size= "
    "--disable-cascade-attn --attention-config= --optimization-level= -O0 -O1 -O2 -O3 "
    "--mm-encoder-tp-mode= --mm-processor-cache-type= --mm-processor-cache-gb=": (
        "Tailrace has its own kernels, graphs and caches"
    ),
    "--guided-decoding-backend= --structured-outputs-config=": "llguidance does all constraints",
    "--distributed-executor-backend=": "ranks are child processes, or are started by torchrun",
    "-fit? --fit?": "sizes that are not given are always chosen to fit",
    "--swap-space=": "a preempted request is recomputed",
    "--enable-lora --max-loras= --max-lora-rank= --max-cpu-loras= --lora-dtype= "
    "--fully-sharded-loras": "all loaded adapters share a step, whatever their ranks",
    "--scheduling-policy=": "requests take turns, and their `priority` always counts",
    "--seed= -s=": "a request's own `seed` decides its tokens, and one without is random",
    "--metrics --enable-prompt-tokens-details --enable-request-id-headers --slots": (
        "metrics, cached tokens and request ids are always reported"
    ),
    "--disable-log-requests --no-enable-log-requests --disable-log-stats --uvicorn-log-level= "
    "--disable-uvicorn-access-log --max-log-len= --enable-log-requests -v --verbose": (
        "the log has no prompts or statistics, and --log-level warning drops its request lines"
    ),
    "--no-mmap --mmap --mlock -lm= --load-mode= --no-warmup": (
        "weights are read into memory at start"
    ),
    "-tb= --threads-batch= --threads-http=": "prompts and replies share the kernel threads",
    "-kvu --kv-unified --swa-full --cache-reuse= --no-context-shift --keep= -dt= --defrag-thold=": (
        "all requests share one paged KV cache, and a context is never shifted"
    ),
    "--draft-min= --draft-n-min= --draft-p-min= --spec-draft-n-min= --spec-draft-p-min=": (
        "the number of drafts adapts by itself"
    ),
    "-ngld= --gpu-layers-draft= --spec-draft-ngl=": "a draft model runs where the model does",
}
"""Flags that are accepted and do nothing, and why."""

REFUSED = {
    "--tokenizer": "put the tokenizer's files in the model's folder",
    "--hf-overrides --rope-scaling --rope-theta --rope-scale --rope-freq-base --rope-freq-scale "
    "--yarn-orig-ctx --override-kv --override-pooler-config --pooler-config --pooling "
    "--mm-processor-kwargs": ("edit the config files in a copy of the model's folder"),
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token -hft": "set HF_TOKEN",
    "--offline": "set HF_HUB_OFFLINE=1",
    "-mu --model-url -dr --docker-repo": "download the file, and give its path",
    "-hff --hf-file": "name the file's tag after the repository, as in OWNER/REPO:Q4_K_M",
    "--mmproj -mm --mmproj-url": "for images, serve the model's safetensors checkpoint",
    "--cpu-offload-gb -ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe": (
        "a model runs wholly on one kind of device; use --device cpu, or a smaller --weights"
    ),
    "-ts --tensor-split --rpc": "use --tensor-parallel",
    "--headless --data-parallel-address --data-parallel-size-local --data-parallel-rpc-port "
    "--data-parallel-rank --data-parallel-start-rank": "start a server for each replica",
    "--kv-cache-memory-bytes --num-gpu-blocks-override -cram --cache-ram": (
        "size the one KV cache with --kv-cache-tokens"
    ),
    "--no-enable-chunked-prefill -nocb --no-cont-batching": (
        "leave it out, since chunks and batches change no token on a CPU or with --deterministic"
    ),
    "--logits-processors": "send `logit_bias`, `bad_words` or a `grammar` in each request",
    "--return-tokens-as-token-ids": "send `return_token_ids` in each request",
    "--worker-extension-cls": "set --admin-key, which turns on /update_weights",
    "--tool-server": "send `tools` in each request, and run them in the client",
    "--log-file": "redirect stderr",
    "--kv-transfer-config": "use --role and `tailrace route`",
    "--otlp-traces-endpoint": "set OTEL_EXPORTER_OTLP_ENDPOINT",
    "--allowed-local-media-path --media-path": "send images as `data:` URLs",
    "--enable-sleep-mode": "set --admin-key, which turns on /sleep and /wake_up",
    "--api-key-file": 'use TAILRACE_API_KEY="$(cat FILE)"',
    "--root-path --api-prefix": "have a proxy strip the prefix",
    "--ssl-ca-certs --ssl-cert-reqs": "have a proxy check clients' certificates",
    "--no-jinja": "give another template with --chat-template",
    "--chat-template-kwargs --default-chat-template-kwargs --reasoning-effort": (
        "send `chat_template_kwargs` or `reasoning_effort` in each request"
    ),
    "--grammar --grammar-file -j --json-schema": "send it as a field of each request",
    "--models-dir --models-preset": "name each further model with --also",
    "--lora-scaled": "scale lora_alpha in the adapter's config, and use --lora",
    "--context-shift": "shorten the prompt, or send `truncate_prompt_tokens`",
}
"""Flags that can't be honoured, and the nearest way."""

ONLY_DEFAULT = {
    "--pipeline-parallel-size=1 -pp=1 --decode-context-parallel-size=1 -dcp=1 "
    "-sm=none --split-mode=none": "use --tensor-parallel",
    "--data-parallel-size=1 -dp=1": "start that many servers, or use --expert-parallel",
    "-mg=0 --main-gpu=0": "set CUDA_VISIBLE_DEVICES",
    "-n=-1 --predict=-1 --n-predict=-1": "send `max_tokens` in each request",
    "--presence-penalty=0 --frequency-penalty=0": "send it as a field of each request",
    "--reasoning-budget=-1 -rea=auto --reasoning=auto": (
        "send `chat_template_kwargs` or `reasoning_effort` in each request"
    ),
    "--logprobs-mode=raw_logprobs": "sample at temperature 1 with no filter, where the modes agree",
}
"""Flags with the one value that Tailrace has, and the nearest way for any other."""
