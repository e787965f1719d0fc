"""LLVM's optimiser and back ends, through llvmlite."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@cache
def gpu_machine(triple: str, processor: str, features: str = "") -> Any:
    if processor.startswith(("gfx11", "gfx12")):
        # LLVM 22 has miscompiles where it uses the halves of registers, as it does on gfx11 by
        # default. No check of the IR could see them.
        features = ",".join(filter(None, (features, "-real-true16")))
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=3, reloc="pic", codemodel="small")


def host_machine() -> Any:
    """A new one each time, because a JIT engine takes it for its own."""
    processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(
        processor, features, opt=1, jit=True
    )


def optimise(source: str, target: Any, level: int = 2) -> Any:
    """A verified, optimised module. Loops are left as the strategy shaped them."""
    header = f'target datalayout = "{target.target_data}"\ntarget triple = "{target.triple}"\n'
    # In the global context: the garbage collector may free one of our own before its module.
    module = llvm.parse_assembly(header + source)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return module


def assembly_of(llvm_ir: str, processor: str) -> str:
    """Of a module that has been optimised already."""
    module = llvm.parse_assembly(llvm_ir)
    return str(gpu_machine(module.triple, processor).emit_assembly(module))
