"""Prints the folder of each model that is named, after downloading it from Hugging Face if it is not one."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download


def folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    hf_hub_download(model, "config.json")
    return Path(hf_hub_download(model, "model.safetensors")).parent


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(folder(name))
