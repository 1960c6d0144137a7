"""Steps through the shipped vLLM's own layers, builders and metadata, with our plugin loaded.

It runs in vLLM's environment, and prints what it saw in each case as a line of JSON.
"""

import json
import random
import sys
from types import SimpleNamespace

import card
import torch

card.install()

from prometheus_client import REGISTRY  # noqa: E402
from vllm import config as settings  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402
from vllm.v1.kv_cache_layout import KVCacheLayout  # noqa: E402
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata  # noqa: E402
from vllm.v1.worker.utils import AttentionGroup  # noqa: E402

from cagserver.engines.vllm.plugin import reports  # noqa: E402
from cagserver.kernels.gpu import attention as kernels  # noqa: E402

PAGE, PAGES, WINDOW, REQUESTS, ROWS = 16, 160, 512, 8, 16
HEADS, KV_HEADS, SIZE, SLIDING = 2, 1, 32, 40
CPU = torch.device("cpu")


def drawn(*shape):
    """Numbers that fp8 holds exactly, so that no case needs a wider tolerance."""
    return torch.randn(shape).to(torch.float8_e4m3fn).half()


class Runner:
    """As vLLM's, it keeps one block table and one set of lengths, and writes over them."""

    def __init__(self, model, backend, kv_dtype, layout):
        self.config = settings.VllmConfig(
            model_config=settings.ModelConfig(
                model, dtype="float16", max_model_len=WINDOW, skip_tokenizer_init=True
            ),
            cache_config=settings.CacheConfig(block_size=PAGE, cache_dtype=kv_dtype),
            scheduler_config=settings.SchedulerConfig(
                max_model_len=WINDOW,
                is_encoder_decoder=False,
                max_num_seqs=REQUESTS,
                max_num_batched_tokens=ROWS,
            ),
            attention_config=settings.AttentionConfig(backend=backend),
            device_config=settings.DeviceConfig("cpu"),
        )
        self.config.cache_config.kv_cache_layout = layout
        graphs = self.config.compilation_config
        graphs.cudagraph_mode = settings.CUDAGraphMode.FULL_AND_PIECEWISE
        graphs.cudagraph_capture_sizes, graphs.max_cudagraph_capture_size = [8, 16], 16
        self.layers, self.groups = [], []
        with settings.set_current_vllm_config(self.config):
            for window in (None, SLIDING):
                self._add_layer(window, KVCacheLayout[layout].layer_view_order)
        self.table = torch.zeros(REQUESTS, WINDOW // PAGE, dtype=torch.int32)
        self.starts = torch.zeros(REQUESTS + 1, dtype=torch.int32)
        self.lengths = torch.zeros(REQUESTS, dtype=torch.int32)
        self.slots = torch.full((1, ROWS), -1)

    def _add_layer(self, window, order):
        name = f"layers.{len(self.layers)}.attn"
        layer = Attention(
            HEADS, SIZE, SIZE**-0.5, KV_HEADS, cache_config=self.config.cache_config,
            per_layer_sliding_window=window, prefix=name,
        )  # fmt: skip
        spec = layer.get_kv_cache_config(self.config).spec
        cache = torch.empty_permuted((PAGES, KV_HEADS, PAGE, 2 * SIZE), order, dtype=spec.dtype)
        layer.bind_kv_cache(cache.zero_())
        if spec.dtype.itemsize == 1:
            for part, scale in (("q", 1 / 8), ("k", 1 / 16), ("v", 1 / 32)):
                getattr(layer, f"_{part}_scale").fill_(scale)
                setattr(layer, f"_{part}_scale_float", scale)
        self.layers.append(layer)
        self.groups.append(AttentionGroup(layer.get_attn_backend(), [name], spec, 0))
        self.groups[-1].create_metadata_builders(self.config, CPU)

    def prepare(self, batch, requests, rows, *, capture=False):
        """`batch` has each sequence with its new rows. The other sizes may be padded."""
        widths = [width for _, width in batch] + [0] * (requests - len(batch))
        self.starts[1 : requests + 1] = torch.tensor(widths).cumsum(0)
        self.lengths.zero_()
        slots = []
        for index, (sequence, width) in enumerate(batch):
            self.lengths[index] = len(sequence.kv)
            self.table[index, : len(sequence.pages)] = torch.tensor(sequence.pages)
            slots += sequence.slots()[-width:]
        self.slots.fill_(-1)
        if not capture:
            self.slots[0, : len(slots)] = torch.tensor(slots)
        lengths, starts = self.lengths[:requests], self.starts[: requests + 1]
        return build_attn_metadata(
            [self.groups], requests, rows, starts, starts.clone(), max(widths), lengths,
            WINDOW if capture else int(lengths.max()), [self.table[:requests]],
            self.slots[:, :rows], SimpleNamespace(kv_cache_groups=[None]), lengths.clone(),
            for_cudagraph_capture=capture,
        )  # fmt: skip

    def run(self, metadata, query, kv):
        slots = dict.fromkeys(metadata, self.slots[0, : len(query)])
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            return [layer(query, kv[:, 0], kv[:, 1]).view(query.shape) for layer in self.layers]


class Sequence:
    def __init__(self, free, parent=None, shared_pages=0):
        self._free = free
        self.pages = parent.pages[:shared_pages] if parent else []
        self.kv = parent.kv[: shared_pages * PAGE] if parent else torch.empty(0, 2, KV_HEADS, SIZE)

    def extend(self, tokens):
        self.kv = torch.cat([self.kv, drawn(tokens, 2, KV_HEADS, SIZE)])
        while len(self.pages) * PAGE < len(self.kv):
            self.pages.append(self._free.pop())
        return self.kv[-tokens:]

    def slots(self):
        return [self.pages[at // PAGE] * PAGE + at % PAGE for at in range(len(self.kv))]


def error_of_step(runner, batch, graph=None):
    """The largest error of a row in each layer. A graph keeps the metadata of its capture."""
    kv = torch.cat([sequence.extend(width) for sequence, width in batch])
    real = len(kv)
    rows = ROWS if graph else real
    metadata = runner.prepare(batch, REQUESTS if graph else len(batch), rows)
    kv = torch.cat([kv, torch.full((rows - real, *kv.shape[1:]), torch.nan)])
    query = 2 * drawn(rows, HEADS, SIZE)
    errors, parts = [], query[:real].split([width for _, width in batch])
    for layer, served in zip(runner.layers, runner.run(graph or metadata, query, kv), strict=True):
        expected = torch.cat([
            card.attend(part, *sequence.kv.unbind(1), SIZE**-0.5, layer.sliding_window)
            for part, (sequence, _) in zip(parts, batch, strict=True)
        ]).flatten(1)  # fmt: skip
        off = (served[:real].flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)
        errors.append(float(off.max()))
    return errors


def tenants(runner):
    """Two tenants, an older version of the first's corpus, and a request that shares nothing."""
    free = random.Random(0).sample(range(1, PAGES), PAGES - 1)
    first, second, alone = (Sequence(free) for _ in range(3))
    first.extend(24 * PAGE + 3), second.extend(18 * PAGE + 9), alone.extend(70)
    cuts = [(first, 24), (second, 18), (first, 24), (first, 13)]
    others = [Sequence(free, parent, pages) for parent, pages in cuts]
    for sequence, tokens in zip(others, (1, 15, 20, 90), strict=True):
        sequence.extend(tokens)
    sequences = [first, second, alone, *others]
    for sequence in sequences:
        for layer in runner.layers:
            kv, slots = sequence.kv.unbind(1), torch.tensor(sequence.slots())
            layer.impl.do_kv_cache_update(layer, *kv, layer.kv_cache, slots)
    return sequences


def run_case(model, backend, kv_dtype, layout, broken=None):
    keys_read, attend = [], kernels.attend

    def watched(gpu, queries, own, shared, scale, out):
        runs = {(stop, end) for _, _, _, end, stop in shared.runs.entries.tolist() if end}
        keys_read.append(sorted(end for _, end in runs))
        attend(gpu, queries, own, None if broken else shared, scale, out)

    kernels.attend = watched
    runner = Runner(model, backend, kv_dtype, layout)
    dummy = SimpleNamespace(kv=[0, 0], pages=[0], slots=list)
    graph = runner.prepare([(dummy, 2)] * REQUESTS, REQUESTS, ROWS, capture=True)
    everyone, seen = tenants(runner), {}
    steps = {
        "questions": ([(each, 1 + 4 * (at > 4)) for at, each in enumerate(everyone)], None),
        "replay": ([(each, 2) for each in everyone], graph),
        # Fewer and shorter requests, so that the table is full of the last step's pages.
        "stale replay": ([(everyone[at], 2) for at in (2, 4, 6, 1)], graph),
        "alone": ([(everyone[0], 3)], None),
    }
    for name, (batch, captured) in steps.items():
        keys_read.clear()
        seen[name] = {"errors": error_of_step(runner, batch, captured), "shared": list(keys_read)}
    kernels.attend = attend
    [family] = (each for each in REGISTRY.collect() if each.name == reports.METRIC)
    return {"steps": seen, "reports": [sample.labels for sample in family.samples]}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float16)
    load_general_plugins()
    with torch.inference_mode():
        results = [run_case(sys.argv[1], *case) for case in json.loads(sys.argv[2])]
    print(json.dumps(results))
