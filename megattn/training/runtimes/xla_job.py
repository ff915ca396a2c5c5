"""Finds the hosts and the chips of a torch_xla job."""

from __future__ import annotations

import os
import socket
from typing import Any

import numpy as np
import torch.distributed as dist
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend  # noqa: F401  # registers the rendezvous xla://
import torch_xla.runtime as xr

from megattn.common.errors import InputError
from megattn.hardware import xla_compat
from megattn.hardware.torus import ring_layout
from megattn.training.schema import MeshConfig


def join_hosts() -> None:
    """Joins all hosts in a gloo group. It serves only to coordinate them, since XLA itself moves the tensors."""
    if xr.process_count() == 1:
        return
    if not os.environ.get("MASTER_ADDR") and xla_compat.hosts_in_slice() == 1:
        # torch_xla looks only at the host's own slice, and would have each host wait for the others on localhost.
        os.environ["MASTER_ADDR"] = xla_compat.address_of_first_process(socket.gethostname())
    dist.init_process_group("gloo", init_method="xla://")


def make_mesh(settings: MeshConfig) -> xs.Mesh:
    """Builds the device mesh.

    On a TPU the axes follow the links between the chips, and only `data` crosses the slower network between slices.
    """
    names, shape = tuple(settings.shape), tuple(settings.shape.values())
    unordered: list[dict[str, Any]] = xr.global_runtime_device_attributes()
    devices = sorted(unordered, key=lambda device: int(device["name"].rpartition(":")[2]))
    if "coords" not in devices[0] or settings.size == 1:
        return xs.Mesh(np.arange(settings.size), shape, names)
    slices = np.array([device.get("slice_index", 0) for device in devices])
    if (found := len(set(slices))) != settings.slices:
        raise InputError(f"mesh.slices is {settings.slices}, but the job has {found}: set mesh.slices={found}")
    within, across = (shape[0] // found, *shape[1:]), (found, 1, 1, 1)
    has_ring = settings.context > 1 and settings.context_strategy == "ring"
    if not has_ring and (found > 1 or "slice_index" not in devices[0]):  # HybridMesh refuses a lone numbered slice.
        return xs.HybridMesh(ici_mesh_shape=within, dcn_mesh_shape=across, axis_names=names)
    members = (np.flatnonzero(slices == index) for index in np.unique(slices))
    laid = [own[ring_layout([devices[number]["coords"] for number in own], within)] for own in members]
    return xs.Mesh(np.concatenate(laid).ravel(), shape, names)
