"""Finds what to offload, and reads each region or partition as a Workload."""

from .partitioner import partition
from .sweeping import sweep
