"""Finds what to offload, and reads each partition back as a Workload."""

from .partitioner import partition
from .partitions import partitions, read_workload
from .report import explain, num_cutlass_partitions

__all__ = ["explain", "num_cutlass_partitions", "partition", "partitions", "read_workload"]
