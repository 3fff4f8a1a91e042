"""The config of `rtn`, which has only the options that all methods share."""

from camoquant.quantization.config import MethodConfig


class RtnConfig(MethodConfig):
    """Round-to-nearest weights on a min-max grid, and one static activation scale per layer."""

    name = "rtn"
    summary = "the round-to-nearest baseline"
    handler = "camoquant.quantization.methods.rtn.calibrate:calibrate_rtn"

    @property
    def may_collapse(self) -> bool:
        """Always true, because a baseline must be measurable at any bit width."""
        return True
