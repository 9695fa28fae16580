"""FP8 layers, model conversion and checkpoints."""

from jitgemm.nn import functional
from jitgemm.nn.conversion import convert
from jitgemm.nn.experts import Experts
from jitgemm.nn.linear import Linear
from jitgemm.nn.pretrained import load_pretrained
from jitgemm.ops import custom_ops  # noqa: F401  (registers the ops, which torch.export.load needs)

__all__ = ["Experts", "Linear", "convert", "functional", "load_pretrained"]
