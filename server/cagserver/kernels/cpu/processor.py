"""What this processor offers, and from LLVM instructions to a call on all its threads."""

import ctypes
import platform
import sys
from dataclasses import dataclass

import torch
from llvmlite import binding

from cagserver.kernels.cpu.language import INT, VOID, WORD, Code, Value

ENTRY = "kernel"


@dataclass(frozen=True)
class Processor:
    name: str
    features: str
    lanes: int
    """The 32-bit words in a register."""
    registers: int
    has_amx: bool = False
    has_vnni: bool = False
    """It multiplies bytes, four to a word."""

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "Processor | None":
        """None where torch's own operations are the only way."""
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return None
        try:
            binding.check_jit_execution()
        except OSError:
            return None
        has = binding.get_host_cpu_features()
        pairs = dtype == torch.bfloat16 and has["avx512bf16"]
        singles = dtype == torch.float32 and has["avx2"] and has["fma"]
        if not ((pairs or singles) and hasattr(_openmp(), "GOMP_parallel")):
            return None
        wide = has["avx512f"] and has["avx512bw"]
        return cls(
            binding.get_host_cpu_name(),
            has.flatten(),
            *((16, 32) if wide else (8, 16)),
            has_amx=has["amx-bf16"],
            has_vnni=has["avx512vnni" if wide else "avxvnni"],
        )


class Team:
    """The threads that run a kernel, as one of them sees it. They are torch's own."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self.member, self._size = (
            Value(code, code.builder.zext(code.call(name, WORD).raw, INT))
            for name in ("omp_get_thread_num", "omp_get_num_threads")
        )

    def share(self, count: Value | int) -> tuple[Value, Value]:
        """The bounds of this thread's part."""
        return self.member * count // self._size, (self.member + 1) * count // self._size

    def meet(self) -> None:
        self._code.call("GOMP_barrier", VOID)


class Kernel:
    def __init__(self, code: Code, processor: Processor) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        openmp = _openmp()
        for function in code.module.functions:
            if function.name.startswith(("omp_", "GOMP_")):
                binding.add_symbol(function.name, _address(getattr(openmp, function.name)))
        machine = binding.Target.from_default_triple().create_target_machine(
            processor.name, processor.features, opt=2, jit=True
        )
        module = binding.parse_assembly(str(code.module))
        module.verify()
        # The code is already unrolled and in vectors. A whole pipeline would only take longer.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._entry = self._engine.get_function_address(ENTRY)
        self._parallel = openmp.GOMP_parallel
        self._parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self._parallel.restype = None

    def __call__(self, argument: int, threads: int) -> None:
        """Python's other threads run meanwhile."""
        self._parallel(self._entry, argument, threads, 0)


def _openmp() -> ctypes.CDLL:
    """A second set of threads would fight torch's for the cores, so its runtime is looked up."""
    preloaded = ctypes.CDLL(None)  # vLLM puts Intel's in the place of the one that torch brings
    return preloaded if hasattr(preloaded, "GOMP_parallel") else ctypes.CDLL(torch._C.__file__)


def _address(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
