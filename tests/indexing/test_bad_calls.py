"""A bad call of an indexing op names the op and the cause, in `validate` and under `jit` too."""

import jax
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiler")
X, IDS, ONES = np.ones((3, 2), "f4"), np.int32([0, 1, 1]), np.ones(3, "f4")
KEYS = jax.ShapeDtypeStruct((3, 2), jax.eval_shape(jax.random.key, 0).dtype)
SEGMENT_OPS = [f"segment_{name}" for name in ("sum", "mean", "max", "min", "softmax")]
VALID = {
    "take_along_axis": {"x": X, "indices": IDS[:, None]},
    "scatter_add": {"x": X, "indices": IDS, "updates": X},
    "gather_reduce": {"x": X, "indices": IDS},
    **{name: {"data": X, "segment_ids": IDS} for name in SEGMENT_OPS},
}

OF_EVERY_OP = [
    ({"implementation": "cuda"}, ValueError, "implementation .* 'llvm'; got 'cuda'"),
    ({"deterministic": 1}, ValueError, "deterministic must be True or False; got 1"),
    ({"out_sharding": "x"}, ValueError, "out_sharding must be .* got 'x'"),
    ({"out_sharding": jax.P("x")}, ValueError, "out_sharding must name explicit axes"),
]
OF_SEGMENT_OPS = [
    ({"data": None}, TypeError, "data is missing"),
    ({"data": [1.0, 2.0, 3.0]}, TypeError, "data must be a JAX array.* got list"),
    ({"data": KEYS}, TypeError, "data must be .* got key"),
    ({"segment_ids": None}, TypeError, "segment_ids is missing"),
    ({"segment_ids": ONES}, TypeError, "segment_ids must be integers; got float32"),
    ({"segment_ids": [0, 1.5, 1]}, TypeError, "segment_ids must be integers; got float"),
    ({"segment_ids": IDS[:2]}, ValueError, r"segment_ids, \(2,\); got \(3, 2\)"),
    ({"data": 1.0}, ValueError, r"segment_ids, \(3,\); got \(\)"),
    ({"num_segments": -1}, ValueError, "num_segments must be 0 or more; got -1"),
    ({"num_segments": 2.0}, ValueError, "num_segments must be an integer.* got 2.0"),
    ({"num_segments": True}, ValueError, "num_segments must be an integer, not a bool; got True"),
    ({"indices_are_sorted": None}, ValueError, "indices_are_sorted must be True or False"),
    ({"unique_indices": "yes"}, ValueError, "unique_indices must be True or False"),
]
OWN = {
    "take_along_axis": [
        ({"x": None}, TypeError, "x is missing"),
        ({"indices": X}, TypeError, "indices must be integers; got float32"),
        ({"indices": IDS}, ValueError, r"one rank.* \(3, 2\) and \(3,\)"),
        ({"indices": IDS[:2, None]}, ValueError, r"broadcast.* \(3, 2\) and \(2, 1\)"),
        ({"axis": None}, ValueError, r"axis=None, indices must have one axis; .* \(3, 1\)"),
        ({"axis": 2}, ValueError, r"axis must be in \[-2, 2\); got axis 2"),
        ({"axis": 0.0}, ValueError, "axis must be an integer.* got 0.0"),
        ({"x": X[:, :0]}, ValueError, "an empty axis takes no indices"),
        ({"mode": "drop"}, ValueError, "mode must be one of"),
        ({"fill_value": 1j}, ValueError, "fill_value .* float32; got 1j"),
    ],
    "scatter_add": [
        ({"updates": None}, TypeError, "updates is missing"),
        ({"x": KEYS}, TypeError, "x must be .* got key"),
        ({"updates": ONES}, ValueError, r"updates must broadcast to \(3, 2\).* got \(3,\)"),
        ({"updates": X[None]}, ValueError, r"updates must broadcast to \(3, 2\)"),
        ({"indices": IDS > 0}, TypeError, "indices must be integers; got bool"),
        ({"axis": -3}, ValueError, r"axis must be in \[-2, 2\); got axis -3"),
        ({"x": 1.0}, ValueError, "x must have an axis"),
        ({"x": X[:0], "mode": "clip"}, ValueError, "an empty axis takes no indices"),
        ({"mode": "promise_in_bounds"}, ValueError, "mode must be one of 'drop'"),
        ({"wrap_negative_indices": 0}, ValueError, "wrap_negative_indices must be True or False"),
    ],
    "gather_reduce": [
        ({"x": None}, TypeError, "x is missing"),
        ({"x": KEYS}, TypeError, "x must be .* got key"),
        ({"x": 1.0}, ValueError, "x must have an axis of rows"),
        ({"indices": 0}, ValueError, "indices must have an axis to reduce"),
        ({"indices": ONES}, TypeError, "indices must be integers; got float32"),
        ({"reduce": "min"}, ValueError, "reduce must be one of .* got 'min'"),
        ({"weights": ONES, "reduce": "max"}, ValueError, "weights go with .* got reduce='max'"),
        ({"weights": ONES, "reduce": "mean"}, ValueError, "weights go with .* got reduce='mean'"),
        ({"weights": ONES[:2]}, ValueError, r"weights .* \(3,\) or \(3, 2\); got \(2,\)"),
        ({"x": X * 1j, "reduce": "max"}, TypeError, "x must be real.* got complex64"),
        ({"x": X * 1j, "dtype": "float32"}, TypeError, "dtype must be complex .* got float32"),
        ({"dtype": "text"}, TypeError, "dtype must be a dtype of numbers; got 'text'"),
        ({"dtype": bool}, TypeError, "dtype must be a dtype of numbers; got bool"),
        ({"segment_ids": IDS, "offsets": [0, 3]}, ValueError, "segment_ids or offsets; got both"),
        ({"segment_ids": IDS[:2]}, ValueError, r"segment_ids .* \(3,\); got \(2,\)"),
        ({"segment_ids": ONES}, TypeError, "segment_ids must be integers"),
        ({"segment_ids": IDS, "num_segments": False}, ValueError, "not a bool; got False"),
        ({"num_segments": 2}, ValueError, "num_segments goes with segment_ids only"),
        ({"indices": IDS[None], "offsets": [0, 3]}, ValueError, "indices must have one axis"),
        ({"offsets": [0, 2, 1]}, ValueError, "offsets must not fall; got 2 and then 1"),
        ({"offsets": np.uint8([2, 1])}, ValueError, "offsets must not fall; got 2 and then 1"),
        ({"offsets": [0, 4]}, ValueError, r"offsets must be in \[0, 3\].* got 0 to 4"),
        ({"offsets": [-1, 3]}, ValueError, r"offsets must be in \[0, 3\].* got -1 to 3"),
        ({"offsets": []}, ValueError, "offsets must be a list of one more"),
        ({"offsets": 3}, ValueError, "offsets must be a list of one more"),
        ({"offsets": [0, 2.0]}, TypeError, "offsets must be integers"),
        ({"segments_are_sorted": 1}, ValueError, "segments_are_sorted must be True or False"),
    ],
    "segment_max": [
        ({"data": X * 1j}, TypeError, "data must be real.* got complex64"),
        ({"fill_value": ONES}, ValueError, "fill_value must be a scalar"),
        ({"data": IDS, "fill_value": 0.5}, ValueError, "fill_value .* int32; got 0.5"),
    ],
    "segment_softmax": [({"data": X * 1j}, TypeError, "data must be real.* got complex64")],
}


@pytest.mark.parametrize("name", VALID)
def test_bad_calls(name):
    op = getattr(jaxops, name)
    assert jaxops.validate(op, **VALID[name])
    rows = OF_EVERY_OP + OWN.get(name, []) + (OF_SEGMENT_OPS if name in SEGMENT_OPS else [])
    for changes, error, message in rows:
        arguments = VALID[name] | changes
        with pytest.raises(error, match=f"^{name}: .*{message}") as raised:
            jax.eval_shape(lambda arguments=arguments: op(**jax.tree.map(as_array, arguments)))
        status = jaxops.validate(op, **arguments)
        assert not status
        assert status.message == str(raised.value).splitlines()[0]


def as_array(x):
    return jax.numpy.zeros(x.shape, x.dtype) if x is KEYS else x


@pytest.mark.parametrize("name", [*SEGMENT_OPS, "gather_reduce"])
def test_the_number_of_segments_cannot_be_traced_or_follow_from_traced_ids(name):
    def call(ids, size=None):
        return getattr(jaxops, name)(**VALID[name] | {"segment_ids": ids, "num_segments": size})

    with pytest.raises(ValueError, match=f"{name}: num_segments must be an integer that is not tr"):
        jax.jit(call)(IDS, 2)
    with pytest.raises(ValueError, match=f"{name}: pass num_segments when segment_ids are traced"):
        jax.jit(call)(IDS)


@pytest.mark.parametrize("name", VALID)
def test_a_kernel_that_cannot_serve_says_why(name):
    narrow = {k: x.astype("float8_e4m3fn") for k, x in VALID[name].items() if x is X}
    op = getattr(jaxops, name)
    assert op(**VALID[name] | narrow).dtype == "float8_e4m3fn"

    def gradient(narrow):
        return jax.grad(
            lambda xs: op(**VALID[name] | xs, implementation="pallas").astype("f4").sum()
        )(narrow)

    with pytest.raises(
        ValueError, match=f"{name}: implementation='pallas' cannot .* float8_e4m3fn"
    ):
        gradient(narrow)
