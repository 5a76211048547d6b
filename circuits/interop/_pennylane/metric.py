"""`device.metric_tensor`: the metric over a circuit's angles, taken to the QNode's arguments."""

import autograd
import jax
import numpy as np
import pennylane as qml
from pennylane.typing import TensorLike

from ..._gates.circuit import Circuit
from ..._matrices import geometric_tensor
from .frameworks import as_known, is_trained, stack
from .lowering import Lowering


def metric_tensor(
    qnode: qml.QNode, double: bool, *args: TensorLike, **kwargs: object
) -> TensorLike:
    places = [
        i for i, arg in enumerate(args) if isinstance(arg, qml.numpy.tensor) and arg.requires_grad
    ]
    if not places:
        raise TypeError(
            "metric_tensor found no argument to differentiate. Pass qml.numpy arrays, or under "
            "JAX call qc.geometric_tensor on a function that uses interop.from_pennylane."
        )
    lowering = Lowering(())

    def angles_of(trained: dict[int, TensorLike]) -> TensorLike:
        given = [trained[i] if i in places else arg for i, arg in enumerate(args)]
        tape = qml.workflow.construct_tape(qnode, level="device")(*given, **kwargs)
        with qml.QueuingManager.stop_recording():
            for op in tape.operations:
                lowering.add(op)
        if tape.batch_size is not None or any(map(is_trained, lowering.arrays)):
            raise ValueError(
                "metric_tensor takes one circuit, in which only angles are trained, but this has "
                "a batch, or trains a matrix or a state. Use qml.metric_tensor."
            )
        return stack(lowering.angles)

    pull_back, angles = autograd.make_vjp(angles_of)(
        {i: np.asarray(args[i], float) for i in places}
    )
    rows = [pull_back(row) for row in np.eye(len(angles))]
    with jax.enable_x64(double):
        template = lowering.template()
        if template.start:
            raise ValueError("metric_tensor is that of a pure state. Leave out QubitDensityMatrix.")
        circuit = Circuit(template.num_wires, template.gate(list(map(as_known, lowering.arrays))))
        metric = np.asarray(geometric_tensor(circuit)).real
    jacobians = [
        np.reshape([row[i] for row in rows], (len(rows), *np.shape(args[i]))) for i in places
    ]
    blocks = tuple(np.tensordot(own, np.tensordot(metric, own, 1), (0, 0)) for own in jacobians)
    return blocks[0] if len(blocks) == 1 else blocks
