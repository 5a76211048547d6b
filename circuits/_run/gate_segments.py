"""Cuts a circuit's gates into segments: runs of gates, pulses, and loops over rounds of those."""

import dataclasses

import jax

from adjoint._engine.combinators import Chain
from adjoint._engine.segment import Segment

from .._base.checks import Fault
from .._gates.gate import Gate
from .._plan.blocks import blocks_of
from .._plan.shards import shard_blocks, usual_device_bits
from .._state.mixed_register import MixedRegister
from .._state.register import Register
from .._state.sharded_register import ShardedRegister
from .exchange import Exchange
from .gate_run import GateRun, PaddedBlocks
from .lindblad import mixed_pulse
from .noisy_numbers import noisy_run
from .noisy_run import slots_for
from .repeated import as_repeated, stretches


def gate_segments(
    register: Register,
    gates: Gate,
    state_like: jax.ShapeDtypeStruct,
    from_zero: bool,
    padded: PaddedBlocks | None = None,
) -> tuple[list[Segment], list[Fault]]:
    """And the checks on their matrices and pulses. `padded` replaces the gates' own blocks."""
    operations, segments, faults = gates._operations, list[Segment](), list[Fault]()

    def add_run(start: int, end: int) -> None:
        before = operations[:start]
        own = operations if end - start == len(operations) else operations[start:end]
        angle, matrix = (
            sum(len(op.type.angles) for op in before),
            sum(op.matrix_size for op in before),
        )
        is_first = from_zero and not segments
        if isinstance(register, MixedRegister):
            noisy, checks = noisy_run(
                register, gates, own, (start, angle, matrix), state_like.dtype, is_first
            )
            segments.append(noisy)
            faults.extend(checks)
            return
        blocks = padded or blocks_of(len(register.wires), own, start)
        settings = blocks, state_like.dtype, register.backend, is_first
        run = GateRun(gates._angles, gates._matrices, angle, matrix, *settings)
        faults.extend(jax.lax.stop_gradient(run).faults())
        segments.extend(
            _over_devices(register, run) if isinstance(register, ShardedRegister) else [run]
        )

    def one_round(own: Gate, _: None) -> tuple[Segment, list[Fault]]:
        found, checks = gate_segments(register, own, state_like, from_zero=False)
        return Chain(tuple(found)), checks

    done = 0
    segment: Segment
    for start, period, rounds in stretches(gates) if gates._payloads else ():
        if start > done or (from_zero and not segments):
            add_run(done, start)
        if rounds > 1:
            kept = checkpoints_for(rounds, register, state_like)
            segment, checks = as_repeated(gates, start, period, rounds).scan(one_round, None, kept)
        else:
            pulse = gates._payloads[sum(op.type.has_payload for op in operations[:start])]
            if isinstance(register, MixedRegister):
                segment, checks = mixed_pulse(pulse, operations[start], register, state_like)
            else:
                segment, checks = pulse.segment(operations[start], register, state_like)
        segments.append(segment)
        faults.extend(checks)
        done = start + period * rounds
    if done < len(operations) or not segments:
        add_run(done, len(operations))
    return segments, faults


def checkpoints_for(
    rounds: int, register: Register, state_like: jax.ShapeDtypeStruct
) -> int | None:
    """A loop on a pure state needs none, since its rounds are undone."""
    if isinstance(register, MixedRegister):
        return slots_for(rounds, register, state_like.dtype)
    return None


def _over_devices(register: ShardedRegister, run: GateRun) -> list[Segment]:
    """A run of gates as runs on each shard, with exchanges between them."""
    qubits, devices = len(register.wires), register.devices
    runs = shard_blocks(run.blocks, devices)
    device_bits = runs[0][0] if run.from_zero else usual_device_bits(qubits, devices.bits)
    segments: list[Segment] = []
    for following, blocks in runs:
        if following != device_bits:
            segments.append(Exchange(device_bits, device_bits := following, qubits, devices))
        segments.append(dataclasses.replace(run, blocks=blocks, from_zero=False))
    return segments
