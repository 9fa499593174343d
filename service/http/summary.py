"""The text that a server prints once it is ready."""

import json
import os
import shlex

from tailrace.service.generation.model import LocalModel
from tailrace.service.http.runtime import settings_in_effect
from tailrace.service.models import Local, ServedModels


def summary(models: ServedModels, url: str) -> str:
    main, *others = models.all
    lines = [("model", _headline(main)), *(("also", _headline(model)) for model in others)]
    if isinstance(main, LocalModel):
        lines += _details(main).items()
    else:
        lines.append(("kernels", f"{main.kernels}, {main.processor}"))
    if main.settings.engine_process:
        count = main.settings.api_workers
        lines.append(
            ("engine", f"process {os.getpid()}, behind {count} front end{'s' * (count > 1)}")
        )
    route, body = _example(main)
    key = ' -H "Authorization: Bearer $TAILRACE_API_KEY"' if main.settings.api_key else ""
    curl = f"curl {shlex.quote(f'{url}/v1/{route}')}{key} -H 'Content-Type: application/json'"
    lines.append(("try", f"{curl} -d {shlex.quote(json.dumps(body))}"))
    rows = (f"  {name:9}{text}" for name, text in lines)
    return "\n".join([f"Tailrace is ready at {url}", *rows])


def _headline(model: Local) -> str:
    random = "random " if model.settings.load_format == "random" else ""
    size = (
        model.engine.memory.weights if isinstance(model, LocalModel) else model.pooler.weight_bytes
    )
    kind = {"generate": "", "embed": " embedder", "rerank": " reranker"}[model.task]
    weights = settings_in_effect(model)["weights"].value
    return (
        f"{model.name} ({model.checkpoint.family}{kind}, {random}{weights}, "
        f"{size / 2**20:,.0f} MiB, context {model.context:,})"
    )


def _example(model: Local) -> tuple[str, dict[str, object]]:
    if model.task == "embed":
        return "embeddings", {"input": "Hello!"}
    if not isinstance(model, LocalModel):
        return "rerank", {"query": "A pet", "documents": ["A car", "A cat"]}
    if not model.template.source:
        return "completions", {"prompt": "Once upon a time"}
    return "chat/completions", {
        "messages": [{"role": "user", "content": "Hello!"}],
        "max_tokens": 64,
    }


def _details(model: LocalModel) -> dict[str, str]:
    engine, settings = model.engine, settings_in_effect(model)
    limits, graphs = engine.limits, engine.runner.graphs
    largest = max((key.size for key in graphs if key.phase == "decode"), default=0)
    source = settings["draft_model" if model.settings.speculate == "draft" else "speculate"].value
    package, pinned = model.checkpoint.package, model.settings.package_digest
    lines = {
        "package": package
        and f"{package.digest} ({'pinned' if pinned else 'intact, not pinned'}; "
        f"activations {engine.runner.paths.mode})",
        "kernels": f"{engine.kernels}, {engine.processor}",
        "ranks": engine.ranks
        and f"{len(engine.ranks)} (tensor {model.settings.tensor_parallel}, expert "
        f"{model.settings.expert_parallel}); the sizes here are rank 0's",
        "role": model.role
        and f"{model.role.name}, over {settings['kv_transceiver'].value} "
        f"({settings['kv_transceiver'].reason})",
        "KV cache": f"{engine.memory.capacity_text(limits.blocks)} "
        f"(up to {limits.blocks * engine.memory.block / 2**20:,.0f} MiB)",
        "graphs": f"{len(graphs)} captured, for batches up to {largest}" if graphs else "off",
        "drafts": limits.drafts and f"{source}, up to {limits.drafts} tokens a step",
    }
    return {name: str(text) for name, text in lines.items() if text}
