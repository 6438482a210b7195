"""Print which features a processor has: `python probe.py TRIPLE CPU FEATURES CANDIDATE...`.

This runs as a child process, since LLVM answers a bad name by aborting or by a warning on stderr. LLVM has no call
that lists a processor's features, but its inliner takes only callees whose features the caller has too.
"""

import sys

import llvmlite.binding as llvm


def main(triple: str, cpu: str, features: str, *candidates: str) -> None:
    llvm.initialize_all_targets()
    target = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    callees = "".join(
        f'define void @"needs {name}"(ptr %p) "target-cpu"="{cpu}" "target-features"="{features},+{name}" {{\n'
        "store volatile i8 0, ptr %p\nret void\n}\n"
        for name in candidates
    )
    calls = "".join(f'call void @"needs {name}"(ptr %p)\n' for name in candidates)
    module = llvm.parse_assembly(
        f'target triple = "{triple}"\n{callees}define void @caller(ptr %p) {{\n{calls}ret void}}'
    )
    builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2))
    builder.getModulePassManager().run(module, builder)
    left = str(module.get_function("caller"))
    print(*(name for name in candidates if f'"needs {name}"' not in left))


if __name__ == "__main__":
    main(*sys.argv[1:])
