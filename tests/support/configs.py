"""The configs of the kernels, in the order of their families and not of their costs."""

from tvm_cutlass_byoc.kernels.families import families_for


def candidates(workload, options):
    """Every config that takes a static workload."""
    return [
        c
        for family in families_for(workload, options)
        for c in family.candidates(workload, options)
    ]
