"""Offline GEMM tuning: `record` a run, `tune_gemm_in_file` later, `apply` the winners."""

from pinlane.compute.tunable.workflow import TunedGemm, apply, record, tune_gemm_in_file

__all__ = ["TunedGemm", "apply", "record", "tune_gemm_in_file"]
