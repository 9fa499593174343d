"""Runs llama.cpp's converter over many checkpoints: convert.py CHECKOUT JOBS.json

It needs a process of its own, since the converter imports the checkout's `gguf` package.
"""

import json
import sys
import traceback
from pathlib import Path


def convert(folder, path, type_name, options):
    import conversion
    import gguf
    from conversion import base

    # The tiny checkpoints' tokenizer is none that the converter knows.
    base.TextModel.prepare_metadata = base.ModelBase.prepare_metadata
    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    converter.no_mtp = not options.pop("mtp", False)
    model = converter(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, **options)
    model.tensor_force_quant = lambda _, name, block, dimensions: (
        not model._tensor_requires_f32(name, block, dimensions)
        and gguf.GGMLQuantizationType[type_name]
    )
    model.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for folder, path, type_name, options in json.loads(Path(sys.argv[2]).read_text()):
        try:
            convert(Path(folder), Path(path), type_name, options)
        except Exception:  # Only that checkpoint's test should fail.
            Path(path).with_suffix(".error").write_text(traceback.format_exc())
