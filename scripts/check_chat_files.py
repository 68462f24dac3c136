"""Checks how the `chat` example finds and reads a model's files, on a tiny model and a mock of the hub. No network.

First: cargo build --features hub --example chat
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import gguf
import torch
from check_pretrained import verdict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TURN, TOKENS, HEADS = "Is it 12345 or (a+b)?", 12, 2
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}>"
MERGES = [("1", "2"), ("3", "4"), ("4", "5"), ("Ġ", "("), ("Ġ", "1")]
WORDS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in MERGES), "</s>"]
Check = tuple[bool, str]


def write_folder(folder: Path, seed: int = 0, factor: float = 1.0, changes: dict[str, Any] | None = None) -> Any:
    torch.manual_seed(seed)
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": factor}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": HEADS}
    words = {"vocab_size": len(WORDS), "eos_token_id": len(WORDS) - 1}
    usual = {**words, **sizes, "initializer_range": 0.6, "rope_parameters": rope}
    config: Any = LlamaConfig.from_dict(usual | (changes or {}))
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    pairs = Tokenizer(models.BPE({word: at for at, word in enumerate(WORDS)}, MERGES))
    pairs.pre_tokenizer, pairs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token="</s>", chat_template=TEMPLATE).save_pretrained(folder)
    return model


def write_gguf(path: Path, model: Any, settings: dict[str, Any], words: list[str] = WORDS, most: int = 0) -> Path:
    """A setting of `None` is left out. With `most` tensors in a part, it gives the first part."""
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=most)
    sizes = {"block_count": 1, "context_length": 99, "embedding_length": 16, "feed_forward_length": 16}
    sizes |= {"attention.head_count": HEADS}
    usual: dict[str, Any] = {f"llama.{key}": size for key, size in sizes.items()}
    usual |= {"llama.attention.layer_norm_rms_epsilon": 1e-6, "tokenizer.chat_template": TEMPLATE}
    tokenizer = {"model": "gpt2", "pre": "gpt-2", "tokens": words, "merges": [" ".join(pair) for pair in MERGES]}
    usual |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    for key, value in (usual | settings).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for key, weight in model.state_dict().items():
        if key.split(".")[-2] in ("q_proj", "k_proj"):
            weight = weight.unflatten(0, (HEADS, 2, -1)).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}*.gguf"))


def continuation(model: Any, prompt: list[int]) -> list[int]:
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)
    return list(ids[0, len(prompt) :].tolist())


def expected(folder: Path) -> list[int]:
    """What Transformers replies."""
    chat = [{"role": "user", "content": TURN}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return continuation(AutoModelForCausalLM.from_pretrained(folder), prompt)


def edit(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Hub(HTTPServer):
    """Serves one gated model, whose commits are folders."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Download)
        self.commits: list[Path] = []
        self.requests = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Download(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.requests += 1
        revision, name = self.path.split("/")[-2:]
        commit = len(self.server.commits) - 1 if revision == "main" else int(revision)
        path = self.server.commits[commit] / name
        status = 401 if self.headers["Authorization"] != "Bearer made-up" else 200 if path.is_file() else 404
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", f"{commit:040}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


class Checks:
    def __init__(self, program: str, root: Path) -> None:
        self.program, self.root, self.hub = program, root, Hub()

    def chat(self, model: Path | str) -> list[int] | str:
        """The tokens of the reply, or the error. The example sees none of the user's own settings."""
        home, endpoint = str(self.root / "home"), f"http://127.0.0.1:{self.hub.server_port}"
        environment = {"HOME": home, "HF_HOME": home, "HF_ENDPOINT": endpoint}
        environment |= {"TZ": os.environ["TZ"]} if "TZ" in os.environ else {}
        command = [self.program, "--model", str(model), "--ids", "--tokens", str(TOKENS), TURN]
        done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", check=False)
        return done.stderr if done.returncode else [int(token) for token in done.stdout.split()]

    def folders(self) -> Iterator[Check]:
        folder = self.root / "folder"
        write_folder(folder)
        plain = expected(folder)
        edit(folder / "tokenizer_config.json", chat_template="The config's own")
        yield self.chat(folder) == expected(folder) == plain, "chat_template.jinja wins over the config"
        dated = "{{ strftime_now('%d %b %Y') }}\r\n{% if tools is not none %}Tools{% endif %}" + TEMPLATE
        (folder / "chat_template.jinja").write_bytes(dated.encode())
        reply = expected(folder)
        yield self.chat(folder) == reply != plain, "a template with the date, no tools and a Windows line ending"
        edit(folder / "generation_config.json", eos_token_id=[len(WORDS) - 1, reply[3]])
        yield self.chat(folder) == expected(folder) != reply, "the stop tokens of generation_config.json"

    def ggufs(self) -> Iterator[Check]:
        model, _ = write_folder(self.root / "plain"), write_folder(self.root / "scaled", factor=4.0)
        plain, scaled = expected(self.root / "plain"), expected(self.root / "scaled")
        assert plain != scaled
        scalings: list[tuple[dict[str, Any], list[int]]] = [
            ({"scaling.factor": 4.0}, scaled),
            ({"scale_linear": 4.0}, scaled),
            ({"scaling.type": "linear", "scale_linear": 4.0}, scaled),
            ({"scaling.type": "none", "scaling.factor": 4.0}, plain),
            ({"scaling.factor": 0.0}, plain),
        ]
        for settings, reply in scalings:
            file = write_gguf(self.root / "one.gguf", model, {f"llama.rope.{k}": v for k, v in settings.items()})
            yield self.chat(file) == reply, f"a GGUF file with {settings}"

        # Its third token is one that no prompt has.
        words = ["<|eot_id|>" if at == plain[2] else word for at, word in enumerate(WORDS)]
        file = write_gguf(self.root / "one.gguf", model, {}, words)
        yield self.chat(file) == plain[: plain.index(plain[2]) + 1], "a stop token that is known by its text"

        # llama.cpp cuts off punctuation and numbers, and those in threes.
        pieces = [*"IsĠitĠ", "12", "3", "45", *"ĠorĠ(a+b)?Ċ>"]
        file = write_gguf(self.root / "one.gguf", model, {"tokenizer.ggml.pre": None})
        reply = continuation(model, [WORDS.index(piece) for piece in pieces])
        yield self.chat(file) == reply != plain, "a GGUF file that does not say how to split a text"

    def downloads(self) -> Iterator[Check]:
        first, second, third = (self.root / name for name in ("first", "second", "third"))
        write_folder(first)
        (first / "chat_template.jinja").unlink()
        self.hub.commits.append(first)
        yield "hf auth login" in self.chat("owner/model"), "a gated model names the fix"
        (self.root / "home").mkdir(exist_ok=True)
        (self.root / "home" / "token").write_text("made-up\n")
        yield "no chat template" in self.chat("owner/model"), "it downloads with the stored token"

        model = write_folder(second, seed=1)
        (second / "generation_config.json").unlink()
        self.hub.commits.append(second)
        reply = expected(second)
        yield self.chat("owner/model") == reply, "a template that was added later, with the weights of its commit"
        before = self.hub.requests
        yield self.chat("owner/model") == reply and self.hub.requests == before, "the next run asks for nothing"

        shutil.copytree(second, third)
        part = write_gguf(third / "split.gguf", model, {}, most=5)
        self.hub.commits.append(third)
        yield self.chat(f"owner/model/{part.name}") == reply, "a GGUF model in parts that was added later"
        yield "404" in self.chat("owner/model/none.gguf"), "a file that was never there"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/debug/examples/chat", help="the built example")
    with tempfile.TemporaryDirectory() as root:
        checks = Checks(parser.parse_args().program, Path(root))
        verdicts = [verdict(*check) for group in (checks.folders, checks.ggufs, checks.downloads) for check in group()]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
