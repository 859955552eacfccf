"""Transformers' Mamba-130M with random weights: its start, its memory, a prompt and a token.

It needs the `transformers` package. It adds llama.cpp if `llama-bench` is on the path and `gguf` is there.
"""

import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from first_call import resident
from tables import duration, ratio, table
from turns import take_turns

import rnnc
from rnnc._backends.cpu import targets
from rnnc._backends.cpu.profiling import peak_rate
from rnnc._cli.timing import difference

SIZES = {"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 24}
# Transformers' default weights are so large that the layers would magnify any rounding beyond comparing.
SCALES = {"initializer_range": 0.02, "rescale_prenorm_residual": True}
PROMPT, TOKENS = 512, 32
# The bytes of a weight, the largest error allowed, and the nearest type of llama.cpp.
PRECISIONS = {"float32": (4, 1e-3, "F32"), "int8": (1, 0.1, "Q8_0")}
ROWS = {
    "first": "First token, with an empty cache",
    "stream": "Opening a stream after that",
    "step": "First token of the step form, with the model's cache as an argument",
    "peak": "Peak memory, over the float32 weights",
    "kept": "Memory kept, over the float32 weights",
    "cold": "First token from its file, with an empty cache",
    "warm": "The same, with the code in the cache",
    "loading": "Peak memory from its file, over the float32 weights",
    "prompt": f"A prompt of {PROMPT} tokens",
    "share": "Its share of the core's peak",
    "token": "A token",
    "reads": "Over one read of the weights",
}


def mamba() -> torch.nn.Module:
    import transformers

    torch.manual_seed(0)
    config = transformers.MambaConfig(**SIZES, **SCALES)
    return transformers.MambaForCausalLM(config).eval().requires_grad_(False)


def timed(call: Callable):
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def reads_of(size: int) -> dict[str, Callable]:
    """Ways to read that many bytes. A product reads several streams at once, which may be faster."""
    block = np.ones(size // 4096 * 1024, np.float32)
    rows = block.reshape(-1, 1024)
    return {"max": block.max, "dot": partial(np.dot, block, block), "product": partial(np.dot, rows, rows[0])}


def watch_memory() -> Callable[[str], int]:
    """Gives what tells the bytes that the process has gained since now."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the process's high-water mark.
    before = resident("VmRSS")
    return lambda field: resident(field) - before


def in_fresh_process(function: Callable, *arguments):
    """It has no code or memory to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def from_file(path: Path) -> tuple[float, int]:
    """The time to the first token, and the peak memory. The code cache lies beside the file."""
    os.environ["RNNC_CACHE"] = str(path.with_name("cache"))
    gained = watch_memory()
    return timed(lambda: rnnc.load(path, threads=1)(np.ones((1, 8), np.int64)))[1], gained("VmHWM")


def step_form() -> float:
    model, ids = mamba(), torch.arange(9)[None]
    step = {"input_ids": ids[:, 8:], "cache": model(ids[:, :8]).cache_params, "use_cache": True}
    gc.collect()
    results, seconds = timed(lambda: rnnc.compile(model, step, threads=1)(**step))
    if (error := difference([results.logits.numpy()], [model(ids).logits[:, 8:].numpy()])) > 1e-3:
        raise ValueError(f"the step is off by {error:.1e}")
    return seconds


def ours(precision: str, scale: float, path: Path) -> tuple[dict[str, str], int]:
    """The figures, and the bytes of the float32 weights. It saves the engine at `path`."""
    torch.set_num_threads(1)
    model, (width, tolerance, _) = mamba(), PRECISIONS[precision]
    ids = torch.randint(model.config.vocab_size, (1, PROMPT))
    weights, expected = sum(x.numel() for x in model.parameters()), model(ids[:, :9]).logits.numpy()
    gained = watch_memory()

    engine, compiling = timed(lambda: rnnc.compile(model, (ids[:, :8],), precision=precision, threads=1))
    _, answering = timed(partial(engine, ids[:, :8]))
    stream, opening = timed(engine.stream)
    stream(ids[:, :8])
    logits = stream(ids[:, 8:9])["logits"].numpy()
    peak, kept = (gained(field) / (4 * weights) for field in ("VmHWM", "VmRSS"))
    if (error := difference([logits], [expected[:, 8:]])) > tolerance:
        raise ValueError(f"the stream in {precision} is off by {error:.1e}")

    times = take_turns({"token": partial(stream, ids[:, :1].numpy()), **reads_of(width * weights)}, scale)
    token, prompt = times.pop("token"), min(timed(partial(engine, ids.numpy()))[1] for _ in range(3))
    products = sum(x.weight.numel() for x in model.modules() if isinstance(x, torch.nn.Linear))
    engine.save(path)
    return {
        "first": duration(compiling + answering),
        "stream": duration(opening),
        "peak": ratio(peak),
        "kept": ratio(kept),
        "prompt": duration(prompt),
        "share": f"{2 * products * PROMPT / prompt / peak_rate(targets.host()):.0%}",
        "token": duration(token),
        "reads": ratio(token / min(times.values())),
    }, 4 * weights


def write_gguf(model: torch.nn.Module, path: Path, kind: str) -> None:
    """The same weights, under llama.cpp's names. Its benchmark needs no vocabulary."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "mamba")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(1 << 20)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_inner_size(config.intermediate_size)
    writer.add_ssm_state_size(config.state_size)
    writer.add_ssm_time_step_rank(config.time_step_rank)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MAMBA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = (-parameter.exp() if name.endswith("A_log") else parameter).squeeze().numpy()
        is_large = array.ndim == 2 and array.shape[1] >= config.hidden_size
        stored = gguf.GGMLQuantizationType[kind if is_large else "F32"]
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def theirs(model: torch.nn.Module, kind: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder, "mamba.gguf"), kind)
        options = f"--threads 1 --n-prompt {PROMPT} --n-gen {TOKENS} --repetitions 2 --output json".split()
        prompt, tokens = json.loads(subprocess.check_output(["llama-bench", "--model", path, *options]))
    prompting, generating = (min(run["samples_ns"]) / 1e9 for run in (prompt, tokens))
    return {"prompt": duration(prompting), "token": duration(generating / TOKENS)}


def figures(scale: float) -> str:
    if find_spec("transformers") is None:
        print("Mamba is left out: install transformers", file=sys.stderr)
        return ""
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    columns = {}
    for precision in PRECISIONS:
        with tempfile.TemporaryDirectory() as folder:
            column, size = in_fresh_process(ours, precision, scale, path := Path(folder, "mamba.rnnc"))
            (cold, peak), (warm, _) = (in_fresh_process(from_file, path) for _ in range(2))
        loading = {"cold": duration(cold), "warm": duration(warm), "loading": ratio(peak / size)}
        columns[f"rnnc {precision}"] = column | loading
    columns["rnnc float32"]["step"] = duration(in_fresh_process(step_form))
    if shutil.which("llama-bench") and find_spec("gguf"):
        model = mamba()
        columns |= {f"llama.cpp {kind}": theirs(model, kind) for *_, kind in PRECISIONS.values()}
    else:
        print("llama.cpp is left out: put llama-bench on the path, and install gguf", file=sys.stderr)
    rows = [[label, *(column.get(key, "-") for column in columns.values())] for key, label in ROWS.items()]
    return table(["Mamba-130M", *columns], rows)


TABLES = {"mamba": figures}
