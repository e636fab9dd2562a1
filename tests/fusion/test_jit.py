"""`jmo.jit` in place of `jax.jit` and `nnx.jit`."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.training.train_state import TrainState
from support import assert_close

import jax_metal_ops as jmo
from jax_metal_ops.runtime.call import programs_of
from jax_metal_ops.runtime.program import Role
from jax_metal_ops.testing.compare import device_for

X, Y, W = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def by_default(implementation):
    with jmo.default_implementation(implementation), jax.default_matmul_precision("highest"):
        yield


def submissions(implementation, count):
    return 0 if implementation == "xla" else count


def layer(x, w):
    return jnp.tanh(x @ w)


def test_a_function_with_no_op_of_ours_is_compiled(implementation):
    softmax = jmo.jit(jax.nn.softmax)
    assert_close(softmax(X), jax.nn.softmax(X))
    report = jmo.explain(softmax, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert report.submissions == report.dispatches == submissions(implementation, 1)
    assert ("custom_call" in softmax.lower(X).as_text()) == (implementation != "xla")
    assert_close(softmax.lower(X).compile()(X), jax.nn.softmax(X))


def test_its_implementation_is_that_of_the_ops_too(implementation):
    with jmo.default_implementation("xla"):
        function = jmo.jit(lambda x: jmo.rms_norm(x) + 1, implementation=implementation)
        report = jmo.explain(function, X)
    assert report.dispatches == submissions(implementation, 2)


def test_static_arguments_and_use_as_a_decorator(implementation):
    class Scaler:
        @jmo.jit(static_argnums=0, static_argnames="rows")
        def __call__(self, x, rows, *, word):
            return x[:rows] * len(word), word

    result, word = Scaler()(X, 3, word="four")
    assert word == "four"
    assert_close(result, 4 * X[:3])


def test_a_new_number_is_not_traced_again_unless_its_value_is_needed(implementation):
    traces = []
    scaled = jmo.jit(lambda x, rate: traces.append(rate) or x * rate)
    assert_close([scaled(X, 0.5), scaled(X, 0.25)], [X / 2, X / 4])
    assert len(traces) == 1
    first = jmo.jit(lambda x, rows, flip: x[:rows][:: -1 if flip else 1])
    assert_close([first(X, 2, False), first(X, 3, True)], [X[:2], X[2::-1]])


def test_donation_is_named_once(implementation):
    def update(x, weights):
        return weights - layer(x, weights)

    for donation in ({"donate_argnums": 1}, {"donate_argnames": "weights"}):
        function, weights = jmo.jit(update, **donation), jnp.array(W)
        for program in programs_of(function, X, weights):
            assert [operand.role for operand in program.operands].count(Role.INOUT) == 1
        assert_close(function(X, weights=weights), update(X, W))
        assert weights.is_deleted()


def test_grad_takes_two_submissions(implementation):
    def loss(w, x, rows):
        return layer(x, w)[rows].sum(), rows + 1

    rows = np.array([3, 3, 0], np.int32)
    ours, theirs = (jax.grad(f, (0, 1), has_aux=True) for f in (jmo.jit(loss), loss))
    assert_close(ours(W, X, rows), theirs(W, X, rows))
    assert jmo.explain(ours, W, X, rows).submissions == submissions(implementation, 2)


def test_grad_ignores_unused_outputs_and_unvaried_arguments(implementation):
    def loss(w, x):
        # Neither a callback nor the norm of zeros has a derivative.
        x = jax.pure_callback(np.sin, jax.typeof(x), x)
        return layer(x, w).sum(), jnp.linalg.norm(w - W)

    ours, theirs = (jax.grad(f, has_aux=True)(W, X)[0] for f in (jmo.jit(loss), loss))
    assert_close(ours, theirs)


def test_grad_through_checkpoints_loops_and_vmap(implementation):
    def loss(w, x):
        step = jax.checkpoint(lambda h, _: (jmo.rms_norm(layer(h, w)), None))
        return jax.lax.scan(step, x, None, 2)[0][0]

    def gradient(f):
        return jax.grad(lambda w: jax.vmap(f, (None, 0))(w, X[:2]).sum())(W / 4)

    assert_close(gradient(jmo.jit(loss)), gradient(loss), 1e-4)


def test_second_derivatives_closures_and_custom_rules(implementation):
    halved = jax.custom_vjp(lambda x: x)
    halved.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def derivative(jit):
        def loss(w):
            return jit(lambda x: halved(layer(x, w)).sum())(X)

        return jax.grad(lambda w: jax.grad(loss)(w).std())(W / 4)

    assert_close(derivative(jmo.jit), derivative(jax.jit), 1e-4)


def test_grad_of_a_function_that_prints(implementation):
    heard = []

    def loss(w):
        jax.debug.callback(heard.append, layer(X, w)[0, 0])
        return layer(X, w).sum()

    assert_close(jax.grad(jmo.jit(loss))(W), jax.grad(lambda w: layer(X, w).sum())(W))
    jax.effects_barrier()
    assert_close(heard, [layer(X, W)[0, 0]])


def test_vmap_shard_map_and_shardings(implementation):
    compiled = jmo.jit(layer)
    rows = np.stack([X, Y])
    assert_close(jax.vmap(compiled, (0, None))(rows, W), layer(rows, W))
    platform = (device_for(implementation) or jax.devices()[0]).platform
    mesh = jax.sharding.Mesh(jax.local_devices(backend=platform)[:2], "rows")
    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P("rows")}
    assert_close(jax.shard_map(compiled, mesh=mesh, **specs)(X, W), layer(X, W))
    split = jax.NamedSharding(mesh, jax.P("rows"))
    result = jmo.jit(layer, in_shardings=(split, None), out_shardings=split)(X, W)
    assert result.sharding == split
    assert_close(result, layer(X, W))


def test_an_nnx_step_updates_its_arguments(implementation):
    def step(model, optimizer, scale):
        loss, gradients = nnx.value_and_grad(lambda m: scale * jnp.square(m(X) - Y).mean())(model)
        optimizer.update(model, gradients)
        return loss

    def run(jit):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        function = jit(step, donate_argnums=(0, 1))
        return [function(model, optimizer, 2.0) for _ in range(3)], model.layers[0].kernel[...]

    assert_close(run(jmo.jit), run(nnx.jit))


def test_a_linen_step_is_traced_at_most_twice(implementation):
    model, traces = linen.Dense(16), []

    def step(state):
        traces.append(state)
        loss = lambda params: jnp.square(state.apply_fn(params, X) - Y).mean()  # noqa: E731
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    def run(step):
        params = model.init(jax.random.key(0), X)
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))
        for _ in range(5):
            state = step(state)
        return state.params, state.step

    ours = run(jmo.jit(step))
    assert len(traces) <= 2
    assert_close(ours, run(jax.jit(step)))


def test_an_equinox_step(implementation):
    def step(model, key):
        def loss(model):
            keys = jax.random.split(key, len(X))
            return jnp.square(jax.vmap(lambda x, key: model(x, key=key))(X, keys) - Y).mean()

        value, gradients = eqx.filter_value_and_grad(loss)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), value

    def run(step):
        layers = [eqx.nn.MLP(16, 16, 16, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25)]
        model, first = step(eqx.nn.Sequential(layers), jax.random.key(1))
        assert model.layers[1].p == 0.25 and model.layers[1].inference is False
        return first, step(model, jax.random.key(2))[1]

    assert_close(run(jmo.jit(step)), run(eqx.filter_jit(step)))


def test_an_nnx_state_is_copied(implementation):
    graphdef, state = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def step(state, x):
        model = nnx.merge(graphdef, state)
        return model(x), nnx.state(model)["rngs"]["count"][...]

    expected, compiled = jax.jit(step)(state, X), jmo.jit(step)
    assert_close([compiled(state, X), compiled(state, X)], [expected] * 2)
    assert state["rngs"]["count"][...] == 0


def test_weights_tied_inside_stay_tied(implementation):
    def tied():
        first, second = (nnx.Linear(2, 2, rngs=nnx.Rngs(n)) for n in range(2))
        second.kernel = first.kernel
        return nnx.Sequential(first, second), "tied"

    model, word = jmo.jit(tied)()
    assert model.layers[0].kernel is model.layers[1].kernel and word == "tied"
    assert_close(model(X[:, :2]), tied()[0](X[:, :2]))


def test_numbers_in_dataclasses_are_traced(implementation):
    @struct.dataclass
    class Game:
        done: bool
        rate: float

    traces = []
    step = jmo.jit(lambda game, x: traces.append(game) or x * ~game.done * game.rate)
    assert_close([step(Game(False, rate), X) for rate in (1.0, 2.0)], [X, 2 * X])
    assert len(traces) == 1
    assert_close(step.lower(Game(True, 1.0), X).compile()(Game(False, 3.0), X), 3 * X)


def test_numbers_beside_an_equinox_module_stay_numbers(implementation):
    dropout = jmo.jit(lambda: eqx.nn.Dropout(0.5))()
    assert type(dropout.p) is float and dropout.inference is False
    doubled = jmo.jit(lambda module, x, flag: 2 * x if flag is True else x)
    assert_close(doubled(dropout, X, True), 2 * X)


def test_vmap_with_a_named_axis_and_unmapped_results(implementation):
    def centred(row, count):
        mean = jax.lax.pmean(row, "rows")
        return (row - mean) * jax.lax.axis_index("rows"), jax.lax.pmax(mean, "rows"), count + 1

    ours, theirs = (
        jax.vmap(f, (0, None), (0, None, None), "rows") for f in (jmo.jit(centred), centred)
    )
    assert_close(ours(X, Y), theirs(X, Y))
    report = jmo.explain(ours, X, Y)
    assert report.submissions == submissions(implementation, 1)
    assert implementation == "xla" or not report.host
    index = jmo.jit(lambda: jax.lax.axis_index("rows"))
    assert jax.vmap(index, axis_name="rows", axis_size=3)().tolist() == [0, 1, 2]


def test_refs_are_written(implementation):
    def add(given, x):
        given[...] += layer(x, W)
        closed_over[...] = 2 * given[...]

    argument, closed_over = jax.new_ref(jnp.array(Y)), jax.new_ref(jnp.array(Y))
    jmo.jit(add)(argument, X)
    assert_close([argument[...], closed_over[...]], [Y + layer(X, W), 2 * (Y + layer(X, W))])


def test_debugging_runs_the_function_eagerly(implementation):
    with jax.disable_jit():
        assert jmo.jit(lambda x: float(x[0, 0]))(X) == X[0, 0]
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        jmo.jit(lambda x: jnp.log(x) + 1)(X)
    assert jmo.jit(layer).eval_shape(X, W).shape == X.shape


def test_mistakes_are_named(implementation):
    with pytest.raises(TypeError, match="jit: fn must be callable, got int"):
        jmo.jit(3)
    with pytest.raises(TypeError, match="contracting dimensions"):
        jmo.jit(lambda x, rate: rate * x @ x[:3])(X, 0.5)
