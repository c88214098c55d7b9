"""A sharded gradient step across two processes, with explicit and automatic sharding."""

import json
import os
import socket

import numpy as np

from cases import assert_close
from processes import finish, start_python

STEP = """
import json, sys
import jax, numpy as np
import jaxops

jax.config.update("jax_num_cpu_devices", 2)
address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
)

def load(mesh, name, spec):
    x = np.load(name + ".npy")
    return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

def loss(table, tokens):
    rows = jaxops.gather(table, tokens)
    return jaxops.polar(jaxops.exp(jaxops.neg(rows[:, 0])), rows[:, 1]).real.sum()

tables = []
for kind in jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto:
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    operands = load(mesh, "table", jax.P()), load(mesh, "tokens", jax.P("data"))
    with jax.set_mesh(mesh):
        step = jax.jit(lambda table, tokens: table - 0.1 * jax.grad(loss)(table, tokens))
        tables.append(np.asarray(step(*operands)).tolist())
json.dump(tables, open(f"{process}.json", "w"))
jax.distributed.shutdown()
"""


def test_gradient_step_across_two_processes(rng, tmp_path):
    table, tokens = rng.normal(size=(6, 2)).astype("f4"), rng.integers(0, 6, 32).astype("i4")
    np.save(tmp_path / "table.npy", table)
    np.save(tmp_path / "tokens.npy", tokens)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    no_proxy = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    workers = [
        start_python(["-c", STEP, address, str(i)], tmp_path, JAX_PLATFORMS="cpu", **no_proxy)
        for i in range(2)
    ]
    try:
        for worker in workers:
            finish(worker)
    finally:
        for worker in workers:
            worker.kill()

    a, b = table.astype("f8").T
    uses = np.bincount(tokens, minlength=6)
    gradient = -(uses * np.exp(-a) * np.stack([np.cos(b), np.sin(b)])).T
    for i in range(2):
        result = np.array(json.loads((tmp_path / f"{i}.json").read_text()))
        assert_close(result, np.stack([table - 0.1 * gradient] * 2))
