"""One host of a job of two slices, each of one host with two chips. Run by test_xla_hosts.py.

torch_xla has no mode for several hosts on CPUs. So each process computes for all four devices, but is shown only its
own two. Whatever it uploads for the others is replaced by what their host uploads, as on a pod.
"""

import itertools
import os
import pickle
import socket
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr

from megattn.cli import main
from megattn.estimator.step.compiler import placed_like
from megattn.hardware import devices
from megattn.training.runtimes.xla import XlaRuntime

INDEX, DEVICES = int(sys.argv[1]), [f"CPU:{number}" for number in range(4)]
OWN = slice(2, 4) if INDEX == 0 else slice(0, 2)  # Process 0 need not hold device 0.
ADDRESSES = ("127.0.0.2", "127.0.0.3")
CHIPS = [SimpleNamespace(coords=[number % 2, 0, 0], slice_index=number // 2) for number in range(4)]
network, turns = dist.FileStore("network", -1), itertools.count()


def of_all_devices(own):
    turn = next(turns)
    assert len(own) == 2
    network.set(f"{turn}/{INDEX}", pickle.dumps(own))
    return [shard for index in (1, 0) for shard in pickle.loads(network.get(f"{turn}/{index}"))]


def become_a_host():
    xr.use_spmd()
    assert torch_xla._XLAC._xla_get_all_runtime_devices() == DEVICES
    # The CPU's client has started, so this only makes Python take the TPU's branches.
    os.environ["PJRT_DEVICE"] = "TPU"
    devices._attached_chip = lambda _: None
    xr.process_count, xr.process_index, socket.gethostname = lambda: 2, lambda: INDEX, lambda: ADDRESSES[INDEX]

    native = torch_xla._XLAC
    real = SimpleNamespace(**vars(native))
    native._xla_get_runtime_devices = lambda: DEVICES[OWN]
    native._get_local_shards = lambda tensors: [shards[OWN] for shards in real._get_local_shards(tensors)]
    native._get_local_shard_replica_and_indices = lambda tensors: [
        places[OWN] for places in real._get_local_shard_replica_and_indices(tensors)
    ]
    native._load_local_shards = lambda x, shards, _: real._load_local_shards(x, of_all_devices(shards), DEVICES)
    native._global_tensor_from_cpu_shards = lambda shards, *rest: real._global_tensor_from_cpu_shards(
        of_all_devices(shards), *rest
    )
    place_rows, store = XlaRuntime.place_rows, dist.TCPStore

    def own_rows_only(runtime, rows):
        placed = place_rows(runtime, rows)
        native._load_local_shards(placed, [shard for shard, _ in native._get_local_shards([placed])[0]], None)
        return placed

    def on_process_zero(address, *arguments, **options):
        assert address == ADDRESSES[0], f"the host would wait for the others at {address}"
        return store(address, *arguments, **options)

    XlaRuntime.place_rows, dist.TCPStore = own_rows_only, on_process_zero


if __name__ == "__main__":
    os.environ["CPU_NUM_DEVICES"] = "4"
    torch.set_num_threads(1)
    become_a_host()
    with placed_like(CHIPS):
        sys.exit(main(["train", "tiny", *sys.argv[2:]]))
