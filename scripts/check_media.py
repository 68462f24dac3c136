"""Checks the `classify` and `transcribe` examples against PyTorch, on the real models.

It needs torchvision, transformers and Pillow, a photograph, and some speech as a 16-bit mono WAV file.
First: cargo build --release --features hub --example classify --example transcribe
"""

import argparse
import struct
import sys
import tempfile
import wave
from collections.abc import Iterator
from pathlib import Path

import torch
from check_pretrained import run, verdict
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor
from torchvision import models, transforms
from transformers import WhisperForConditionalGeneration, WhisperProcessor

RESNET, WHISPER = "timm/resnet18.a1_in1k", "openai/whisper-tiny"
# In a probability. JPEG decoders differ by a level here and there.
LOSSLESS, LOSSY = 5e-3, 2e-2


def pictures(photo: Path, folder: Path) -> Iterator[Path]:
    image = Image.open(photo).convert("RGB")
    alpha, sideways = image.copy(), Image.Exif()
    alpha.putalpha(Image.linear_gradient("L").resize(image.size))
    sideways[0x0112] = 6
    kinds = {"rgb.png": image, "rgba.png": alpha, "grey.png": image.convert("L"), "grey_alpha.png": alpha.convert("LA")}
    kinds |= {"palette.png": image.convert("P"), "small.bmp": image.resize((50, 81)), "grey.jpg": image.convert("L")}
    for name, kind in kinds.items():
        kind.save(folder / name)
        yield folder / name
    image.transpose(Image.Transpose.ROTATE_90).save(folder / "sideways.jpg", exif=sideways, quality=95)
    yield folder / "sideways.jpg"


def check_classify(command: list[str], photo: Path, folder: Path) -> Iterator[bool]:
    model = models.resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    steps = [transforms.Resize(235, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
    steps += [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    for path in pictures(photo, folder):
        expected = model(transforms.Compose(steps)(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))[None])
        shares = expected.softmax(1)[0]
        found = [line.split(maxsplit=2) for line in run(*command, path).splitlines()[1:]]
        error = max(abs(float(share[:-1]) / 100 - shares[int(index)].item()) for share, index, _ in found)
        same = int(found[0][1]) == shares.argmax() and error <= (LOSSY if path.suffix == ".jpg" else LOSSLESS)
        yield verdict(bool(same), f"{path.name} is {found[0][2]!r}, with probabilities off by {error:.1e}")


def at_rate(samples: Tensor, old: int, new: int) -> Tensor:
    """By a windowed sinc, which is not the example's method."""
    times = torch.arange(len(samples) * new // old, dtype=torch.float64)[:, None] * old / new
    taps, band = times.floor() + torch.arange(-63, 65), min(1, new / old) * 0.98
    weights = band * torch.sinc((taps - times) * band) * torch.cos((taps - times) * torch.pi / 128) ** 2
    return (torch.nn.functional.pad(samples, (64, 65))[taps.long() + 64] * weights).sum(1).float()


def write(path: Path, channels: list[Tensor], rate: int, bits: int) -> Path:
    """32 bits are floats."""
    frames = torch.stack(channels, 1).flatten().clamp(-1, 1)
    whole = (frames.double() * 2 ** (bits - 1)).round().clamp(max=2 ** (bits - 1) - 1).int() + (bits == 8) * 128
    data = (frames if bits == 32 else whole).view(torch.uint8).view(-1, 4)[:, : bits // 8].numpy().tobytes()
    block = len(channels) * bits // 8
    header = struct.pack("<IHHIIHH", 16, 3 if bits == 32 else 1, len(channels), rate, rate * block, block, bits)
    body = b"WAVEfmt " + header + b"data" + struct.pack("<I", len(data)) + data
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    return path


def check_transcribe(command: list[str], speech: Path, folder: Path) -> Iterator[bool]:
    processor, model = (
        WhisperProcessor.from_pretrained(WHISPER),
        WhisperForConditionalGeneration.from_pretrained(WHISPER),
    )

    def heard(samples: Tensor) -> tuple[Tensor, str]:
        features = processor(samples.numpy(), sampling_rate=16000, return_tensors="pt").input_features
        return features, processor.batch_decode(model.generate(features), skip_special_tokens=True)[0].strip() + "\n"

    with wave.open(str(speech)) as file:
        original = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768
        x = at_rate(original / 2, file.getframerate(), 16000)[: 30 * 16000]
    features, text = heard(x)
    found = run(*command, write(folder / "mono.wav", [x], 16000, 32), "--features", folder / "features.safetensors")
    error = (load_file(folder / "features.safetensors")["features"] - features).abs().max().item()
    yield verdict(found == text and error <= 1e-3, f"the same text, from a spectrogram off by {error:.1e}: {found!r}")
    for rate, bits in [(44100, 16), (48000, 24), (22050, 32)]:
        y = at_rate(x, 16000, rate)
        # Each channel alone has only half of the words.
        left = (torch.arange(len(y)) < len(y) // 2) * 2
        found = run(*command, write(folder / "stereo.wav", [y * left, y * (2 - left)], rate, bits))
        yield verdict(found == text, f"the same text in stereo, at {rate} Hz and {bits} bits")
    narrow = at_rate(x, 16000, 8000)
    found = run(*command, write(folder / "telephone.wav", [narrow], 8000, 16))
    yield verdict(found == heard(at_rate(narrow, 8000, 16000))[1], "PyTorch's text at 8000 Hz")
    twice = torch.cat([torch.nn.functional.pad(x, (0, 30 * 16000 - len(x))), x])
    yield verdict(run(*command, write(folder / "long.wav", [twice], 16000, 32)) == text * 2, "a line for each window")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--programs", type=Path, default="target/release/examples", help="the built examples' folder")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    classify, transcribe = (
        [str(options.programs / name), "--device", options.device] for name in ("classify", "transcribe")
    )
    with torch.inference_mode(), tempfile.TemporaryDirectory() as folder:
        verdicts = list(check_classify(classify, options.photo, Path(folder)))
        verdicts += check_transcribe(transcribe, options.speech, Path(folder))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
