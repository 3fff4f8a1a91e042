"""A helper that runs axisq's planning stage, which needs no calibration images."""

from camoquant.frontend.capture.capture import capture_graph
from camoquant.frontend.models import load_model
from camoquant.quantization.methods.axisq.config import AxisqConfig
from camoquant.quantization.methods.axisq.quantization_points import plan_quantization_points
from camoquant.quantization.quantization_points import prepare_graph_for_quantization


def plan_axisq_model(module, size, **options):
    """Capture `module` and plan its axisq quantization points.

    Args:
        module: The float `nn.Module`.
        size: The input size in pixels, as one integer or (height, width).
        **options: Fields of `AxisqConfig`.

    Returns:
        The `Graph`, the model's `Processing`, the distinct blocks in order, and the quantization points.
    """
    model = load_model(module, size=size)
    graph = capture_graph(model)
    prepare_graph_for_quantization(graph)
    points, *_ = plan_quantization_points(graph, AxisqConfig(**options))
    return graph, model.processing, list(dict.fromkeys(point.block for point in points)), points
