import os

from hypothesis import HealthCheck, settings

from megattn._offline_env import use_offline_tpu

use_offline_tpu()
os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="8", JAX_PLATFORMS="cpu")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
