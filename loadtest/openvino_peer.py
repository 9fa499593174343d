"""Runs OpenVINO GenAI for the comparison, as a script under a Python that has it installed.

The arguments are a GGUF file and a number of threads. The script reads one JSON line for each
workload and prints one in reply. It imports nothing from this project.
"""

import json
import sys
import time
from typing import Any


def main() -> None:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # No usage reports.
    import numpy
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB
    scheduler.max_num_batched_tokens = 2048  # Lets a whole prompt run in one step.
    threads = {"INFERENCE_NUM_THREADS": int(sys.argv[2])}
    pipeline = genai.LLMPipeline(sys.argv[1], "CPU", scheduler_config=scheduler, **threads)
    print("ready", flush=True)
    for line in sys.stdin:
        asked: dict[str, Any] = json.loads(line)
        ids = numpy.array(asked.pop("prompts"), numpy.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(numpy.ones_like(ids)))
        began = time.perf_counter()
        result = pipeline.generate(inputs, genai.GenerationConfig(do_sample=True, **asked))
        seconds = time.perf_counter() - began
        first = result.perf_metrics.get_ttft().mean / 1000
        print(json.dumps([first, seconds, [len(tokens) for tokens in result.tokens]]), flush=True)


if __name__ == "__main__":
    main()
