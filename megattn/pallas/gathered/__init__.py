"""The kernels for blocks that are selected at run time. Their work follows the number of blocks that were chosen.

A bundle is the rows of one matmul: the heads of a group, for one token or for several that share their choice. Each
block that a bundle chose becomes windows of keys, which the kernel fetches from a KV head that it holds in VMEM.

`config` decides whether these kernels pay and lays them out, and `tables` prepares what steers them. `scores` is the
arithmetic that the two kernels of `kernels` share, and `passes` runs those over all the keys.
"""
