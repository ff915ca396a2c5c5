from megattn.parallel.layout.base import Layout, MeshLayout, ParallelLinear
