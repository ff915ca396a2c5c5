from types import SimpleNamespace

from megattn.estimator.kernel import RATES, estimate, prepare
from megattn.estimator.kernel import Estimate as Report
from megattn.hardware import chips

CHIPS = {
    name: SimpleNamespace(**vars(rates), granule=rates.dma_unit, topology=chips.CHIPS[name].topology)
    for name, rates in RATES.items()
}
