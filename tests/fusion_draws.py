"""For each rule of the compiler, a step that uses it, from which random programs are made.

A step takes two square matrices of any size and dtype, which hold whole numbers from 0 to 7, and a
number drawn for it. It makes another matrix. All is exact, so results must agree exactly.
"""

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.ad_checkpoint import checkpoint_name
from jax._src.lax import lax as primitives
from jax._src.random import prng

import jax_metal_ops as jmo

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.uint32, jnp.int8, jnp.uint16, bool)
MODES = ("clip", "fill")


def floats(x):
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def integers(x):
    return x if jnp.issubdtype(x.dtype, jnp.integer) else x.astype(jnp.int32)


def numbers(x):
    return x.astype(int) if x.dtype == bool else x


def wide(x):
    return x.astype(jnp.float32)


def bounded(x):
    """Whole numbers from 0 to 7 again."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return (x.astype(int) & 7).astype(x.dtype)
    return x if x.dtype == bool else x & 7


def pair(kind, a, b):
    return kind(a), b.astype(kind(a).dtype)


def binary(function, kind=numbers):
    return lambda a, b, n: function(*pair(kind, a, (b, b.T, b[:1], b[::-1, :1])[n % 4]))


def unary(function, kind=floats):
    return lambda a, b, n: function(kind(a) - 3) + b


def special(function, start=0.0):
    """Of its eight results, none is near a whole number."""
    return lambda a, b, n: function((wide(a) + 0.6) / 8.3 + start) * 17.3


def collective(reduce, x, n):
    return jnp.expand_dims(jax.vmap(lambda y: reduce(y, "i"), n % 2, None, "i")(x), n % 2)


def reduced(function, kind=numbers):
    axes = (0, 1, (0, 1))
    return lambda a, b, n: (
        b + jnp.expand_dims(bounded(function(kind(a), axes[n % 3])), axes[n % 3]).astype(b.dtype)
    )


def cumulative(function, kind=integers):
    return lambda a, b, n: function(kind(a), axis=n % 2, reverse=n % 3 == 0)


def places(b, n):
    """With repeats, and past both ends."""
    return (b.astype(int) - 3) * (1 + n % 5)


def fitted(x, like):
    return jnp.resize(x, like.shape)


def scattered(method):
    def step(a, b, n):
        a, b = pair(integers if method in ("mul", "subtract") else numbers, a, b)
        a, at = a if n % 7 else jnp.ones_like(a), places(b, n)
        index, updates = (
            (at[0], b),
            ((slice(None), at[:, 0]), b),
            ((at, at.T), a),
            ((at[0, 0], slice(None, None, 2)), b[0, ::2]),
        )[n % 4]
        # Sums of 16-bit floats would round.
        a = wide(a) if jnp.issubdtype(a.dtype, jnp.floating) else a
        return getattr(a.at[index], method)(updates.astype(a.dtype), mode=MODES[n % 3 % 2])

    return step


def pooled(start, function, kind=wide):
    def step(a, b, n):
        window = (1 + n % 3, 2), (1 + n % 2, 1), [(n % 2, 3), (1, 1)], (1, 1 + n % 5 // 4), (1, 2)
        x = kind(a)
        return fitted(jnp.clip(lax.reduce_window(x, start, function, *window), 0, 99), a)

    return step


def pool_gradient(a, b, n):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (2, 3), (1 + n % 2, 2), "SAME")

    y, pull_back = jax.vjp(pool, wide(a))
    return pull_back(fitted(wide(b), y))[0]


def product(a, b):
    return jnp.matmul(floats(a > 5), floats(b > 4), precision="highest")


def any_product(a, b, n):
    a, b = a.astype(DTYPES[n % 4]), b.astype(DTYPES[n % 4])
    spec, kind = ("ik,kj->ij", "ki,jk->ij", "ij,ik->ij")[n % 3], int if n % 4 == 3 else float
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=kind)


def convolution(a, b, n):
    x, kernel = wide(a)[None], jnp.stack([wide(b), wide(b.T)], -1)
    y = lax.conv_general_dilated(x, kernel, (1 + n % 2,), [(1, n % 3)], precision="highest")
    return fitted(y, a)


def scanned(a, b, n):
    def step(carry, row):
        first, second = carry
        mixed = (first, first[::-1], first.at[0].set(row.max()), jnp.roll(first, 1))[n % 4]
        return (second, (mixed + row) & 7), first + row[::-1]

    a, b = pair(integers, a, b)
    (first, second), rows = lax.scan(step, (a[0], b[0]), a, reverse=n % 3 == 0)
    return rows + first + second[:, None]


def counted(a, b, n):
    def turn(state):
        return state[0] + 2, state[2].T, bounded(state[1] + state[0])

    start = 0, a.astype(int), b.astype(int)
    # XLA:CPU can get the counter's last value wrong, so test_loops.py checks that.
    return sum(lax.while_loop(lambda state: state[0] < n % 6, turn, start)[1:])


def keys_of(a):
    return jax.vmap(jax.random.key)(a[0].astype(int))


def bits_of(keys, n=0):
    kind = (jnp.uint32, jnp.uint16, jnp.uint8)[n % 3]
    return jax.vmap(lambda key: jax.random.bits(key, keys.shape, kind))(keys)


def rewrapped(a, b, n):
    return bits_of(jax.random.wrap_key_data(jax.random.key_data(keys_of(a))[:, ::-1]))


def bitcast(a, b, n):
    parts = lax.bitcast_convert_type(wide(a), (jnp.uint8, jnp.int16)[n % 2])
    return lax.bitcast_convert_type(parts[..., ::-1], jnp.uint32) >> 7 * (n % 3)


def same(function):
    return lambda a, b, n: function(a)


_SPECIAL = (
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "logistic", "sin", "cos"),
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "atanh"),
    *("erf", "erfc", "erf_inv", "lgamma", "digamma"),
)
# Early releases of JAX lack these.
LATER = ("log2", "log2p1", "exp2m1", "sinpi", "cospi", "asinpi", "acospi", "atanpi")
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
DRAWS = {
    **{name: special(getattr(lax, name)) for name in _SPECIAL},
    **{name: special(getattr(lax, name, lax.sin)) for name in LATER},
    "polynomial": special(
        lambda x: lax.polynomial(x, [1, -2, 3]) if hasattr(lax, "polynomial") else x
    ),
    "fmuladd": special(lambda x: lax.fmuladd(x, x, x) if hasattr(lax, "fmuladd") else x * x + x),
    **{name: binary(getattr(lax, name)) for name in ("add", "sub", "mul")},
    **{name: binary(getattr(lax, name), integers) for name in ("div", "rem", *_SHIFTS)},
    **{
        name: binary(getattr(lax, name), jnp.asarray)
        for name in ("max", "min", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: binary(getattr(lax, f"bitwise_{name}"), integers) for name in ("and", "or", "xor")},
    **{
        name: binary(getattr(primitives, f"{name}_p").bind, floats)
        for name in ("eq_to", "lt_to", "le_to")
    },
    **{name: unary(getattr(lax, name)) for name in ("neg", "abs", "sign", "square")},
    **{name: unary(getattr(lax, name), integers) for name in ("population_count", "clz")},
    **{name: unary(getattr(lax, name), lambda a: floats(a) / 2) for name in ("floor", "ceil")},
    "not": unary(lax.bitwise_not, integers),
    "acosh": special(lax.acosh, 1.0),
    "atan2": special(lambda x: lax.atan2(x, 0.4 - x)),
    "pow": special(lambda x: lax.pow(x, x - 1.2)),
    "add_any": lambda a, b, n: jax.grad(lambda x: (x * x + x * b).sum())(wide(a)),
    "is_finite": lambda a, b, n: jnp.isfinite(floats(a) / floats(b)),
    "convert_element_type": lambda a, b, n: integers(a).astype(DTYPES[n % 8]),
    "round": lambda a, b, n: lax.round(floats(a) / 2, lax.RoundingMethod(n % 2)),
    "integer_pow": lambda a, b, n: lax.integer_pow(integers(a), 2 + n % 4),
    "one_minus_square": lambda a, b, n: jax.grad(lambda x: jnp.arctanh(x).sum())(wide(a > 3) / 2),
    "clamp": lambda a, b, n: lax.clamp(*pair(numbers, b, a), numbers(b).dtype.type(5)),
    "select_n": lambda a, b, n: lax.select_n(a.astype(int) % 3, b, b.T, b[::-1]),
    "bitcast_convert_type": bitcast,
    "nextafter": lambda a, b, n: lax.nextafter(wide(a) + 1, wide(b)),
    "reduce_precision": lambda a, b, n: lax.reduce_precision(floats(a), 5, 1 + n % 2 * 22),
    # Layout.
    "copy": same(jnp.copy),
    "stop_gradient": lambda a, b, n: lax.stop_gradient(floats(a)),
    "stage": lambda a, b, n: a + lax.stage(np.arange(len(a), dtype=np.int32) % 7),
    "optimization_barrier": lambda a, b, n: lax.optimization_barrier((a, b))[n % 2],
    "name": same(lambda a: checkpoint_name(a, "kept")),
    "device_put": same(jax.device_put),
    "iota": lambda a, b, n: a + lax.broadcasted_iota(int, a.shape, n % 2) % 8,
    "empty": lambda a, b, n: jnp.where(a < 9, a, lax.empty(a.shape, a.dtype)),
    "empty2": lambda a, b, n: jnp.where(
        a < 9, a, primitives.empty2(a.dtype, memory_space=jax.memory.Space.Device)
    ),
    "reshape": lambda a, b, n: lax.reshape(a, (a.size,), (1, 0) if n % 2 else None).reshape(
        a.shape
    ),
    "squeeze": lambda a, b, n: numbers(a) + lax.squeeze(b[:, -1:], [1]),
    "transpose": lambda a, b, n: jnp.stack([a, a], n % 3).T.reshape(2, *a.shape)[1],
    "broadcast_in_dim": lambda a, b, n: b + lax.broadcast_in_dim(numbers(a)[0], a.shape, [n % 2]),
    "slice": lambda a, b, n: fitted(lax.slice(a, (len(a) // 3, 0), a.shape, (1, 1 + n % 3)), a),
    "rev": lambda a, b, n: lax.rev(a, ([0], [1], [0, 1])[n % 3]),
    "split": lambda a, b, n: jnp.hstack(jnp.split(a, [n % len(a)], 1)[::-1]),
    "unstack": lambda a, b, n: jnp.unstack(jnp.stack([a, b], n % 3), axis=n % 3)[n % 2],
    "tile": lambda a, b, n: jnp.tile(a[:2], (len(a), 2))[-len(a) :, len(a) // 2 :][:, : len(a)],
    "concatenate": lambda a, b, n: jnp.concatenate([a[:1], b] * (1 + n % 4))[-len(a) - 1 : -1],
    "stack": lambda a, b, n: jnp.stack([a, b], n % 3).reshape(2, *a.shape)[n % 2],
    "pad": lambda a, b, n: fitted(
        lax.pad(a, a[0, 0], [(1, 0, n % 2), (n % 3 - 1, 1 - n % 3, 0)]), a
    ),
    # Reductions and windows.
    "reduce_sum": reduced(jnp.sum, wide),
    "reduce_prod": reduced(jnp.prod, lambda a: a.astype(int) | 1),
    "reduce_max": reduced(jnp.max),
    "reduce_min": reduced(jnp.min),
    "reduce_and": reduced(jnp.all),
    "reduce_or": reduced(jnp.any),
    "reduce_xor": reduced(lambda x, axes: lax.reduce_xor(x, np.atleast_1d(axes)), integers),
    "psum": lambda a, b, n: b + collective(lax.psum, a.astype(int), n) % 8,
    "pmax": lambda a, b, n: b + collective(lax.pmax, a, n),
    "pmin": lambda a, b, n: b + collective(lax.pmin, a, n),
    "argmax": lambda a, b, n: b + a.argmax(n % 2, keepdims=True) % 8,
    "argmin": lambda a, b, n: b + a.argmin(n % 2, keepdims=True) % 8,
    "reduce": lambda a, b, n: (
        b + lax.reduce(a.astype(int), 0, lambda x, y: x + y + 2 * x * y, [n % 2]) % 8
    ),
    **{name: cumulative(getattr(lax, name)) for name in ("cumsum", "cummax", "cummin")},
    "cumprod": cumulative(lax.cumprod, lambda a: integers(a) | 1),
    "cumlogsumexp": cumulative(lax.cumlogsumexp, lambda a: wide(a) * 17 + 0.123),
    "reduce_window_sum": pooled(0.0, lax.add),
    "reduce_window_max": pooled(-np.inf, lax.max),
    "reduce_window_min": pooled(np.inf, lax.min),
    "reduce_window": pooled(0, lambda x, y: x ^ y, lambda a: a.astype(int)),
    "select_and_scatter_add": pool_gradient,
    "sort": lambda a, b, n: lax.sort((a, b, a.T), n % 2, True, 1 + n % 3 % 2)[n % 3],
    "top_k": lambda a, b, n: fitted(lax.top_k(numbers(a), 1 + n % len(a))[n % 2], a),
    # Indexing.
    "dynamic_slice": lambda a, b, n: fitted(
        lax.dynamic_slice(a, (places(b, n)[0, 0], n % 3), (1 + n % len(a), 1 + len(a) // 2)), a
    ),
    "dynamic_update_slice": lambda a, b, n: lax.dynamic_update_slice(
        a, a[: 1 + n % len(a)].T, (0, places(b, n)[0, 0])
    ),
    "gather": lambda a, b, n: (
        jnp.take_along_axis(a, places(b, n), n % 2, MODES[n % 4 // 2], fill_value=1)
        if n % 3
        else a.at[places(b, n)[0]].get(mode=MODES[n % 2], fill_value=1)
    ),
    "scatter": scattered("set"),
    "scatter-sub": scattered("subtract"),
    **{f"scatter-{name}": scattered(name) for name in ("add", "mul", "min", "max")},
    # Products, loops and ops.
    "dot_general": any_product,
    "conv_general_dilated": convolution,
    "scan": scanned,
    "while": counted,
    "call": lambda a, b, n: jmo.linear(floats(a > 5), floats(b > 4)),
    # Random bits.
    "random_seed": lambda a, b, n: bits_of(keys_of(a)),
    "random_bits": lambda a, b, n: bits_of(keys_of(a), n),
    "random_wrap": rewrapped,
    "random_unwrap": rewrapped,
    "random_clone": lambda a, b, n: bits_of(jax.random.clone(keys_of(a))),
    "random_split": lambda a, b, n: bits_of(jax.random.split(keys_of(a)[0], len(a))),
    "random_fold_in": lambda a, b, n: bits_of(
        jax.vmap(jax.random.fold_in)(keys_of(a), b[0].astype(int))
    ),
    "threefry2x32": lambda a, b, n: jax.extend.random.threefry2x32_p.bind(
        *(x.astype(jnp.uint32) for x in (a, b, a.T, b.T))
    )[n % 2],
    "iota_2x32_shape": lambda a, b, n: sum(prng.iota_2x32_shape(a.shape)) % 8 + a,
}
# These test what lies around the rules, and the last has none.
OTHERS = {
    "weak floats": lambda a, b, n: jnp.where(a > b, 1.0, 3.0),
    "weak integers": lambda a, b, n: jnp.where(a == b, n % 7, 2),
    "literal": lambda a, b, n: a + jnp.eye(len(a), dtype=int),
    "apply": lambda a, b, n: numbers(a).at[:, : 1 + n % len(a)].apply(lambda x: x + 1),
    "products in a loop": lambda a, b, n: lax.scan(
        lambda c, _: (bounded(product(c, b)), _), floats(a > 3), None, 2
    )[0],
    "cond": lambda a, b, n: lax.cond(a[0, 0] > 3, product, lambda a, b: floats(a < b), a, b),
}
