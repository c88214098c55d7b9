"""A static leaf that has changed gives the new result, and a counter does not compile again."""

import collections
import dataclasses
import functools
import gc
import inspect
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from jaxops import accelerate

pytestmark = pytest.mark.usefixtures("quick_compiler")

IDS = np.int32([2, 0, 2])


class Plain:
    def __init__(self, table):
        self.table = table

    def total(self, scale=1):
        return scale * jnp.asarray(self.table)[IDS].sum()

    __call__, decorated = total, accelerate(total)


class Slots:
    __slots__ = ("__inner",)

    def __init__(self, inner):
        self.__inner = inner

    def __call__(self):
        return self.__inner[0]()


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: Plain


def apply(f):
    return functools.partial(accelerate(lambda f: f()), f)


# Each makes a call that reads the object in its own way.
READERS = {
    "argument": lambda o: functools.partial(accelerate(Plain.total), o),
    "decorated method": lambda o: o.decorated,
    "accelerated method": lambda o: accelerate(o.total),
    "accelerated object": accelerate,
    "accelerated partial": lambda o: accelerate(functools.partial(Plain.total, o)),
    "bound method": lambda o: apply(o.total),
    "partial": lambda o: apply(functools.partial(Plain.total, o)),
    "closure": lambda o: apply(lambda: o.total()),
    "nested": lambda o: apply(Slots(collections.deque([o]))),
    "frozen": lambda o: functools.partial(accelerate(lambda x: x.inner()), Frozen(o)),
}


@pytest.mark.parametrize("name", READERS)
def test_a_replaced_attribute_gives_the_new_result(name):
    holder = Plain(jnp.ones(3))
    call = READERS[name](holder)
    assert call() == 3
    holder.table = jnp.arange(3.0)
    assert call() == 4

    def loss(table):
        holder.table = table
        return call()

    assert jax.grad(loss)(jnp.ones(3)).tolist() == [1, 0, 2]


@pytest.mark.parametrize("kind", [np.float32, list, bytearray])
def test_a_change_in_place_gives_the_new_result(kind):
    holder = Plain(kind([1, 1, 1]))
    function = accelerate(lambda o: jnp.array(list(o.table))[IDS].sum())
    assert function(holder) == 3
    holder.table[2] = 5
    assert function(holder) == 11


def test_a_changed_attribute_of_the_class_gives_the_new_result():
    class Options:
        scale = 1

    function, options = accelerate(lambda o: o.scale * jnp.ones(())), Options()
    assert function(options) == 1
    Options.scale = 2
    assert function(options) == 2


def test_a_state_that_was_seen_is_not_traced_again():
    traces, holder = [], Plain(np.ones(3))
    function = accelerate(lambda o, act, frozen: traces.append(1) or act(o.total(o.scale)))
    for holder.scale in 1, 2, 1, 2:
        assert function(holder, jax.nn.relu, Frozen(holder)) == 3 * holder.scale
    assert len(traces) == 2


def test_a_decorated_method_is_traced_once(capsys):
    class Model:
        @accelerate
        def rows(self, x):
            print("traced")
            return x[IDS]

    model = Model()
    for _ in range(3):
        model.rows(jnp.ones(3))
    assert capsys.readouterr().out == "traced\n"


def test_old_states_and_dead_functions_are_freed():
    def total(o):
        return o.total()

    holder, function = Plain(jnp.ones(3)), accelerate(total)
    table, original = weakref.ref(holder.table), weakref.ref(total)
    for k in range(6):
        function(holder)
        holder.table = jnp.full(3, k, "f4")
    gc.collect()
    assert table() is None
    del total, function
    gc.collect()
    assert original() is None


def test_an_object_that_holds_a_tracer_is_not_kept():
    function = accelerate(Plain.total)
    with jax.checking_leaks():
        assert jax.grad(lambda x: function(Plain(x)))(jnp.ones(3)).tolist() == [1, 0, 2]


def test_a_change_in_place_by_the_function_raises():
    with pytest.raises(ValueError, match="changed a ndarray"):
        accelerate(lambda o: o.table.fill(0))(Plain(np.ones(3)))


def test_errors_name_the_argument_or_the_result():
    with pytest.raises(TypeError, match=r"SimpleNamespace as options\['a'\]. Register its class"):
        accelerate(lambda x, options: x)(1, {"a": types.SimpleNamespace()})
    with pytest.raises(TypeError, match="returned a Plain that holds traced arrays"):
        accelerate(lambda x: Plain(x))(jnp.ones(3))


@pytest.mark.parametrize("wraps_each_time", [False, True])
def test_a_train_state_is_traced_twice(wraps_each_time):
    traces = []

    def step(state):
        traces.append(1)
        return state.apply_gradients(grads=jax.grad(lambda p: p["w"][IDS].sum())(state.params))

    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=optax.sgd(1.0))
    once = accelerate(step)
    for _ in range(5):
        state = (accelerate(step) if wraps_each_time else once)(state)
    assert (len(traces), state.step, state.params["w"].tolist()) == (2, 5, [-5, 0, -10])


def test_counters_become_arrays_and_sizes_do_not():
    traces = []

    @accelerate
    def step(x, size, count, clock):
        traces.append(1)
        return count + 1, {"time": clock["time"] + 0.5}, jnp.zeros(size) + x, size

    count, clock, size = 0, {"time": 0.0}, 40
    for _ in range(5):
        count, clock, _, size = step(jnp.ones(()), size, count, clock)
    assert (len(traces), count, clock["time"], type(size)) == (2, 5, 2.5, int)


def test_a_number_that_the_function_needs_stays_a_number():
    grow = accelerate(lambda x, n: (jnp.resize(x, n), n + 1))
    x, n = grow(*grow(jnp.ones(1), 2))
    assert (x.shape, n, type(n)) == ((3,), 4, int)
    assert type(accelerate(lambda x, scale: (x * scale, len(x)))(x, 2)[1]) is int


def test_a_new_wrapper_sees_what_has_changed_around_the_function():
    settings = {"scale": 1}

    def scale():
        return settings["scale"]

    def function(x):
        return x * scale()

    for settings["scale"] in 1, 2:
        assert accelerate(function)(jnp.ones(())) == settings["scale"]


def branch(size, params, *, flag):
    return size if params["w"][1] > flag else 0


@pytest.mark.parametrize("outer", [lambda f: f, lambda f: functools.partial(f, 1)])
def test_a_tracer_error_names_the_function_and_the_argument(outer):
    function, args = outer(branch), (1, {"a": 2, "w": (jnp.ones(()), jnp.ones(()))})
    with pytest.raises(jax.errors.TracerBoolConversionError) as error:
        accelerate(function)(*args[function is not branch :], flag=jnp.ones(()))
    assert f"branch at {__file__}:{inspect.getsourcelines(branch)[1]}" in str(error.value)
    assert "arguments params['w'][1] and flag" in str(error.value)
