"""Selection of the layers to quantize and their bit widths, from the config's layer patterns."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from camoquant._utils.errors import ModelError, SettingError
from camoquant._utils.records import Record
from camoquant.ir.analysis.find_layers import find_layers
from camoquant.ir.analysis.mac_count import count_macs
from camoquant.ir.graph import Graph
from camoquant.ir.layers import Layer
from camoquant.quantization.config import FLOAT_PRECISION, STEM_BIT_WIDTH, BitWidths, MethodConfig


class QuantizationCoverage(Record):
    """The quantized fraction of a model's computation, and the layers that are not quantized."""

    multiply_accumulates: int
    """The total per image over all convolutions and matrix multiplications."""
    low_bit_share: float
    """The fraction of `multiply_accumulates` in quantized layers."""
    left_in_float: dict[str, str]
    """Maps the name of each unquantized layer to the reason."""

    def __str__(self) -> str:
        summary = (
            f"  In low bits: {self.low_bit_share:.1%} of {self.multiply_accumulates / 1e9:.3g} G multiply-accumulates"
        )
        return "\n".join([summary, *format_layers_by_reason("Left in float", self.left_in_float)])


def format_layers_by_reason(heading: str, reasons: Mapping[str, str]) -> Iterator[str]:
    """Yield one line, prefixed with `heading`, per distinct reason in `reasons` (layer name to reason)."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    for reason, (first_name, *remaining_names) in names_by_reason.items():
        yield f"  {heading}: {first_name}{f' and {len(remaining_names)} more' if remaining_names else ''} ({reason})"


def matches_layer_pattern(name: str, pattern: str) -> bool:
    """Return whether the layer `name` matches the glob `pattern`.

    A pattern that matches a module also matches its nested layers and every repeated call (the `#` suffix).
    """
    return any(fnmatchcase(name, pattern + suffix) for suffix in ("", ".*", "#*"))


def validate_layer_patterns(option_name: str, patterns: Iterable[str], layer_names: Collection[str]) -> None:
    """Check that every pattern matches at least one layer.

    Args:
        option_name: The option that supplied `patterns`, for the error message.
        patterns: Glob patterns, as `matches_layer_pattern` accepts them.
        layer_names: The names to match against. Must not be empty.

    Raises:
        SettingError: If a pattern matches no layer.
    """
    for pattern in patterns:
        if not any(matches_layer_pattern(name, pattern) for name in layer_names):
            example_name = list(layer_names)[len(layer_names) // 2]
            raise SettingError(
                f"{option_name}: {pattern} matches no quantized layer. An example layer name is {example_name}."
            )


def select_bit_widths(graph: Graph, config: MethodConfig) -> tuple[dict[Layer, BitWidths], QuantizationCoverage]:
    """Return the bit widths that `config` assigns to the layers of `graph`, in forward order, and the coverage."""
    layers, float_reasons = find_layers(graph)
    if not layers:
        raise ModelError("The model has no Linear layer or dense 2-D convolution to quantize.")
    quantized_patterns = [pattern for pattern, precision in config.layers.items() if precision != FLOAT_PRECISION]
    validate_layer_patterns("layers", quantized_patterns, [layer.name for layer in layers])
    validate_layer_patterns("layers", config.layers, [*(layer.name for layer in layers), *float_reasons])
    bit_widths = {}
    for layer in layers:
        pattern = _find_last_pattern(config, layer.name)
        precision = config.bits if pattern is None else config.layers[pattern]
        if precision == FLOAT_PRECISION:
            float_reasons[layer.name] = f"requested by {pattern}"
        else:
            requested = BitWidths.parse_string(precision)
            bit_widths[layer] = requested._replace(activation_bits=STEM_BIT_WIDTH) if layer.is_stem else requested
    if not bit_widths:
        raise SettingError("layers: the patterns set every layer to float, so there is nothing to quantize.")
    return bit_widths, compute_coverage(graph, bit_widths, float_reasons)


def is_layer_quantized(config: MethodConfig, layer_name: str) -> bool:
    """Return False if the layer patterns of `config` set the quantizable layer `layer_name` to float."""
    pattern = _find_last_pattern(config, layer_name)
    return pattern is None or config.layers[pattern] != FLOAT_PRECISION


def _find_last_pattern(config: MethodConfig, layer_name: str) -> str | None:
    return next((pattern for pattern in reversed(config.layers) if matches_layer_pattern(layer_name, pattern)), None)


def compute_coverage(graph: Graph, layers: Iterable[Layer], float_reasons: dict[str, str]) -> QuantizationCoverage:
    """Return the coverage of the float `graph` if `layers` are quantized. `float_reasons` lists the other layers."""
    mac_counts = count_macs(graph)
    total_mac_count = sum(mac_counts.values())
    quantized_fraction = sum(mac_counts[layer.node] for layer in layers) / total_mac_count
    return QuantizationCoverage(
        multiply_accumulates=total_mac_count, low_bit_share=quantized_fraction, left_in_float=float_reasons
    )
