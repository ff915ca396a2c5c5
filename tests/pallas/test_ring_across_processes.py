"""The ring between two real `jax.distributed` processes, which talk through gloo on 127.0.0.1."""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import oracle
import torch


def run_host(index, port, arrays):
    """Returns this host's half of the output and of each gradient."""
    import jax

    jax.distributed.initialize(f"127.0.0.1:{port}", 2, index, coordinator_bind_address=f"127.0.0.1:{port}")
    from megattn import masks
    from megattn.core.settings import Settings
    from megattn.core.split import Split
    from megattn.pallas.export import program

    split = Split(("context",), (2,), (0, 1), sequence=("context",), strategy="ring")
    ring = program(Settings(masks.causal(), 0.25, 20.0, split=split), ("q", "k", "v", "q_ids", "k_ids"), None)
    mesh = jax.sharding.Mesh(jax.devices(), "context")

    def by_tokens(ndim):
        return jax.NamedSharding(mesh, jax.P(*[None] * (ndim // 2), "context"))

    def step(q, k, v, d_out, ids):
        out, lse = ring(q, k, v, ids, ids)
        return out, *ring(q, k, v, ids, ids, out, lse, d_out)

    given = [jax.make_array_from_callback(x.shape, by_tokens(x.ndim), x.__getitem__) for x in arrays]
    results = jax.jit(step, out_shardings=by_tokens(4))(*given)
    assert not results[0].is_fully_addressable
    halves = [np.asarray(x.addressable_data(0)) for x in results]
    jax.distributed.shutdown()
    return halves


def test_two_hosts_equal_the_oracle():
    ids = torch.tensor([[0] * 400 + [1] * 112], dtype=torch.int32)
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "q_len": 512, "k_len": 512, "head_size": 16, "value_size": 16}
    case = oracle.causal_case(**sizes, ids=(ids, ids), stats=False, options={"softcap": 20.0})
    arrays = [x.numpy() for x in (*case.tensors()[:4], ids)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        halves = list(pool.map(run_host, range(2), [port] * 2, [arrays] * 2, timeout=600))
    whole = (torch.tensor(np.concatenate(pair, axis=2)) for pair in zip(*halves, strict=True))
    oracle.assert_close(dict(zip(("out", "d_q", "d_k", "d_v"), whole, strict=True)), oracle.expected(case), case.dtype)
