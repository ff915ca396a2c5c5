from megattn.core.schedule import CACHE_SIZE, MOST_SPANS, Axis, Schedule, cache_clear, cache_info, coarsened, schedule
