"""Runs Mosaic's layout passes on the kernels of a JAX function. They refuse an operation that the chip lacks."""

from megattn.estimator.kernel import mosaic
from megattn.estimator.kernel.operands import Trace
from megattn.hardware.chips import CHIPS


def laid_out(chip, function, *arguments):
    """Returns the text of each kernel, in which every vector is one register."""
    return [str(mosaic.laid_out(CHIPS[chip], call.equation)) for call in Trace(function, arguments).kernels]
