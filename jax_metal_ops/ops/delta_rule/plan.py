"""The launches of the gated delta rule. shaders/recurrence/delta_rule.h has the mathematics.

With no `beta` they are those of gated linear attention.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import FRAGMENT, LANES, ceil_div
from jax_metal_ops.ops.delta_rule.segments import GROUP_CHUNKS, Pass, join_segments, split_rows
from jax_metal_ops.ops.documents.plan import find_documents
from jax_metal_ops.ops.launch import dtype_or_float32, gradient_buffers
from jax_metal_ops.runtime.device import Device, TileTable
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader
from jax_metal_ops.runtime.tuning import Tunable

# Calls of up to this many tokens use the recurrent form, unless gradients are wanted.
RECURRENT_LENGTH = 8
_SIMDGROUPS = 4
# How many threadgroups of the recurrent kernel keep memory busy, if their states fit in a core.
_RESIDENT_RECURRENCES = 3
# With scalar gates, the value heads of a key head share their scores before the decays.
_MOST_SHARING_HEADS = 8
# CHUNK_DECAY in shaders/recurrence/chunk.h.
_CHUNK_DECAY_ROW = 24
_DECAYED = ("q_from_start", "k_from_start", "k_to_end")
# The inputs whose gradients need the saved chunk states, and not just the reverse scan.
_NEED_STATES = ("q", "k", "g", "beta")


@dataclass(frozen=True)
class _ChunkSchedule:
    # Whether the scans double-buffer their chunks. This pays only with asynchronous copies.
    overlap: bool
    # How many chunks share a pass over a saved state. Each takes 24 registers per lane.
    sweep: int
    # Threadgroups of these kernels that a core should have registers for, with 16-bit inputs.
    resident_prepares: int = 1
    # With a scalar gate, and with one for each channel.
    resident_gradients: tuple[int, int] = (1, 1)


_SCHEDULES = TileTable(
    simdgroup=_ChunkSchedule(overlap=False, sweep=1),
    nvidia=_ChunkSchedule(overlap=True, sweep=4, resident_prepares=3, resident_gradients=(3, 2)),
)


def tunable_tiling(device: Device, per_channel: bool, itemsize: int) -> Tunable[_ChunkSchedule]:
    def neighbours(schedule: _ChunkSchedule) -> list[_ChunkSchedule]:
        return [replace(schedule, overlap=o, sweep=s) for o in (False, True) for s in (1, 2, 4)]

    name = f"{'delta-rule-kda' if per_channel else 'delta-rule'}, {8 * itemsize}-bit"
    return Tunable(name, _SCHEDULES[device], neighbours)


@dataclass
class _Kernels:
    """One call's inputs and sizes, with a method for each kernel."""

    plan: Plan
    q: jax.Array
    k: jax.Array
    v: jax.Array
    g: jax.Array
    beta: jax.Array | None
    initial_state: jax.Array | None
    segment_ids: jax.Array | None
    scale: float
    l2norm_qk: bool

    def __post_init__(self) -> None:
        batch, self.length, self.heads, self.value_width = self.v.shape
        self.key_heads, self.key_width = self.k.shape[2:]
        sizes = ("length", "heads", "key_heads", "key_width", "value_width")
        self.shape = {name: getattr(self, name) for name in sizes}
        self.all_heads, self.heads_per_key = batch * self.heads, self.heads // self.key_heads
        self.chunks = ceil_div(self.length, FRAGMENT)
        self.chunk_groups = ceil_div(self.chunks, GROUP_CHUNKS)
        self.key_tiles = ceil_div(self.key_width, FRAGMENT)
        self.value_tiles = ceil_div(self.value_width, FRAGMENT)
        self.per_channel = self.g.ndim == 4
        tunable = tunable_tiling(self.plan.target.device, self.per_channel, self.q.dtype.itemsize)
        self.schedule = tunable.choose(self.plan.target.tuned)
        self.state_shape = (batch, self.heads, self.key_width, self.value_width)
        self.state_dtype = dtype_or_float32(self.initial_state)
        self.gate_types = {"Gate": self.g.dtype, "Beta": dtype_or_float32(self.beta)}
        self.is_delta = self.beta is not None
        # The shape of q or k, with a head for each value head.
        self.repeated_shape = (batch, self.length, self.heads, self.key_width)

    def saved_chunks(self) -> tuple[int, ...]:
        return (self.all_heads, self.chunk_groups, GROUP_CHUNKS, self.value_tiles, FRAGMENT**2)

    def saved_states(self, count: int) -> tuple[int, ...]:
        return (self.all_heads, count, self.key_tiles, self.value_tiles, FRAGMENT**2)

    def recurrent(self, out: Buffer) -> Buffer:
        """Returns the final state. A float32 one is updated in place, so decoding copies none."""
        initial = self.initial_state
        in_place = initial is not None and initial.dtype == jnp.float32
        if initial is not None and in_place:
            final_state = self.plan.inout(initial)
        else:
            final_state = self.plan.output(self.state_shape, jnp.float32)
        simdgroups, groups = self._value_groups()
        shader = self._shader(
            "recurrent",
            **self.gate_types,
            State=self.state_dtype,
            VALUES_ALIGNED=self.value_width % 8 == 0,
            SIMDGROUPS=simdgroups,
            IN_PLACE=in_place,
        )
        self.plan.launch(
            shader,
            "delta_rule_recurrent",
            groups=groups,
            threads=simdgroups * LANES,
            flops=7 * self.v.size * self.key_width,
            resident_groups=_RESIDENT_RECURRENCES if self.key_tiles <= 8 else 1,
            v=self.v,
            initial_state=None if in_place else initial,
            has_state=initial is not None,
            out=out,
            final_state=final_state,
            **self._token_arguments(*find_documents(self.plan, self.segment_ids)),
        )
        return final_state

    def prepare(
        self, documents: Buffer | None, extents: Buffer | None, for_backward: bool
    ) -> dict[str, Buffer]:
        """Each chunk's workspace and, with a gate for each channel, its decayed q and k."""
        allocate = self.plan.output if for_backward else self.plan.scratch
        # DeltaLayout::ROWS in the shaders.
        decays, matrices = (self.key_tiles, 2) if self.per_channel else (1, 3)
        rows = _CHUNK_DECAY_ROW + decays + matrices * FRAGMENT * self.is_delta
        workspaces = allocate((self.all_heads, self.chunks, rows, FRAGMENT), jnp.float32)
        prepared: dict[str, Any] = {"workspaces": workspaces}
        if self.per_channel:
            names = _DECAYED if self.is_delta else _DECAYED[::2]
            prepared |= {name: allocate(self.repeated_shape, self.q.dtype) for name in names}
        heads = 1 if self.per_channel else math.gcd(self.heads_per_key, _MOST_SHARING_HEADS)
        self.plan.launch(
            self._shader("prepare", HEADS=heads, **self.gate_types),
            "delta_rule_prepare",
            groups=self.all_heads // heads * self.chunk_groups,
            threads=GROUP_CHUNKS * LANES,
            flops=self._flops((8 if self.per_channel else 2) * self.key_tiles) // heads,
            resident_groups=self.schedule.resident_prepares if self.q.dtype.itemsize == 2 else 1,
            for_backward=for_backward,
            **self._token_arguments(documents, extents),
            **dict.fromkeys(_DECAYED) | prepared,  # type: ignore[arg-type]
        )
        return prepared

    def scan(self, kernel: str, prepared: dict[str, Any], *, saves: bool, **arguments: Any) -> None:
        """Over whole rows or, where they would leave most of the GPU idle, over their segments."""
        simdgroups, groups = self._value_groups()
        segments = split_rows(self.plan.target.device, groups, self.chunks)
        products = 3 * self.key_tiles + 2 if self.is_delta else 2 * self.key_tiles + 1
        turns, heads, keys = segments.count - 1, self.all_heads, self.key_tiles * FRAGMENT
        summaries, maps = (
            self.plan.scratch((heads, turns, self.key_width, width), jnp.float32) if turns else None
            for width in (self.value_width, keys)
        )

        def launch(scan_pass: Pass, groups: int, flops: int) -> None:
            shader = self._shader(
                "scan",
                State=self.state_dtype,
                SIMDGROUPS=simdgroups,
                PAIRED=self.value_width % 2 == 0,
                PACKED=self.segment_ids is not None,
                OVERLAP=self.schedule.overlap,
                SAVES=saves,
                PASS=scan_pass.value,
            )
            self.plan.launch(
                shader,
                kernel,
                groups=groups,
                threads=simdgroups * LANES,
                flops=flops,
                shape=self.shape,
                segments=segments._asdict(),
                summaries=summaries,
                maps=maps,
                **self._operands(prepared),
                **arguments,
            )

        final = self._flops(products * self.value_tiles) // segments.count
        if not (summaries and maps):
            launch(Pass.WHOLE_ROW, groups, final)
            return
        both = groups + heads * ceil_div(self.key_tiles, simdgroups)
        summary = self._flops((products - self.key_tiles) * (self.value_tiles + self.key_tiles))
        launch(Pass.FIRST, both * turns, final + summary * (turns - 1) // segments.count)
        join_segments(self.plan, summaries, maps)
        launch(Pass.SECOND, groups * turns, final * turns)

    def gradients(self, saved: dict[str, Any], d_saved: dict[str, Any], out: Gradients) -> None:
        unfinished = self.l2norm_qk or self.heads_per_key > 1
        own: dict[str, Any] = {
            name: self.plan.scratch(self.repeated_shape, self.q.dtype)
            for name in ("q", "k")
            if unfinished and out[name] is not None
        }
        shader = self._shader(
            "gradients", VALUE_TILES=self.value_tiles, SWEEP=self.schedule.sweep, **self.gate_types
        )
        resident = self.schedule.resident_gradients[self.per_channel]
        self.plan.launch(
            shader,
            "delta_rule_gradients",
            groups=self.all_heads * self.chunk_groups,
            threads=GROUP_CHUNKS * LANES,
            flops=self._flops((3 * self.value_tiles + 14) * self.key_tiles + 5 * self.value_tiles),
            resident_groups=resident if self.q.dtype.itemsize == 2 else 1,
            q=self.q,
            k=self.k,
            g=self.g,
            saved_v_err=saved["saved_v_err"],
            saved_states=saved["saved_states"],
            shape=self.shape,
            scale=self.scale,
            needs={name: out[name] is not None for name in _NEED_STATES},
            **{f"d_{name}": own.get(name, out[name]) for name in _NEED_STATES},  # type: ignore[arg-type]
            **self._operands(saved),
            **d_saved,
        )
        for name, d_heads in own.items():
            self._finish_key_gradient(self.q if name == "q" else self.k, d_heads, out[name])

    def _finish_key_gradient(self, x: jax.Array, d_heads: Buffer, d_x: Buffer | None) -> None:
        pack, simdgroups = math.gcd(4, self.key_width), 8
        steps, rows = ceil_div(self.key_width, pack * LANES), x.size // self.key_width
        constants = {"T": x.dtype, "PACK": pack, "STEPS": steps, "SIMDGROUPS": simdgroups}
        self.plan.launch(
            Shader("recurrence/delta_rule_keys", **constants),
            "delta_rule_key_gradient",
            groups=ceil_div(rows, simdgroups),
            threads=simdgroups * LANES,
            x=x,
            d_heads=d_heads,
            d_x=d_x,
            rows=rows,
            width=self.key_width,
            heads_per_key=self.heads_per_key,
            l2norm=self.l2norm_qk,
        )

    def _shader(self, part: str, **constants: Any) -> Shader:
        return Shader(
            f"recurrence/delta_rule_{part}",
            T=self.q.dtype,
            KEY_TILES=self.key_tiles,
            PER_CHANNEL=self.per_channel,
            ALIGNED=self.key_width % 8 == 0,
            DELTA=self.is_delta,
            **constants,
        )

    def _token_arguments(self, documents: Buffer | None, extents: Buffer | None) -> dict[str, Any]:
        """The arguments of both kernels that start from the op's inputs."""
        inputs = {name: getattr(self, name) for name in ("q", "k", "g", "beta", "shape", "scale")}
        packing = {"documents": documents, "extents": extents, "packed": documents is not None}
        return inputs | packing | {"l2norm": self.l2norm_qk}

    def _operands(self, prepared: dict[str, Any]) -> dict[str, Any]:
        plain = dict(zip(_DECAYED, (self.q, self.k, self.k), strict=True))
        return {name: prepared.get(name, plain.get(name)) for name in ("workspaces", *_DECAYED)}

    def _value_groups(self) -> tuple[int, int]:
        """Simdgroups per threadgroup, and threadgroups, when each simdgroup has one value tile."""
        simdgroups = self.value_tiles if self.value_tiles <= 2 else _SIMDGROUPS
        return simdgroups, self.all_heads * ceil_div(self.value_tiles, simdgroups)

    def _flops(self, products_per_chunk: int) -> int:
        return self.all_heads * self.chunks * products_per_chunk * 2 * FRAGMENT**3


def forward(
    plan: Plan, needs: frozenset[str], **inputs: Any
) -> tuple[tuple[Buffer, Buffer], dict[str, Buffer] | None]:
    kernels = _Kernels(plan, **inputs)
    out = plan.output_like(kernels.v)
    if not needs and kernels.length <= RECURRENT_LENGTH:
        return (out, kernels.recurrent(out)), None

    final_state = plan.output(kernels.state_shape, jnp.float32)
    documents, extents = find_documents(plan, kernels.segment_ids)
    saved = kernels.prepare(documents, extents, for_backward=bool(needs))
    saves = not needs.isdisjoint(_NEED_STATES)
    if saves:
        saved["saved_v_err"] = plan.output(kernels.saved_chunks(), out.dtype)
        saved["saved_states"] = plan.output(kernels.saved_states(kernels.chunk_groups), out.dtype)
    kernels.scan(
        "delta_rule_scan",
        saved,
        v=kernels.v,
        initial_state=kernels.initial_state,
        extents=extents,
        out=out,
        final_state=final_state,
        saved_v_err=saved.get("saved_v_err"),
        saved_states=saved.get("saved_states"),
        has_state=kernels.initial_state is not None,
        saves=saves,
    )
    return (out, final_state), saved if needs else None


def backward(
    plan: Plan,
    needs: frozenset[str],
    outputs: tuple[jax.Array, jax.Array],
    saved: dict[str, jax.Array],
    cotangents: tuple[jax.Array, jax.Array | None],
    **inputs: Any,
) -> Gradients:
    kernels = _Kernels(plan, **inputs)
    d_out, d_final_state = cotangents
    names = (*_NEED_STATES, "v", "initial_state")
    gradients = gradient_buffers(plan, needs, **{name: inputs[name] for name in names})
    saves = not needs.isdisjoint(_NEED_STATES)
    by_chunk = ("saved_d_out", "saved_d_v_beta") if kernels.is_delta else ("saved_d_out",)
    shapes = dict.fromkeys(by_chunk, kernels.saved_chunks())
    shapes["saved_d_states"] = kernels.saved_states(kernels.chunk_groups + 1)
    d_saved = {name: plan.scratch(shapes[name], d_out.dtype) if saves else None for name in shapes}
    d_saved.setdefault("saved_d_v_beta", None)
    kernels.scan(
        "delta_rule_reverse_scan",
        saved,
        d_out=d_out,
        d_final_state=d_final_state,
        d_v=gradients["v"],
        d_initial_state=gradients["initial_state"],
        has_state=d_final_state is not None,
        needs_v="v" in needs,
        needs_state="initial_state" in needs,
        saves=saves,
        **d_saved,
    )
    if saves:
        kernels.gradients(saved, d_saved, gradients)
    return gradients
