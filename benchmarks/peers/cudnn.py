"""cuDNN frontend's grouped GEMM for Hopper, from its release 1.35."""

from unittest.mock import patch

ROW_MULTIPLE = 256  # Of every group.
SCHEDULES = ("cooperative", "pingpong")  # Each has its own tile. Left to itself, it picks one by a rule of thumb.


def grouped_gemm(schedule: str, *arguments, **options):
    """The arguments are those of its wrapper."""
    from cudnn import grouped_gemm_wrapper_sm90
    from cudnn.gemm.cutedsl.grouped.unfused import moe_grouped_gemm_sm90

    with patch.object(moe_grouped_gemm_sm90, "_SCHEDULE_OVERRIDE", schedule):
        return grouped_gemm_wrapper_sm90(*arguments, **options)
