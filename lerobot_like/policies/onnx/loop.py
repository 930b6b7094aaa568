"""Turning one traced denoising step into an ONNX Loop, so that a graph's size does not grow with the steps."""

import numpy as np
import onnx_ir as ir

from lerobot_like.utils.observations import NOISE

# The ends of the open loop. The traced graph gives FIRST_SAMPLE, takes one step from SAMPLE to NEXT_SAMPLE, and makes
# the actions from DENOISED.
SAMPLE, STEP_INDEX, DENOISED = INPUTS = "denoising.sample", "denoising.step", "denoising.result"
FIRST_SAMPLE, NEXT_SAMPLE = OUTPUTS = "denoising.first_sample", "denoising.next_sample"


def close_loop(graph: ir.Graph, n_steps: int) -> None:
    """Move what depends on the sample or on the step into a Loop's body. The rest, such as encoders, runs once."""
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    sample, index, denoised, first_sample, next_sample = (values[name] for name in (*INPUTS, *OUTPUTS))
    for node in *sample.consumers(), *denoised.consumers():
        if node.op_type == "Shape":  # Any part of the graph may read the batch size from here.
            node.replace_input_with(0, values[NOISE])
    steps, after = _dependents(graph, sample, index), _dependents(graph, denoised)
    for name in INPUTS:
        graph.inputs.remove(values[name])
    for name in OUTPUTS:
        graph.outputs.remove(values[name])
    graph.remove(steps)

    next_sample.shape = sample.shape
    goes_on, still_goes_on = (ir.val(f"denoising.{name}", ir.DataType.BOOL, ()) for name in ("go_on", "still_go_on"))
    nodes = [*steps, ir.node("Identity", [goes_on], outputs=[still_goes_on])]
    body = ir.Graph([index, goes_on, sample], [still_goes_on, next_sample], nodes=nodes, name="denoising_step")

    trip_count = ir.val("denoising.n_steps", const_value=ir.tensor(np.array(n_steps, np.int64)))
    always = ir.val("denoising.always", const_value=ir.tensor(np.array(True)))
    graph.register_initializer(trip_count)
    graph.register_initializer(always)
    loop = ir.node("Loop", [trip_count, always, first_sample], {"body": body}, name="denoising")
    ir.convenience.replace_all_uses_with(denoised, loop.outputs[0])
    graph.remove(after)
    graph.extend([loop, *after])


def _dependents(graph: ir.Graph, *inputs: ir.Value) -> list[ir.Node]:
    """Return, in order, the nodes that depend on `inputs`."""
    reached, nodes = set(inputs), []
    for node in graph:
        if reached.intersection(node.inputs):
            nodes.append(node)
            reached.update(node.outputs)
    return nodes
