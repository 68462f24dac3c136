"""Has NVRTC compile a kernel of each kind for sm_80, sm_90a and sm_120, and holds flash attention to its registers.

    NVRTC=/path/to/libnvrtc.so.13 python scripts/check_kernels.py FOLDER

FOLDER has the kernels' texts, which the stand-in writes to STAND_IN_TEXTS. `scripts/test_devices.sh` runs this after its tests.
"""

import ctypes
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = ["sm_80", "sm_90a", "sm_120"]

# The most bytes that the kernels for plain bf16 attention may spill on sm_90a, by whether they use wgmma and by the size
# of a head, for the three passes. They spilled as much when they were timed on an H100. Their launch bounds cap their
# registers, so a kernel that needs more of them spills.
SPILLS = {(0, 64): [0, 28, 0], (0, 128): [0, 0, 12], (1, 64): [0, 0, 0], (1, 128): [0, 0, 0]}
# Likewise, the registers of a thread. A multiprocessor hands them out in eights.
REGISTERS = {(0, 64): [240, 255, 255], (0, 128): [255, 255, 255], (1, 64): [120, 128, 160], (1, 128): [128, 168, 255]}

# The library puts this first in each kernel from sm_90 on.
WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'


class Job(NamedTuple):
    text: str
    architecture: str


def setting(text: str, name: str) -> str:
    found = re.search(rf"^#define {name} (\w+)$", text, re.MULTILINE)
    return found[1] if found else ""


def timed_form(text: str) -> tuple[int, int, int] | None:
    """Whether it uses wgmma, its head size and its pass, if this is a kernel of attention that has been timed."""
    plain = {"BF16": "1", "PLAIN": "1", "DROPOUT": "0", "ONE_TILE": "0", "WIDTH": setting(text, "DEPTH")}
    plain |= {"WINDOW": "0", "DOCUMENTS": "0"}
    if any(setting(text, name) != value for name, value in plain.items()) or plain["WIDTH"] not in ("64", "128"):
        return None
    return int(setting(text, "WGMMA")), int(plain["WIDTH"]), int(setting(text, "PASS"))


def kind_of(text: str) -> object:
    name = setting(text, "NAME")
    if name.startswith("kernel_flash_attention"):
        return timed_form(text) or (name, *(setting(text, key) for key in ["WGMMA", "ONE_TILE", "WINDOW", "FORMULA"]))
    if setting(text, "FORMULA") == "1":
        return name, "with a formula"
    # A kernel of `kernels/` is known by its parameters, less their dtypes. One from a generator is known by its use of PTX and of macros.
    own = text.rpartition("KERNEL")[2]
    if "#define VARIANT_" in text:
        return re.sub(r"\b([a-z]|bf)\d+\w*", "", own.partition("{")[0])
    return "asm" in text.replace(WAIT, ""), *(macro in own for macro in ["SYNC()", "CLAIMS(", "EACH_FEW("])


def compile_kernel(nvrtc: ctypes.CDLL, job: Job) -> tuple[str | None, str]:
    """Its PTX if it compiles, and the log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    words = [f"--gpu-architecture={job.architecture}", "--fmad=false", "--std=c++17", "--ptxas-options=-v"]
    options = (ctypes.c_char_p * len(words))(*(word.encode() for word in words))
    text = job.text.replace(WAIT, "") if job.architecture == "sm_80" else job.text
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(words), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    ptx = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return None if failed else ptx.value.decode(), log.value.decode()


def fault_of(job: Job, ptx: str | None, log: str) -> str | None:
    # ptxas only warns when it has to wait for each wgmma before the next.
    if ptx is None or "serialized" in log:
        return log
    if job.architecture != "sm_80" and WAIT in job.text:
        before, wait, _ = ptx.partition(".entry")[2].partition("griddepcontrol.wait")
        # ptxas may move a load through the read-only cache before the wait. NVIDIA's own tables never change.
        may_move = "ld.global.nc" in ptx and "__cudart_" not in ptx
        if not wait or may_move or re.search(r"\b(ld|st|atom|red|cp)\.(?!param|local)", before):
            return "it may touch memory before it waits for the kernel before it"
    form = timed_form(job.text)
    if form is None or job.architecture != "sm_90a":
        return None
    for unit, limits in [("registers", REGISTERS), ("bytes spill stores", SPILLS)]:
        found, limit = re.search(rf"(\d+) {unit}", log), limits[form[:2]][form[2]]
        if found is None or int(found[1]) > limit:
            return f"more than {limit} {unit} for {form}:\n{log}"
    return None


def main() -> None:
    texts = [path.read_text() for path in Path(sys.argv[1]).iterdir()]
    # The longest of each kind stands for it, or for attention one that has a bias.
    texts.sort(key=lambda text: (setting(text, "PLAIN") == "0", len(text), text))
    kinds = {kind_of(text): text for text in texts}
    missing = [(*form, which) for form in SPILLS for which in range(3) if (*form, which) not in kinds]
    if missing:
        sys.exit(f"the tests have not used these kernels of attention: {missing}")
    jobs = []
    for text in kinds.values():
        if text.startswith("// --gpu-architecture=sm_90a") or timed_form(text):
            jobs.append(Job(text, "sm_90a"))
        else:
            jobs += [Job(text, architecture) for architecture in ARCHITECTURES]
    nvrtc = ctypes.CDLL(os.environ["NVRTC"])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        faults = list(pool.map(lambda job: fault_of(job, *compile_kernel(nvrtc, job)), jobs))
    for job, fault in zip(jobs, faults, strict=True):
        if fault:
            print(f"{setting(job.text, 'NAME')} for {job.architecture}: {fault}")
    print(f"{len(kinds)} kinds of kernel, {len(jobs)} compilations, {sum(map(bool, faults))} faults")
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
