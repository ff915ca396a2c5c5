"""The Pallas TPU kernels, for JAX arrays. Importing this package loads JAX but not torch."""

from megattn._offline_env import use_offline_tpu

use_offline_tpu()

from megattn.pallas._api import attention  # noqa: E402

__all__ = ["attention"]
