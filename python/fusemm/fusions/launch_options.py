"""cuDNN frontend's options for how a kernel overlaps with others. Some are hints, and the rest must be refused."""

from ..program.call import Call

_HINTS = ("use_pdl", "launch_pdl_dependents_at_entry", "producer_is_pdl_primary", "atomic_counter_claim")
_PDL_MODES = ("wait_at_start", "wait_then_trigger", "trigger_then_wait_at_exit")
# Each one's default. With any other value, a second kernel delivers inputs or takes results while the GEMM runs.
_STREAMING = {
    "streaming_signal": None,
    "streaming_signal_capacity": None,
    "streaming_signal_rows": 0,
    "streaming_signal_workspace": None,
    "streaming_output_notify": None,
    "device_layout": False,
}


def check_launch_options(call: Call) -> None:
    """The hints never change a result. Ignoring any of the others would be a race."""
    for name in _HINTS:
        call.flag(name)
    call.choice("pdl_mode", _PDL_MODES, "wait_at_start")
    for name, default in _STREAMING.items():
        if call.get(name, default) != default:
            reason = "fusemm's kernels start once their inputs are complete, and signal nothing while they run"
            call.fail(name, f"must be {default}: {reason}", NotImplementedError)
