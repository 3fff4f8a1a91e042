"""The list of methods. Their options, recipe keys and keywords are derived from it."""

from camoquant.quantization.config import MethodConfig
from camoquant.quantization.methods.auto.config import AutoConfig
from camoquant.quantization.methods.axisq.config import AxisqConfig
from camoquant.quantization.methods.rtn.config import RtnConfig
from camoquant.quantization.methods.tdq.config import TdqConfig

METHOD_CONFIGS: dict[str, type[MethodConfig]] = {
    config_type.name: config_type for config_type in (AutoConfig, TdqConfig, AxisqConfig, RtnConfig)
}
"""Append new methods, because the order determines the field order of `Recipe`, which `deploy` hashes."""

DEFAULT_METHOD = AutoConfig.name
