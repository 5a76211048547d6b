"""The PennyLane device `adjoint.qubit`: what it accepts, and how it is differentiated."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import SupportsIndex

import jax
import numpy as np
import pennylane as qml
from jax.typing import DTypeLike
from pennylane.devices import ExecutionConfig, preprocess
from pennylane.devices.modifiers import simulator_tracking, single_tape_support
from pennylane.exceptions import DeviceError
from pennylane.math import Interface
from pennylane.measurements import MeasurementProcess
from pennylane.tape import QuantumScript
from pennylane.typing import Result, ResultBatch, TensorLike

from . import tape_derivatives as derivatives
from .hadamard_tests import split_generators
from .lowering import SAME_GATES, can_lower, is_noise
from .metric import metric_tensor
from .seeds import Seed, Seeds
from .simulation import SHADOWS, Simulation

_ADJOINT_METHODS = "best", "adjoint", "backprop", "device"
_JAX = Interface.JAX, Interface.JAX_JIT
_GATE_NAMES = {kind.__name__ for kind in SAME_GATES} | {"QubitUnitary", "MultiControlledX"}


@qml.transform
def _expand_batch_of_shots(
    tape: QuantumScript,
) -> tuple[Sequence[QuantumScript], Callable[[ResultBatch], Result]]:
    if tape.shots:
        return qml.transforms.broadcast_expand(tape)
    return [tape], preprocess.null_postprocessing


@qml.transform
@qml.QueuingManager.stop_recording()
def _evolutions_as_exponentials(
    tape: QuantumScript,
) -> tuple[Sequence[QuantumScript], Callable[[ResultBatch], Result]]:
    """PennyLane fails to convert `evolve` to NumPy if its generator has coefficients."""
    fails = [type(op) is qml.ops.Evolution and bool(op.base.data) for op in tape.operations]
    if any(fails):
        pairs = zip(tape.operations, fails, strict=True)
        tape = tape.copy(
            operations=[qml.ops.Exp(op.base, op.coeff) if bad else op for op, bad in pairs]
        )
    return [tape], preprocess.null_postprocessing


@qml.transform
def _defer_for_a_statevector(
    tape: QuantumScript,
) -> tuple[Sequence[QuantumScript], Callable[[ResultBatch], Result]]:
    """As on default.qubit, `qml.state()` includes the wires that record any measurements."""
    wants_state = any(type(one) is qml.measurements.StateMP for one in tape.measurements)
    postselects = any(getattr(op, "postselect", None) is not None for op in tape.operations)
    if wants_state and not postselects and not any(map(is_noise, tape.operations)):
        return qml.defer_measurements(tape)
    return [tape], preprocess.null_postprocessing


def _can_sample(measurement: MeasurementProcess) -> bool:
    return isinstance(measurement, (qml.measurements.SampleMeasurement, *SHADOWS))


@simulator_tracking
@single_tape_support
class AdjointQubit(qml.devices.Device):
    """A simulator of pure and mixed states, whose gradients come from one reverse sweep.

    `seed` is an integer, a NumPy generator or a JAX key; by default it is drawn from NumPy's
    global generator. `c_dtype` is `complex128` or `complex64`.
    """

    _key: jax.Array | None = None  # which version 0.2.0's pickles lack

    def __init__(
        self,
        wires: int | Iterable[Hashable] | None = None,
        shots: int | Sequence[int] | None = None,
        *,
        seed: Seed = "global",
        c_dtype: DTypeLike = np.complex128,
    ) -> None:
        super().__init__(wires=wires, shots=shots)
        if np.dtype(c_dtype) not in (np.complex64, np.complex128):
            raise ValueError(f"Got c_dtype={c_dtype!r}. Give np.complex128 or np.complex64.")
        self._rng, self._key = Seeds.of(seed)
        self._double = np.dtype(c_dtype) == np.complex128

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """By its name in PennyLane, since this class has no public path."""
        if type(self) is not AdjointQubit:
            return super().__reduce_ex__(protocol)
        return functools.partial(qml.device, self.name, seed=0), (), vars(self)

    @property
    def name(self) -> str:
        return "adjoint.qubit"

    def metric_tensor(self, qnode: qml.QNode) -> Callable[..., TensorLike]:
        """As `qml.metric_tensor(qnode)`, with no approximation and no spare wire, from one batch of
        tangents. It serves as the `metric_tensor_fn` of `qml.QNGOptimizer`."""
        return functools.partial(metric_tensor, qnode, self._double)

    def supports_derivatives(
        self, execution_config: ExecutionConfig | None = None, circuit: QuantumScript | None = None
    ) -> bool:
        if execution_config is None:
            return True
        has_shots = circuit is not None and circuit.shots
        return execution_config.gradient_method in _ADJOINT_METHODS and not has_shots

    supports_vjp = supports_jvp = supports_derivatives

    def setup_execution_config(
        self, config: ExecutionConfig | None = None, circuit: QuantumScript | None = None
    ) -> ExecutionConfig:
        config = config or ExecutionConfig()
        if config.mcm_config.mcm_method not in (None, "deferred"):
            raise DeviceError(
                f"mcm_method={config.mcm_config.mcm_method!r} is not supported on {self.name}. "
                "Leave it out: the device follows every outcome exactly."
            )
        if config.mcm_config.postselect_mode == "hw-like":
            raise DeviceError(
                f"postselect_mode='hw-like' is not supported on {self.name}, which discards no "
                "shots. Use 'fill-shots'."
            )
        # JAX's values come as they are: PennyLane would call back to the host from under jit.
        changes: dict[str, str | bool] = {"convert_to_numpy": config.interface not in _JAX}
        if (method := config.gradient_method) in _ADJOINT_METHODS:
            method = "adjoint" if method == "best" else method
            # To PennyLane, "backprop" means that the device puts its own step in the framework's
            # graph. Ours is the adjoint sweep, which then needs no second forward run, takes a
            # batch whole, and has second derivatives.
            own_step = config.interface in (Interface.AUTOGRAD, Interface.TORCH)
            if config.interface in _JAX or (own_step and method != "device"):
                method = "backprop"
            changes |= {"gradient_method": method, "use_device_gradient": True}
            if config.use_device_jacobian_product is None:
                changes["use_device_jacobian_product"] = True
            if config.grad_on_execution is None:
                changes["grad_on_execution"] = False
        return dataclasses.replace(config, **changes)

    def preprocess_transforms(
        self, execution_config: ExecutionConfig | None = None
    ) -> qml.CompilePipeline:
        config = execution_config or ExecutionConfig()
        program = qml.CompilePipeline()
        program.add_transform(split_generators)
        program.add_transform(_defer_for_a_statevector)
        program.add_transform(
            preprocess.decompose,
            stopping_condition=can_lower,
            device_wires=self.wires,
            target_gates=_GATE_NAMES,
            name=self.name,
        )
        program.add_transform(
            preprocess.device_resolve_dynamic_wires, wires=self.wires, allow_resets=False
        )
        program.add_transform(preprocess.validate_device_wires, self.wires, name=self.name)
        program.add_transform(
            preprocess.validate_measurements, sample_measurements=_can_sample, name=self.name
        )
        program.add_transform(_expand_batch_of_shots)
        if config.convert_to_numpy and not config.use_device_gradient:
            program.add_transform(_evolutions_as_exponentials)
        if config.gradient_method == "device":
            program.add_transform(qml.transforms.broadcast_expand)
        if config.gradient_method in ("adjoint", "backprop", "device"):
            program.add_transform(preprocess.no_sampling, name=f"adjoint gradients on {self.name}")
        return program

    def _run(self, tape: QuantumScript, interface: Interface | None = None) -> Result:
        framework = qml.math.get_interface(*tape.get_parameters(trainable_only=False))
        if interface in _JAX:
            framework = "jax"
        elif interface is Interface.TORCH:
            framework = "torch"
        return Simulation(tape, framework, self._double, Seeds(self._rng, self._key)).results()

    def execute(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> ResultBatch:
        config = execution_config or ExecutionConfig()
        in_graph = config.gradient_method == "backprop" or not config.convert_to_numpy
        return tuple(self._run(tape, config.interface if in_graph else None) for tape in circuits)

    def execute_and_compute_derivatives(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> tuple[ResultBatch, ResultBatch]:
        return _unzipped([derivatives.jacobian(self._run, tape) for tape in circuits])

    def compute_derivatives(
        self, circuits: Sequence[QuantumScript], execution_config: ExecutionConfig | None = None
    ) -> ResultBatch:
        return tuple(derivatives.jacobian(self._run, tape)[1] for tape in circuits)

    def execute_and_compute_vjp(
        self,
        circuits: Sequence[QuantumScript],
        cotangents: Sequence[TensorLike],
        execution_config: ExecutionConfig | None = None,
    ) -> tuple[ResultBatch, ResultBatch]:
        pairs = zip(circuits, cotangents, strict=True)
        return _unzipped([derivatives.vjp(self._run, *pair) for pair in pairs])

    def compute_vjp(
        self,
        circuits: Sequence[QuantumScript],
        cotangents: Sequence[TensorLike],
        execution_config: ExecutionConfig | None = None,
    ) -> ResultBatch:
        pairs = zip(circuits, cotangents, strict=True)
        return tuple(derivatives.vjp(self._run, *pair)[1] for pair in pairs)

    def execute_and_compute_jvp(
        self,
        circuits: Sequence[QuantumScript],
        tangents: Sequence[TensorLike],
        execution_config: ExecutionConfig | None = None,
    ) -> tuple[ResultBatch, ResultBatch]:
        pairs = zip(circuits, tangents, strict=True)
        return _unzipped([derivatives.jvp(self._run, *pair) for pair in pairs])

    def compute_jvp(
        self,
        circuits: Sequence[QuantumScript],
        tangents: Sequence[TensorLike],
        execution_config: ExecutionConfig | None = None,
    ) -> ResultBatch:
        pairs = zip(circuits, tangents, strict=True)
        return tuple(derivatives.jvp(self._run, *pair)[1] for pair in pairs)


def _unzipped(pairs: Sequence[tuple[Result, Result]]) -> tuple[ResultBatch, ResultBatch]:
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
