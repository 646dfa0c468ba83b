"""Turning a partitioned program into MLIR. `entry` has the lowering rule of every mark."""
