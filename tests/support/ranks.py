"""Runs a function on several real gloo ranks. They are forked from one new process, so that torch loads only once."""

import multiprocessing
import os

import torch.distributed as dist


def on_ranks(function, count, folder):
    process = multiprocessing.get_context("spawn").Process(target=_fork, args=(function, count, folder / "store"))
    process.start()
    process.join()
    assert process.exitcode == 0, "a rank failed: see its traceback in the captured stderr"


def _fork(*arguments):
    import torch._dynamo  # DTensors would load it on each rank.

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(_rank, arguments, arguments[1], start_method="fork")


def _rank(rank, function, count, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
    function()
    dist.destroy_process_group()
